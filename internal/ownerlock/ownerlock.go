// Package ownerlock proves that the owner of an attempt lives, where that owner is not the
// process that has the store's file open.
//
// The owner holds an exclusive lock on an empty file beside the store's. The system drops the
// lock when the last process that has it ends, however it ends. Each attempt has a file of its
// own, so a lock that was once found free is never taken again.
package ownerlock

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/onceward/onceward/internal/mount"
)

// infix stands between the name of the store's file and that of a lock.
const infix = ".run-"

var validName = regexp.MustCompile(`^[A-Z2-7]{26}$`)

// Valid reports whether name could be a lock's.
func Valid(name string) bool { return validName.MatchString(name) }

// Lock is a lock that this process holds.
type Lock struct {
	// Name is what the attempt's record keeps.
	Name string
	// File holds the lock. On Unix, a process that inherits it holds the lock too.
	File *os.File
}

// Acquire takes a new lock beside the store's file, and removes those that dead owners have left.
func Acquire(store string) (*Lock, error) {
	store, err := filepath.EvalSymlinks(store)
	if err != nil {
		return nil, err
	}
	if mount.Alone(store) {
		return nil, fmt.Errorf("%q is mounted alone, so nobody else would see a lock file beside it; mount its folder", store)
	}
	for _, name := range list(store) {
		removeIfFree(store + infix + name)
	}
	for {
		l, err := create(store)
		if err != nil {
			return nil, fmt.Errorf("making a lock file beside the store: %w", err)
		}
		// Until it was locked, another owner could take the file for a dead one's.
		if _, err := os.Lstat(l.File.Name()); !errors.Is(err, fs.ErrNotExist) {
			return l, nil
		}
		l.Release()
	}
}

func create(store string) (*Lock, error) {
	name := rand.Text()[:26]
	file, err := os.OpenFile(store+infix+name, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	l := &Lock{Name: name, File: file}
	if err := lockExclusively(file); err != nil {
		l.Release()
		return nil, err
	}
	shareLike(file, store)
	return l, nil
}

// Release ends the lock, also for the processes that have inherited it.
func (l *Lock) Release() {
	// The file is empty, and the next Acquire removes one that stays.
	_ = l.File.Close()
	_ = os.Remove(l.File.Name())
}

// Held reports whether the owner of a lock may be alive. It is false only on proof: the lock
// is free, or its file has gone from the store's folder. store is the path of the store's
// file, with links resolved.
func Held(store, name string) bool {
	if !Valid(name) {
		return false
	}
	file, err := os.Open(store + infix + name)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist) || mount.Alone(store)
	}
	defer file.Close()
	return !tryLockShared(file)
}

// AnyHeld reports whether any owner of an attempt in the store may be alive.
func AnyHeld(store string) bool {
	store, err := filepath.EvalSymlinks(store)
	return err == nil && slices.ContainsFunc(list(store), func(name string) bool { return Held(store, name) })
}

// list returns the names of the locks beside a store, as far as its folder can be read.
func list(store string) (names []string) {
	entries, _ := os.ReadDir(filepath.Dir(store))
	prefix := filepath.Base(store) + infix
	for _, entry := range entries {
		if name, ok := strings.CutPrefix(entry.Name(), prefix); ok && Valid(name) {
			names = append(names, name)
		}
	}
	return names
}
