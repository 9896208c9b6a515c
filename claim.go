package onceward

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
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/internal/uuid"
)

// Claim is the right to run one attempt. Settle it once, with Complete, Fail,
// Release, Discard or Abandon. Settling is never cancelled by its context, and
// is durable when it returns nil; otherwise it returns [ErrClaimLost] or
// [ErrNotRecorded]. While a step is running or unknown, every way of settling leaves the
// record unknown, and all but Abandon return [ErrOutcomeUnknown].
//
// A Claim is safe for concurrent use. A nil Claim stands for work that has no
// key: its methods do nothing, and return zero values.
type Claim struct {
	store       *Store
	id          driver.ID
	kind        string
	operationID string
	attempt     int
	// leased means that the claim was taken by hand, so it ends when it is settled.
	leased bool
	// discarded is the outcome that Discard gives this attempt.
	discarded outcome
	// held ends when the replica that made the claim loses its lease.
	held context.Context
	// fence is set before deadline, which is zero until the reservation is durable.
	fence    uint64
	deadline atomic.Int64
	// traced is the context that the tracer made for the attempt, and endSpan ends that span.
	traced  context.Context
	endSpan func(State, error)
	// cancel ends the context of work under Run.
	cancel        atomic.Pointer[context.CancelCauseFunc]
	referenceOnly atomic.Bool

	// writing is held for each write of the record. A transaction holds it without mu,
	// so that its function can still read the claim.
	writing sync.Mutex

	mu sync.Mutex
	// rec is the record as this claim last saw it.
	rec record
	// settled is set by a durable settlement, and closed by any but Abandon.
	settled, closed bool
	// failure is why the last try at settling did not work.
	failure  error
	progress Progress
	// mismatch is what CheckFingerprint has refused the request with, or nil.
	mismatch error
	// archived has the steps that have left the record, and named those that this attempt has asked for.
	archived []step
	named    map[string]bool
	// unrecordedStep names a step whose end the store failed to acknowledge. The work was told that its
	// outcome is unknown, so it counts as unknown for this attempt, whatever the record says.
	unrecordedStep string
}

// Progress is how far work has taken its claim. An adapter that settles claims needs it to
// respect the point of no return.
type Progress struct {
	// NoReturn means that [Claim.MarkNoReturn] has succeeded, whether or not the request declared it.
	NoReturn bool
	// Committed is the response that [Claim.CompleteTx] committed, whole even if only its
	// reference was stored.
	Committed *Response
	// Uncommitted is why the store, and not the work, failed the last CompleteTx.
	Uncommitted error
	// RolledBack means that the work itself failed a CompleteTx.
	RolledBack bool

	// ResponseOmitted means that [Claim.OmitResponse] was called.
	ResponseOmitted bool

	// State is the record's, as the claim last saw it.
	State State
	// TookSteps means that some step, of this attempt or an earlier one, may have had its effect.
	TookSteps bool
	// UnclearStep names a step that keeps the record from any outcome but unknown, if there is one.
	UnclearStep string
	// StepCalled means that this attempt has asked for a step, and StepErr is the last error that one gave it.
	StepCalled bool
	StepErr    error
}

