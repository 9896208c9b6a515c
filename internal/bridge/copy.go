package bridge

import (
	"context"
	"errors"
)

// Copier copies the records of a read-only store into another.
type Copier[Store any] struct {
	// OutOfService returns ErrInService for a store that cannot be a source now.
	OutOfService func(*Store, context.Context) error
	// Copy calls note for each record, one at a time, and ends if that returns an error.
	Copy func(ctx context.Context, from, to *Store, note func(Copied) error) (LeftBehind, error)
}

// ErrInService means that the source of a copy has a live replica.
var ErrInService = errors.New("the source is in service: a replica holds a lease there, or the destination is the same database. " +
	"Stop every replica, let the lease of any that was killed lapse, and copy again")

// CopyResult is what a copy did with one record.
type CopyResult uint8

// Only CopyAdded and CopyReplaced write anything.
const (
	CopyAdded CopyResult = iota
	// CopyReplaced means that the destination had an earlier state of the same operation.
	CopyReplaced
	// CopyPresent means that it has the same state, or a later one.
	CopyPresent
	// CopyConflict means that it has a different record.
	CopyConflict
	// CopyDamaged means that the record cannot be read, in one store or the other.
	CopyDamaged
)

// Copied is the account of one record.
type Copied struct {
	Scope, Key string
	Result     CopyResult
	// State is that in the source. Why explains a conflict or damage.
	State, Why string
}

// LeftBehind is what a file holds besides records.
type LeftBehind struct {
	Data, Constraints bool
	Messages          int64
	// Sequence is that of the data bucket, which can be in use while the bucket is empty.
	Sequence uint64
}
