package onceward

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/recent"
)

// Transactions and the upkeep of the file reach past the storage seam, and only
// through this file, which keeps them in order with the journal.

var errNotEmbedded = fmt.Errorf("onceward: only a store in a file offers this, and docs/postgres.md names the way to do it in SQL: %w", errors.ErrUnsupported)

// update runs fn in a write transaction of its own, which sees every write that has
// been acknowledged. A panic in fn is taken for damage.
func (s *Store) update(ctx context.Context, fn func(*table) error) error {
	switch {
	case s.file == nil:
		return errNotEmbedded
	case s.file.journal == nil:
		return s.file.update(ctx, fn)
	}
	// The write outlasts the commit, because the overlay hides that until Direct returns.
	return s.file.writing(func(write recent.Write) error {
		return s.file.journal.Direct(ctx, func(rest *journal.Step) error {
			return s.file.transact(ctx, write, func(t *table) error {
				if err := t.apply(rest); err != nil {
					return err
				}
				return fn(t)
			})
		})
	})
}

// view runs fn on a durable snapshot, for all but the records, which a journal may
// be holding or moving. A panic in fn is taken for damage.
func (s *Store) view(ctx context.Context, fn func(*bbolt.Tx) error) error {
	if s.file == nil {
		return errNotEmbedded
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.file.db.View(fn)
}

// viewAll is view with every record that has been acknowledged. If the journal cannot
// be moved into the file, as in a store that is read-only or has no room, left is what
// the snapshot lacks, and the snapshot may be inconsistent about those records alone.
func (s *Store) viewAll(ctx context.Context, fn func(tx *bbolt.Tx, left []*journal.Step) error) error {
	if s.file == nil || s.file.journal == nil {
		return s.view(ctx, func(tx *bbolt.Tx) error { return fn(tx, nil) })
	}
	left, resume, err := s.file.journal.Settle(ctx)
	if err != nil {
		return err
	}
	resume = sync.OnceFunc(resume)
	defer resume()
	return s.view(ctx, func(tx *bbolt.Tx) error {
		resume()
		return fn(tx, left)
	})
}

// rebuild holds back every write while fn replaces the file, which is self-contained meanwhile.
func (s *Store) rebuild(ctx context.Context, fn func() error) error {
	if s.file == nil {
		return errNotEmbedded
	}
	defer s.file.holdForRunning(ctx) // the new file has no room to spare
	var err error
	if s.file.journal == nil {
		err = fn()
	} else {
		err = s.file.journal.Rewrite(ctx, fn)
	}
	if boltfile.IsNoRoom(err) && !errors.Is(err, boltfile.ErrFailed) {
		return fmt.Errorf("%w; the file is as it was, and reuses its free pages; to rebuild it, free about %d MiB beside it, "+
			"or move it to a larger disk and do that there", err, s.file.db.Used()>>20+1)
	}
	return err
}
