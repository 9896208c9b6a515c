package boltfile

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"go.etcd.io/bbolt"
)

const draftInfix = ".draft-"

// create builds a database under another name and links it into place, so that
// path never names a half-made file and two creators cannot replace each other.
func create(path string, fill func(*bbolt.Tx) error) error {
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+draftInfix)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if err := draft.Close(); err != nil {
		return err
	}
	db, err := bbolt.Open(draft.Name(), 0o600, &bbolt.Options{PageSize: PageSize})
	if err != nil {
		return err
	}
	if err := errors.Join(db.Update(fill), db.Close()); err != nil {
		return err
	}
	err = os.Link(draft.Name(), path)
	if _, missing := os.Stat(path); missing == nil {
		return nil // made by us, or by somebody who was quicker
	}
	return err
}

// removeDrafts clears up after a crash in create. The caller holds the lock on
// path. A draft that stays is harmless, so errors are dropped.
func removeDrafts(path string) {
	folder := filepath.Dir(path)
	entries, _ := os.ReadDir(folder)
	for _, e := range entries {
		suffix, ok := strings.CutPrefix(e.Name(), filepath.Base(path)+draftInfix)
		if ok && suffix != "" && strings.Trim(suffix, "0123456789") == "" {
			_ = os.Remove(filepath.Join(folder, e.Name()))
		}
	}
}

// SyncFolder makes the name at path durable.
func SyncFolder(path string) error {
	if runtime.GOOS == "windows" {
		return nil // a folder cannot be flushed there, and NTFS logs names itself
	}
	folder, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(folder.Sync(), folder.Close())
}
