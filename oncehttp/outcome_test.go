package oncehttp_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestHandlerOverrulesPolicyWhichOverrulesTheTable(t *testing.T) {
	policy := func(_ *http.Request, resp onceward.Response) oncehttp.Outcome {
		if resp.Status == http.StatusServiceUnavailable {
			return oncehttp.Release
		}
		return 0
	}
	for _, c := range []struct {
		status  int
		handler oncehttp.Outcome
		want    onceward.State
	}{
		{500, 0, onceward.StateUnknown},
		{503, 0, onceward.StateRetryable},
		{503, oncehttp.Fail, onceward.StateFailed},
		{500, oncehttp.Release, onceward.StateRetryable},
		{409, oncehttp.Complete, onceward.StateCompleted},
		{202, oncehttp.Unknown, onceward.StateUnknown},
	} {
		s := serve(t, setup{Options: oncehttp.Options{Policy: policy}, handler: func(w http.ResponseWriter, r *http.Request) {
			oncehttp.SetOutcome(r.Context(), c.handler)
			oncehttp.SetCause(r.Context(), errors.New("the bank hung up"))
			w.WriteHeader(c.status)
		}})
		assert.Equal(t, c.status, s.send(payment).status)
		assert.Equal(t, c.want, s.record().State, c)
		if c.want != onceward.StateCompleted {
			assert.Contains(t, s.record().Error, "the bank hung up")
		}
		assert.NotContains(t, s.send(payment).body, "bank")
	}
}

func TestCauseSurvivesAnAbort(t *testing.T) {
	s := serve(t, setup{handler: func(_ http.ResponseWriter, r *http.Request) {
		oncehttp.SetCause(r.Context(), errors.New("the upstream's body broke off"))
		panic(http.ErrAbortHandler)
	}})
	require.Error(t, s.try(payment).err)
	assert.Equal(t, onceward.StateUnknown, s.record().State)
	assert.Contains(t, s.record().Error, "broke off")
}

func TestDeclaredUnknownIsHeldAndNotReplayedInAnyProfile(t *testing.T) {
	for _, p := range []oncehttp.Profile{oncehttp.Stripe(), oncehttp.Webhook()} {
		s := serve(t, setup{Options: oncehttp.Options{Profile: p}, handler: func(w http.ResponseWriter, r *http.Request) {
			oncehttp.SetOutcome(r.Context(), oncehttp.Unknown)
			p.Refuse(w, "upstream_failed", http.StatusBadGateway, "The upstream hung up.")
		}})
		req := payment.with("Webhook-Id: k")
		first := s.send(req)
		assert.Equal(t, 502, first.status)
		assert.Contains(t, first.body, `"code":"upstream_failed"`)
		retry := s.send(req)
		assert.Equal(t, oncehttp.CodeOutcomeUnknown, p.Recognize(retry.status, []byte(retry.body)))
		s.ran(1)
	}
}

func TestOnlyFailuresPastThePointOfNoReturnAreHeld(t *testing.T) {
	var operations []string
	s := serve(t, setup{Options: oncehttp.Options{MarksNoReturn: true}, handler: func(w http.ResponseWriter, r *http.Request) {
		claim := oncehttp.ClaimFrom(r.Context())
		operations = append(operations, claim.OperationID())
		switch claim.Attempt() {
		case 2:
			panic("before the mark")
		case 3:
			assert.NoError(t, claim.MarkNoReturn(r.Context()))
		}
		w.WriteHeader(http.StatusInternalServerError)
	}})
	assert.Equal(t, 500, s.send(payment).status)
	require.Error(t, s.try(payment).err)
	assert.Equal(t, 500, s.send(payment).status)
	assertRefused(t, s.send(payment), 409, "outcome_unknown")
	id := s.record().OperationID
	assert.Equal(t, []string{id, id, id}, operations)
}

func TestAHandlerThatGivesUpBeforeThePointOfNoReturnInvitesARetry(t *testing.T) {
	opts := oncehttp.Options{MarksNoReturn: true, Timeout: 100 * time.Millisecond}
	s := serve(t, setup{Options: opts, handler: func(_ http.ResponseWriter, r *http.Request) {
		if claim := oncehttp.ClaimFrom(r.Context()); claim.Attempt() == 2 {
			assert.NoError(t, claim.MarkNoReturn(context.WithoutCancel(r.Context())))
		}
		<-r.Context().Done()
	}})
	assertRefused(t, s.send(payment), 503, "server_busy")
	assertRefused(t, s.send(payment), 503, "outcome_unknown")
	assertRefused(t, s.send(payment), 409, "outcome_unknown")
	s.ran(2)
}

func TestHandlerMaySettleItsOwnClaim(t *testing.T) {
	stored := onceward.Response{Status: 201, Header: http.Header{"Location": {"/invoices/7"}}, Body: []byte("invoice 7")}
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		claim := oncehttp.ClaimFrom(r.Context())
		if r.URL.Path == "/released" {
			assert.NoError(t, claim.Release(r.Context(), errors.New("not now")))
			return
		}
		assert.NoError(t, claim.Complete(r.Context(), stored))
		if r.URL.Path == "/written" {
			w.WriteHeader(http.StatusInternalServerError)
		}
	}})
	first := s.send(payment)
	assert.Equal(t, "invoice 7", first.body)
	assertReplay(t, first, s.send(payment))

	written := post("/written", "", "Idempotency-Key: w")
	assert.Equal(t, 500, s.send(written).status)
	assertReplay(t, first, s.send(written))

	assertRefused(t, s.send(post("/released", "", "Idempotency-Key: r")), 503, "store_unavailable")
}

