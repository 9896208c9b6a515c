package onceward

// A store on a shared backend is one replica of several. This file has what that
// adds: work is tied to the replica's lease, the work of a replica that has gone is
// interrupted, and changes made elsewhere are noticed. Records change by the same
// state machine, and the same swaps, as in a file.

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/storage"
)

const (
	causeLapse     = "its replica stopped, or lost its lease, while the work was running"
	causeForgotten = "the work has ended, and the database has forgotten how, as it can in a failover"
)

const (
	// watchEvery is how often one query asks after all the records that duplicates
	// wait for. Unlike notifications, this costs writers nothing, sees leases lapse,
	// and passes through any connection pooler.
	watchEvery = 20 * time.Millisecond
	// turnRetry is how often a retry asks whether another replica's look-up is over.
	turnRetry = 50 * time.Millisecond
)

// sweepTurn has no scope, so it is no record's.
var sweepTurn = storage.ID{Key: "sweep"}

type replica struct {
	storage.Shared
	// watched gets a signal when a duplicate starts to wait.
	watched chan struct{}
	digest  atomic.Int64
}

func init() {
	bridge.Provide(bridge.Replicas[Store, Options]{
		Open: openReplica,
		Backend: func(s *Store) storage.Shared {
			if s.replica == nil {
				return nil
			}
			return s.replica.Shared
		},
	})
	bridge.Provide(bridge.CompleteIn[Claim, Response](completeIn))
}

func openReplica(opts Options, connect func(Options) (storage.Shared, error)) (*Store, error) {
	if opts.MaxBytes != 0 {
		return nil, invalid("MaxBytes limits a file, and would not be kept here; leave it zero, and watch the database's disk")
	}
	if err := opts.prepare(); err != nil {
		return nil, err
	}
	backend, err := connect(opts)
	if err != nil {
		return nil, err
	}
	if opts.Reconcilers[""] != nil && !opts.ReadOnly {
		opts.Logger.Warn("onceward: the reconciler for records without a kind is not asked in the background, " +
			"because in a shared database they may be another service's; give the requests a Kind, and register it under that")
	}
	s := newStore(backend, opts)
	s.replica = &replica{Shared: backend, watched: make(chan struct{}, 1)}
	if !opts.ReadOnly && !opts.still {
		s.life.every(s.patrol)
	}
	s.life.loops.Go(func() { s.watchOthers(s.life.chores) })
	s.start()
	return s, nil
}

// lease returns the lease for new work. A file's lock is one that never ends.
func (s *Store) lease() (storage.Lease, error) {
	if s.replica == nil {
		return storage.Lease{Held: context.Background()}, nil
	}
	return s.replica.Lease()
}

// under ends ctx with the lease as well.
func under(ctx context.Context, lease storage.Lease) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(lease.Held, func() { cancel(context.Cause(lease.Held)) })
	return ctx, func() { stop(); cancel(nil) }
}

// patrol ends the running records that no work belongs to.
func (s *Store) patrol(ctx context.Context) {
	if s.replica == nil {
		return
	}
	s.recoverOrphans(ctx)
	if err := s.recoverForgotten(ctx); err != nil {
		s.choreFailed(ctx, "looking for outcomes that the database has forgotten", err)
	}
}

// recoverOrphans does for the replicas that have gone what Open does for a file. It looks
// at records and not at leases, so one that landed late is found all the same.
func (s *Store) recoverOrphans(ctx context.Context) {
	for q := (storage.Query{Set: storage.AllOrphaned, Limit: pageRows}); ; {
		page, err := s.backend.Scan(ctx, q)
		if err != nil {
			s.choreFailed(ctx, "looking for the work of lost replicas", err)
			return
		}
		var orphans []*record
		for _, row := range page.Rows {
			if rec, err := s.decode(row); err == nil {
				rec, _ = s.orphaned(rec)
				orphans = append(orphans, &rec)
			}
		}
		s.writeInterrupted(ctx, orphans)
		if q.After = page.Next; q.After == nil {
			return
		}
	}
}

// recoverForgotten makes unknown the records that are running under this replica's
// lease, and that no claim here owns. A failover that forgets a settlement leaves one.
//
// The rows are read before the claims are listed. A claim is listed from before its
// reservation is written until after its settlement is, so a row without one has either
// changed since it was read, which its revision shows, or has no owner.
func (s *Store) recoverForgotten(ctx context.Context) error {
	lease, err := s.replica.Lease()
	if err != nil {
		return nil //nolint:nilerr // the records of a lease that has ended become orphans
	}
	unowned, err := s.replica.RunningUnder(ctx, lease.ID)
	if err != nil {
		return err
	}
	for _, c := range s.owners.list() {
		delete(unowned, c.id)
	}
	if lease.Held.Err() != nil || s.life.stopping() {
		// Both drop claims that were never settled, and their records become orphans.
		return nil
	}
	var forgotten []*record
	for id, revision := range unowned {
		rec, err := s.read(ctx, id)
		if errors.Is(err, ErrDamaged) {
			continue
		}
		if err != nil {
			return err
		}
		if rec.revision != revision || s.owners.isLost(&rec) {
			continue
		}
		// A point of no return may have been forgotten too, so the record is never retryable.
		rec = rec.marked().interrupt(Response{}, false, causeForgotten, s.backend.Now())
		forgotten = append(forgotten, &rec)
	}
	s.writeInterrupted(ctx, forgotten)
	return nil
}

