package storage

import (
	"errors"
	"fmt"
)

// ErrConflict means that a row changed after it was read. It never reaches users.
var ErrConflict = errors.New("onceward: the record changed after it was read")

// The root package exports and documents these.
var (
	ErrClosed      = errors.New("onceward: the store is closed")
	ErrReadOnly    = errors.New("onceward: the store was opened read-only")
	ErrLocked      = errors.New("onceward: the file is in use")
	ErrDamaged     = errors.New("onceward: damaged data")
	ErrForeignFile = errors.New("onceward: not an Onceward file")
	ErrNewerFile   = errors.New("onceward: written by a newer Onceward")
)

// Damaged returns an ErrDamaged that says what is wrong with a record. An
// empty id stands for damage that cannot be put down to one.
func Damaged(id ID, what string) error {
	if id == (ID{}) {
		return fmt.Errorf("%w: %s; run `onceward check`", ErrDamaged, what)
	}
	return fmt.Errorf("%w: scope %q, key %q: %s; run `onceward check`", ErrDamaged, id.Scope, id.Key, what)
}
