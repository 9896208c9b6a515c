package onceward

// This file sees to it that no record stays running without an owner: after a crash, a lease
// that has ended, a write that failed, or the loss of another replica or of a process that held
// an owner's lock. Duplicates that wait for an owner to finish are at its end.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/lifecycle"
	"github.com/onceward/onceward/internal/ownerlock"
)

const (
	causeLease    = "the lease ended before the claim was settled"
	causeRestart  = "the process stopped while the work was running"
	causeLapse    = "its replica stopped, or lost its lease, while the work was running"
	causeUnlocked = "the process that ran the work stopped without recording an outcome"
)

// owners knows which running records have an owner in this store, so that none
// is left running without one.
type owners struct {
	mu     sync.Mutex
	claims map[*Claim]struct{}
	// lost holds the attempts whose owner has gone and whose record may still be
	// stored as running, because the store could not write. Reads show them as
	// interrupted, and expireClaims writes that when it can.
	lost map[driver.ID]loss
	// locked holds the running attempts whose owner is another process, with the name of its lock.
	locked map[driver.ID]string
	// recovered holds, in a read-only store, each running record as a writable Open would
	// leave it. It is written only during Open.
	recovered map[driver.ID]record
}

type loss struct {
	fence uint64
	cause string
}

func (o *owners) list() []*Claim {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.claims))
}

// lose records that an attempt's owner has gone.
func (o *owners) lose(id driver.ID, l loss) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// A later attempt has a greater fence, and a late owner must not hide its loss.
	if o.lost[id].fence <= l.fence {
		o.lost[id] = l
	}
}

// watchLock has expireClaims look after an attempt whose owner holds a lock.
func (o *owners) watchLock(id driver.ID, name string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.locked == nil {
		o.locked = map[driver.ID]string{}
	}
	o.locked[id] = name
}

func (o *owners) listLocked() []driver.ID {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.locked))
}

func (s *Store) checkOwnerLock(name string) error {
	if err := s.lacks(OwnerLocks); err != nil {
		return err
	}
	if !ownerlock.Valid(name) {
		return invalid("an OwnerLock is 26 characters of crypto/rand.Text")
	}
	return nil
}

// ownerHoldsLock reports whether the record's owner is another process, which may be alive.
func (s *Store) ownerHoldsLock(rec *record) bool {
	file, inFile := s.driver.(driver.Exclusive)
	return inFile && ownerlock.Held(file.Path(), rec.ownerLock)
}

// expireLocks writes the end of the attempts whose owner has let go of its lock. Reads show that at once.
func (s *Store) expireLocks(ctx context.Context) {
	s.owners.mu.Lock()
	locked := maps.Clone(s.owners.locked)
	s.owners.mu.Unlock()
	for id, name := range locked {
		_, _ = s.load(ctx, id) // if it cannot write, the record is read as running below
		rec, err := s.read(ctx, id)
		if err != nil || rec.state == StateRunning {
			continue
		}
		s.owners.mu.Lock()
		if s.owners.locked[id] == name {
			delete(s.owners.locked, id)
		}
		s.owners.mu.Unlock()
	}
}

// admit registers a claim before its reservation is written.
func (s *Store) admit(c *Claim) error {
	o := &s.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.claims) >= s.opts.MaxRunning {
		return fmt.Errorf("%w: %d attempts have not ended; slow down, or raise MaxRunning", ErrBusy, len(o.claims))
	}
	if !s.life.Hold(!c.leased) {
		return ErrClosed
	}
	o.claims[c] = struct{}{}
	return nil
}

// dismiss forgets a claim. It may be called again.
func (s *Store) dismiss(c *Claim) {
	o := &s.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	if _, ok := o.claims[c]; ok {
		delete(o.claims, c)
		s.life.Release(!c.leased)
	}
}

// markOwnerless dismisses a claim whose record could not be moved on from running.
func (s *Store) markOwnerless(c *Claim, cause string) {
	s.owners.lose(c.id, loss{c.fence, cause})
	c.endSpan(0, errors.New(cause))
	s.dismiss(c)
	s.watchers.wake(c.id)
}

