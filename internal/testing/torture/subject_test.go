package torture

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/rig"
)

// A subject is a real store that is given the model's operations. Its clocks and its
// background work move only when they are told to.
type subject struct {
	*onceward.Store
	*clocks
	path string
	tick func()
	// logged means that the next opening expires no row by range. The one after does.
	logged bool
}

func (s *subject) open(t require.TestingT, m mode) {
	opts := m.options()
	opts.UnknownTTL = unknownUnits * unit
	tuned := tuning(s.read)
	if s.logged {
		tuned.MinExpired = loggedExpiry
	}
	s.logged = !s.logged
	store, file, err := rig.Open(s.path, opts, tuned, nil)
	require.NoError(t, err)
	s.Store, s.tick = store, file.Tick
}

// A held claim is one that a client may use, however stale it is.
type held struct {
	*onceward.Claim
	key, id string
}

// A client makes operations, one at a time.
type client struct {
	name   string
	made   int
	claims []held
	// takesSteps is for a client that is alone, since a reservation and the start of its step are two writes.
	takesSteps bool
	// inStep has a function for each claim whose step's work is waiting for its end.
	inStep map[*onceward.Claim]func(body string, workErr error) error
}

const modelStep = "charge"

// startStep returns once the step's work has begun, or the step has been answered from the store.
func (c *client) startStep(claim *onceward.Claim, opts ...onceward.StepOption) (stepView, error) {
	var (
		body         string
		workErr, err error
	)
	resume, stop := iter.Pull(func(wait func(struct{}) bool) {
		body, err = onceward.Step(context.Background(), claim, modelStep, func(context.Context, string) (string, error) {
			wait(struct{}{})
			return body, workErr
		}, opts...)
	})
	if _, waiting := resume(); waiting {
		c.inStep[claim] = func(value string, ending error) error {
			body, workErr = value, ending
			stop()
			delete(c.inStep, claim)
			return err
		}
		return stepView{State: onceward.StateRunning}, nil
	}
	if _, failed := errors.AsType[*onceward.FailedError](err); failed {
		return stepView{State: onceward.StateFailed}, nil
	}
	return stepView{State: onceward.StateCompleted, Body: body}, err
}

// forgetClaims lets the steps that are waiting return. The store must be closed.
func (c *client) forgetClaims() {
	c.claims = nil
	for _, end := range c.inStep {
		_ = end("", errUnclear)
	}
}

// invent makes an operation of choices, each of which is below the number given.
func (c *client) invent(choose func(int) int, keys []string, now int) (operation, *onceward.Claim) {
	c.made++
	op := operation{Key: keys[choose(len(keys))], Now: now, ID: fmt.Sprint(c.name, "-", c.made), Lease: 1 + choose(2)}
	verbs := []verb{
		reserve, reserve, reserve, reserve, reserve, look, look, resolve, resolve, transact,
		complete, complete, fail, release, release, discard, discard, abandon, abandon, note, mark, extend,
	}
	if len(c.claims) == 0 {
		verbs = verbs[:10]
	}
	if c.takesSteps {
		verbs = append(slices.Clone(verbs), resolveStep, resolveStep, resolveStep)
	}
	switch op.Verb = verbs[choose(len(verbs))]; op.Verb {
	case reserve, transact:
		op.Variant, op.TTL, op.Reference = choose(8)/7, 1+choose(2), 3*(choose(4)/3)
		op.Marks = op.Verb == reserve && choose(4) == 3
		if c.takesSteps && op.Verb == reserve {
			op.Steps = []stepping{withoutSteps, startsStep, startsStep, startsRepeatableStep, skipsStep}[choose(5)]
		}
	case resolve, resolveStep:
		op.Verdict = []onceward.State{onceward.StateRetryable, onceward.StateCompleted, onceward.StateRetryable, onceward.StateFailed}[choose(4)]
	case look:
	default:
		// Mostly the newest claim, and sometimes one that has long been replaced.
		i := len(c.claims) - 1
		if choose(3) == 2 {
			i = choose(len(c.claims))
		}
		h := c.claims[i]
		if c.inStep[h.Claim] != nil && choose(2) == 0 {
			op.Verb = endStep
			op.Verdict = []onceward.State{onceward.StateCompleted, onceward.StateUnknown, onceward.StateRetryable, onceward.StateFailed}[choose(4)]
		}
		if op.Verb == complete || op.Verb == fail || op.Verb == release || op.Verb == discard {
			c.claims = append(c.claims[:i], c.claims[i+1:]...)
		}
		op.Key, op.Claim = h.key, h.id
		return op, h.Claim
	}
	return op, nil
}

