package oncerpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
)

// An attempt is one keyed call on its way through the store.
type attempt struct {
	*Guard
	call    *Call
	req     onceward.Request
	handler Handler

	// claim is nil unless the handler was started.
	claim  *onceward.Claim
	result Result
	// selfSettled means that the handler settled its own claim.
	selfSettled bool
}

// repeats reports whether an outer attempt, which may be nil, is for this very call.
func (a *attempt) repeats(outer *attempt) bool {
	return outer != nil && outer.store == a.store && outer.req.Scope == a.req.Scope && outer.req.Key == a.req.Key &&
		outer.req.Kind == a.req.Kind && outer.req.Fingerprint.Equal(a.req.Fingerprint)
}

func (a *attempt) serve(caller context.Context) *Reply {
	// A hang-up ends the wait for a duplicate, until detach is called.
	ctx, cancel := context.WithCancel(context.WithoutCancel(caller))
	defer cancel()
	detach := context.AfterFunc(caller, cancel)
	defer detach()

	rec, err := a.store.Run(ctx, a.req, func(ctx context.Context, claim *onceward.Claim) error {
		if !detach() {
			return onceward.Retryable(fmt.Errorf("the caller left before the handler started: %w", caller.Err()))
		}
		a.claim = claim
		a.result = a.handler.Run(context.WithValue(ctx, guardedKey{}, guarded{claim, a}))
		a.selfSettled = claim.Settled()
		if a.selfSettled {
			return nil
		}
		return a.settle(ctx)
	})
	if a.claim == nil {
		return a.answer(caller, rec, err)
	}
	if err != nil {
		a.logError("onceward: a call's outcome was not recorded", err)
	}
	return a.conclude(err == nil)
}

var errRolledBack = errors.New("the handler succeeded after its transaction was rolled back; return an error")

func (a *attempt) transactional() bool { return a.opts.Methods[a.call.Method].Transactional }

// settle records the handler's result. A result that may speak of writes which were not
// committed cannot stand.
func (a *attempt) settle(ctx context.Context) error {
	progress := a.claim.Progress()
	switch {
	case progress.Uncommitted != nil:
		return progress.Uncommitted
	case progress.UnclearStep != "":
		return a.claim.Abandon(ctx, onceward.Response{}, cmp.Or(a.result.Err, progress.StepErr))
	case progress.RolledBack && a.transactional() && a.result.Err == nil:
		return errRolledBack
	}

	state := a.outcome(a.call, a.result, progress.NoReturn)
	if state == onceward.StateRetryable || state == onceward.StateUnknown {
		return a.claim.Settle(ctx, state, onceward.Response{}, a.result.Err)
	}
	reply := &Reply{Message: a.result.Message, Status: a.result.Status}
	reply.Header, reply.Trailer = a.handler.Metadata()
	resp, err := encode(reply)
	if err != nil {
		a.logError("onceward: a reply cannot be stored, so retries will not get it", err)
		a.claim.OmitResponse()
	}
	// The status's message stays out of the cause, which OmitResponse does not cover.
	return a.claim.Settle(ctx, state, resp, fmt.Errorf("the handler answered %v", codeOf(a.result.Status)))
}

// outcome asks the handler's error, then the policy, then the table. With noReturn, the
// handler has said that it was about to have its effect.
func (g *Guard) outcome(call *Call, result Result, noReturn bool) onceward.State {
	if result.Err == nil {
		return onceward.StateCompleted
	}
	if declared := onceward.StateOf(result.Err); declared != onceward.StateUnknown {
		return declared
	}
	if g.opts.Policy != nil {
		switch chosen := g.opts.Policy(call, result.Status); chosen {
		case 0:
		case onceward.StateFailed, onceward.StateRetryable:
			return chosen
		default:
			return onceward.StateUnknown
		}
	}
	state := judge(result.Status)
	if state == onceward.StateRetryable && (noReturn || result.PassedOn) {
		// A status says that nothing happened only of the server that made it, unless that has said otherwise.
		return onceward.StateUnknown
	}
	return state
}

// conclude chooses what the caller of a handler that ran gets: as a rule its result, even if
// that could not be recorded.
func (a *attempt) conclude(recorded bool) *Reply {
	progress := a.claim.Progress()
	switch {
	case progress.Committed != nil:
		committed := a.stored(onceward.StateCompleted, *progress.Committed)
		if a.result.Err == nil && proto.Equal(committed.Message, a.result.Message) {
			return nil
		}
		return committed
	case progress.UnclearStep != "":
		return refuse(ReasonOutcomeUnknown, "") // any other answer would say more than is known
	case !a.selfSettled && (progress.Uncommitted != nil || a.transactional() && !recorded):
		return refuse(ReasonStoreUnavailable, "The call's result could not be recorded. Retry with the same key.")
	}
	return nil
}

// answer replies to a call whose handler was not started.
func (a *attempt) answer(caller context.Context, rec *onceward.Record, err error) *Reply {
	if mismatch, ok := errors.AsType[*onceward.MismatchError](err); ok {
		return refuseMismatch(mismatch.Part)
	}
	switch {
	case errors.Is(err, onceward.ErrInProgress):
		return refuse(ReasonInProgress, "")
	case errors.Is(err, onceward.ErrOutcomeUnknown):
		return refuse(ReasonOutcomeUnknown, "")
	case errors.Is(err, onceward.ErrTooOld):
		return refuse(ReasonRequestTooOld, "")
	case rec != nil && (rec.State == onceward.StateCompleted || rec.State == onceward.StateFailed):
		if rec.ResponseGone {
			return refuseWithoutResponse(rec.State)
		}
		reply := a.stored(rec.State, rec.Response)
		if ReasonOf(reply.Status) == "" {
			reply.Header.Append(ReplayedMetadata, "true")
		}
		return reply
	case caller.Err() == nil:
		a.logError("onceward: a call was refused because it could not be reserved", err)
	}
	return refuse(ReasonStoreUnavailable, "")
}

// stored returns the reply in a completed or failed record's response, or else a refusal.
func (a *attempt) stored(state onceward.State, resp onceward.Response) *Reply {
	reply, err := decode(a.call, state, resp)
	if err == nil {
		return reply
	}
	if len(resp.Body) > 0 {
		a.logError("onceward: a stored reply cannot be read; correct it with 'onceward resolve --amend'", err)
	}
	return refuseWithoutResponse(state)
}

func refuseWithoutResponse(state onceward.State) *Reply {
	if state == onceward.StateFailed {
		return refuse(ReasonRequestFailed, "")
	}
	return refuse(ReasonResponseGone, "")
}

func refuseMismatch(part string) *Reply {
	switch part {
	case "":
		return refuse(ReasonRequestMismatch, "")
	case "kind":
		part = "method"
	}
	return refuse(ReasonRequestMismatch, fmt.Sprintf(
		"This key was used for a request that differs in its %s. Repeat that request, or use a new key for a new one.", part))
}

func (a *attempt) logError(message string, err error) {
	a.log.Error(message, "scope", a.req.Scope, "key", a.req.Key, "method", a.call.Method, "error", fmt.Sprint(err))
}
