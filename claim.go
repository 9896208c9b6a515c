package onceward

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

// Claim is the right to run one attempt. Settle it once, with Complete, Fail,
// Release, Discard or Abandon. Settling is never cancelled by its context, and
// is durable when it returns nil; otherwise it returns [ErrClaimLost] or
// [ErrNotRecorded].
//
// A Claim is safe for concurrent use. A nil Claim stands for work that has no
// key: its methods do nothing, and return zero values.
type Claim struct {
	store       *Store
	id          storage.ID
	operationID string
	attempt     int
	leased      bool
	// held ends when the replica that made the claim loses its lease.
	held context.Context
	// fence is set before deadline, which is zero until the reservation is durable.
	fence    uint64
	deadline atomic.Int64
	// cancel ends the context of work under Run.
	cancel        atomic.Pointer[context.CancelCauseFunc]
	referenceOnly atomic.Bool

	// turn is held for each write of the record. A transaction holds it without mu,
	// so that its function can still read the claim.
	turn sync.Mutex

	mu sync.Mutex
	// rec is the record as this claim last saw it.
	rec record
	// settled is set by a durable settlement, and closed by any but Abandon.
	settled, closed bool
	// failure is why the last try at settling did not work.
	failure error
	// noReturn is set by MarkNoReturn, whether or not the request declared it.
	noReturn bool
	// committed is the whole response of a CompleteTx that succeeded, and uncommitted
	// is why the store failed the last one. rolledBack means that the work failed one.
	committed   *Response
	uncommitted error
	rolledBack  bool
}

// OperationID is the same for every attempt. Pass it downstream as an idempotency
// key or a unique column, and a reconciler can look the effect up by it.
func (c *Claim) OperationID() string {
	if c == nil {
		return ""
	}
	return c.operationID
}

// ChildID derives an ID from the operation's, for work that makes several calls
// downstream: one name for each. A provider replays its own refusal under the same
// ID, so a new name is right after a definite refusal, and never after an unclear one.
func (c *Claim) ChildID(name string) string {
	if c == nil {
		return ""
	}
	return childID(c.operationID, name)
}

// Attempt counts the times that the work was started, this one included.
func (c *Claim) Attempt() int {
	if c == nil {
		return 0
	}
	return c.attempt
}

// Notes returns a copy of the record's notes, those of earlier attempts included.
func (c *Claim) Notes() map[string]string {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return maps.Clone(c.rec.notes)
}

