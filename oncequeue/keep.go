package oncequeue

import (
	"context"
	"errors"
	"fmt"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

// input is a message as its record keeps it. Its tags are part of the stored format.
type input struct {
	Message Message `msgpack:"message"`
	Scope   string  `msgpack:"scope"`
	Key     string  `msgpack:"key"`
}

// addInput has the request's record keep the message, if it fits.
func addInput(req *onceward.Request, m *Message) {
	data, err := msgpack.Marshal(input{Message: *m, Scope: req.Scope, Key: req.Key})
	if err == nil && len(data) <= onceward.MaxInputBytes {
		req.Input = data
	}
}

func decodeInput(data []byte) (input, error) {
	var in input
	if err := unmarshal(data, &in); err != nil || in.Key == "" {
		return input{}, invalid("the record's input is not a message that KeepHeld stored")
	}
	return in, nil
}

// isKept reports whether the record can stand in for the broker's copy of its message. One that
// was made before KeepHeld was set has no input.
func (g *Guard) isKept(ctx context.Context, req *onceward.Request) bool {
	rec, err := g.store.Get(ctx, req.Scope, req.Key)
	if err != nil || rec.State != onceward.StateUnknown {
		return false
	}
	_, err = decodeInput(rec.Input)
	return err == nil
}

// KeptMessage returns the message that a record has under Options.KeepHeld, as for a reconciler.
func KeptMessage(rec *onceward.Record) (*Message, error) {
	in, err := decodeInput(rec.Input)
	if err != nil {
		return nil, err
	}
	return &in.Message, nil
}

// noteDeadLetter is set, to the reason, on a record whose handler has failed for good under a resumer.
const noteDeadLetter = "dead-letter"

// Resumer returns what finishes the messages that Options.KeepHeld has kept. Put it in the
// store's Resumers under the guard's Kind, with the guard's handler and DeadLetter.
// It returns nil, which Open refuses, if either is nil.
func Resumer(handle Handler, deadLetter DeadLetterFunc) onceward.Resumer {
	if handle == nil || deadLetter == nil {
		return nil
	}
	return func(ctx context.Context, claim *onceward.Claim, data []byte) (onceward.Response, error) {
		in, err := decodeInput(data)
		if err != nil {
			return onceward.Response{}, onceward.Retryable(err)
		}
		err = call(ctx, claim, in.Message, handle)
		if onceward.StateOf(err) == onceward.StateFailed {
			err = failKept(ctx, claim, deadLetter, &in, err)
		}
		return onceward.Response{}, err
	}
}

// failKept returns the handler's final error once the message is a dead letter, since a failed
// record drops its input. Until then a note keeps the handler from running again.
func failKept(ctx context.Context, claim *onceward.Claim, deadLetter DeadLetterFunc, in *input, cause error) error {
	reason := redact.Error(cause)
	noteErr := claim.Note(ctx, noteDeadLetter, reason)
	err := sendLetter(ctx, deadLetter, Letter{Message: in.Message, Scope: in.Scope, Key: in.Key, Reason: reason})
	switch {
	case err == nil:
		return cause
	case noteErr == nil:
		return onceward.Retryable(err)
	}
	// The text alone is passed on, so that no mark in either error decides the record.
	return fmt.Errorf("the handler failed for good (%s), and then: %s", reason, redact.Error(errors.Join(noteErr, err)))
}
