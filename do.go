package onceward

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/onceward/onceward/internal/value"
)

// Do runs work at most once for the request, and returns its value: to this caller,
// and with replayed true to every retry. The work's error decides the record:
//
//   - nil: completed.
//   - wrapped by [Retryable]: a retry runs the work again.
//   - wrapped by [Final]: this caller and every retry get the same [*FailedError].
//   - any other error, a panic or runtime.Goexit: unknown, and an error that matches
//     both [ErrOutcomeUnknown] and the work's own. The panic continues.
//
// Retryable and Final count for this operation alone: an outer Do does not see them, and one in
// the cause of ctx is ignored. If the work is not started, the error is the one that
// [Store.Reserve] would give.
//
// The value is stored as JSON, and the first caller also gets it as decoded, so that
// all get the same. A type that would lose data, such as a struct with unexported
// fields, is refused before the work runs. If a value cannot be stored, this caller
// still gets it, and retries get [ErrResponseGone], or [ErrOutcomeUnknown] if the
// store itself failed. The same goes for a value that has set a field tagged `json:"-"`,
// which is never stored, unless that field is also tagged `onceward:"-"`.
func Do[T any](ctx context.Context, s *Store, req Request, work func(context.Context, *Claim) (T, error)) (v T, replayed bool, err error) {
	if err := checkResult[T](); err != nil {
		return v, false, err
	}
	req.shape = value.Shape[T]()
	rec, err := s.run(ctx, &req, func(ctx context.Context, c *Claim) (Response, error) {
		first, err := work(ctx, c)
		if err != nil {
			return Response{}, err
		}
		body, decoded, err := encodeResult(s.opts.Logger, first)
		v = decoded
		if err != nil {
			s.opts.Logger.Error("onceward: a value cannot be stored, so retries will not get it",
				"scope", req.Scope, "key", req.Key, "kind", req.Kind, "error", err.Error())
			c.OmitResponse()
		}
		return Response{Body: body}, nil
	})
	if err != nil || rec == nil {
		return v, false, err
	}
	v, err = replay[T](rec.Response)
	return v, err == nil, err
}

func checkResult[T any]() error {
	if err := value.Check[T](); err != nil {
		return fmt.Errorf("%w: a replay would not equal the first result: %w", ErrInvalid, err)
	}
	return nil
}

// encodeResult returns what to store for the work's value, and what its caller gets.
// A value that has set a field tagged `json:"-"` is stored without it, and goes to this
// caller whole. Retries get the rest only once the type says that it is enough.
func encodeResult[T any](log *slog.Logger, v T) ([]byte, T, error) {
	body, decoded, err := roundTrip(v)
	if errors.Is(err, value.ErrIncomplete) {
		log.Error("onceward: part of a value is not stored, so retries will not get the value", "error", err.Error())
		return body, v, nil
	}
	if err != nil {
		return nil, v, err
	}
	return body, decoded, nil
}

// roundTrip returns v's encoding, if it has one, and what that decodes to.
func roundTrip[T any](v T) (body []byte, decoded T, err error) {
	body, err = value.Encode(v)
	if err != nil {
		return nil, decoded, err
	}
	decoded, err = value.Decode[T](body)
	return body, decoded, err
}

func replay[T any](resp Response) (v T, err error) {
	if _, void := any(v).(struct{}); void {
		return v, nil
	}
	if len(resp.Body) == 0 {
		return v, fmt.Errorf("%w: it was completed without a value", ErrResponseGone)
	}
	decoded, err := value.Decode[T](resp.Body)
	if err != nil {
		return v, fmt.Errorf("%w in a form that this type can take: %w", ErrResponseGone, err)
	}
	return decoded, nil
}

// Run is [Do] for work that stores a [Response] of its own making, as middleware does.
// The work owns its record until it returns, however long that takes. Its context
// ends with ctx, at req.Timeout, or at [Store.Close].
//
// Work that settles its claim has its error returned as it is. Otherwise the error
// settles the claim as in Do, with an empty response. If the work was started the
// record returned is nil, and if not, Run returns what [Store.Reserve] would.
func (s *Store) Run(ctx context.Context, req Request, work func(context.Context, *Claim) error) (*Record, error) {
	return s.run(ctx, &req, func(ctx context.Context, c *Claim) (Response, error) {
		return Response{}, work(ctx, c)
	})
}

