package oncehttp

import (
	"errors"
	"fmt"
	"net/http"
	"strings"

	"github.com/onceward/onceward"
)

// markFirst edits the header of a response that is not a replay.
func (c *call) markFirst(h http.Header) {
	c.Profile.markFirst(h)
	if c.abandoned {
		setHeaders(h, c.reconcilingHeader())
	}
}

// reconciling reports whether a reconciler looks into this request's record if it is unknown.
func (c *call) reconciling() bool {
	return !c.lockOnly && (c.Reconciler != "" || c.store.HasReconciler(c.Kind))
}

// reconcilingHeader returns what to add to an answer about an unknown record.
func (c *call) reconcilingHeader() http.Header {
	if !c.reconciling() {
		return nil
	}
	return c.Profile.ReconcilingHeader
}

// needsUnnested reports whether the client would not wait for the reconciler after a
// refusal of the usual shape.
func (c *call) needsUnnested() bool {
	agent := c.Profile.UnnestedAgent
	return agent != "" && strings.Contains(c.r.UserAgent(), agent) && c.reconciling()
}

// outcomeUnknown returns that refusal. A zero status is the profile's.
func (c *call) outcomeUnknown(status int) *problem {
	return &problem{code: CodeOutcomeUnknown, status: status, header: c.reconcilingHeader(), unnested: c.needsUnnested()}
}

// answer responds to a request whose handler was not started.
func (c *call) answer(rec *onceward.Record, err error) *problem {
	p := &c.Profile
	if mismatch, ok := errors.AsType[*onceward.MismatchError](err); ok && mismatch.Part != "" {
		return &problem{code: CodeRequestMismatch, detail: fmt.Sprintf(
			"This key was used for a request that differs in its %s. Repeat that request, or use a new key for a new one.", mismatch.Part)}
	}
	running, unknown := errors.Is(err, onceward.ErrInProgress), errors.Is(err, onceward.ErrOutcomeUnknown)
	switch {
	case errors.Is(err, onceward.ErrMismatch):
		return &problem{code: CodeRequestMismatch}
	case errors.Is(err, onceward.ErrTooOld):
		return &problem{code: CodeTooOld}
	case c.lockOnly && (running || unknown):
		return &problem{code: CodeInProgress, spelled: p.LockedCode, detail: "Another request for this resource may still be running. Retry later."}
	case running:
		return &problem{code: CodeInProgress}
	case unknown:
		if !p.ReplayUnknown || rec == nil || rec.ResponseGone || !finalStatus(rec.Response.Status) {
			return c.outcomeUnknown(0)
		}
		return c.replay(rec.Response, rec.Revision, p.ReplayUnknownHeader, c.reconcilingHeader())
	case rec != nil && (rec.State == onceward.StateCompleted || rec.State == onceward.StateFailed):
		resp, refused := p.settledResponse(rec)
		if refused != nil {
			return refused
		}
		return c.replay(resp, rec.Revision)
	case c.r.Context().Err() == nil:
		c.logError("onceward: a request was refused because it could not be reserved", err)
	}
	return &problem{code: CodeStoreUnavailable}
}
