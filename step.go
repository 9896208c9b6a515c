package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/uuid"
	"github.com/onceward/onceward/internal/value"
)

// A StepOption changes how a [Step] is treated.
type StepOption interface{ apply(*step) }

// Repeatable declares a step safe to repeat, as when the system that it calls knows a repeat by the
// step's ID. If it is cut short or its error is unclear, the next attempt runs it without a verdict.
const Repeatable repeatable = true

type repeatable bool

func (r repeatable) apply(s *step) { s.repeatable = bool(r) }

// ReconciledBy is the [StepOption] that is to a step what Request.Reconciler is to an attempt.
type ReconciledBy string

func (r ReconciledBy) apply(s *step) { s.reconciler = string(r) }

// Step runs one effect of an operation at most once, and returns its value: to this attempt, and
// from the store to every later one. The request must have InSteps set. Steps are matched by name,
// which may be used once in an attempt, and may run concurrently. stepID is the same on every
// attempt: pass it downstream, and the step's reconciler can look the effect up by it.
//
// The work's error decides the step:
//
//   - nil: completed. The value is stored as [Do] stores one.
//   - wrapped by [Retryable]: the next attempt runs the step again. The mark is for this step
//     alone: a step around it that passes the error on unmarked is unknown.
//   - wrapped by [Final]: this attempt and every later one get an error that holds the same
//     [*FailedError], and can compensate. Work that returns it fails the operation for good.
//   - any other error, a panic or runtime.Goexit: unknown, and an error that matches both
//     [ErrOutcomeUnknown] and the work's own. No other step then starts, and the record becomes
//     unknown whatever the work returns, until the step has a verdict.
//
// With a nil Claim, the work runs with a new ID and nothing is stored.
func Step[T any](ctx context.Context, c *Claim, name string, work func(ctx context.Context, stepID string) (T, error), opts ...StepOption) (v T, err error) {
	if c == nil {
		v, err = work(ctx, uuid.New().String())
		if stateOf(err, context.Cause(ctx)) == StateFailed {
			err = failedStep(name, describe(err, ""))
		}
		return v, err
	}
	begun := step{name: name, shape: value.Shape[T]()}
	for _, opt := range opts {
		opt.apply(&begun)
	}
	if err := checkSize("ReconciledBy", begun.reconciler, maxNameBytes); err != nil {
		return v, err
	}
	return stepOnce(ctx, c, name, func(ctx context.Context) (v T, err error) {
		if err := c.amendSteps(ctx, c.starting(begun)); err != nil {
			return v, err
		}
		if err := ctx.Err(); err != nil { // work that began with a dead context could only end as unknown
			return v, errors.Join(err, c.endStep(ctx, name, outcome{state: StateRetryable, cause: describe(err, "")}))
		}
		returned := false
		defer func() {
			if !returned {
				_ = c.endStep(ctx, name, outcome{state: StateUnknown, cause: "the step panicked or called runtime.Goexit"})
			}
		}()
		first, workErr := work(ctx, c.ChildID(name))
		returned = true

		o := outcome{state: StateCompleted}
		if workErr != nil {
			o = outcome{state: stateAround(workErr, context.Cause(ctx)), cause: describe(workErr, "")}
		} else if o.response.Body, v, err = encodeResult(c.store.opts.Logger, first); err != nil {
			c.logLostValue(name, err)
		}
		switch err := c.endStep(ctx, name, o); {
		case err != nil:
			return *new(T), fmt.Errorf("%w: step %q ran, and its outcome is not recorded: %w", ErrOutcomeUnknown, name, errors.Join(err, workErr))
		case o.state == StateFailed:
			return v, failedStep(name, o.cause)
		case o.state == StateUnknown && !begun.repeatable:
			return v, fmt.Errorf("%w: step %q: %w", ErrOutcomeUnknown, name, workErr)
		}
		return v, workErr
	})
}