// Settled reports whether the claim has been settled.
func (c *Claim) Settled() bool {
	if c == nil {
		return false
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.settled
}

// OmitResponse keeps the response off the disk when the claim is settled, as for
// one that holds a secret. Only the reference is kept, and a retry gets [ErrResponseGone].
func (c *Claim) OmitResponse() {
	if c != nil {
		c.referenceOnly.Store(true)
	}
}

func (c *Claim) omits(resp Response) bool {
	return c.referenceOnly.Load() || !resp.fits(c.store.opts.MaxResponseBytes)
}

// Complete records that the work succeeded. A response over the store's limit
// leaves only its reference.
func (c *Claim) Complete(ctx context.Context, resp Response) error {
	return c.settle(ctx, true, func(rec record, now storage.Time) record {
		return rec.complete(resp, c.omits(resp), now)
	})
}

// Fail records that the work failed for good. Every retry gets a [*FailedError]
// with resp and the text of cause, either of which may be zero.
func (c *Claim) Fail(ctx context.Context, resp Response, cause error) error {
	return c.settle(ctx, true, func(rec record, now storage.Time) record {
		return rec.fail(resp, c.omits(resp), describe(cause, "no cause was given"), now)
	})
}

// Release records that the work did nothing, or is otherwise safe to run again.
// The same request then runs as the next attempt. The cause may be nil.
func (c *Claim) Release(ctx context.Context, cause error) error {
	return c.settle(ctx, true, func(rec record, now storage.Time) record {
		return rec.release(describe(cause, "released"), now)
	})
}

// Discard deletes the record of work that did nothing, so that a corrected request
// may use the key. Only a first attempt that was never unknown can do so. Any other
// record is released, and keeps its operation ID and notes.
func (c *Claim) Discard(ctx context.Context) error {
	return c.settle(ctx, true, record.discard)
}

// Abandon records that the work has stopped and nobody knows whether it had its
// effect. The record becomes unknown and keeps resp, which may be zero; or it
// becomes retryable, if a declared point of no return was not reached. An owner
// that finds out later may still settle it.
func (c *Claim) Abandon(ctx context.Context, resp Response, cause error) error {
	resp = resp.clone() // the claim goes on, and its next write stores the response again
	return c.settle(ctx, false, func(rec record, now storage.Time) record {
		return rec.interrupt(resp, c.omits(resp), describe(cause, "abandoned"), now)
	})
}

func (c *Claim) settle(ctx context.Context, closes bool, to func(record, storage.Time) record) error {
	if c == nil {
		return nil
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	var from record
	write := func() error {
		return c.change(context.WithoutCancel(ctx), func(rec record, now storage.Time) (record, error) {
			from = rec
			return to(rec, now), nil
		})
	}
	err := write()
	if lacksRoom(err) {
		err = c.withoutResponse(write)
	}
	return c.conclude(&from, closes, err)
}

// withoutResponse settles again after the disk had no room: an outcome with only its
// reference is better than none. The caller holds c.mu.
func (c *Claim) withoutResponse(write func() error) error {
	omitted := c.referenceOnly.Swap(true)
	if err := write(); err != nil {
		c.referenceOnly.Store(omitted)
		return err
	}
	if c.rec.gone && !omitted {
		c.store.opts.Logger.Warn("onceward: the disk has no room for a response, so only its reference is kept", c.rec.attrs()...)
	}
	return nil
}

// lock readies a write of the record, and takes c.turn and c.mu unless it fails.
func (c *Claim) lock(ctx context.Context) error {
	if err := c.store.file.outsideTx(ctx); err != nil {
		return err
	}
	c.turn.Lock()
	if c.mu.Lock(); c.closed {
		c.unlock()
		return errSettled
	}
	return nil
}

func (c *Claim) unlock() {
	c.mu.Unlock()
	c.turn.Unlock()
}

var errSettled = fmt.Errorf("%w: it is already settled", ErrClaimLost)

// conclude follows a try at settling a record that stood as from. The caller holds c.mu.
func (c *Claim) conclude(from *record, closes bool, err error) error {
	s := c.store
	switch {
	case err == nil:
		c.settled, c.closed, c.failure = true, closes, nil
		s.interrupted(&c.rec)
		if from.state == StateRetryable && !from.unmarked && c.rec.state == StateCompleted {
			s.discrepancy(&c.rec, "the work completed after a verdict that it had not happened")
		}
	case errors.Is(err, ErrClaimLost):
		c.closed, c.failure = true, err
		s.discrepancy(&c.rec, "an owner that had been replaced tried to settle")
	default:
		s.meter.unrecorded.Add(1)
		s.opts.Logger.Error("onceward: an outcome could not be recorded", c.rec.attrs("error", err.Error())...)
		c.failure = fmt.Errorf("%w: %w", ErrNotRecorded, err)
		if c.leased {
			s.forsake(c, clip(c.failure.Error()))
		}
	}
	if c.leased {
		s.dismiss(c)
	}
	return c.failure
}

// change writes what edit makes of the record, provided that the claim still holds
// it. The fence is checked on the revision that the write replaces. The caller
// holds c.mu.
func (c *Claim) change(ctx context.Context, edit func(record, storage.Time) (record, error)) error {
	s := c.store
	rec := c.rec
	for range maxConflicts {
		now := s.backend.Now()
		if rec = rec.at(now); !rec.heldBy(c.fence) {
			return ErrClaimLost
		}
		next, err := edit(rec, now)
		if err != nil {
			return err
		}
		if err = s.write(ctx, &next); err == nil {
			c.rec = next
			return nil
		} else if !errors.Is(err, storage.ErrConflict) {
			return err
		}
		if rec, err = s.read(ctx, c.id); err != nil {
			return err
		}
	}
	return errContended
}

// amend is change for a claim that goes on.
func (c *Claim) amend(ctx context.Context, edit func(record, storage.Time) (record, error)) error {
	if c == nil {
		return nil
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	err := c.change(ctx, edit)
	switch {
	case err == nil:
		if c.rec.state == StateRunning {
			c.deadline.Store(int64(c.rec.deadline))
		}
	case !errors.Is(err, ErrClaimLost) && !errors.Is(err, ErrInvalid):
		return unavailable(err)
	}
	return err
}

// Note durably sets a small value on the record, such as a provider's charge ID or
// the last finished step, for the next attempt, the reconciler and the CLI. Like
// settling, it is not cancelled by its context: it may be the only trace of an effect.
func (c *Claim) Note(ctx context.Context, name, value string) error {
	return c.amend(context.WithoutCancel(ctx), func(rec record, _ storage.Time) (record, error) {
		rec = rec.withNote(name, value)
		return rec, checkNotes(rec.notes)
	})
}

// MarkNoReturn durably records that the work is about to have its effect. Work
// that declared Request.MarksNoReturn must call it first, and stop if it fails.
func (c *Claim) MarkNoReturn(ctx context.Context) error {
	err := c.amend(ctx, func(rec record, _ storage.Time) (record, error) {
		return rec.marked(), c.checkRunning(rec)
	})
	if err == nil && c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.noReturn = true
	}
	return err
}

// Extend makes the lease of a claim taken by hand end d from now. It fails with
// [ErrClaimLost] once the lease has ended, though the claim may still be settled.
func (c *Claim) Extend(ctx context.Context, d time.Duration) error {
	return c.amend(ctx, func(rec record, now storage.Time) (record, error) {
		switch {
		case !c.leased:
			return rec, invalid("work under Do or Run has no lease to extend; give it a longer Request.Timeout")
		case d <= 0:
			return rec, invalid("a lease cannot be extended by %v; give a positive duration", d)
		}
		return rec.extended(d, now), c.checkRunning(rec)
	})
}

func (c *Claim) checkRunning(rec record) error {
	if _, orphaned := c.store.orphaned(rec); orphaned || rec.state != StateRunning || c.held.Err() != nil {
		return fmt.Errorf("%w: its attempt has ended", ErrClaimLost)
	}
	return nil
}

// timeOut ends the context of work that has passed its time limit in store time.
func (c *Claim) timeOut() {
	if cancel := c.cancel.Load(); cancel != nil {
		(*cancel)(context.DeadlineExceeded)
	}
}
