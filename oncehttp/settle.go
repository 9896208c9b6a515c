package oncehttp

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/onceward/onceward"
)

// gatewayStatuses say that an intermediary has stopped waiting, and not that the work
// has stopped: 502 and 504, Cloudflare's 520 and 524, and some proxies' 598 and 599.
var gatewayStatuses = []int{http.StatusBadGateway, http.StatusGatewayTimeout, 520, 524, 598, 599}

func gatewayGaveUp(status int) bool { return slices.Contains(gatewayStatuses, status) }

// settle records the handler's response, with the outcome that it declared, if any.
func (c *call) settle(ctx context.Context, a *attempt, outcome Outcome, cause error) error {
	claim := a.claim
	if c.out.whole() {
		defer awaitWrite(c.out.written)()
	}
	resp, err := c.out.response()
	if err != nil {
		c.logError("onceward: a response cannot be stored, so retries will not get it", err)
	}
	if err != nil || !c.out.whole() {
		claim.OmitResponse()
	}
	kept := resp
	if outcome == Unknown {
		kept = onceward.Response{}
	}
	if outcome == 0 && c.Policy != nil {
		outcome = c.Policy(c.r, resp)
	}
	status, rpcError := rpcMeaning(resp)
	if outcome == 0 {
		outcome = c.Profile.judge(status, resp, claim.Progress().NoReturn)
		outcome = a.judgeAfterSteps(outcome, status, resp)
	}
	if c.Reconciler != "" && outcome == Unknown && a.declared == 0 && claim.Progress().Uncommitted == nil {
		outcome = Release // it has no transaction that committed or is in doubt
	}
	if c.Input != nil && a.turnedAway(outcome, status) {
		outcome = Discard
	}
	if a.overruled {
		kept = onceward.Response{}
	}
	if outcome == Discard {
		return claim.Discard(ctx)
	}
	if outcome == Complete {
		c.noteRedirectHost(ctx, claim, resp.Status)
	} else if cause == nil {
		cause = fmt.Errorf("the handler answered %d%s", resp.Status, rpcError)
	}
	err = claim.Settle(ctx, outcome.State(), kept, cause)
	c.abandoned = outcome.State() == onceward.StateUnknown && claim.Progress().State != onceward.StateRetryable
	// A goroutine that the handler left behind may have begun a step since it returned.
	a.overruled = a.overruled || errors.Is(err, onceward.ErrOutcomeUnknown)
	return err
}

// judge returns the outcome of a response that means status. With noReturn, the handler
// has said that it was about to have its effect.
func (p *Profile) judge(status int, resp onceward.Response, noReturn bool) Outcome {
	outcome := p.outcome(status)
	if outcome == Fail && status/100 == 4 && invitesRetry(resp.Header) {
		outcome = Release
		if p.recognize(status, resp.Body) == CodeOutcomeUnknown {
			return Unknown // it invites a retry, but says that the work may have run
		}
	}
	// A status says that nothing happened only of a handler that has not said otherwise.
	switch {
	case !noReturn || outcome != Release && outcome != Discard:
		return outcome
	case outcome == Discard && status == http.StatusBadRequest:
		return Fail // the work began, and then refused for good
	}
	return Unknown
}

// invitesRetry reports whether a response asks for the same request again later.
func invitesRetry(h map[string][]string) bool {
	for _, name := range []string{shouldRetryHeader, "X-Should-Retry"} {
		if advice := fieldValue(h, name); advice != "" {
			return strings.EqualFold(advice, "true")
		}
	}
	return fieldValue(h, "Retry-After") != ""
}

// fieldValue is http.Header.Get for a map whose names may not be canonical.
func fieldValue(h map[string][]string, name string) string {
	for spelled, values := range h {
		if len(values) > 0 && strings.EqualFold(spelled, name) {
			return strings.TrimSpace(values[0])
		}
	}
	return ""
}
