package oncehttp

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/onceward/onceward"
)

const (
	// lockTTL is how long a lock holds when its work may still be going on elsewhere.
	// It is what Midaz gives its own.
	lockTTL = 5 * time.Minute
	// lockKind keeps the guard's reconciler, which knows nothing of locks, from freeing one.
	lockKind = "onceward.lock"
)

// serveLocked holds a record as a lock. The record is removed when the work is known
// to have stopped, and is otherwise unknown until lockTTL has passed.
func (c *call) serveLocked(key string) *problem {
	c.lockOnly = true
	// Locks have a scope of their own, so that no client's key can name one.
	parts := slices.Concat(c.patternParts(requestPath(c.r)), []string{"locks"}, c.headerParts(c.r.Header))
	s := scopes{caller: c.Scope(c.r), parts: parts}
	var refused *problem
	if s.current, refused = c.joinScope(s.caller, parts); refused != nil {
		return refused
	}
	req := onceward.Request{
		Key: key, Kind: lockKind, Fingerprint: onceward.NoFingerprint,
		TTL: lockTTL, UnknownTTL: lockTTL, Timeout: c.Timeout, IgnoreMismatch: true,
		// Work that is only a transaction of this process cannot outlive its handler.
		MarksNoReturn: c.Transactional,
	}
	return c.inPlaces(s, req, func(p places) *problem {
		switch held, err := c.findEarlier(c.r.Context(), p, nil); {
		case err != nil:
			return c.lookUpFailed(err)
		case held != nil && held.State != onceward.StateRetryable:
			return c.answer(held, onceward.ErrInProgress)
		}
		req.Scope = p.current.scope
		return c.run(req)
	})
}

// settleLock frees the lock, unless the handler has only stopped waiting for the work.
func settleLock(ctx context.Context, claim *onceward.Claim, status int, declared Outcome, cause error) error {
	timedOut := ctx.Err() != nil && status >= http.StatusInternalServerError
	mayStillRun := declared == Unknown || declared == 0 && (timedOut || gatewayGaveUp(status))
	if !mayStillRun {
		return claim.Discard(ctx)
	}
	if cause == nil {
		cause = fmt.Errorf("the handler answered %d", status)
	}
	return claim.Abandon(ctx, onceward.Response{}, cause)
}
