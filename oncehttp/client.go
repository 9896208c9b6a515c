package oncehttp

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"sync"
	"time"

	"github.com/onceward/onceward/internal/redact"
)

// attemptsWithoutDeadline ends an operation that nothing else would end for a day.
const attemptsWithoutDeadline = 10

// ClientOptions configures [NewTransport]. The zero value speaks the default profile.
type ClientOptions struct {
	// Base sends each attempt. Default: [http.DefaultTransport].
	Base http.RoundTripper

	// Profile is the server's dialect. Its TTL must be no longer than the server's
	// retention, or a late retry runs again. Default: [DefaultProfile].
	Profile Profile

	// Save is given each operation whose key was generated, before its first
	// attempt, so that a program which then crashes can send the same key again.
	// If it fails, nothing is sent. Default: none.
	Save func(*http.Request, Operation) error

	// MaxAttempts limits how often one request is sent. Default: no limit if its
	// context has a deadline, and otherwise 10.
	MaxAttempts int

	// AttemptTimeout limits one attempt, the reading of its response included.
	// Without it a silent connection uses up the whole deadline; one shorter than
	// the server's work only costs further attempts. Default: none.
	AttemptTimeout time.Duration

	// MinBackoff is the longest wait before the first retry, and doubles with each
	// up to MaxBackoff. The wait is random in the upper half of that, and is added
	// to a Retry-After. Defaults: 200 ms and 10 s.
	MinBackoff, MaxBackoff time.Duration

	// MaxRequestBytes limits a request body, which is kept to be sent again: in
	// memory up to 256 KiB, and in a private temporary file past that. Default: 1 GiB.
	MaxRequestBytes int

	// TempDir and MaxTempBytes are the folder of the temporary files and their limit
	// together, with the defaults of [Options]. A request that finds no room is not
	// sent, and its error matches [onceward.ErrUnavailable].
	TempDir      string
	MaxTempBytes int64
}

// An Operation is one intent, however many attempts it takes.
type Operation struct {
	// Key is the idempotency key. It is empty for a request that the profile does
	// not guard by key.
	Key string
	// FirstSent is when the key was first sent. It is zero for a key that the caller
	// supplied without its age. To resume a saved operation, pass it to [WithFirstSent].
	FirstSent time.Time
	// Expires is the last moment at which the key may be sent: shortly before the
	// retention is over, counted from FirstSent or else from this call's first attempt.
	Expires time.Time
	// Attempts counts the attempts made.
	Attempts int
	// Replayed reports that the response is marked as that of an earlier attempt.
	// It is always false on a profile that does not mark replays.
	Replayed bool
	// Refusal is set if the response is one of the middleware's refusals, such as
	// [CodeOutcomeUnknown], and not the handler's answer.
	Refusal Code
}

// An OperationError is how the transport fails once it has begun an operation.
// Unless Attempts is zero, the work may have run.
type OperationError struct {
	Operation Operation
	Err       error
}

// Error leaves out the query and the password of any URL in Err.
func (e *OperationError) Error() string {
	cause := redact.URLs(fmt.Sprint(e.Err))
	if e.Operation.Key == "" {
		return fmt.Sprintf("after %d attempts: %s", e.Operation.Attempts, cause)
	}
	return fmt.Sprintf("after %d attempts with idempotency key %q: %s", e.Operation.Attempts, e.Operation.Key, cause)
}

func (e *OperationError) Unwrap() error { return e.Err }

// Timeout reports whether Err is a timeout. A [*url.Error] does not unwrap to ask.
func (e *OperationError) Timeout() bool {
	err, ok := e.Err.(interface{ Timeout() bool })
	return ok && err.Timeout()
}

type operationKey struct{}

// OperationOf returns the operation that a response from [NewTransport] ended.
// After a redirect to a GET, that is the operation that was redirected.
func OperationOf(resp *http.Response) (op Operation) {
	for ; resp != nil && resp.Request != nil; resp = resp.Request.Response {
		if found, ok := resp.Request.Context().Value(operationKey{}).(Operation); ok && op.Key == "" {
			op = found
		}
	}
	return op
}

