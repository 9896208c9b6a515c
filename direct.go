package onceward

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"
)

// Transactions and the upkeep of the file reach past the storage seam, and only
// through these two, which see every write that has been acknowledged.

var errNotEmbedded = fmt.Errorf("onceward: only a store in a file offers this: %w", errors.ErrUnsupported)

// update runs fn in a write transaction of its own. A panic in fn is taken for damage.
func (s *Store) update(ctx context.Context, fn func(*table) error) error {
	if s.file == nil {
		return errNotEmbedded
	}
	return s.file.update(ctx, fn)
}

// view runs fn on a durable snapshot of the whole file. A panic in fn is taken for damage.
func (s *Store) view(ctx context.Context, fn func(*bbolt.Tx) error) error {
	if s.file == nil {
		return errNotEmbedded
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.file.db.View(fn)
}
