package driver

import (
	"errors"
	"fmt"
)

// What a write can get.
var (
	// ErrConflict means that a row changed after it was read. It never reaches users.
	ErrConflict = errors.New("onceward: the record changed after it was read")
	// ErrFull means that a write found no room, and left no trace.
	ErrFull = errors.New("the disk is full")
	// ErrInDoubt means that a commit was begun, and that its fate could not be found out.
	ErrInDoubt = errors.New("the commit may or may not have happened")
)

// The root package exports and documents these.
var (
	ErrClosed      = errors.New("onceward: the store is closed")
	ErrReadOnly    = errors.New("onceward: the store was opened read-only")
	ErrQuota       = errors.New("onceward: the file has reached its quota")
	ErrGap         = errors.New("onceward: the store may have forgotten work that ran")
	ErrInvalid     = errors.New("onceward: invalid argument")
	ErrInProgress  = errors.New("onceward: the work is still running")
	ErrLocked      = errors.New("onceward: the file is in use")
	ErrDamaged     = errors.New("onceward: damaged data")
	ErrForeignFile = errors.New("onceward: not an Onceward file")
	ErrNewerFile   = errors.New("onceward: written by a newer Onceward")
	ErrKeyNeeded   = errors.New("onceward: an encryption key is missing")
)

// Damaged returns an ErrDamaged that says what is wrong with a record. An
// empty id stands for damage that cannot be put down to one.
func Damaged(id ID, what string) error {
	if id == (ID{}) {
		return fmt.Errorf("%w: %s; run `onceward check`", ErrDamaged, what)
	}
	return fmt.Errorf("%w: scope %q, key %q: %s; run `onceward check`", ErrDamaged, id.Scope, id.Key, what)
}
