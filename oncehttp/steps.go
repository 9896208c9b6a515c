package oncehttp

// This file is what Options.InSteps and Options.Input change about the end of a handler. The
// store already refuses any outcome while a step is unclear. What is left is to read a status
// in the light of the steps, and to keep from the client an answer that the record does not have.

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"

	"github.com/onceward/onceward"
)

// defaultProfile is only read.
var defaultProfile = DefaultProfile()

// abandonUnclear ends an attempt that has left a step running or unknown. Nothing that the
// handler wrote is kept, since it was written without knowing what that step did.
func (c *call) abandonUnclear(ctx context.Context, a *attempt, step string, cause error) error {
	a.overruled, c.abandoned = true, true
	return a.claim.Abandon(ctx, onceward.Response{}, errors.Join(fmt.Errorf("the handler ended while the outcome of its step %q was not known", step), cause))
}

// judgeAfterSteps corrects the outcome that the profile gave to a response which means status.
func (a *attempt) judgeAfterSteps(outcome Outcome, status int, resp onceward.Response) Outcome {
	progress := a.claim.Progress()
	if !progress.TookSteps {
		return outcome
	}
	if outcome == Discard {
		// The key is no longer free for a corrected request. A refusal for good must end the
		// operation, which would otherwise be unfinished for ever.
		outcome = defaultProfile.judge(status, resp, progress.NoReturn)
	}
	// A refusal or a redirect that comes before any step has not seen what earlier attempts did,
	// and has not undone it. A refusal after an unexplained error may be about a passing fault.
	unaware := !progress.StepCalled && (outcome == Fail || outcome == Complete && status/100 == 3)
	unexplained := progress.StepErr != nil && onceward.StateOf(progress.StepErr) == onceward.StateUnknown
	if unaware || outcome == Fail && unexplained {
		a.overruled = true
		return Unknown
	}
	return outcome
}

// turnedAway reports whether a handler has released a request with a 4xx, such as 429, and left
// no trace. A resumer must not then do what the client was told had not been done.
func (a *attempt) turnedAway(outcome Outcome, status int) bool {
	progress := a.claim.Progress()
	return outcome == Release && status/100 == 4 && !progress.TookSteps && !progress.NoReturn && maps.Equal(a.notes, a.claim.Notes())
}

// misleads reports whether the handler's response would pass for an outcome that the record does not have.
func (a *attempt) misleads(status int) bool {
	// A 5xx says only that the work may have happened, and has clients retry.
	return (a.overruled || a.claim.Progress().UnclearStep != "") && status < http.StatusInternalServerError
}

// interrupted returns the answer to an attempt that may have done part of its work.
func (c *call) interrupted(a *attempt) *problem {
	if a.claim.Progress().State == onceward.StateRetryable {
		return &problem{code: CodeUnfinished}
	}
	return c.outcomeUnknown(0)
}
