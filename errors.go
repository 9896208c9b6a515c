package onceward

import (
	"errors"
	"fmt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
)

// What a request can get in place of running. In each case this call did not run the work.
var (
	// ErrInProgress means that another call is running the work now. Ask again later.
	ErrInProgress = driver.ErrInProgress
	// ErrOutcomeUnknown means that the work may have run, and is held until a
	// reconciler or an operator says. Keep the key: a new one could repeat the effect.
	// [Do] also returns it for an attempt that ends this way.
	ErrOutcomeUnknown = errors.New("onceward: the outcome is unknown")
	// ErrResponseGone means that the work ran, but only a reference to its outcome is kept.
	ErrResponseGone = errors.New("onceward: the work ran, but its response is not kept")
	// ErrMismatch means that the key belongs to another request, whose work may have
	// run. The error is a [*MismatchError].
	ErrMismatch = errors.New("onceward: the key was used for a different request")
	// ErrTooOld means that the request has no record, and was first sent so long ago that
	// its record could have expired. Its work may have run then.
	ErrTooOld = errors.New("onceward: the request is older than the retention")
	// ErrInvalid means that an argument is wrong. Nothing ran and nothing was written.
	ErrInvalid = driver.ErrInvalid
	// ErrUnavailable means that the store could not protect the work, so this call did
	// not run it. The error also matches its cause, such as [ErrQuota] or [ErrClosed].
	ErrUnavailable = errors.New("onceward: the store is unavailable")
)

// What the holder of a claim can get. In each case its work may have run.
var (
	// ErrClaimLost means that the claim no longer holds its record: another attempt
	// began, a verdict landed, or it is already settled. Nothing was written.
	ErrClaimLost = errors.New("onceward: the claim no longer holds its record")
	// ErrNotRecorded means that the store failed while settling. The record becomes
	// unknown, unless the write did reach the disk or a later try succeeds.
	ErrNotRecorded = errors.New("onceward: the outcome could not be recorded")
)

// Why a store cannot be opened or used. None of these says whether earlier work
// ran, and a call that returns one did not run any.
var (
	// ErrClosed means that the store is closed or shutting down.
	ErrClosed = driver.ErrClosed
	// ErrReadOnly means that a write was asked of a store opened with Options.ReadOnly.
	ErrReadOnly = driver.ErrReadOnly
	// ErrQuota means that the file holds Options.MaxBytes. Nothing is evicted.
	ErrQuota = driver.ErrQuota
	// ErrGap means that the store may have forgotten work that ran, so it starts none: see [Gap].
	ErrGap = driver.ErrGap
	// ErrBusy means that Options.MaxRunning attempts, or as many waiters, are under way,
	// or that too many callers are changing one record.
	ErrBusy = errors.New("onceward: too much is under way")
	// ErrLocked means that another process or store has the file open.
	ErrLocked = driver.ErrLocked
	// ErrDamaged means that the file is empty or truncated, or that a record or an
	// index fails its checks. A damaged record is never taken for an absent one.
	ErrDamaged = driver.ErrDamaged
	// ErrForeignFile means that the file is not Onceward's. It is left untouched.
	ErrForeignFile = driver.ErrForeignFile
	// ErrNewerFile means that the file, or a record in it, needs a later release. It is left untouched.
	ErrNewerFile = driver.ErrNewerFile
	// ErrKeyNeeded means that something is encrypted with a key that Options.Keys lacks, or that another
	// replica lacks the key to encrypt with. Its text names the key. Nothing is damaged, and nothing is changed.
	ErrKeyNeeded = driver.ErrKeyNeeded
)

// What a look-up or a verdict can get. Nothing was written.
var (
	// ErrNotFound means that there is no record: the work never began, was
	// discarded, or ran longer ago than its retention.
	ErrNotFound = errors.New("onceward: no such record")
	// ErrChanged means that the record is not unknown, or not at the revision named.
	ErrChanged = errors.New("onceward: the record is not as the verdict expects")
)

// maxConflicts is how often a write is tried on a record that others keep changing.
const maxConflicts = 100

var errContended = fmt.Errorf("%w: the record changed under %d writes in a row; try again", ErrBusy, maxConflicts)

// errHeld is what the retry of an unknown record gets.
var errHeld = fmt.Errorf("%w; the key is held until a reconciler or 'onceward resolve' says whether its work happened", ErrOutcomeUnknown)

var (
	errNotInSteps = invalid("a step needs Request.InSteps, which declares that every effect of the work is inside one")
	// errNeedsSteps is no mismatch, since another replica or release may be able to resume.
	errNeedsSteps  = errors.New("the operation has taken steps, which work without Request.InSteps would repeat; run it with that set")
	errStepUnclear = fmt.Errorf("%w: a step may have had its effect, and the operation waits for its verdict", ErrOutcomeUnknown)
)

// MismatchError is an [ErrMismatch] that names what differs.
type MismatchError struct {
	// Part is "kind", "destination", the name of a fingerprint's [Part], or empty if it cannot be told.
	Part string
}

func (e *MismatchError) Error() string {
	if e.Part == "" {
		return ErrMismatch.Error() + "; use a new key for a new operation"
	}
	return fmt.Sprintf("%v: its %s differs; use a new key for a new operation", ErrMismatch, e.Part)
}