// StepTx is [Step] for a step whose whole effect is in the store's file. The work's writes and
// the finished step are one commit, so the step is never unknown. See [Tx] for what the work may
// do; its OperationID is the step's ID. Any error or panic rolls the writes back, and the next
// attempt runs the step again; an error wrapped by [Final] fails it for good.
func StepTx[T any](ctx context.Context, c *Claim, name string, work func(context.Context, *Tx) (T, error)) (v T, err error) {
	if c == nil {
		return v, errNoClaim
	}
	if err := c.store.checkTx(ctx); err != nil {
		return v, err
	}
	return stepOnce(ctx, c, name, func(ctx context.Context) (v T, err error) {
		var decoded T
		workErr, err := c.commitStep(ctx, name, encoding(c.store, work, &decoded))
		switch {
		case workErr != nil:
			return v, c.rolledBackStep(ctx, name, workErr)
		case err != nil:
			return v, err
		}
		return decoded, nil
	})
}

// StepIn is [StepTx] for a transaction that belongs to the application, for packages that provide
// a driver. work is given the claim's driver, and returns the transaction that holds its writes.
// StepIn commits that with the step. After an error, the caller rolls it back.
func StepIn[T any](ctx context.Context, c *Claim, name string, work func(ctx context.Context, d driver.Driver, stepID string) (T, driver.Transaction, error)) (v T, err error) {
	if c == nil {
		return v, errNoClaim
	}
	return stepOnce(ctx, c, name, func(ctx context.Context) (v T, err error) {
		first, tx, err := work(ctx, c.store.driver, c.ChildID(name))
		if err != nil {
			return v, c.rolledBackStep(ctx, name, err)
		}
		body, decoded, err := encodeResult(c.store.opts.Logger, first)
		if err != nil {
			return v, fmt.Errorf("%w: the step's value cannot be stored, so its writes are rolled back: %w", ErrInvalid, err)
		}
		if err := c.lock(ctx); err != nil {
			return v, err
		}
		defer c.unlock()
		completed := outcome{state: StateCompleted, response: Response{Body: body}}
		switch err := c.updateIn(context.WithoutCancel(ctx), tx, c.takingAtOnce(name, completed)); {
		case errors.Is(err, driver.ErrInDoubt):
			c.unrecordedStep = name
			return v, fmt.Errorf("%w: step %q may have committed, and the next attempt finds out: %w", ErrOutcomeUnknown, name, err)
		case err != nil:
			return v, refusal(err)
		}
		return decoded, nil
	})
}

var errNoClaim = invalid("a step cannot commit with data unless its work has a key; require one")

// stepOnce answers from the step's record if an earlier attempt finished it, and otherwise calls run.
func stepOnce[T any](ctx context.Context, c *Claim, name string, run func(context.Context) (T, error)) (v T, err error) {
	if err := c.store.outsideTx(ctx); err != nil {
		return v, err
	}
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.progress.StepCalled, c.progress.StepErr = true, cmp.Or(err, c.progress.StepErr)
	}()
	if err := checkResult[T](); err != nil {
		return v, err
	}
	earlier, rec, err := c.nameStep(ctx, name)
	switch {
	case err != nil:
		return v, err
	case earlier.state == StateFailed:
		return v, failedStep(name, earlier.failure)
	case earlier.state == StateCompleted:
		if v, err = replay[T](Response{Body: earlier.value}); err != nil {
			err = fmt.Errorf("step %q: %w", name, err)
		}
		return v, err
	}

	ctx, endSpan := c.store.startSpan(ctx, SpanStep, &rec, name)
	err = errAborted
	defer func() {
		c.mu.Lock()
		ended := c.step(name)
		c.mu.Unlock()
		endSpan(ended.state, err)
	}()
	v, err = run(ctx)
	if stateOf(err, context.Cause(ctx)) == StateRetryable {
		err = &classified{state: StateRetryable, byStep: true, error: err}
	}
	return v, err
}