// orphanCause returns why a running record has no owner, or "" if it has one.
func (s *Store) orphanCause(rec *record, now driver.Time) string {
	s.owners.mu.Lock()
	l := s.owners.lost[rec.id]
	s.owners.mu.Unlock()
	switch {
	case rec.state != StateRunning:
		return ""
	case l.fence == rec.fence:
		return l.cause
	case rec.lapsed(now):
		return causeLease
	case rec.ownerless:
		return causeLapse
	case rec.ownerLock != "" && !s.ownerHoldsLock(rec):
		return causeUnlocked
	}
	return ""
}

// interruptOrphan is the transition of a running record whose owner has gone.
func (s *Store) interruptOrphan(rec record, now driver.Time) (record, error) {
	if recovered, ok := s.owners.recovered[rec.id]; ok {
		return recovered, errWrongState // a read-only store has nothing to write
	}
	if rec.state == StateRunning {
		if cause := s.orphanCause(&rec, now); cause != "" {
			return rec.interrupt(cause, now)
		}
	}
	return rec, errWrongState
}

// expireClaims ends leases and time limits, and writes what could not be written before.
func (s *Store) expireClaims(ctx context.Context) {
	s.expireLocks(ctx)
	now := s.driver.Now()
	for _, c := range s.owners.list() {
		deadline := driver.Time(c.deadline.Load())
		switch {
		case deadline == 0 || now < deadline: // zero while it is being reserved
		case !c.leased:
			c.timeOut()
		case s.stillRunning(ctx, c):
		default:
			s.markOwnerless(c, causeLease)
		}
	}

	s.owners.mu.Lock()
	lost := maps.Clone(s.owners.lost)
	s.owners.mu.Unlock()
	for id, l := range lost {
		if _, err := s.load(ctx, id); err != nil {
			continue
		}
		if rec, err := s.read(ctx, id); err != nil {
			continue
		} else if rec.state == StateRunning && rec.fence == l.fence {
			break // writes still fail
		}
		s.owners.mu.Lock()
		if s.owners.lost[id] == l {
			delete(s.owners.lost, id)
		}
		s.owners.mu.Unlock()
	}
}

// stillRunning is true of a claim that was extended at the last moment.
func (s *Store) stillRunning(ctx context.Context, c *Claim) bool {
	rec, err := s.load(ctx, c.id)
	return err == nil && rec.state == StateRunning && rec.fence == c.fence
}

// recover ends every attempt that a file holds as running: the file's lock proves that its owner
// has gone, unless that holds a lock of its own. It reads no other record.
func (s *Store) recover(file driver.Exclusive) error {
	ctx := context.Background()
	s.owners.recovered = map[driver.ID]record{}
	for id, row := range file.Superseded() {
		s.reportDamage(driver.Damaged(id, "an attempt that had ended was shown as running, so the disk has dropped a write; run check"))
		if rec, err := s.decode(&row); err == nil && s.opts.ReadOnly {
			s.owners.recovered[id] = rec
		}
	}
	var orphans []*record
	for row, err := range driver.Rows(ctx, s.driver, driver.Query{Set: driver.AllRunning, Limit: driver.PageRows}) {
		if err != nil {
			return err
		}
		// A damaged record is reported, and its key is refused from then on.
		rec, _ := s.decode(&row)
		_, superseded := file.Superseded()[row.ID]
		if !superseded && s.ownerHoldsLock(&rec) {
			s.owners.watchLock(rec.id, rec.ownerLock)
			continue
		}
		if rec, err := rec.interrupt(causeRestart, s.driver.Now()); err == nil && !superseded {
			orphans = append(orphans, &rec)
		}
	}
	if s.opts.ReadOnly {
		// The order is fixed, so each record shows the revision that it will get.
		for i, rec := range orphans {
			rec.revision = file.Revision() + uint64(i) + 1
			s.owners.recovered[rec.id] = *rec
		}
		return nil
	}
	if len(orphans) == 0 {
		return nil
	}

	unknown := 0
	for batch := range slices.Chunk(orphans, 8*driver.PageRows) {
		for i, swap := range s.writeAll(ctx, batch...) {
			rec := batch[i]
			s.notify(ctx, EventInterrupted, rec, errors.New(rec.failure))
			if rec.state == StateUnknown {
				unknown++
			}
			// Nobody else writes yet, so a conflict is damage too.
			if errors.Is(swap.Err, driver.ErrFull) || errors.Is(swap.Err, ErrDamaged) || errors.Is(swap.Err, driver.ErrConflict) {
				s.owners.lose(rec.id, loss{rec.fence, causeRestart})
			} else if swap.Err != nil {
				return swap.Err
			}
		}
	}
	message := "onceward: work was running when the store last stopped"
	if unknown > 0 {
		message += "; 'onceward list --state unknown' shows what awaits a verdict"
	}
	s.opts.Logger.Warn(message, "unknown", unknown, "retryable", len(orphans)-unknown)
	return nil
}

