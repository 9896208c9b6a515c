package oncehttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/onceward/onceward"
)

// lockTTL is how long the record of a lock that a crash freed lies about.
const lockTTL = time.Minute

// A call is one guarded request.
type call struct {
	*guard
	w        http.ResponseWriter
	r        *http.Request
	next     http.Handler
	memory   share
	lockOnly bool
}

// serveLocked holds a record as a lock. The record declares a point of no
// return that is never marked, so a crash or a panic frees it.
func (c *call) serveLocked(key string) {
	c.lockOnly = true
	scope, refused := c.scope(c.r, c.r.Method, requestPath(c.r), true)
	if refused == nil {
		refused = c.run(onceward.Request{
			Scope: scope, Key: key, Kind: c.Kind, Fingerprint: onceward.NoFingerprint,
			TTL: lockTTL, Timeout: c.Timeout, IgnoreMismatch: true, MarksNoReturn: true,
		})
	}
	if refused != nil {
		c.Profile.refuse(c.w, refused)
	}
}

func (c *call) run(req onceward.Request) *problem {
	client := c.r.Context()
	if x := exchangeFrom(client); x != nil && x.store == c.store && x.scope == req.Scope && x.key == req.Key {
		// Guarded twice. Reserving again would find our own record in progress,
		// and the outer guard would store that refusal as the answer.
		c.callNext(c.w, c.r)
		return nil
	}

	// A hang-up ends the wait for a duplicate, until detach is called.
	ctx, cancel := context.WithCancel(context.WithoutCancel(client))
	defer cancel()
	detach := context.AfterFunc(client, cancel)
	defer detach()

	var out *recorder
	var held *onceward.Claim
	var interrupted, selfSettled bool
	rec, err := c.store.Run(ctx, req, func(ctx context.Context, claim *onceward.Claim) error {
		if !detach() {
			return onceward.Retryable(fmt.Errorf("the client left before the handler started: %w", client.Err()))
		}
		out = newRecorder(c.w, c.MaxResponseBytes, &c.memory)
		if held = claim; !c.lockOnly {
			out.mark, out.withheld, out.claim = c.Profile.markFirst, c.Transactional, claim
		}
		x := &exchange{store: c.store, scope: req.Scope, key: req.Key, limit: c.MaxResponseBytes}
		if len(c.w.Header()) > 0 {
			x.outer = c.w.Header().Clone()
		}
		c.handle(ctx, claim, x, out)
		if selfSettled = claim.Settled(); selfSettled {
			return nil
		}
		outcome, cause := x.declared()
		if err := c.uncommitted(claim, out.status, outcome); err != nil {
			return err
		}
		// net/http would call this silence a 200, but the handler gave up.
		if interrupted = out.status == 0 && ctx.Err() != nil && outcome == 0; interrupted {
			return claim.Abandon(ctx, onceward.Response{}, cmp.Or(cause, context.Cause(ctx)))
		}
		return c.settle(ctx, claim, out, outcome, cause)
	})
	if out == nil {
		return c.answer(rec, err)
	}
	if err != nil {
		// Work that has had its effect still sends its client the true result.
		c.Logger.Error("onceward: a request's outcome was not recorded", "scope", req.Scope, "key", req.Key, "error", err)
	}
	progress := transactions.Progress(held)
	switch {
	case out.started:
		if progress.Committed != nil {
			c.Logger.Error("onceward: a response was streamed before its commit, so it is cut off and only a retry gets the committed one; do not flush first",
				"scope", req.Scope, "key", req.Key)
		}
		if progress.Committed != nil || progress.Uncommitted != nil && !selfSettled {
			panic(http.ErrAbortHandler) // it is too late for another response, and this one must not seem whole
		}
	case progress.Committed != nil:
		return c.answerCommitted(*progress.Committed)
	case !selfSettled && (progress.Uncommitted != nil || out.withheld && err != nil):
		return &problem{code: CodeStoreUnavailable, detail: "The request's result could not be recorded. Retry with the same key."}
	case out.status != 0:
	case interrupted && c.MarksNoReturn && !c.lockOnly && !progress.NoReturn && err == nil:
		return &problem{code: CodeServerBusy, detail: "The request was stopped before it had any effect. Retry with the same key."}
	case interrupted:
		return &problem{code: CodeOutcomeUnknown, status: http.StatusServiceUnavailable}
	case selfSettled:
		return c.answerSettled(ctx, req, out)
	}
	out.finish()
	return nil
}