// NewTransport returns a transport that gives each guarded request an idempotency
// key, and retries it under that key. A bad option gets an error that matches
// [onceward.ErrInvalid].
//
// The key is the request's own, in the profile's place for it or else in an
// Idempotency-Key, X-Idempotency-Key or X-Idempotency header, or a new one. The caller's
// request is never modified. Each attempt says in [AgeHeader] how old the operation is. For
// a key of the caller's, that takes [WithFirstSent].
//
// It retries connection errors, 5xx, 408, 425, 429, [CodeInProgress], and a 409 that has
// a Retry-After or, as in the IETF draft, no error code. It stops at any other status,
// at a replay and at [CodeOutcomeUnknown]. Stripe-Should-Retry overrules a failure's
// status. It gives up, with the last response or an [*OperationError], when the next
// attempt would come after the context's deadline or [Operation.Expires]. GET, HEAD and
// OPTIONS are retried without a key; other requests that the profile does not guard
// are sent once.
func NewTransport(opts ClientOptions) (http.RoundTripper, error) {
	if min(opts.AttemptTimeout, opts.MinBackoff, opts.MaxBackoff) < 0 || min(opts.MaxAttempts, opts.MaxRequestBytes) < 0 || opts.MaxTempBytes < 0 {
		return nil, invalid("a limit in ClientOptions is negative: use zero for the default")
	}
	server, err := newStorelessGuard(Options{Scope: SharedScope, Profile: opts.Profile})
	if err != nil {
		return nil, err
	}
	if opts.Profile = server.Profile; len(opts.Profile.KeyHeaders) == 0 && opts.Profile.KeyMember == "" {
		return nil, invalid("the profile has no KeyHeaders or KeyMember to send a key in")
	}
	opts.Base = cmp.Or(opts.Base, http.DefaultTransport)
	opts.MaxRequestBytes = cmp.Or(opts.MaxRequestBytes, defaultMaxRequestBytes)
	opts.MaxBackoff = cmp.Or(opts.MaxBackoff, max(opts.MinBackoff, 10*time.Second))
	opts.MinBackoff = cmp.Or(opts.MinBackoff, min(opts.MaxBackoff, 200*time.Millisecond))
	if opts.MinBackoff > opts.MaxBackoff {
		return nil, invalid("ClientOptions.MinBackoff is longer than MaxBackoff")
	}
	temp := newTempDir(opts.TempDir, opts.MaxTempBytes)
	temp.encrypts = true // a client has no store to say whether its bodies are secret
	return &transport{ClientOptions: opts, server: server, temp: temp}, nil
}

type transport struct {
	ClientOptions
	// server has no store. It is here to tell which routes the real one guards.
	server *guard
	temp   *tempDir
}

func (t *transport) CloseIdleConnections() {
	if base, ok := t.Base.(interface{ CloseIdleConnections() }); ok {
		base.CloseIdleConnections()
	}
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	lock, guarded := t.server.route(r)
	if !guarded && !safeMethod(r.Method) {
		return t.Base.RoundTrip(notResendable(r))
	}
	s := &sending{
		transport: t, req: r.Clone(r.Context()), lockOnly: lock != "",
		body: newBuffer(&share{budget: defaultBudget}, t.temp),
	}
	resp, err := s.roundTrip(r, guarded)
	if err == nil {
		if streaming, ok := resp.Body.(*attemptBody); ok {
			streaming.release = sync.OnceFunc(s.body.Close)
			return resp, nil
		}
	}
	s.body.Close()
	return resp, err
}