// writeInterrupted stores what a patrol has found. The next one finds what fails here.
func (s *Store) writeInterrupted(ctx context.Context, recs []*record) {
	for i, swap := range s.writeAll(ctx, recs...) {
		if swap.Err == nil {
			s.interrupted(recs[i])
		}
	}
}

// noticeUnknown makes the next background pass look, if another replica has left
// a record unknown.
func (s *Store) noticeUnknown(ctx context.Context) {
	if s.replica == nil {
		return
	}
	if digest, err := s.replica.UnknownDigest(ctx); err == nil && s.replica.digest.Swap(digest) != digest {
		s.lookups.fresh.Store(true)
	}
}

// inTurn runs fn while no other replica works on id, and reports whether it did. It
// does not if another is at it now, or if anyone has begun at or after unless.
func (s *Store) inTurn(ctx context.Context, id storage.ID, unless storage.Time, fn func(context.Context)) (bool, error) {
	if s.replica == nil {
		fn(ctx)
		return true, nil
	}
	turn, err := s.replica.TakeTurn(ctx, id, unless)
	if turn == nil {
		return false, err
	}
	defer turn.End()
	ctx, cancel := under(ctx, turn.Lease)
	defer cancel()
	fn(ctx)
	return true, nil
}

// reconcileInTurn is reconcile, by one replica at a time. point is the point of the
// record's schedule that the call is for, and one replica's call serves for all. With
// storage.Never somebody wants an answer now, and waits for the turn.
func (s *Store) reconcileInTurn(ctx context.Context, seen *record, reconciler Reconciler, point storage.Time) (changed bool) {
	for {
		took, err := s.inTurn(ctx, seen.id, point, func(ctx context.Context) { changed = s.reconcile(ctx, seen, reconciler) })
		if err != nil {
			s.choreFailed(ctx, "reconciling", err)
		}
		if took || err != nil || point != storage.Never || !pause(ctx, turnRetry) {
			return changed
		}
	}
}

// watching is called when a duplicate starts to wait.
func (s *Store) watching() {
	if s.replica == nil {
		return
	}
	select {
	case s.replica.watched <- struct{}{}:
	default:
	}
}

// watchOthers wakes the duplicates whose work has ended on another replica.
func (s *Store) watchOthers(ctx context.Context) {
	for {
		select {
		case <-s.replica.watched:
		case <-ctx.Done():
			return
		}
		// However many wait, asking takes a fifth of one connection's time at most.
		for took := time.Duration(0); pause(ctx, min(max(watchEvery, 4*took), tick)); {
			ids := s.watchers.list()
			if len(ids) == 0 {
				break
			}
			start := time.Now()
			ended, _ := s.replica.Ended(ctx, ids) // asked again at once, and each wait has its limit
			took = time.Since(start)
			for _, id := range ended {
				s.watchers.wake(id)
			}
		}
	}
}

// completeIn is Claim.Complete as the last write of a transaction that belongs to
// the application. One that is known not to have committed leaves the claim as it was.
func completeIn(ctx context.Context, c *Claim, resp Response, on func(storage.Shared) storage.Transaction) error {
	s := c.store
	if s.replica == nil {
		return fmt.Errorf("onceward: the claim is of a store in a file, which cannot commit with another database: %w", errors.ErrUnsupported)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errSettled
	}
	tx := on(s.replica.Shared)
	rec := c.rec
	for range maxConflicts {
		now := s.backend.Now()
		if rec = rec.at(now); !rec.heldBy(c.fence) {
			return c.conclude(&rec, true, ErrClaimLost)
		}
		next := rec.complete(resp, c.omits(resp), now)
		swap := &storage.Swap{Row: next.row(), From: rec.revision}
		start := time.Now()
		switch tx.Commit(ctx, swap); {
		case swap.Err == nil:
			s.meter.commits.observe(commitBounds, time.Since(start))
			s.written(&next, swap.Row.Revision)
			c.rec = next
			return c.conclude(&rec, true, nil)
		case errors.Is(swap.Err, storage.ErrInDoubt):
			return c.conclude(&rec, true, swap.Err)
		case !errors.Is(swap.Err, storage.ErrConflict):
			return swap.Err
		}
		row, err := tx.Get(ctx, c.id)
		if err != nil {
			return err
		}
		if rec, err = s.decode(row); err != nil {
			return err
		}
	}
	return errContended
}

// pause sleeps for d, unless ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