// nameStep takes a name for this attempt, and returns that step and the record as they are. It
// refuses a step that is not finished and could not start, so that its work is never called.
func (c *Claim) nameStep(ctx context.Context, name string) (step, record, error) {
	if name == "" || name == "*" {
		return step{}, record{}, invalid("a step cannot be named %q; name it for its effect, such as \"charge\"", name)
	}
	if err := checkSize("a step's name", name, maxNameBytes); err != nil {
		return step{}, record{}, err
	}
	if err := c.lock(ctx); err != nil {
		return step{}, record{}, err
	}
	defer c.unlock()
	if c.named[name] {
		return step{}, record{}, invalid("the step %q was used already in this attempt; give each its own name, such as with the item's ID", name)
	}
	earlier := c.step(name)
	if !earlier.finished() {
		if _, err := c.starting(earlier)(c.rec, c.store.driver.Now()); err != nil {
			return step{}, record{}, err
		}
		c.archiveIfLarge(ctx)
	}
	if c.named == nil {
		c.named = map[string]bool{}
	}
	c.named[name] = true
	return earlier, c.rec, nil
}

// step returns the step with a name, in the record or its archive. The caller holds c.mu.
func (c *Claim) step(name string) step {
	if i := slices.IndexFunc(c.archived, func(s step) bool { return s.name == name }); i >= 0 {
		return c.archived[i]
	}
	found, _ := c.rec.step(name)
	return found
}

// starting returns the transition that starts a step, unless the claim's ownership has ended.
func (c *Claim) starting(begun step) transition {
	return func(rec record, now driver.Time) (record, error) {
		if c.ownershipEnded(&rec, now) {
			return rec, errAttemptEnded
		}
		if c.unrecordedStep != "" {
			return rec, errStepUnclear
		}
		return rec.startStep(c.fence, begun, now)
	}
}

// ending returns the transition that ends a step. A value that does not fit is left out.
func (c *Claim) ending(name string, o outcome) transition {
	return func(rec record, now driver.Time) (record, error) {
		if limit := c.store.opts.MaxResponseBytes; rec.valueBytes()+len(o.response.Body) > limit && len(o.response.Body) > 0 {
			o.response = Response{}
			c.logLostValue(name, fmt.Errorf("the values of its operation's steps would be over the limit of %d bytes; raise MaxResponseBytes", limit))
		}
		return rec.endStep(c.fence, name, o, now)
	}
}

// takingAtOnce returns the transition of a step whose start is never stored by itself.
func (c *Claim) takingAtOnce(name string, o outcome) transition {
	return func(rec record, now driver.Time) (record, error) {
		started, err := c.starting(step{name: name})(rec, now)
		if err != nil {
			return rec, err
		}
		return c.ending(name, o)(started, now)
	}
}

// amendSteps writes a change of a step. Like settling, it is not cancelled by its context.
func (c *Claim) amendSteps(ctx context.Context, change transition) error {
	ctx = context.WithoutCancel(ctx)
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	c.archiveIfLarge(ctx)
	return c.amendLocked(ctx, change)
}

// endStep records the outcome of a step whose work has run.
func (c *Claim) endStep(ctx context.Context, name string, o outcome) error {
	var from record
	end := c.ending(name, o)
	err := c.amendSteps(ctx, func(rec record, now driver.Time) (record, error) {
		from = rec
		return end(rec, now)
	})
	if err != nil && !errors.Is(err, ErrClaimLost) && c.lock(context.WithoutCancel(ctx)) == nil {
		c.unrecordedStep = name
		c.unlock()
	}
	was, _ := from.step(name)
	switch {
	case o.state != StateCompleted:
	case errors.Is(err, ErrClaimLost) && was.state != StateCompleted:
		c.store.noteDiscrepancy(ctx, &record{id: c.id, kind: c.kind, operationID: c.operationID}, fmt.Sprintf("the step %q completed after its attempt was over", name))
	case err == nil && was.state == StateRetryable && !was.repeatable:
		c.store.noteDiscrepancy(ctx, &from, fmt.Sprintf("the step %q completed after a verdict that it had not happened", name))
	}
	return err
}

