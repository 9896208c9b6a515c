package onceward

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/onceward/onceward/internal/storage"
)

const (
	causeLease   = "the lease ended before the claim was settled"
	causeRestart = "the process stopped while the work was running"
)

// owners knows which running records have an owner in this store, so that none
// is left running without one.
type owners struct {
	mu     sync.Mutex
	claims map[*Claim]struct{}
	// lost holds the attempts whose owner has gone and whose record may still be
	// stored as running, because the store could not write. Reads show them as
	// interrupted, and tend writes that when it can.
	lost map[storage.ID]loss
}

type loss struct {
	fence uint64
	cause string
}

func (o *owners) init() {
	o.claims, o.lost = map[*Claim]struct{}{}, map[storage.ID]loss{}
}

func (o *owners) list() []*Claim {
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Collect(maps.Keys(o.claims))
}

// lose records that an attempt's owner has gone.
func (o *owners) lose(id storage.ID, l loss) {
	o.mu.Lock()
	defer o.mu.Unlock()
	// A later attempt has a greater fence, and a late owner must not hide its loss.
	if o.lost[id].fence <= l.fence {
		o.lost[id] = l
	}
}

// isLost reports whether the running attempt of rec is one whose owner is known to have gone.
func (o *owners) isLost(rec *record) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.lost[rec.id].fence == rec.fence
}

// admit registers a claim before its reservation is written.
func (s *Store) admit(c *Claim) error {
	o := &s.owners
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.claims) >= s.opts.MaxRunning {
		return fmt.Errorf("%w: %d attempts have not ended; slow down, or raise MaxRunning", ErrBusy, len(o.claims))
	}
	if !s.life.hold(!c.leased) {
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
		s.life.letGo(!c.leased)
	}
}

// forsake dismisses a claim whose record could not be moved on from running.
func (s *Store) forsake(c *Claim, cause string) {
	s.owners.lose(c.id, loss{c.fence, cause})
	s.dismiss(c)
	s.watchers.wake(c.id)
}

// orphaned returns a running record as it stands if its owner has gone.
func (s *Store) orphaned(rec record) (record, bool) {
	if rec.state != StateRunning {
		return rec, false
	}
	if rehearsed, ok := s.rehearsed[rec.id]; ok {
		return rehearsed, true
	}
	s.owners.mu.Lock()
	l := s.owners.lost[rec.id]
	s.owners.mu.Unlock()
	now := s.backend.Now()
	switch {
	case l.fence == rec.fence:
	case rec.lapsed(now):
		l.cause = causeLease
	case rec.ownerless:
		l.cause = causeLapse
	default:
		return rec, false
	}
	return rec.interrupt(Response{}, false, l.cause, now), true
}

// load reads a record, and first ends its attempt if the owner has gone. If that
// cannot be written, the record is returned as if it had been.
func (s *Store) load(ctx context.Context, id storage.ID) (rec record, err error) {
	for range maxConflicts {
		if err = s.readInto(ctx, id, &rec); err != nil || rec.state != StateRunning {
			return rec, err
		}
		var orphaned bool
		if rec, orphaned = s.orphaned(rec); !orphaned {
			return rec, nil
		}
		err = s.write(ctx, &rec)
		if err == nil {
			s.interrupted(&rec)
		}
		if !errors.Is(err, storage.ErrConflict) {
			return rec, nil
		}
	}
	return record{id: id}, errContended
}

// interrupted reports an attempt that ended without an outcome.
func (s *Store) interrupted(rec *record) {
	if rec.state == StateUnknown {
		s.opts.Logger.Warn("onceward: outcome unknown", rec.attrs("cause", rec.failure)...)
	}
}

// tend ends leases and time limits, and writes what could not be written before.
func (s *Store) tend(ctx context.Context) {
	now := s.backend.Now()
	for _, c := range s.owners.list() {
		deadline := storage.Time(c.deadline.Load())
		switch {
		case deadline == 0 || now < deadline: // zero while it is being reserved
		case !c.leased:
			c.timeOut()
		case s.stillRunning(ctx, c):
		default:
			s.forsake(c, causeLease)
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

	if s.file != nil {
		_ = s.file.keepClock(ctx) // tried again on the next tick, and Health reports the cause
	}
}

// stillRunning is true of a claim that was extended at the last moment.
func (s *Store) stillRunning(ctx context.Context, c *Claim) bool {
	rec, err := s.load(ctx, c.id)
	return err == nil && rec.state == StateRunning && rec.fence == c.fence
}