// isShared reports whether other processes use the same records.
func (s *Store) isShared() bool { return s.shared != soleOwner{} }

// soleOwner stands in for driver.Shared where no other process has the records. Its lease never
// ends, and it gets every lock. Only a shared store calls the other methods.
type soleOwner struct{ driver.Shared }

func (soleOwner) Lease() (driver.Lease, error) { return driver.Lease{Held: context.Background()}, nil }

func (soleOwner) UnknownDigest(context.Context) (int64, error) { return 0, nil }

func (soleOwner) InService(context.Context) (bool, error) { return false, nil }

func (soleOwner) TryLock(context.Context, driver.ID, driver.Time) (*driver.Lock, error) {
	return &driver.Lock{Lease: driver.Lease{Held: context.Background()}, Unlock: func() {}}, nil
}

// withLock runs fn while no other replica works on id, and reports whether it did. It
// does not if another is at it now, or if anyone has begun at or after unless.
func (s *Store) withLock(ctx context.Context, id driver.ID, unless driver.Time, fn func(context.Context)) (bool, error) {
	lock, err := s.shared.TryLock(ctx, id, unless)
	if lock == nil {
		return false, err
	}
	defer lock.Unlock()
	ctx, cancel := lifecycle.EndWith(ctx, lock.Held)
	defer cancel()
	fn(ctx)
	return true, nil
}

// recoverOrphans does for the replicas that have gone what Open does for a file. It looks
// at records and not at leases, so one that landed late is found all the same.
func (s *Store) recoverOrphans(ctx context.Context) {
	for q := (driver.Query{Set: driver.AllOrphaned, Limit: driver.PageRows}); ; {
		page, err := s.driver.Scan(ctx, q)
		if err != nil {
			s.taskFailed(ctx, "looking for the work of lost replicas", err)
			return
		}
		var orphans []*record
		for _, row := range page.Rows {
			rec, _ := s.decode(&row)
			if rec, err := s.interruptOrphan(rec, s.driver.Now()); err == nil {
				orphans = append(orphans, &rec)
			}
		}
		s.writeInterrupted(ctx, orphans)
		if page.Next == nil {
			return
		}
		q.After = page.Next
	}
}

// writeInterrupted stores what a pass has found. The next pass finds what fails here.
func (s *Store) writeInterrupted(ctx context.Context, recs []*record) {
	for i, swap := range s.writeAll(ctx, recs...) {
		if swap.Err == nil {
			s.noteInterrupted(ctx, recs[i])
		}
	}
}

// watchers wakes duplicates that wait for a running record.
//
// Those that wake together must not queue for a mutex. When the collector shrinks the stack of a
// goroutine in such a queue, it walks the rest of the queue, which costs the square of their number.
// So one channel wakes them all, and only the last to leave takes mu.
type watchers struct {
	mu    sync.Mutex
	byID  map[driver.ID]*watched
	count atomic.Int64 // it rises only under mu
	// added gets a signal when a duplicate starts to wait.
	added chan struct{}
}