// commitStep runs work in a transaction of the file, and commits the step with it. workErr is
// set if the work itself rolled that back.
func (c *Claim) commitStep(ctx context.Context, name string, work func(context.Context, *Tx) (Response, error)) (workErr, err error) {
	s := c.store
	defer s.life.Visit()()
	if err := c.lock(ctx); err != nil {
		return nil, err
	}
	defer c.writing.Unlock()
	run := txRun{tx: Tx{store: s, operationID: c.ChildID(name), trace: c.rec.trace}}
	c.mu.Unlock() // so that work can read the claim

	done, err := run.complete(ctx, c.id, func(file *filestore.Tx, stored record) (record, error) {
		started, err := c.starting(step{name: name})(stored, s.driver.Now())
		if err != nil {
			return stored, err // before work runs
		}
		resp, err := run.respond(ctx, file, work)
		if err != nil {
			return stored, err
		}
		return c.ending(name, outcome{state: StateCompleted, response: resp})(started, s.driver.Now())
	})
	if err != nil {
		return run.err, refusal(err)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rec = done
	return nil, nil
}

// rolledBackStep returns the error of a step whose work has left no trace, and stores it if it is final.
func (c *Claim) rolledBackStep(ctx context.Context, name string, workErr error) error {
	if stateOf(workErr, context.Cause(ctx)) != StateFailed {
		return workErr
	}
	failed := outcome{state: StateFailed, cause: describe(workErr, "")}
	if err := c.amendSteps(ctx, c.takingAtOnce(name, failed)); err != nil {
		return err
	}
	return failedStep(name, failed.cause)
}

func (c *Claim) logLostValue(name string, err error) {
	c.store.opts.Logger.Error("onceward: a step's value cannot be stored, so later attempts will not get it",
		"scope", c.id.Scope, "key", c.id.Key, "kind", c.kind, "step", c.store.loggable(name), "error", c.store.loggable(err.Error()))
}

// stepFailure is the error of a step that has failed for good.
type stepFailure struct {
	name   string
	failed *FailedError
}

func failedStep(name, message string) error {
	return Final(&stepFailure{name, &FailedError{Message: message}})
}

func (e *stepFailure) Error() string { return fmt.Sprintf("step %q: %s", e.name, e.failed.Message) }

func (e *stepFailure) Unwrap() error { return e.failed }

// Each step rewrites its record, so a record that held all its steps would cost their square.
// Finished steps and the input stay the same, and once they are large they move to an archive:
// a list of rows in a scope of the store's own, of which the record names the newest.
//
// A row is durable before a record names it, and has a random key, so no writer can replace
// another's. It is deleted once its operation is final or gone. If one is missing before
// that, the operation is damaged and does not resume.

const (
	archiveScope = "\x00onceward/archive"
	// archiveBytes is how much that could be archived a record may hold.
	archiveBytes = 8 << 10
	// stepBytes is roughly what a step takes, apart from its name, value and error.
	stepBytes = 32
	// archiveSweepEvery is how often the sweep looks for rows that a crash has left.
	archiveSweepEvery = time.Hour
)

// archives says when the sweep next looks at the archives.
type archives struct {
	// stale is set when an operation that has an archive ends.
	stale atomic.Bool
	// These belong to the holder of Store.sweeping.
	next    driver.Time
	restsTo time.Time
}

// archiveIfLarge moves what it can out of a large record. If that fails, the record stays as it
// is and its writes cost more. The caller has locked the claim.
func (c *Claim) archiveIfLarge(ctx context.Context) {
	size := len(c.rec.input)
	for _, s := range c.rec.steps {
		if s.finished() {
			size += stepBytes + len(s.name) + len(s.value) + len(s.failure)
		}
	}
	if size <= archiveBytes {
		return
	}
	row := c.rec.archiving(uuid.New().String(), c.store.driver.Now())
	if c.store.write(ctx, &row) != nil {
		return
	}
	// The record may come to name the row even if this write reports an error.
	for _, s := range row.steps {
		if !slices.ContainsFunc(c.archived, func(other step) bool { return other.name == s.name }) {
			c.archived = append(c.archived, s)
		}
	}
	_ = c.update(ctx, func(rec record, _ driver.Time) (record, error) { return rec.archivedTo(c.fence, &row) })
}

// loadWhole is load with the record's archive read.
func (s *Store) loadWhole(ctx context.Context, id driver.ID) (record, error) {
	rec, err := s.load(ctx, id)
	if err != nil {
		return rec, err
	}
	return s.readArchive(ctx, rec)
}

// readArchive returns the record with its archive read. If the operation has ended meanwhile, and
// taken its archive with it, that is the record as it is now.
func (s *Store) readArchive(ctx context.Context, rec record) (record, error) {
	for range maxConflicts {
		var err error
		if rec.archived, rec.archivedInput, err = s.readArchiveRows(ctx, &rec); !errors.Is(err, driver.ErrConflict) {
			return rec, err
		}
		if rec, err = s.load(ctx, rec.id); err != nil {
			return rec, err
		}
	}
	return rec, errContended
}

// readArchiveRows returns what a record's archive holds. If a row is gone because the record
// has changed, the error is driver.ErrConflict.
func (s *Store) readArchiveRows(ctx context.Context, rec *record) (steps []step, input []byte, err error) {
	key := rec.archive.last
	for range rec.archive.rows {
		row, err := s.read(ctx, driver.ID{Scope: archiveScope, Key: key})
		if err != nil {
			return nil, nil, err
		}
		if row.absent() {
			return nil, nil, s.explainMissingArchive(ctx, rec)
		}
		if len(input) == 0 { // the newest counts
			input = row.input
		}
		slices.Reverse(row.steps)
		steps, key = append(steps, row.steps...), row.archive.last
	}
	slices.Reverse(steps)
	return steps, input, nil
}

func (s *Store) explainMissingArchive(ctx context.Context, rec *record) error {
	stored, err := s.read(ctx, rec.id)
	if err != nil {
		return err
	}
	if stored.revision != rec.revision {
		return driver.ErrConflict
	}
	err = driver.Damaged(rec.id, "some of its steps are lost, so it cannot resume; finish it by hand, and resolve it as completed or failed")
	s.reportDamage(err)
	return err
}

// sweepArchives is dropStaleArchives when there is reason to. It takes a twentieth of the time at most.
func (s *Store) sweepArchives(ctx context.Context) error {
	a, start := &s.archives, time.Now()
	if s.opts.ReadOnly || start.Before(a.restsTo) || !a.stale.Swap(false) && s.driver.Now() < a.next {
		return nil
	}
	if err := s.dropStaleArchives(ctx); err != nil {
		a.stale.Store(true)
		return err
	}
	a.next = s.driver.Now().Add(archiveSweepEvery)
	if took := time.Since(start); took > time.Second {
		a.restsTo = start.Add(20 * took)
	}
	return nil
}

// dropStaleArchives deletes the rows whose operation is final or gone.
func (s *Store) dropStaleArchives(ctx context.Context) error {
	var stale []*record
	drop := func() error {
		err := s.rewrite(ctx, nil, stale, stale, func(*record) {})
		stale = stale[:0]
		return err
	}
	for stored, err := range driver.Rows(ctx, s.driver, driver.Query{Set: driver.RestByKey, Scope: archiveScope, Limit: driver.PageRows}) {
		if err != nil {
			return err
		}
		var row record
		if row.decode(&stored, s.keys.Cipher()) != nil {
			continue // for Check to report
		}
		owner, err := s.read(ctx, driver.ID{Scope: row.notes["scope"], Key: row.notes["key"]})
		if err != nil && !unreadable(err) {
			return err
		}
		if err == nil && (owner.absent() || owner.final() || owner.operationID != row.operationID) {
			stale = append(stale, new(row.removed()))
		}
		if len(stale) == driver.PageRows {
			if err := drop(); err != nil {
				return err
			}
		}
	}
	return drop()
}