func (s *sending) roundTrip(r *http.Request, guarded bool) (*http.Response, error) {
	err := s.bufferBody(r)
	if err != nil && r.Response == nil {
		return nil, err
	}
	if s.lockOnly {
		s.req = notResendable(s.req)
	} else if guarded && err == nil {
		err = s.begin(r)
	}
	var resp *http.Response
	if err == nil {
		resp, err = s.run()
	}
	if err != nil {
		if s.op.Key == "" && r.Response != nil {
			s.op = OperationOf(r.Response) // what was redirected here has run
		}
		return nil, &OperationError{Operation: s.op, Err: err}
	}
	resp.Request = s.req.WithContext(context.WithValue(r.Context(), operationKey{}, s.op))
	return resp, nil
}

// A sending is one request on its way through its attempts.
type sending struct {
	*transport
	req      *http.Request // our own copy
	body     *buffer
	lockOnly bool
	op       Operation
	// sentBy is op.FirstSent or, if that is not known, the latest that it can be.
	sentBy time.Time

	// mayBeRunning says that the server may be at work under the key: the caller
	// supplied it, or an attempt ended without the handler's answer.
	mayBeRunning bool
	// namedError says that the last response is a 409 with an error code.
	namedError bool
	// unlikelyConflicts counts the bare 409s that came while mayBeRunning was false.
	unlikelyConflicts int
}

// begin gives the operation its key, its start and its end.
func (s *sending) begin(original *http.Request) error {
	if s.req.Header == nil {
		s.req.Header = http.Header{}
	}
	p, h := &s.Profile, s.req.Header
	// A redirect continues the operation. Under a new key, a caller that resumed
	// with the saved one would run it again.
	redirected := OperationOf(original.Response)
	generated, err := s.placeKey(redirected.Key)
	if err != nil {
		return err
	}
	s.mayBeRunning = !generated
	retention := cmp.Or(p.clientTTL(h), p.TTL, day)
	// The margin is for the last attempt to arrive in.
	window := retention - min(retention/10, time.Minute)
	s.sentBy = time.Now()
	switch {
	case generated:
		s.op.FirstSent = s.sentBy
	case redirected.Key != "":
		s.op.FirstSent, s.sentBy = redirected.FirstSent, redirected.Expires.Add(-window)
	default:
		if err := s.readFirstSent(); err != nil {
			return err
		}
	}
	s.op.Expires = s.sentBy.Add(window)
	if redirected.Key == "" && !generated && time.Now().After(s.op.Expires) {
		return errKeyTooOld
	}
	if err := s.placeFirstSent(generated); err != nil {
		return err
	}
	if generated && s.Save != nil {
		if err := s.Save(original, s.op); err != nil {
			return fmt.Errorf("saving the key: %w", err)
		}
	}
	return nil
}

func (s *sending) run() (*http.Response, error) {
	ctx := s.req.Context()
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	for ceiling := s.MinBackoff; ; ceiling += min(ceiling, s.MaxBackoff-ceiling) {
		resp, err := s.attempt()
		if !s.worthRetrying(resp, err) {
			return resp, err
		}
		if err != nil || resp.StatusCode >= http.StatusInternalServerError || resp.StatusCode == http.StatusRequestTimeout {
			s.mayBeRunning = true
		}
		wait := backoff(ceiling, resp)
		if !s.mayAttemptIn(wait) {
			return resp, err
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			discard(resp)
			return nil, ctx.Err()
		}
		if !s.mayAttemptIn(0) { // the process or the machine may have been paused
			return resp, err
		}
		discard(resp)
	}
}

func (s *sending) mayAttemptIn(wait time.Duration) bool {
	ctx := s.req.Context()
	deadline, hasDeadline := ctx.Deadline()
	switch {
	case ctx.Err() != nil, hasDeadline && wait >= time.Until(deadline):
		return false
	case s.MaxAttempts > 0 && s.op.Attempts >= s.MaxAttempts:
		return false
	case s.MaxAttempts == 0 && !hasDeadline && s.op.Attempts >= attemptsWithoutDeadline:
		return false
	}
	// By both clocks: the monotonic one stops while a laptop sleeps.
	return s.op.Key == "" || wait < min(time.Until(s.op.Expires), time.Until(s.op.Expires.Round(0)))
}