var errGoexit = errors.New("the work called runtime.Goexit")

func (s *Store) run(ctx context.Context, req *Request, work func(context.Context, *Claim) (Response, error)) (*Record, error) {
	c, rec, err := s.reserve(ctx, req, false)
	if c == nil {
		return rec, err
	}
	defer c.leave()

	workCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life.work, func() { cancel(ErrClosed) })()
	if c.held.Done() != nil {
		defer context.AfterFunc(c.held, func() { cancel(context.Cause(c.held)) })()
	}
	workCtx, stop := context.WithTimeout(workCtx, req.Timeout)
	defer stop()
	c.cancel.Store(&cancel)
	// Work that began with a dead context could only end as unknown. The cause of ctx
	// is left out: it may be another operation's error, which would pass for this one's.
	if cause := errors.Join(ctx.Err(), context.Cause(s.life.work)); cause != nil {
		c.unreserve(ctx, cause)
		return nil, unavailable(cause)
	}

	returned := false
	defer func() {
		if returned {
			return
		}
		cause, p := errGoexit, recover()
		if p != nil {
			cause = fmt.Errorf("the work panicked: %v", p)
		}
		_ = c.finish(ctx, Response{}, cause) // there is nobody to return it to
		if p != nil {
			panic(p)
		}
	}()
	resp, err := work(timeLimited{workCtx}, c)
	returned = true
	return nil, c.finish(ctx, resp, err)
}

// timeLimited reports the end of a time limit in the same way whether the context's
// own timer noticed it, or [Claim.timeOut], which can only cancel.
type timeLimited struct{ context.Context }

func (t timeLimited) Err() error {
	err := t.Context.Err()
	if err != nil && context.Cause(t.Context) == context.DeadlineExceeded { //nolint:errorlint // a cause that wraps it is the caller's
		return context.DeadlineExceeded
	}
	return err
}

// unreserve takes back an attempt whose work was never started. If that fails,
// leave sees to the record.
func (c *Claim) unreserve(ctx context.Context, cause error) {
	if c.attempt == 1 {
		_ = c.Discard(ctx)
	} else {
		_ = c.Release(ctx, cause)
	}
}

// finish settles a claim by its work's result, unless the work has tried to itself,
// and returns the error for the caller. A store that fails now does not hide the
// true result: the failure is logged and counted.
func (c *Claim) finish(ctx context.Context, resp Response, workErr error) error {
	c.mu.Lock()
	state, settled, failure, beforeNoReturn := c.rec.state, c.settled, c.failure, c.rec.beforeNoReturn
	c.mu.Unlock()

	switch {
	case failure != nil:
		state = StateUnknown
	case settled:
	case workErr == nil:
		failure = c.Complete(ctx, resp)
	default:
		state = stateOf(workErr, context.Cause(ctx))
		failure = c.Settle(ctx, state, Response{}, workErr)
		switch {
		case state == StateFailed:
			workErr = &FailedError{Message: describe(workErr, "")}
		case state == StateUnknown && beforeNoReturn:
			state = StateRetryable
		case state == StateUnknown:
			workErr = fmt.Errorf("%w: %w", ErrOutcomeUnknown, workErr)
		}
	}

	if errors.Is(failure, ErrClaimLost) {
		return &triaged{Hold, errors.Join(failure, workErr)}
	}
	if workErr == nil {
		return nil
	}
	return &triaged{actionFor(state), workErr}
}

// leave ends the ownership of work that has returned.
func (c *Claim) leave() {
	c.mu.Lock()
	running, failure := c.rec.state == StateRunning && !c.closed, c.failure
	c.mu.Unlock()
	if running {
		c.store.markOwnerless(c, describe(failure, "the work returned without an outcome"))
	}
	c.store.dismiss(c)
}