// perform gives an operation to the store. The key names its scope too.
func (c *client) perform(s *subject, op operation, claim *onceward.Claim) (a answer) {
	var (
		ctx  = context.Background()
		resp = onceward.Response{Body: []byte(strconv.Quote(op.ID))}
		rec  *onceward.Record
		err  error
	)
	scope, key, _ := strings.Cut(op.Key, "/")
	req := onceward.Request{
		Scope: scope, Key: key, Fingerprint: onceward.FingerprintBytes([]byte{byte(op.Variant)}), OperationID: op.ID, MarksNoReturn: op.Marks,
		TTL: time.Duration(op.TTL) * unit, ReferenceTTL: time.Duration(op.Reference) * unit, Timeout: time.Duration(op.Lease) * unit,
		InSteps: op.Steps != withoutSteps,
	}
	switch op.Verb {
	case reserve:
		if claim, rec, err = s.Reserve(ctx, req); claim != nil {
			c.claims = append(c.claims[max(len(c.claims)-4, 0):], held{claim, op.Key, op.ID})
			a.Granted, a.Run, a.Note = true, runOf(claim), claim.Notes()[noteName]
			switch op.Steps {
			case startsStep:
				a.Step, err = c.startStep(claim)
			case startsRepeatableStep:
				a.Step, err = c.startStep(claim, onceward.Repeatable)
			}
		}
	case transact:
		a.Body, _, err = onceward.DoTx(ctx, s.Store, req, func(context.Context, *onceward.Tx) (string, error) {
			a.Granted = true
			return op.ID, nil
		})
	case look:
		rec, err = s.Get(ctx, scope, key)
	case resolve, resolveStep:
		if op.Verdict == onceward.StateRetryable {
			resp = onceward.Response{}
		}
		r := onceward.Resolution{Scope: scope, Key: key, Verdict: onceward.Verdict{State: op.Verdict, Response: resp, Reason: op.ID}}
		if op.Verb == resolveStep {
			r.Step = modelStep
		}
		rec, err = s.Resolve(ctx, r)
	case endStep:
		// The work's own error comes back too, and says nothing of the store.
		if errors.Is(c.inStep[claim](op.ID, errorFor(op.Verdict, op.ID)), onceward.ErrClaimLost) {
			err = onceward.ErrClaimLost
		}
	case complete:
		err = claim.Complete(ctx, resp)
	case fail:
		err = claim.Fail(ctx, resp, nil)
	case release:
		err = claim.Release(ctx, nil)
	case discard:
		err = claim.Discard(ctx)
	case abandon:
		err = claim.Abandon(ctx, onceward.Response{}, nil)
	case note:
		err = claim.Note(ctx, noteName, op.ID)
	case mark:
		err = claim.MarkNoReturn(ctx)
	case extend:
		err = claim.Extend(ctx, req.Timeout)
	}
	if a.Error = nameOf(err); rec != nil {
		a.view = viewOf(rec)
	}
	return a
}

func viewOf(rec *onceward.Record) view {
	step := stepOf(rec, modelStep)
	return view{
		rec.State, lastRun(rec), strings.Trim(string(rec.Response.Body), `"`), rec.Notes[noteName], rec.ResponseGone,
		stepView{step.State, step.Attempt, strings.Trim(string(step.Value), `"`)},
	}
}

var errorNames = map[error]string{
	onceward.ErrNotFound: "not found", onceward.ErrInProgress: "in progress", onceward.ErrChanged: "changed", onceward.ErrMismatch: "mismatch",
	onceward.ErrOutcomeUnknown: "unknown", onceward.ErrResponseGone: "gone", onceward.ErrClaimLost: "claim lost",
	onceward.ErrInvalid: "invalid", onceward.ErrUnavailable: "unavailable",
}

// nameOf returns the model's name for an error, or else its text, which the model never gives.
func nameOf(err error) string {
	if err == nil {
		return ""
	}
	if _, failed := errors.AsType[*onceward.FailedError](err); failed {
		return "failed"
	}
	for target, name := range errorNames {
		if errors.Is(err, target) {
			return name
		}
	}
	return err.Error()
}