// claim writes an attempt that has begun, and returns the claim on it. restored is Store.restored as it
// was when the attempt was allowed.
func (s *Store) claim(ctx context.Context, begun *record, restored driver.Time) (*Claim, error) {
	if begun.ownerLock != "" {
		if err := s.checkOwnerLock(begun.ownerLock); err != nil {
			return nil, err
		}
	}
	lease, err := s.shared.Lease()
	if err != nil {
		return nil, err
	}
	if s.restored.Load() != int64(restored) {
		return nil, driver.ErrConflict // judge the request again; a later restore ends this lease
	}
	begun.startUnder = lease.ID
	c, err := s.newClaim(ctx, begun)
	if err != nil {
		return nil, err
	}
	c.held = lease.Held
	if err := s.admit(c); err != nil {
		return nil, err
	}
	c.traced, c.endSpan = s.startAttemptSpan(ctx, begun)
	if err := s.write(ctx, begun); err != nil {
		c.endSpan(0, err)
		s.dismiss(c)
		return nil, err
	}
	c.rec, c.fence = *begun, begun.fence
	c.deadline.Store(int64(begun.deadline))
	if cause := context.Cause(c.held); cause != nil {
		// If this fails too, the record is found under its lapsed lease.
		c.unreserve(ctx, cause)
		c.endSpan(0, cause)
		s.dismiss(c)
		return nil, cause
	}
	if begun.ownerLock != "" {
		// The attempt may outlast this store, so neither a shutdown nor a span waits for it.
		s.owners.watchLock(c.id, begun.ownerLock)
		c.endSpan(StateRunning, nil)
		c.endSpan = noSpan
		s.dismiss(c)
	}
	return c, nil
}

func noSpan(State, error) {}

// newClaim returns a claim on the record's attempt, without its fence or a replica's lease.
func (s *Store) newClaim(ctx context.Context, rec *record) (c *Claim, err error) {
	c = &Claim{
		store: s, id: rec.id, kind: rec.kind, operationID: rec.operationID, attempt: rec.attempt, held: context.Background(),
		leased: rec.leased || rec.ownerLock != "", traced: ctx, endSpan: noSpan,
		discarded: outcome{replaced: rec.replaced, newInput: rec.newInput},
	}
	c.archived, _, err = s.readArchiveRows(ctx, rec)
	return c, err
}

