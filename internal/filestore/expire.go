package filestore

import (
	"cmp"
	"context"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	// defaultMinExpired is the fewest rows that are worth commits of their own. The store's
	// sweeper deletes fewer through the log.
	defaultMinExpired = 64
	// dropRows and cleanBundles bound one commit, so that checkpoints do not wait long.
	dropRows     = 16384
	cleanBundles = 2048
)

// Expire implements driver.Expirer. layout/expiry.go says how.
func (s *Store) Expire(ctx context.Context, now driver.Time) (dropped int, err error) {
	var delayed func(since driver.Time) bool
	if len(s.Jumps()) > 0 {
		delayed = func(since driver.Time) bool { return s.Downtime(since).Uncounted > 0 }
	}
	err = s.writeIf(ctx, func(w *writeTx) (bool, error) {
		return w.Expire(now, cmp.Or(s.opts.MinExpired, defaultMinExpired), delayed)
	})
	if err != nil {
		return 0, err
	}
	if dropped, err = s.dropExpired(ctx); err != nil {
		return dropped, err
	}
	if expiry, live := s.expiry(); expiry.Stale > live.Total()/2 {
		err = s.cleanIndex(ctx)
	}
	return dropped, err
}

// writeIf is write that commits only if fn has changed something.
func (s *Store) writeIf(ctx context.Context, fn func(*writeTx) (changed bool, err error)) error {
	err := s.write(ctx, func(w *writeTx) error {
		changed, err := fn(w)
		if err == nil && !changed {
			return errNothing
		}
		return err
	})
	if errors.Is(err, errNothing) {
		return nil
	}
	return err
}

// dropExpired removes the rows that have expired. A change that replaced one before it did has
// counted it, and a checkpoint will remove it. So a row whose key is in the overlay is left.
func (s *Store) dropExpired(ctx context.Context) (dropped int, err error) {
	var expired layout.Expiry
	err = s.db.View(func(tx *bbolt.Tx) (err error) {
		expired, err = layout.ReadExpiry(tx)
		return err
	})
	if err != nil || expired == (layout.Expiry{}) {
		return 0, err
	}
	// After these two waits, no check can find one of those rows any more, and each change that
	// did find one is in the overlay or the file.
	if err := s.journal.AwaitCheckpoint(ctx); err != nil {
		return 0, err
	}
	if err := s.writer.Lock(ctx); err != nil {
		return 0, err
	}
	s.writer.Unlock()
	inOverlay := func(id driver.ID) bool { return s.journal.Find(id) != nil }
	for from, limit := []byte{}, dropRows; from != nil; {
		var (
			n    int
			next []byte
		)
		err := s.writePart(ctx, &limit, func(w *writeTx) (changed bool, err error) {
			n, next, err = w.DropExpired(&expired, from, limit, inOverlay)
			return n > 0, err
		})
		if err != nil {
			return dropped, err
		}
		dropped, from = dropped+n, next
		limit = min(2*limit, dropRows) // the rows that are gone have made room
		driver.Meter(ctx)(n)
	}
	return dropped, nil
}

// cleanIndex removes every stale pointer.
func (s *Store) cleanIndex(ctx context.Context) error {
	var cleaner layout.Cleaner
	for bundles := cleanBundles; !cleaner.Done; {
		var next layout.Cleaner
		err := s.writePart(ctx, &bundles, func(w *writeTx) (bool, error) {
			next = cleaner
			return next.Next(w.Table, bundles)
		})
		if err != nil {
			return err
		}
		cleaner = next
	}
	return nil
}

// writePart is writeIf for a function that does *size items of some work. While the disk lacks
// the room for that many, it halves *size and tries again.
func (s *Store) writePart(ctx context.Context, size *int, fn func(*writeTx) (changed bool, err error)) error {
	for {
		err := s.writeIf(ctx, func(w *writeTx) (bool, error) {
			if *size > 1 {
				w.lower(ordinary) // the last of the room goes to one at a time
			}
			return fn(w)
		})
		if !errors.Is(err, driver.ErrFull) || *size == 1 {
			return err
		}
		*size /= 2
	}
}

// eraseExpired leaves nothing of the rows that have expired, or of keys that were removed.
func (s *Store) eraseExpired(ctx context.Context) error {
	if _, err := s.dropExpired(ctx); err != nil {
		return err
	}
	return s.cleanIndex(ctx)
}

// expiry returns what has expired, and the head with only the rows that are left in its counts.
func (s *Store) expiry() (e layout.Expiry, live *layout.Head) {
	_ = s.readers.Peek(func(t *layout.Table) error { // a file that cannot be read fails its callers' next step
		e = t.Expiry()
		return nil
	})
	return e, e.Live(s.head.Load())
}
