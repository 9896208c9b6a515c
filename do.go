package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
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
// With Request.InSteps, any other error leaves the record retryable unless a [Step] is unknown.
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
	rec, err := s.run(ctx, &req, func(ctx context.Context, c *Claim) (resp Response, err error) {
		first, err := work(ctx, c)
		if err == nil {
			resp, v = responseOf(c, first)
		}
		return resp, err
	})
	if err != nil || rec == nil {
		return v, false, err
	}
	v, err = replay[T](rec.Response)
	return v, err == nil, err
}

// responseOf returns the response that stores the value of a claim's work, and what its caller gets.
func responseOf[T any](c *Claim, v T) (Response, T) {
	body, decoded, err := encodeResult(c.store.opts.Logger, v)
	if err != nil {
		c.store.opts.Logger.Error("onceward: a value cannot be stored, so retries will not get it",
			"scope", c.id.Scope, "key", c.id.Key, "kind", c.kind, "error", c.store.loggable(err.Error()))
		c.OmitResponse()
	}
	return Response{Body: body}, decoded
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

func (s *Store) run(ctx context.Context, req *Request, work func(context.Context, *Claim) (Response, error)) (_ *Record, err error) {
	c, rec, err := s.reserve(ctx, req, false)
	if c == nil {
		return rec, err
	}
	defer func() { c.leave(err) }()
	ctx = c.traced

	workCtx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life.Work, func() { cancel(ErrClosed) })()
	if c.held.Done() != nil {
		defer context.AfterFunc(c.held, func() { cancel(context.Cause(c.held)) })()
	}
	workCtx, stop := context.WithTimeout(workCtx, req.Timeout)
	defer stop()
	c.cancel.Store(&cancel)
	// Work that began with a dead context could only end as unknown. The cause of ctx
	// is left out: it may be another operation's error, which would pass for this one's.
	if cause := errors.Join(ctx.Err(), context.Cause(s.life.Work)); cause != nil {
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
		err = c.finish(ctx, Response{}, cause)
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
	state, settled, failure, inDoubt := c.rec.state, c.settled, c.failure, c.rec.inDoubt()
	mismatch := c.mismatch
	c.mu.Unlock()
	asked := stateOf(workErr, context.Cause(ctx))
	if inDoubt {
		asked = stateAround(workErr, context.Cause(ctx))
	}

	switch {
	case failure != nil:
		state = StateUnknown
	case settled:
	case workErr == nil:
		failure = c.Complete(ctx, resp)
	case errors.Is(workErr, mismatch) && asked == StateRetryable:
		// Until it is discarded, the record keeps the key from the request that it belongs to.
		if failure = c.Discard(ctx); failure == nil {
			return &triaged{DeadLetter, workErr}
		}
		state = StateRetryable
	default:
		state = asked
		failure = c.Settle(ctx, state, Response{}, workErr)
		if failure == nil {
			state = c.Progress().State
		} else if state == StateUnknown && !inDoubt {
			state = StateRetryable
		}
		switch {
		case errors.Is(failure, errStepUnclear):
		case state == StateFailed:
			workErr = &FailedError{Message: describe(workErr, "")}
		case state == StateUnknown && !errors.Is(workErr, ErrOutcomeUnknown):
			workErr = fmt.Errorf("%w: %w", ErrOutcomeUnknown, workErr)
		}
	}

	if errors.Is(failure, ErrClaimLost) || errors.Is(failure, errStepUnclear) {
		return &triaged{Hold, errors.Join(failure, workErr)}
	}
	if workErr == nil {
		return nil
	}
	return &triaged{actionFor(state), workErr}
}

// leave ends the ownership of work that has returned, and whose caller gets err.
func (c *Claim) leave(err error) {
	c.mu.Lock()
	state, running, failure := c.rec.state, c.rec.state == StateRunning && !c.closed, c.failure
	c.mu.Unlock()
	c.endSpan(state, cmp.Or(err, failure))
	if running {
		c.store.markOwnerless(c, describe(failure, "the work returned without an outcome"))
	}
	c.store.dismiss(c)
}

// A Resumer finishes an operation whose client has gone, from the Request.Input that was stored
// with it. It is the work of a later attempt, and its result means what it does under [Store.Run]: a
// late retry gets its response. Usually it calls the same function as the first attempt did, whose
// finished steps are then passed over. If that attempt had InSteps, so must the resumer's work.
//
// It is called in the background for a retryable record, on one replica at a time: a second after
// the first attempt, and twice as long after each later one, up to ten minutes.
type Resumer func(ctx context.Context, c *Claim, input []byte) (Response, error)

// Resume returns the [Resumer] for work under [Do], whose value it stores as Do would.
func Resume[T any](work func(ctx context.Context, c *Claim, input []byte) (T, error)) Resumer {
	return func(ctx context.Context, c *Claim, input []byte) (resp Response, err error) {
		if err := checkResult[T](); err != nil {
			return resp, Retryable(err)
		}
		v, err := work(ctx, c, input)
		if err == nil {
			resp, _ = responseOf(c, v)
		}
		return resp, err
	}
}

// resumePoll is how often a replica looks for what another process has left unfinished.
const resumePoll = 5 * time.Second

// resumes tracks the calls of resumers.
type resumes struct {
	// slots has a value for each call that is under way.
	slots chan struct{}
	// fresh is set when a record that can be resumed is written.
	fresh atomic.Bool
	// next, the time of the next pass, belongs to passMu.
	passMu sync.Mutex
	next   driver.Time
}

func (s *Store) canResume(rec *record) bool {
	return rec.unfinished() && rec.hasInput() && !rec.provisional && s.opts.Resumers[rec.kind] != nil
}

// resumeInBackground starts the resumer of each record that has waited out its backoff.
func (s *Store) resumeInBackground(ctx context.Context) {
	rs := &s.resumes
	rs.passMu.Lock()
	defer rs.passMu.Unlock()
	now := s.driver.Now()
	if s.limiter.Admit(false) != nil || !rs.fresh.Swap(false) && now < rs.next {
		return
	}
	rs.next = driver.Never
	if s.isShared() {
		rs.next = now.Add(resumePoll)
	}
	var started sync.WaitGroup
	if _, underTest := s.driver.(driver.Scheduler); underTest {
		defer started.Wait()
	}
	for rec, err := range s.scan(ctx, unfinishedRows) {
		if err != nil && !unreadable(err) {
			rs.fresh.Store(true)
			s.taskFailed(ctx, "resuming", err)
			return
		}
		if !s.canResume(&rec) {
			continue
		}
		if due := rec.since.Add(min(time.Second<<min(rec.attempt-1, 10), maxBackoff)); due > now {
			rs.next = min(rs.next, due)
			continue
		}
		select {
		case rs.slots <- struct{}{}:
		case <-ctx.Done():
			return
		}
		started.Go(func() {
			defer func() { <-rs.slots }()
			s.resume(ctx, rec)
		})
	}
}

// resume makes one attempt at a record, unless it has changed since it was read.
func (s *Store) resume(ctx context.Context, seen record) {
	defer func() {
		if p := recover(); p != nil {
			s.opts.Logger.Error("onceward: a resumer panicked", s.attrs(&seen, "stack", string(debug.Stack()))...)
		}
	}()
	ran := false
	rec, err := s.readArchive(ctx, seen)
	if err == nil {
		req := Request{
			Scope: seen.id.Scope, Key: seen.id.Key, Kind: seen.kind, Fingerprint: seen.fingerprint, IgnoreMismatch: true,
			InSteps: seen.inSteps, Timeout: seen.timeLimit, shape: seen.shape, resumes: seen.revision,
		}
		_, err = s.run(ctx, &req, func(ctx context.Context, c *Claim) (Response, error) {
			ran = true
			return s.opts.Resumers[seen.kind](ctx, c, rec.unarchived().input)
		})
	}
	switch {
	case err == nil, !ran && (errors.Is(err, errWrongState) || errors.Is(err, ErrClosed)):
	case ran:
		s.opts.Logger.Warn("onceward: a resumer did not complete its operation", s.attrs(&seen, "error", s.loggable(describe(err, "")))...)
	default:
		if !unreadable(err) { // damage does not pass by itself
			s.resumes.fresh.Store(true)
		}
		s.taskFailed(ctx, "resuming", err)
	}
}
