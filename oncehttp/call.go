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

// A call is one guarded request.
type call struct {
	*guard
	w        http.ResponseWriter
	r        *http.Request
	next     http.Handler
	memory   share
	lockOnly bool
	age      claimedAge
	// earlier is the operation ID of the record that the request has under earlier rules, if any.
	earlier string
	// digestKeys is that of the places in which the record was looked for.
	digestKeys int

	// out has the handler's response. It is nil unless the handler was started.
	out *recorder
	// stored is set if the client is to get a response from the store instead.
	stored *storedAnswer
	// abandoned means that the handler's response left its outcome unknown.
	abandoned bool
}

// An attempt is what became of a handler that was started.
type attempt struct {
	claim       *onceward.Claim
	declared    Outcome // through SetOutcome
	selfSettled bool
	// gaveUp means that it wrote nothing, though it had not succeeded.
	gaveUp bool
	// answersLater means that it wrote nothing, and its framework answers for it.
	answersLater bool
	// overruled means that its steps kept its response from being the outcome.
	overruled bool
	// notes are those that it began with, if the guard has an Input.
	notes map[string]string
}

// guardedTwice reports whether an outer guard is running this very request.
func (c *call) guardedTwice(req onceward.Request) bool {
	outer := exchangeFrom(c.r.Context())
	return outer != nil && outer.store == c.store && outer.scope == req.Scope && outer.key == req.Key
}

// run answers the request, or returns the refusal to answer it with.
func (c *call) run(req onceward.Request) *problem {
	if c.guardedTwice(req) {
		// Reserving again would find our own record in progress,
		// and the outer guard would store that refusal as the answer.
		c.callNext(c.w, c.r)
		return nil
	}
	decided := false
	defer func() {
		if c.out != nil {
			// After a panic, a framework's recovery may answer through the handler's writer.
			c.out.transparent = c.out.transparent || !decided && !c.out.started
			c.out.close()
		}
	}()

	// The client is waited for only after this, when nothing of the store's is held.
	refused := c.decide(req)
	decided = true
	switch {
	case refused != nil:
		return refused
	case c.stored != nil:
		c.abortOnError(c.stored.send(c.w))
	case !c.out.transparent:
		c.abortOnError(c.out.finish())
	}
	return nil
}

// abortOnError breaks the connection after an error, so that part of a response does not
// pass for the whole.
func (c *call) abortOnError(err error) {
	if err != nil {
		c.logError("onceward: a response could not be sent whole", err)
		panic(http.ErrAbortHandler)
	}
}

// decide runs the handler if the store lets it, and records the outcome. Unless it
// returns a refusal, it leaves the answer in c.stored or else in c.out.
func (c *call) decide(req onceward.Request) *problem {
	// A hang-up ends the wait for a duplicate, until detach is called.
	client := c.r.Context()
	ctx, cancel := context.WithCancel(context.WithoutCancel(client))
	defer cancel()
	detach := context.AfterFunc(client, cancel)
	defer detach()

	var permit readPermit
	defer permit.release()
	req.AwaitMemory = permit.await
	c.setAge(&req)

	var a attempt
	earlierEnded := false
	rec, err := c.runPastRedirects(ctx, req, func(ctx context.Context, claim *onceward.Claim) error {
		permit.release()
		if c.earlier != "" && claim.OperationID() != c.earlier {
			earlierEnded = true
			return claim.Discard(ctx)
		}
		if !detach() {
			return onceward.Retryable(fmt.Errorf("the client left before the handler started: %w", client.Err()))
		}
		if err := c.confirmDigestKeys(ctx, c.digestKeys); err != nil {
			if failure := claim.Discard(ctx); failure != nil {
				return failure
			}
			return err
		}
		a.claim = claim
		return c.work(ctx, req.Scope, req.Key, &a)
	})
	if earlierEnded && err == nil {
		return noEarlierRecord
	}
	if c.out == nil && errors.Is(err, errPlacesChanged) {
		return placesChanged
	}
	if c.out == nil {
		return c.answer(rec, err)
	}
	c.out.claim = nil // it has a copy of the response, which must not wait for the client
	if err != nil {
		// Work that has had its effect still sends its client the true result.
		c.logError("onceward: a request's outcome was not recorded", err, "scope", req.Scope, "key", req.Key)
	}
	return c.conclude(ctx, req, &a, err == nil)
}

