package oncerpc

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"math/rand/v2"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/onceward/onceward/adapter"
)

// ClientOptions configures a client's interceptor. The zero value suits a [Guard] with default options.
type ClientOptions struct {
	// KeyField is the server's [Options.KeyField]. A request that has set it gets no other key.
	KeyField string

	// MaxAttempts limits how often the interceptor sends one call. Default: 5, but 1 for
	// grpc-go, whose channels have a retry policy of their own.
	MaxAttempts int

	// MinBackoff is the longest wait before the first retry, and doubles with each up to
	// MaxBackoff. The wait is random in the upper half of that, and is added to the delay in a
	// google.rpc.RetryInfo. Defaults: 200 ms and 10 s.
	MinBackoff, MaxBackoff time.Duration
}

// An Operation is one intent, however many calls it takes. Save it to retry after a restart.
type Operation struct {
	// Key is the idempotency key. It may be empty if the request has its own.
	Key string
	// FirstSent is when the first try was sent. A server refuses a try that comes too long
	// after it for a record to be left. If it is zero, no age is claimed.
	FirstSent time.Time
}

// NewOperation returns an operation with a random key, first sent now.
func NewOperation() Operation { return Operation{Key: cryptorand.Text(), FirstSent: time.Now()} }

type operationKey struct{}

// WithOperation returns a context whose unary calls are all tries of op, for a caller that retries
// above the client's interceptor. Use it for nothing else: an equal request would be taken for a retry.
func WithOperation(ctx context.Context, op Operation) context.Context {
	return context.WithValue(ctx, operationKey{}, op)
}

// A Client is the part of a client's interceptor that does not depend on the library.
type Client struct{ opts ClientOptions }

// NewClient returns a client. A bad option gets an error that matches [onceward.ErrInvalid].
func NewClient(opts ClientOptions) (*Client, error) {
	if opts.MaxAttempts < 0 || opts.MinBackoff < 0 || opts.MaxBackoff < 0 {
		return nil, invalid("a limit in ClientOptions is negative: use zero for the default")
	}
	var err error
	if opts.KeyField, err = checkedKeyField(opts.KeyField); err != nil {
		return nil, err
	}
	opts.MaxAttempts = cmp.Or(opts.MaxAttempts, 5)
	opts.MaxBackoff = cmp.Or(opts.MaxBackoff, max(opts.MinBackoff, 10*time.Second))
	opts.MinBackoff = cmp.Or(opts.MinBackoff, min(opts.MaxBackoff, 200*time.Millisecond))
	if opts.MinBackoff > opts.MaxBackoff {
		return nil, invalid("ClientOptions.MinBackoff is longer than MaxBackoff")
	}
	return &Client{opts}, nil
}

// A Try sends a call once, with some metadata added to its own. It returns nil for a success.
// With the status it says whether that came from the server, and not from a broken connection.
type Try func(ctx context.Context, added Metadata) (st *status.Status, fromServer bool)

// Invoke gives a unary call one key, and tries it until an answer is final, the attempts are used
// up or the next one would come after ctx has ended. The last try's result is the call's.
func (c *Client) Invoke(ctx context.Context, call *Call, try Try) {
	op, given := ctx.Value(operationKey{}).(Operation)
	if given {
		ctx = WithOperation(ctx, Operation{}) // a handler in the same process makes calls of its own
	}
	if op.Key == "" && len(call.sentKeys(c.opts.KeyField)) == 0 {
		op = NewOperation()
	}
	ceiling := c.opts.MinBackoff
	for attempts := 1; ; attempts++ {
		st, fromServer := try(ctx, op.metadata(call))
		if attempts == c.opts.MaxAttempts || !worthRetrying(st, fromServer) || !pause(ctx, backoff(ceiling, st)) {
			return
		}
		ceiling += min(ceiling, c.opts.MaxBackoff-ceiling)
	}
}

// metadata returns what to add to the call for a try that is sent now.
func (op Operation) metadata(call *Call) Metadata {
	added := Metadata{}
	if !call.hasSideEffects() {
		return added
	}
	if op.Key != "" {
		added.Append(KeyMetadata, op.Key)
	}
	if !op.FirstSent.IsZero() && len(call.Metadata[AgeMetadata]) == 0 {
		added.Append(AgeMetadata, adapter.AgeSince(op.FirstSent))
	}
	return added
}

func worthRetrying(st *status.Status, fromServer bool) bool {
	switch codeOf(st) {
	case code.Code_UNAVAILABLE:
		return true
	case code.Code_RESOURCE_EXHAUSTED:
		return readDetail(st, &errdetails.RetryInfo{})
	case code.Code_UNKNOWN, code.Code_INTERNAL, code.Code_INVALID_ARGUMENT:
		return !fromServer // a response that breaks off gets any of these
	}
	return false
}

func backoff(ceiling time.Duration, st *status.Status) time.Duration {
	var advice errdetails.RetryInfo
	readDetail(st, &advice)
	asked := min(max(advice.GetRetryDelay().AsDuration(), 0), maxRetryDelay)
	return asked + ceiling/2 + rand.N(ceiling/2+1)
}

// maxRetryDelay bounds the wait that a server can ask for.
const maxRetryDelay = time.Hour

// pause waits for d, and reports whether there is still time for a try.
func pause(ctx context.Context, d time.Duration) bool {
	if deadline, ok := ctx.Deadline(); ok && d >= time.Until(deadline) {
		return false
	}
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