// Reclaim returns the claim on the attempt that was reserved with this [Request.OwnerLock], also
// in a store that has opened the file since. It fails with [ErrClaimLost] if that attempt has been
// settled, a later one has begun, or a final verdict has landed.
func (s *Store) Reclaim(ctx context.Context, scope, key, ownerLock string) (*Claim, error) {
	id := driver.ID{Scope: scope, Key: key}
	if err := errors.Join(checkID(id), s.checkOwnerLock(ownerLock)); err != nil {
		return nil, err
	}
	rec, err := s.load(ctx, id)
	if err != nil {
		return nil, unavailable(err)
	}
	if rec.ownerLock != ownerLock {
		return nil, ErrClaimLost
	}
	c, err := s.newClaim(ctx, &rec)
	if err != nil {
		return nil, unavailable(err)
	}
	c.rec, c.fence = rec, rec.fence
	return c, nil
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
	return uuid.Child(c.operationID, name)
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

// Store returns the store that gave the claim.
func (c *Claim) Store() *Store {
	if c == nil {
		return nil
	}
	return c.store
}

// Record returns the record as the claim last saw it. It may lack finished steps.
func (c *Claim) Record() *Record {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.store.export(&c.rec)
}

// Check reads the record, and returns [ErrClaimLost] unless the claim's attempt is still running.
func (c *Claim) Check(ctx context.Context) error {
	if c == nil {
		return nil
	}
	rec, err := c.store.load(ctx, c.id)
	if err != nil {
		return unavailable(err)
	}
	if rec.state != StateRunning || !rec.heldBy(c.fence) {
		return errAttemptEnded
	}
	return nil
}

// CheckFingerprint is for packages that keep outcomes by operation ID, such as oncesql, and so may have one
// that the store has forgotten. It compares the claim's request with the one that left it, as the store would
// have. The error matches [ErrMismatch], and is marked [Retryable]. If work under [Do] or [Store.Run] returns
// it, the claim ends as by [Claim.Discard], to free the key for the other request, and [Triage] gives [DeadLetter].
// But if it comes from a [Step], and the work has passed its point of no return, the record becomes unknown.
func (c *Claim) CheckFingerprint(earlier Fingerprint) error {
	if c == nil {
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.rec.ignoresMismatch || c.rec.fingerprint.Equal(earlier) {
		return nil
	}
	if c.mismatch == nil {
		c.mismatch = Retryable(&MismatchError{})
	}
	return c.mismatch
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

// Progress returns how far the work has come.
func (c *Claim) Progress() Progress {
	if c == nil {
		return Progress{}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.progress
	p.ResponseOmitted = c.referenceOnly.Load()
	p.State, p.TookSteps, p.UnclearStep = c.rec.state, c.rec.tookSteps(), c.unrecordedStep
	if i := slices.IndexFunc(c.rec.steps, step.unclear); i >= 0 {
		p.UnclearStep = c.rec.steps[i].name
	}
	return p
}

// OmitResponse keeps the response off the disk when the claim is settled, as for
// one that holds a secret. Only the reference is kept, and a retry gets [ErrResponseGone].
func (c *Claim) OmitResponse() {
	if c != nil {
		c.referenceOnly.Store(true)
	}
}

// Complete records that the work succeeded. A response over the store's limit
// leaves only its reference.
func (c *Claim) Complete(ctx context.Context, resp Response) error {
	return c.Settle(ctx, StateCompleted, resp, nil)
}

// CompleteAfter is [Claim.CompleteTx] for packages whose transactions are in another database. commit
// makes the effect and its response durable there. Its error is wrapped by [Retryable] or [Final] if it
// has rolled back, and comes back as it is. After any other, the claim takes no second commit.
//
// Once commit has succeeded the result is nil, even if the store then fails: see [Claim.Progress].
func (c *Claim) CompleteAfter(ctx context.Context, commit func(context.Context) (Response, error)) error {
	if c == nil {
		_, err := commit(ctx)
		return err
	}
	if err := c.beginCommit(ctx); err != nil {
		return err
	}
	resp, err := commit(ctx)
	var unrecorded error
	if err == nil {
		unrecorded = c.Complete(ctx, resp)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		c.progress.Committed, c.progress.Uncommitted = &resp, unrecorded
	case StateOf(err) == StateUnknown:
		c.progress.Uncommitted = err
	default:
		c.progress.RolledBack, c.progress.Uncommitted = true, nil
	}
	return err
}

// beginCommit puts the commit in doubt, where it stays if it panics or outlasts the work.
func (c *Claim) beginCommit(ctx context.Context) error {
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	if c.progress.Uncommitted != nil {
		return c.progress.Uncommitted
	}
	c.progress.Uncommitted = errCommitNotOver
	return nil
}

var errCommitNotOver = fmt.Errorf("%w: a transaction has begun, and has not been seen to end", ErrOutcomeUnknown)

// Fail records that the work failed for good. Every retry gets a [*FailedError]
// with resp and the text of cause, either of which may be zero.
func (c *Claim) Fail(ctx context.Context, resp Response, cause error) error {
	return c.Settle(ctx, StateFailed, resp, cause)
}

// Release records that the work did nothing, or is otherwise safe to run again.
// The same request then runs as the next attempt. The cause may be nil. After a note, a mark
// or a step the record is unfinished, and does not expire.
func (c *Claim) Release(ctx context.Context, cause error) error {
	return c.Settle(ctx, StateRetryable, Response{}, cause)
}

// Discard deletes the record of work that did nothing, so that a corrected request
// may use the key. Only a first attempt that was never unknown, has taken no step and has replaced
// no record can do so. Any other record is released, and keeps its operation ID and notes. It loses
// an Input that this attempt brought, unless there is progress to resume.
func (c *Claim) Discard(ctx context.Context) error {
	if c == nil {
		return nil
	}
	return c.settle(ctx, c.discarded)
}

// Abandon records that the work has stopped and nobody knows whether it had its
// effect. The record becomes unknown and keeps resp, which may be zero; or it
// becomes retryable, if a declared point of no return was not reached. An owner
// that finds out later may still settle it.
func (c *Claim) Abandon(ctx context.Context, resp Response, cause error) error {
	return c.Settle(ctx, StateUnknown, resp, cause)
}

// Settle is Complete, Fail, Release or Abandon, chosen by the state that it leads to. It is
// for adapters, which map their protocol's results to states.
func (c *Claim) Settle(ctx context.Context, state State, resp Response, cause error) error {
	o := outcome{state: state, response: resp}
	switch state {
	case StateCompleted:
	case StateFailed:
		o.cause = describe(cause, "no cause was given")
	case StateRetryable:
		o.cause = describe(cause, "released")
	case StateUnknown:
		o.cause = describe(cause, "abandoned")
		o.response = resp.clone() // the claim goes on, and its next write stores the response again
	default:
		return invalid("an attempt cannot end as %v", state)
	}
	return c.settle(ctx, o)
}

func (c *Claim) settle(ctx context.Context, o outcome) error {
	if c == nil {
		return nil
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	ctx = context.WithoutCancel(ctx)
	var from record
	err := c.update(ctx, c.settling(o, &from))
	if errors.Is(err, errStepUnclear) {
		// The step may have had its verdict since this claim last saw the record.
		if stored, readErr := c.store.read(ctx, c.id); readErr == nil && stored.heldBy(c.fence) && stored.revision != c.rec.revision {
			c.rec = stored
			err = c.update(ctx, c.settling(o, &from))
		}
	}
	overruled := errors.Is(err, errStepUnclear)
	if overruled {
		o = outcome{state: StateUnknown, cause: "the work ended while the outcome of a step was not known"}
		err = c.update(ctx, c.settling(o, &from))
	}
	if errors.Is(err, driver.ErrFull) {
		// An outcome with only its reference is better than none.
		o.referenceOnly = true
		err = c.update(ctx, c.settling(o, &from))
		if err == nil && c.rec.responseDropped && !c.referenceOnly.Swap(true) {
			c.store.opts.Logger.Warn("onceward: the disk has no room for a response, so only its reference is kept", c.store.attrs(&c.rec)...)
		}
	}
	if err := c.conclude(ctx, &from, o.state != StateUnknown, err); err != nil || !overruled {
		return err
	}
	c.failure = errStepUnclear
	return c.failure
}

// settling returns the transition to an outcome. The transition saves the record that it starts from in *from.
func (c *Claim) settling(o outcome, from *record) transition {
	o.referenceOnly = o.referenceOnly || c.referenceOnly.Load() || !o.response.fits(c.store.opts.MaxResponseBytes)
	return func(rec record, now driver.Time) (record, error) {
		*from = rec
		if c.unrecordedStep != "" && o.state != StateUnknown {
			return rec, errStepUnclear
		}
		rec.archived = c.archived // a final record lists all its steps
		return rec.settle(c.fence, o, now)
	}
}

// lock readies a write of the record, and takes c.writing and c.mu unless it fails.
func (c *Claim) lock(ctx context.Context) error {
	if err := c.store.outsideTx(ctx); err != nil {
		return err
	}
	c.writing.Lock()
	c.mu.Lock()
	if c.closed {
		c.unlock()
		return errSettled
	}
	return nil
}

func (c *Claim) unlock() {
	c.mu.Unlock()
	c.writing.Unlock()
}

var errSettled = fmt.Errorf("%w: it is already settled", ErrClaimLost)

// update applies a transition to the claim's record. The caller holds c.mu.
func (c *Claim) update(ctx context.Context, change transition) error {
	s := c.store
	rec, err := s.update(ctx, s.readAfter(ctx, c.rec), change, s.writer(ctx))
	if err == nil {
		c.rec = rec
	}
	return err
}

// conclude updates the claim after a try at settling that ended with err. from is the record
// before the try, and closes is false if the claim may settle again. The caller holds c.mu.
func (c *Claim) conclude(ctx context.Context, from *record, closes bool, err error) error {
	s := c.store
	switch {
	case err == nil:
		c.settled, c.closed, c.failure = true, closes, nil
		if c.rec.state == StateUnknown {
			s.noteInterrupted(ctx, &c.rec)
		} else {
			s.notify(ctx, EventSettled, &c.rec, nil)
		}
		if from.state == StateRetryable && !from.beforeNoReturn && c.rec.state == StateCompleted {
			s.noteDiscrepancy(ctx, &c.rec, "the work completed after a verdict that it had not happened")
		}
	case errors.Is(err, ErrClaimLost):
		c.closed, c.failure = true, err
		s.noteDiscrepancy(ctx, &c.rec, "an owner that had been replaced tried to settle")
	default:
		s.notify(ctx, EventUnrecorded, &c.rec, err)
		s.opts.Logger.Error("onceward: an outcome could not be recorded", s.attrs(&c.rec, "error", err.Error())...)
		c.failure = fmt.Errorf("%w: %w", ErrNotRecorded, err)
		if c.leased {
			s.markOwnerless(c, redact.Clip(c.failure.Error()))
		}
	}
	if c.leased {
		c.endSpan(c.rec.state, c.failure)
		s.dismiss(c)
	}
	return c.failure
}

// amend is update for a claim that goes on.
func (c *Claim) amend(ctx context.Context, change transition) error {
	if c == nil {
		return nil
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	return c.amendLocked(ctx, change)
}

func (c *Claim) amendLocked(ctx context.Context, change transition) error {
	if err := c.update(ctx, change); err != nil {
		return refusal(err)
	}
	if c.rec.state == StateRunning {
		c.deadline.Store(int64(c.rec.deadline))
	}
	return nil
}

// refusal returns the error for a write that a claim could not make. What is not the answer
// of a transition is the store's failure.
func refusal(err error) error {
	if errors.Is(err, ErrClaimLost) || errors.Is(err, ErrInvalid) || errors.Is(err, errStepUnclear) {
		return err
	}
	return unavailable(err)
}

// Note durably sets a small value on the record, such as a provider's charge ID or
// the last finished step, for the next attempt, the reconciler and the CLI. Like
// settling, it is not cancelled by its context: it may be the only trace of an effect.
func (c *Claim) Note(ctx context.Context, name, value string) error {
	return c.amend(context.WithoutCancel(ctx), func(rec record, _ driver.Time) (record, error) {
		return rec.note(c.fence, name, value)
	})
}

// MarkNoReturn durably records that the work is about to have its effect. Work
// that declared Request.MarksNoReturn must call it first, and stop if it fails.
func (c *Claim) MarkNoReturn(ctx context.Context) error {
	err := c.amend(ctx, func(rec record, now driver.Time) (record, error) {
		if c.ownershipEnded(&rec, now) {
			return rec, errAttemptEnded
		}
		return rec.passNoReturn(c.fence)
	})
	if err == nil && c != nil {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.progress.NoReturn = true
	}
	return err
}

// Extend makes the lease of a claim taken by hand end d from now. It fails with
// [ErrClaimLost] once the lease has ended, though the claim may still be settled.
func (c *Claim) Extend(ctx context.Context, d time.Duration) error {
	return c.amend(ctx, func(rec record, now driver.Time) (record, error) {
		switch {
		case !c.leased:
			return rec, invalid("work under Do or Run has no lease to extend; give it a longer Request.Timeout")
		case d <= 0:
			return rec, invalid("a lease cannot be extended by %v; give a positive duration", d)
		case c.ownershipEnded(&rec, now):
			return rec, errAttemptEnded
		}
		return rec.extend(c.fence, d, now)
	})
}

// ownershipEnded reports whether the attempt is over, though its record may not say so yet.
func (c *Claim) ownershipEnded(rec *record, now driver.Time) bool {
	return c.held.Err() != nil || c.store.orphanCause(rec, now) != ""
}

// timeOut ends the context of work that has passed its time limit in store time.
func (c *Claim) timeOut() {
	if cancel := c.cancel.Load(); cancel != nil {
		(*cancel)(context.DeadlineExceeded)
	}
}
