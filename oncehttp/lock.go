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
	scope, refused := c.joinScope(c.Scope(c.r), parts)
	if refused != nil {
		return refused
	}
	return c.run(onceward.Request{
		Scope: scope, Key: key, Kind: lockKind, Fingerprint: onceward.NoFingerprint,
		TTL: lockTTL, UnknownTTL: lockTTL, Timeout: c.Timeout, IgnoreMismatch: true,
		// Work that is only a transaction of this process cannot outlive its handler.
		MarksNoReturn: c.Transactional,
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