// handle runs the handler. A panic passes through to Store.Run, which leaves the
// record unknown, and nothing that was held back reaches the client.
func (c *call) handle(ctx context.Context, claim *onceward.Claim, x *exchange, out *recorder) {
	if !c.lockOnly {
		x.claim = claim
	}
	returned := false
	defer func() {
		if _, cause := x.declared(); !returned && cause != nil && !claim.Settled() {
			// The handler's own account says more than http.ErrAbortHandler. If
			// this write fails, the record still becomes unknown.
			_ = claim.Abandon(ctx, onceward.Response{}, cause)
		}
	}()
	c.callNext(out, c.r.WithContext(context.WithValue(ctx, exchangeKey{}, x)))
	returned = true
}

// callNext calls the handler with a copy of the request. The server removes the
// temporary files of a multipart form only from the original.
func (c *call) callNext(w http.ResponseWriter, r *http.Request) {
	parsed := r.MultipartForm
	defer func() {
		if r.MultipartForm != parsed && r.MultipartForm != nil {
			_ = r.MultipartForm.RemoveAll()
		}
	}()
	c.next.ServeHTTP(w, r)
}

func (c *call) settle(ctx context.Context, claim *onceward.Claim, out *recorder, outcome Outcome, cause error) error {
	if c.lockOnly {
		return claim.Discard(ctx)
	}
	resp, whole := out.response()
	if !whole {
		claim.OmitResponse()
	}
	kept := resp
	if outcome == Unknown {
		kept = onceward.Response{}
	}
	if outcome == 0 && c.Policy != nil {
		outcome = c.Policy(c.r, resp)
	}
	if outcome == 0 {
		outcome = c.Profile.outcome(resp.Status)
		// A status says that nothing happened only of a handler that has not said otherwise.
		if (outcome == Release || outcome == Discard) && transactions.Progress(claim).NoReturn {
			outcome = Unknown
		}
	}
	if outcome == Complete {
		return claim.Complete(ctx, kept)
	}
	if cause == nil {
		cause = fmt.Errorf("the handler answered %d", resp.Status)
	}
	switch outcome {
	case Fail:
		return claim.Fail(ctx, kept, cause)
	case Release:
		return claim.Release(ctx, cause)
	case Discard:
		return claim.Discard(ctx)
	default:
		return claim.Abandon(ctx, kept, cause)
	}
}

// answer responds to a request whose handler was not started.
func (c *call) answer(rec *onceward.Record, err error) *problem {
	p := &c.Profile
	if mismatch, ok := errors.AsType[*onceward.MismatchError](err); ok && mismatch.Part != "" {
		return &problem{code: CodeRequestMismatch, detail: fmt.Sprintf(
			"This key was used for a request that differs in its %s. Repeat that request, or use a new key for a new one.", mismatch.Part)}
	}
	switch {
	case errors.Is(err, onceward.ErrMismatch):
		return &problem{code: CodeRequestMismatch}
	case errors.Is(err, onceward.ErrInProgress):
		return &problem{code: CodeInProgress}
	case errors.Is(err, onceward.ErrOutcomeUnknown):
		if !p.ReplayUnknown || rec == nil || rec.ResponseGone || !finalStatus(rec.Response.Status) {
			return &problem{code: CodeOutcomeUnknown}
		}
		c.replay(rec.Response, p.ReplayUnknownHeader)
		return nil
	case rec != nil && (rec.State == onceward.StateCompleted || rec.State == onceward.StateFailed):
		resp, refused := p.settledResponse(rec)
		if refused == nil {
			c.replay(resp, nil)
		}
		return refused
	case c.r.Context().Err() == nil:
		c.Logger.Error("onceward: a request was refused because it could not be reserved", "error", err)
	}
	return &problem{code: CodeStoreUnavailable}
}

// answerSettled responds for a handler that settled its claim and wrote nothing.
func (c *call) answerSettled(ctx context.Context, req onceward.Request, out *recorder) *problem {
	rec, err := c.store.Get(ctx, req.Scope, req.Key)
	if err != nil || (rec.State != onceward.StateCompleted && rec.State != onceward.StateFailed) {
		return &problem{code: CodeStoreUnavailable, detail: "The request ended without a result. Retry with the same key."}
	}
	resp, refused := c.Profile.settledResponse(rec)
	if refused == nil {
		h := c.w.Header()
		replaceHeader(h, out.header)
		restoreHeader(h, resp)
		c.Profile.markFirst(h)
		send(c.w, resp)
	}
	return refused
}
