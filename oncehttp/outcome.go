package oncehttp

import (
	"context"
	"net/http"
	"sync"

	"github.com/onceward/onceward"
)

// An Outcome is what a response does to its request's record. The zero value
// leaves the choice to the next in line: handler, then policy, then profile.
type Outcome uint8

const (
	// Complete stores the response as a success, and replays it.
	Complete Outcome = iota + 1
	// Fail stores the response as a final failure, and replays it.
	Fail
	// Release lets the same request run again.
	Release
	// Discard frees the key, so that a corrected request can use it.
	Discard
	// Unknown holds the record for a reconciler or an operator. Under
	// [Options.MarksNoReturn] it is Release until the handler has marked, and
	// under [Options.InSteps] unless a step is unknown.
	Unknown
)

// State returns the state that o stands for. A record that is discarded is retryable, if it is kept.
func (o Outcome) State() onceward.State {
	switch o {
	case Complete:
		return onceward.StateCompleted
	case Fail:
		return onceward.StateFailed
	case Release, Discard:
		return onceward.StateRetryable
	}
	return onceward.StateUnknown
}

// An exchange is what a guarded handler reaches through its context.
type exchange struct {
	store      *onceward.Store // nil under a Resumer, which is made before its store
	scope, key string
	claim      *onceward.Claim // nil on a lock-only route
	outer      http.Header     // the response's header as it was outside the guard; never written
	limit      int             // of a stored body

	// A handler under http.TimeoutHandler may write these after we return.
	mu      sync.Mutex
	outcome Outcome
	cause   error
}

type exchangeKey struct{}

func exchangeFrom(ctx context.Context) *exchange {
	x, _ := ctx.Value(exchangeKey{}).(*exchange)
	return x
}

func (x *exchange) declared() (Outcome, error) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.outcome, x.cause
}

// ClaimFrom returns the claim of the guarded request that ctx belongs to. It is
// nil for an unguarded or lock-only request, and the claim's read-only methods,
// Note, MarkNoReturn and OmitResponse are safe on nil.
//
// A handler may settle the claim itself. The middleware then stores nothing,
// and sends what the handler wrote or, if it wrote nothing, what it stored.
func ClaimFrom(ctx context.Context) *onceward.Claim {
	if x := exchangeFrom(ctx); x != nil {
		return x.claim
	}
	return nil
}

// SetOutcome overrules the policy and the profile for the request that ctx
// belongs to. The last call counts, unless the handler then panics. With
// [Unknown] the response is sent but not kept, so that no profile replays it.
// On a lock-only route, Unknown holds the lock and any other outcome frees it.
// On an unguarded request it does nothing.
func SetOutcome(ctx context.Context, outcome Outcome) {
	if x := exchangeFrom(ctx); x != nil {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.outcome = outcome
	}
}

// SetCause records why the request that ctx belongs to did not succeed. The
// text is stored for operators and reconcilers, and never sent to the client.
// A handler that names a cause and writes nothing leaves the outcome unknown.
// On an unguarded request it does nothing.
func SetCause(ctx context.Context, cause error) {
	if x := exchangeFrom(ctx); x != nil {
		x.mu.Lock()
		defer x.mu.Unlock()
		x.cause = cause
	}
}