// watched is what the duplicates of one record share.
type watched struct {
	waiters atomic.Int64 // it rises only under watchers.mu
	// changed is closed, and replaced, at each change of the record.
	changed atomic.Pointer[chan struct{}]
}

// signal leaves a value in a channel that has room for one.
func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// waiter is one such duplicate.
type waiter struct {
	store  *Store
	id     driver.ID
	shared *watched
	// changed was taken from shared before the duplicate last read the record.
	changed <-chan struct{}
	limit   *time.Timer
	holds   bool
}

// watch starts to collect changes to a record, for at most limit.
func (s *Store) watch(id driver.ID, limit time.Duration) (*waiter, error) {
	shared, err := s.watchers.join(id, s.opts.MaxRunning)
	if err != nil {
		return nil, err
	}
	// Holding the store open lets the waiter read the outcome of the last work
	// that Shutdown waited for.
	w := &waiter{store: s, id: id, shared: shared, changed: *shared.changed.Load(), limit: time.NewTimer(limit), holds: s.life.Hold(false)}
	signal(s.watchers.added)
	return w, nil
}

func (ws *watchers) join(id driver.ID, most int) (*watched, error) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if count := ws.count.Load(); count >= int64(most) {
		return nil, fmt.Errorf("%w: %d duplicates are waiting; wait less, or raise MaxRunning", ErrBusy, count)
	}
	shared := ws.byID[id]
	if shared == nil {
		shared = &watched{}
		shared.changed.Store(new(make(chan struct{})))
		ws.byID[id] = shared
	}
	shared.waiters.Add(1)
	ws.count.Add(1)
	return shared, nil
}

func (ws *watchers) leave(id driver.ID, shared *watched) {
	ws.count.Add(-1)
	if shared.waiters.Add(-1) > 0 {
		return
	}
	ws.mu.Lock()
	defer ws.mu.Unlock()
	// Another may have joined meanwhile, and may even have left again.
	if ws.byID[id] == shared && shared.waiters.Load() == 0 {
		delete(ws.byID, id)
	}
}

func (ws *watchers) list() []driver.ID {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return slices.Collect(maps.Keys(ws.byID))
}

func (ws *watchers) wake(id driver.ID) {
	ws.mu.Lock()
	shared := ws.byID[id]
	ws.mu.Unlock()
	if shared != nil {
		close(*shared.changed.Swap(new(make(chan struct{}))))
	}
}

// next blocks until the record may have changed, or reports that the wait is over.
func (w *waiter) next(ctx context.Context) bool {
	select {
	case <-w.changed:
		w.changed = *w.shared.changed.Load()
		return true
	case <-w.limit.C:
	case <-ctx.Done():
	case <-w.store.life.Work.Done():
	}
	return false
}

// stop may be called on a nil waiter.
func (w *waiter) stop() {
	if w == nil {
		return
	}
	w.limit.Stop()
	w.store.watchers.leave(w.id, w.shared)
	if w.holds {
		w.store.life.Release(false)
	}
}

// watchEvery is how often one query asks after all the records that duplicates wait for. Unlike
// notifications, this costs writers nothing, sees leases lapse, and passes through any connection pooler.
const watchEvery = 20 * time.Millisecond

// watchReplicas wakes the duplicates whose work has ended on another replica.
func (s *Store) watchReplicas(ctx context.Context) {
	for {
		select {
		case <-s.watchers.added:
		case <-ctx.Done():
			return
		}
		// However many wait, asking takes a fifth of one connection's time at most.
		for took := time.Duration(0); lifecycle.Pause(ctx, min(max(watchEvery, 4*took), lifecycle.Tick)); {
			ids := s.watchers.list()
			if len(ids) == 0 {
				break
			}
			start := time.Now()
			ended, _ := s.shared.Ended(ctx, ids) // asked again at once, and each wait has its limit
			took = time.Since(start)
			for _, id := range ended {
				s.watchers.wake(id)
			}
		}
	}
}
