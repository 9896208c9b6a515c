package oncehttp

import (
	"context"
	"fmt"
	"net/http"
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
func (c *call) serveLocked(key string) {
	c.lockOnly = true
	scope, refused := c.scope(c.r, c.r.Method, requestPath(c.r), true)
	if refused == nil {
		refused = c.run(onceward.Request{
			Scope: scope, Key: key, Kind: lockKind, Fingerprint: onceward.NoFingerprint,
			TTL: lockTTL, UnknownTTL: lockTTL, Timeout: c.Timeout, IgnoreMismatch: true,
			// Work that is only a transaction of this process cannot outlive its handler.
			MarksNoReturn: c.Transactional,
		})
	}
	if refused != nil {
		c.Profile.refuse(c.w, refused)
	}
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
