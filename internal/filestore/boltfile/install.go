package boltfile

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/onceward/onceward/driver"
)

// Install fills a new database and puts it at path, which nobody may have open. What was
// there need not be a database. It is kept under the name that Install returns, and so is
// its companion, the file whose name is path followed by suffix. If there was only a
// companion, the name is the companion's.
//
// At no moment is path missing, which the next Open would take for a new store. A crash
// leaves the old file with its companion, or the new file, beside which that may remain.
func Install(path, suffix string, wait time.Duration, fill func(*Draft) error) (kept string, err error) {
	old, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		old, err = nil, refuseLink(path)
	case err != nil:
	case !old.Mode().IsRegular():
		err = fmt.Errorf("%w: %q is a folder or a device; give the path of a file", driver.ErrForeignFile, path)
	default:
		path, err = filepath.EvalSymlinks(path)
	}
	if err != nil {
		return "", err
	}
	if old != nil {
		release, err := lockOut(path, wait)
		if err != nil {
			return "", err
		}
		defer release()
	}

	removeDrafts(path)
	draft, err := build(path, old, fill)
	if err != nil {
		return "", err
	}
	defer draft.remove()
	// Nobody may start a companion for the new file before the old one's has gone.
	release, err := lockOut(draft.name, 0)
	if err != nil {
		return "", err
	}
	defer release()

	if old != nil {
		return replaceAndKeep(draft.name, path, suffix)
	}
	if err := nameAnew(draft.name, path); err != nil {
		return "", err
	}
	if err := SyncFolder(path); err != nil {
		return "", err
	}
	return SetAside(path, suffix)
}

// replaceAndKeep gives the old file and its companion their second names before either loses its first.
func replaceAndKeep(draft, path, suffix string) (kept string, err error) {
	kept = keptName(path, suffix)
	err = duplicate(path, kept)
	hasCompanion := vacant(path+suffix) != nil
	if err == nil && hasCompanion {
		err = duplicate(path+suffix, kept+suffix)
	}
	if err == nil {
		err = SyncFolder(path)
	}
	if err == nil {
		err = os.Rename(draft, path)
	}
	if err != nil {
		_ = os.Remove(kept)
		_ = os.Remove(kept + suffix)
		return "", err
	}
	if err := SyncFolder(path); err != nil || !hasCompanion {
		return kept, err
	}
	if err := os.Remove(path + suffix); err != nil {
		return kept, err
	}
	return kept, SyncFolder(path)
}

// SetAside renames path's companion, and returns its new name, or nothing if there is none.
func SetAside(path, suffix string) (kept string, err error) {
	if vacant(path+suffix) == nil {
		return "", nil
	}
	kept = keptName(path, suffix) + suffix
	if err := os.Rename(path+suffix, kept); err != nil {
		return "", err
	}
	return kept, SyncFolder(path)
}

// keptName returns a name that no file has, with or without suffix.
func keptName(path, suffix string) string {
	first := path + ".replaced-" + time.Now().UTC().Format("20060102T150405Z")
	name := first
	for n := 2; errors.Is(vacant(name), fs.ErrExist) || errors.Is(vacant(name+suffix), fs.ErrExist); n++ {
		name = fmt.Sprintf("%s-%d", first, n)
	}
	return name
}

// duplicate gives a file a second name or, on a disk that has no hard links, a flushed copy.
func duplicate(from, to string) error {
	if os.Link(from, to) == nil {
		return nil
	}
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(target, source)
	return errors.Join(err, target.Sync(), target.Close())
}