// Is makes the error match [ErrMismatch].
func (e *MismatchError) Is(target error) bool { return target == ErrMismatch }

// FailedError means that the work ran and failed for good. The first caller and
// every retry get the same one, so it holds text and not the original error.
type FailedError struct {
	Message  string
	Response Response
}

func (e *FailedError) Error() string { return "onceward: the work failed: " + e.Message }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

func unavailable(cause error) error { return fmt.Errorf("%w: %w", ErrUnavailable, cause) }

// unreadable reports whether err is about one record, so that a scan can go on past it.
func unreadable(err error) bool {
	return errors.Is(err, ErrDamaged) || errors.Is(err, ErrNewerFile) || errors.Is(err, ErrKeyNeeded)
}

// Retryable marks an error from work as one after which the work is known to be
// safe to run again: nothing happened. It returns nil for nil.
//
// The result may be wrapped further. Errors that are joined, by [errors.Join] or by
// several %w, count as retryable only if each of them is. The same goes for [Final].
func Retryable(err error) error { return classify(StateRetryable, err) }

// Final marks an error from work as its answer for good, to be stored and given
// to every retry as a [*FailedError]. It returns nil for nil.
func Final(err error) error { return classify(StateFailed, err) }

// classified is an error that says what became of the work.
type classified struct {
	state State
	// byStep means that a [Step] returned it, so it says nothing of what was done around that step.
	byStep bool
	error
}

func classify(state State, err error) error {
	if err == nil {
		return nil
	}
	return &classified{state: state, error: err}
}

func (c *classified) Unwrap() error { return c.error }

// StateOf returns the state that an error from work asks for: StateRetryable for [Retryable],
// StateFailed for [Final], and otherwise StateUnknown.
func StateOf(err error) State { return stateOf(err, nil) }

// stateOf counts Retryable or Final only if it covers the whole error. Every branch of a join
// must agree, and one that has already settled an inner operation says nothing about this one.
//
// Nor does one in cancelled, which is the cause with which the caller's context ended, or nil.
// An errgroup cancels with a sibling's error, and net/http returns that cause from a
// call that it cut short and that may have landed.
func stateOf(err, cancelled error) State {
	switch e := err.(type) { //nolint:errorlint // the walk must stop where errors.As would not
	case *classified:
		if !errors.Is(cancelled, e) {
			return e.state
		}
	case *triaged:
	case interface{ Unwrap() error }:
		return stateOf(e.Unwrap(), cancelled)
	case interface{ Unwrap() []error }:
		var agreed State
		for _, branch := range e.Unwrap() {
			state := stateOf(branch, cancelled)
			if agreed != 0 && state != agreed {
				return StateUnknown
			}
			agreed = state
		}
		if agreed != 0 {
			return agreed
		}
	}
	return StateUnknown
}

// stateAround is stateOf for work that may have had an effect of its own, around the steps that it
// took. That one of those did nothing does not make it safe to run again.
func stateAround(err, cancelled error) State {
	state := stateOf(err, cancelled)
	if mark, marked := errors.AsType[*classified](err); marked && mark.byStep && state == StateRetryable {
		return StateUnknown
	}
	return state
}

// Action is what a queue consumer should do with a message.
type Action uint8

// The four actions. The zero Action is none of them.
const (
	// Acknowledge it: the work is done.
	Acknowledge Action = iota + 1
	// Redeliver it later: the work has not happened, or is still running.
	Redeliver
	// DeadLetter it: it will never succeed as it is.
	DeadLetter
	// Hold it: the work may have happened. Redelivery is safe, but makes progress
	// only once a reconciler or an operator has given a verdict.
	Hold
)

// String returns the action's name, such as "dead-letter".
func (a Action) String() string {
	if a < Acknowledge || a > Hold {
		return fmt.Sprintf("Action(%d)", uint8(a))
	}
	return [...]string{"acknowledge", "redeliver", "dead-letter", "hold"}[a-1]
}

// triaged is an error whose action is already known. It hides any Retryable, Final
// or action inside it, since those belong to the work's own inner operations.
type triaged struct {
	action Action
	error
}

func (t *triaged) Unwrap() error { return t.error }

// actionFor returns the action for work that has left its record in a state.
func actionFor(state State) Action {
	switch state {
	case StateCompleted:
		return Acknowledge
	case StateFailed:
		return DeadLetter
	case StateUnknown:
		return Hold
	}
	return Redeliver
}

// Triage sorts the error of [Do], [Store.Run] or [Store.Reserve], or nil, into what
// a queue consumer does next. An error that it does not know is held.
func Triage(err error) Action {
	if t, ok := errors.AsType[*triaged](err); ok {
		return t.action
	}
	_, failed := errors.AsType[*FailedError](err)
	switch {
	case err == nil, errors.Is(err, ErrResponseGone):
		return Acknowledge
	case failed, errors.Is(err, ErrMismatch), errors.Is(err, ErrInvalid), errors.Is(err, ErrTooOld):
		return DeadLetter
	case errors.Is(err, ErrDamaged):
		return Hold
	case errors.Is(err, ErrInProgress), errors.Is(err, ErrUnavailable):
		return Redeliver
	}
	return Hold
}

// describe returns the text to store or log for a cause, which may be nil.
func describe(cause error, fallback string) string {
	if cause == nil {
		return fallback
	}
	return redact.Error(cause)
}