func TestReconcilerYieldsTheResponseToReplayAfterACrash(t *testing.T) {
	opts := oncehttp.Options{Kind: "payment", Notes: func(r *http.Request, body []byte) map[string]string {
		return map[string]string{"asked": fmt.Sprint(r.URL.Path, " ", len(body))}
	}}
	g := newGate(t)
	killed := serve(t, setup{Options: opts, handler: g.handler})
	killed.hold(g, payment)

	bare := serve(t, setup{Options: opts, path: killed.crashed()})
	assertRefused(t, bare.send(payment), 409, "outcome_unknown")

	s := serve(t, setup{Options: opts, path: killed.crashed(), store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"payment": oncehttp.Reconciler(func(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
			w.Header().Set("Location", "/payments/"+rec.OperationID)
			w.Header().Set("Set-Cookie", "a=b")
			w.WriteHeader(http.StatusCreated)
			fmt.Fprint(w, rec.Notes["asked"])
			return onceward.Verdict{State: onceward.StateCompleted}, nil
		}),
	}}})
	got := s.send(payment)
	assert.Equal(t, 201, got.status)
	assert.True(t, got.replayed())
	assert.Equal(t, "/payments 13", got.body)
	assert.Equal(t, "/payments/"+killed.record().OperationID, got.header.Get("Location"))
	assert.NotContains(t, s.record().Response.Header, "Set-Cookie")
	s.ran(0)
}

func TestVerdictsWithLittleOrNoResponse(t *testing.T) {
	body := onceward.Response{Body: []byte("by hand"), Header: http.Header{"content-length": {"99"}, "set-cookie": {"a=b"}}}
	for name, c := range map[string]struct {
		verdict onceward.Verdict
		status  int
		code    string
	}{
		"completed, bare": {onceward.Verdict{State: onceward.StateCompleted}, 410, "response_gone"},
		"completed, body": {onceward.Verdict{State: onceward.StateCompleted, Response: body}, 200, ""},
		"failed, bare":    {onceward.Verdict{State: onceward.StateFailed, Reason: "internal"}, 422, "request_failed"},
		"failed, body":    {onceward.Verdict{State: onceward.StateFailed, Response: body}, 422, ""},
	} {
		t.Run(name, func(t *testing.T) {
			s := serve(t, setup{store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{
				"": oncehttp.Reconciler(func(context.Context, http.ResponseWriter, *onceward.Record) (onceward.Verdict, error) {
					return c.verdict, nil
				}),
			}}})
			s.send(payment.with("Answer: 500"))
			got := s.send(payment)
			if c.code != "" {
				assertRefused(t, got, c.status, c.code)
				assert.NotContains(t, got.body, "internal")
			} else {
				assert.Equal(t, c.status, got.status)
				assert.Equal(t, "by hand", got.body)
				assert.Empty(t, got.header["Set-Cookie"])
			}
			s.ran(1)
		})
	}
}

func TestStatusHandlerReportsOnlyTheCallersOwnKeys(t *testing.T) {
	g := newGate(t)
	s := serve(t, setup{handler: g.handler})
	ask := request{line: "GET /status?key=k"}
	assertRefused(t, s.send(ask), 404, "key_not_found")
	running := s.hold(g, payment)
	assert.Equal(t, "running", s.send(ask).json()["state"])
	assert.NotContains(t, s.send(ask).json(), "expires_at")
	g.open()
	<-running

	got := s.send(request{line: "GET /status", headers: []string{`Idempotency-Key: "k"`}})
	assert.Subset(t, got.json(), map[string]any{"key": "k", "state": "completed", "attempt": 1.0, "status": 201.0, "location": "/payments/1"})
	assert.Contains(t, got.json(), "expires_at")
	assert.Equal(t, "no-store", got.header.Get("Cache-Control"))

	assertRefused(t, s.send(ask.with("Account: other")), 404, "key_not_found")
	assertRefused(t, s.send(ask.with("Account:")), 400, "scope_missing")
	assertRefused(t, s.send(request{line: "GET /status"}), 400, "key_missing")
	assertRefused(t, s.send(request{line: "GET /status?key="}), 400, "key_invalid")
	assertRefused(t, s.send(post("/status?key=k", "")), 405, "method_not_allowed")
	s.ran(1)
}

func TestStatusHandlerFindsKeysThatBelongToAPath(t *testing.T) {
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Matcher()}})
	s.send(request{"PUT /rules/1", "", []string{keyK, "Answer: 500"}})
	assert.Equal(t, "unknown", s.send(request{line: "GET /status?key=k&method=put&path=/rules/1"}).json()["state"])
	assertRefused(t, s.send(request{line: "GET /status?key=k&path=/rules/1"}), 404, "key_not_found")
	assertRefused(t, s.send(request{line: "GET /status?key=k"}), 400, "scope_missing")
}

// verdictOf gives every unknown record a verdict with no response.
func verdictOf(state onceward.State) onceward.Options {
	return onceward.Options{Reconcilers: map[string]onceward.Reconciler{
		"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
			return onceward.Verdict{State: state}, nil
		},
	}}
}
