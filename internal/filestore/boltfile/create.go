package boltfile

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"go.etcd.io/bbolt"
)

// create makes a new database, unless somebody else is quicker.
func create(path string, fill func(*bbolt.Tx) error) error {
	if err := refuseLink(path); err != nil {
		return err
	}
	err := publish(path, func(d *Draft) error { return fill(d.Tx()) })
	if _, missing := os.Stat(path); missing == nil {
		return nil
	}
	return err
}

// refuseLink is for a path that leads to no file. A volume that is not mounted must not
// pass for a store in which nothing has happened.
func refuseLink(path string) error {
	if target, err := os.Readlink(path); err == nil {
		return fmt.Errorf("it is a link to %q, which is missing; mount its disk, or give that path itself: %w", target, fs.ErrNotExist)
	}
	return nil
}

// Write makes a database at path, which must not exist, and returns once it is durable.
func Write(path string, fill func(*Draft) error) error {
	if err := vacant(path); err != nil {
		return err
	}
	removeDrafts(path) // first, since they may hold the room that this one needs
	if err := publish(path, fill); err != nil {
		return err
	}
	return SyncFolder(path)
}

// publish builds a database under another name and then names it, so that path
// never names a half-made file and nothing that is there is replaced.
func publish(path string, fill func(*Draft) error) error {
	draft, err := build(path, nil, fill)
	if err != nil {
		return err
	}
	defer draft.remove()
	return nameAnew(draft.name, path)
}

// nameAnew gives a draft its name, unless that is taken. The draft's own name may remain.
func nameAnew(draft, path string) error {
	// No one way works everywhere: FAT has no links, NFS no such rename, and exFAT
	// through FUSE neither.
	err := renameNew(draft, path)
	if !errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	err = os.Link(draft, path)
	if err == nil || errors.Is(err, fs.ErrExist) {
		return err
	}
	return renameInTurn(draft, path)
}

// renameInTurn renames unless to exists, and keeps out others who do the same.
func renameInTurn(from, to string) error {
	folder, err := os.Open(folderOf(to))
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := lockExclusively(folder); err != nil {
		return err
	}
	if err := vacant(to); err != nil {
		return err
	}
	return os.Rename(from, to)
}

func vacant(path string) error {
	_, err := os.Lstat(path)
	if err == nil {
		return &fs.PathError{Op: "create", Path: path, Err: fs.ErrExist}
	} else if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// SyncFolder makes the name at path durable.
func SyncFolder(path string) error {
	if runtime.GOOS == "windows" {
		return nil // a folder cannot be flushed there, and NTFS logs names itself
	}
	folder, err := os.Open(folderOf(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}

// folderOf ends in a separator. Unlike filepath.Dir it leaves "link/.." to the system.
func folderOf(path string) string {
	folder, _ := filepath.Split(path)
	return cmp.Or(folder, "."+string(filepath.Separator))
}
