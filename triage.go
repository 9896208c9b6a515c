package onceward

import (
	"errors"
	"fmt"
	"strings"

	"github.com/onceward/onceward/internal/redact"
)

// Retryable marks an error from work as one after which the work is known to be
// safe to run again: nothing happened. It returns nil for nil.
func Retryable(err error) error { return mark(StateRetryable, err) }

// Final marks an error from work as its answer for good, to be stored and given
// to every retry as a [*FailedError]. It returns nil for nil.
func Final(err error) error { return mark(StateFailed, err) }

type marked struct {
	state State
	error
}

func mark(state State, err error) error {
	if err == nil {
		return nil
	}
	return &marked{state, err}
}

func (m *marked) Unwrap() error { return m.error }

// markOf returns the state that an error from work asks for. A mark counts only
// if it speaks for the whole error: every branch of a join must agree, and one
// that has already settled an inner operation says nothing about this one.
//
// Nor does one in cancelled, the cause with which the caller's context ended, or nil.
// An errgroup cancels with a sibling's error, and net/http returns that cause from a
// call that it cut short and that may have landed.
func markOf(err, cancelled error) State {
	switch e := err.(type) { //nolint:errorlint // the walk must stop where errors.As would not
	case *marked:
		if !errors.Is(cancelled, e) {
			return e.state
		}
	case *triaged:
	case interface{ Unwrap() error }:
		return markOf(e.Unwrap(), cancelled)
	case interface{ Unwrap() []error }:
		var agreed State
		for _, branch := range e.Unwrap() {
			state := markOf(branch, cancelled)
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

// triaged is an error whose action is already known. It hides the marks and the
// actions inside it, which belong to the work's own inner operations.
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
	case failed, errors.Is(err, ErrMismatch), errors.Is(err, ErrInvalid):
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
	text := fmt.Sprint(cause) // unlike Error, this survives a nil pointer in the interface
	return clip(redact.URLs(text))
}

func clip(text string) string {
	if len(text) <= maxTextBytes {
		return text
	}
	const ellipsis = "..."
	return strings.ToValidUTF8(text[:maxTextBytes-len(ellipsis)], "") + ellipsis
}