// work runs the handler, and settles the attempt's claim.
func (c *call) work(ctx context.Context, scope, key string, a *attempt) error {
	c.out = newRecorder(c.w, c.MaxResponseBytes, &c.memory, c.temp)
	deadline, _ := ctx.Deadline() // Store.Run always sets one
	c.out.patience = time.Now().Add(time.Until(deadline) / 2)
	x := &exchange{store: c.store, scope: scope, key: key, limit: c.MaxResponseBytes}
	if !c.lockOnly {
		c.out.mark, c.out.withheld, c.out.claim = c.markFirst, c.onlyCommits(), a.claim
		x.claim = a.claim
	}
	if len(c.w.Header()) > 0 {
		x.outer = c.w.Header().Clone()
	}
	if c.Input != nil {
		a.notes = a.claim.Notes()
	}
	c.handle(ctx, a.claim, x)
	a.selfSettled = a.claim.Settled()
	if a.selfSettled {
		return nil
	}
	outcome, cause := x.declared()
	a.declared = outcome
	progress := a.claim.Progress()
	if progress.UnclearStep != "" {
		return c.abandonUnclear(ctx, a, progress.UnclearStep, cause)
	}
	if err := c.uncommitted(a.claim, c.out.status, outcome); err != nil {
		return err
	}

	// net/http would call silence a 200, but a handler that is out of time, has named
	// a cause, or has had an error from a step has given up.
	silent := c.out.status == 0 && outcome == 0
	if silent && cause == nil {
		cause = progress.StepErr
	}
	a.gaveUp = silent && (ctx.Err() != nil || cause != nil && !c.lockOnly)
	switch {
	case a.gaveUp:
		return a.claim.Abandon(ctx, onceward.Response{}, cmp.Or(cause, context.Cause(ctx)))
	case c.out.status == 0:
		hidden := hiddenResponse(c.w)
		a.answersLater = hidden != nil
		if a.answersLater && silent && !c.lockOnly {
			c.logError("onceward: the guard cannot see a response, so its outcome is unknown", hidden, "scope", scope, "key", key)
			return a.claim.Abandon(ctx, onceward.Response{}, hidden)
		}
	}
	if c.lockOnly {
		return settleLock(ctx, a.claim, c.out.status, outcome, cause)
	}
	return c.settle(ctx, a, outcome, cause)
}

// conclude chooses what the client of an attempt gets: as a rule, what the handler wrote.
func (c *call) conclude(ctx context.Context, req onceward.Request, a *attempt, recorded bool) *problem {
	out, progress := c.out, a.claim.Progress()
	switch {
	case out.started:
		if progress.Committed != nil {
			c.Logger.Error("onceward: a response was streamed before its commit, so it is cut off and only a retry gets the committed one; do not flush first",
				"scope", req.Scope, "key", req.Key)
		}
		if progress.Committed != nil || progress.Uncommitted != nil && !a.selfSettled || a.misleads(out.status) {
			panic(http.ErrAbortHandler) // it is too late for another response, and this one must not seem whole
		}
	case progress.Committed != nil:
		return c.answerFirst(&onceward.Record{State: onceward.StateCompleted, Response: *progress.Committed}, c.w.Header())
	case a.misleads(out.status):
		return c.interrupted(a)
	case !a.selfSettled && (progress.Uncommitted != nil || out.withheld && !recorded):
		return &problem{code: CodeStoreUnavailable, detail: "The request's result could not be recorded. Retry with the same key."}
	case a.answersLater:
		replaceHeader(c.w.Header(), out.header)
		out.transparent = true
	case c.abandoned && a.declared == Unknown && out.status >= http.StatusBadRequest && c.needsUnnested():
		return c.outcomeUnknown(out.status)
	case out.status != 0:
	case a.gaveUp && (c.InSteps || c.Input != nil) && progress.State == onceward.StateRetryable:
		return &problem{code: CodeUnfinished}
	case a.gaveUp && c.MarksNoReturn && !c.lockOnly && !progress.NoReturn && recorded:
		return &problem{code: CodeServerBusy, detail: "The request was stopped before it had any effect. Retry with the same key."}
	case a.gaveUp:
		return c.outcomeUnknown(http.StatusServiceUnavailable)
	case a.selfSettled:
		rec, err := c.store.Get(ctx, req.Scope, req.Key)
		if err != nil || (rec.State != onceward.StateCompleted && rec.State != onceward.StateFailed) {
			return &problem{code: CodeStoreUnavailable, detail: "The request ended without a result. Retry with the same key."}
		}
		return c.answerFirst(rec, out.header)
	}
	return nil
}

// handle runs the handler. A panic passes through to Store.Run, which leaves the
// record unknown, and nothing that was held back reaches the client.
func (c *call) handle(ctx context.Context, claim *onceward.Claim, x *exchange) {
	returned := false
	defer func() {
		if _, cause := x.declared(); !returned && cause != nil && !claim.Settled() {
			// The handler's own account says more than http.ErrAbortHandler. If
			// this write fails, the record still becomes unknown.
			_ = claim.Abandon(ctx, onceward.Response{}, cause)
		}
	}()
	r := c.r.WithContext(context.WithValue(ctx, exchangeKey{}, x))
	if !c.lockOnly {
		r.Header = withDecodableCodings(r.Header)
	}
	c.callNext(c.out, r)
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
