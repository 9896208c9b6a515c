package oncehttp_test

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net/http"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestOnlyA4xxThatInvitesARetryAndDidNothingIsReleased(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/marked":
			assert.NoError(t, oncehttp.ClaimFrom(r.Context()).MarkNoReturn(r.Context()))
		case "/unknown":
			oncehttp.DefaultProfile().Refuse(w, oncehttp.CodeOutcomeUnknown, 0, "")
			return
		}
		echoStatus(w, r)
	}})
	const later = "Answer-Retry-After: 5"
	for i, c := range []struct {
		req  request
		want onceward.State
	}{
		{post("/", "", "Answer: 409", later), onceward.StateRetryable},
		{post("/", "", "Answer: 423", later), onceward.StateRetryable},
		{post("/", "", "Answer: 409", "Answer-Stripe-Should-Retry: true"), onceward.StateRetryable},
		{post("/", "", "Answer: 409", "Answer-Stripe-Should-Retry: false", later), onceward.StateFailed},
		{post("/", "", "Answer: 409"), onceward.StateFailed},
		{post("/", "", "Answer: 202", later), onceward.StateCompleted},
		{post("/", "", "Answer: 503", later), onceward.StateUnknown},
		{post("/marked", "", "Answer: 409", later), onceward.StateUnknown},
		{post("/unknown", ""), onceward.StateUnknown},
	} {
		s.send(c.req.with(fmt.Sprint("Idempotency-Key: case-", i)))
		assert.Equal(t, c.want, s.recordOf(fmt.Sprint("case-", i)).State, i)
	}
}

func TestRPCStreamIsJudgedByItsOwnStatus(t *testing.T) {
	t.Parallel()
	frame := func(flags byte, payload string) string {
		return string([]byte{flags, 0, 0, 0, byte(len(payload))}) + payload
	}
	text := func(frame string) string { return base64.StdEncoding.EncodeToString([]byte(frame)) }
	message := frame(0, "hi")
	const grpc, web, connect = "application/grpc+proto", "application/grpc-web", "application/connect+json"
	cases := map[string]struct {
		mediaType, header, body, trailer string
		want                             onceward.State
	}{
		"ok":                {grpc, "", message, "0", onceward.StateCompleted},
		"internal":          {grpc, "", message, "13", onceward.StateUnknown},
		"unavailable":       {grpc, "14", "", "", onceward.StateUnknown},
		"invalid argument":  {grpc, "", "", "3", onceward.StateFailed},
		"unauthenticated":   {grpc, "16", "", "", 0},
		"no status":         {grpc, "", message, "", onceward.StateUnknown},
		"web, ok":           {web, "", message + frame(0x80, "grpc-status: 0\r\n"), "", onceward.StateCompleted},
		"web, not found":    {web, "", frame(0x80, "grpc-message: no\r\nGrpc-Status:5\r\n"), "", onceward.StateFailed},
		"web, cut":          {web, "", message[:6], "", onceward.StateUnknown},
		"web text, ok":      {web + "-text", "", text(message) + text(frame(0x80, "grpc-status:0\r\n")), "", onceward.StateCompleted},
		"connect, ok":       {connect, "", message + frame(2, "{}"), "", onceward.StateCompleted},
		"connect, an error": {connect, "", frame(2, `{"error":{"code":"internal"}}`), "", onceward.StateUnknown},
	}
	s := serve(t, setup{http2: true, handler: func(w http.ResponseWriter, r *http.Request) {
		c := cases[r.Header.Get("Case")]
		w.Header().Set("Content-Type", c.mediaType)
		if c.header != "" {
			w.Header().Set("Grpc-Status", c.header)
		}
		fmt.Fprint(w, c.body)
		flush(w)
		if c.trailer != "" {
			w.Header().Set(http.TrailerPrefix+"Grpc-Status", c.trailer)
		}
	}})
	for name, c := range cases {
		key := base64.RawURLEncoding.EncodeToString([]byte(name))
		got := s.send(post("/bank.Bank/Pay", "", "Case: "+name, "Idempotency-Key: "+key))
		assert.Equal(t, []string{c.body, c.trailer}, []string{got.body, got.trailer.Get("Grpc-Status")}, name)
		assert.Equal(t, c.want, s.recordOf(key).State, name)
	}
}

func TestSilenceAfterACauseIsNotASuccess(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{handler: func(_ http.ResponseWriter, r *http.Request) {
		oncehttp.SetCause(r.Context(), errors.New("the bank hung up"))
	}})
	assertRefused(t, s.send(payment), 503, "outcome_unknown")
	assert.Equal(t, onceward.StateUnknown, s.record().State)
}

func TestWebhookIsNeverAnswered410(t *testing.T) {
	t.Parallel()
	opts := oncehttp.Options{Profile: oncehttp.Webhook()}
	delivery := post("/hooks", "{}", "Webhook-Id: k")
	resolved := serve(t, setup{Options: opts, store: verdictOf(onceward.StateCompleted), handler: func(_ http.ResponseWriter, r *http.Request) {
		oncehttp.SetOutcome(r.Context(), oncehttp.Unknown)
	}})
	resolved.send(delivery)
	assert.Equal(t, 200, resolved.send(delivery).status)
	resolved.ran(1)

	omitted := serve(t, setup{Options: opts, handler: func(w http.ResponseWriter, r *http.Request) {
		oncehttp.ClaimFrom(r.Context()).OmitResponse()
		echoStatus(w, r)
	}})
	omitted.send(delivery)
	got := omitted.send(delivery)
	assert.Equal(t, 201, got.status)
	assert.Empty(t, got.body)
	assert.True(t, got.replayed())
}

func TestStripeFreesTheKeyOfInvalidParametersUnlessWorkHadBegun(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Stripe()}, handler: func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/begun" {
			assert.NoError(t, oncehttp.ClaimFrom(r.Context()).MarkNoReturn(r.Context()))
		}
		echoStatus(w, r)
	}})
	s.send(post("/", `{"amount":-1}`, keyK, "Answer: 400"))
	assert.Equal(t, 201, s.send(post("/", `{"amount":1}`, keyK)).status)

	begun := post("/begun", "", "Idempotency-Key: begun", "Answer: 400")
	assertReplay(t, s.send(begun), s.send(begun))
	assert.Equal(t, onceward.StateFailed, s.recordOf("begun").State)
}

func TestStripeClientsAreToldToRetryOnlyWhileAReconcilerIsLooking(t *testing.T) {
	t.Parallel()
	for kind, advice := range map[string][]string{"": {"true", "true"}, "other": {"", "false"}} {
		s := serve(t, setup{
			Options: oncehttp.Options{Profile: oncehttp.Stripe()},
			store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{
				kind: func(context.Context, *onceward.Record) (onceward.Verdict, error) { return onceward.Verdict{}, nil },
			}},
			handler: func(w http.ResponseWriter, r *http.Request) {
				if r.Header.Get("Idempotency-Key") == "declared" {
					oncehttp.SetOutcome(r.Context(), oncehttp.Unknown)
				}
				w.WriteHeader(http.StatusInternalServerError)
			},
		})
		for key, status := range map[string]int{"declared": 409, "replayed": 500} {
			req := post("/", "", "Idempotency-Key: "+key)
			first, retry := s.send(req), s.send(req)
			require.Equal(t, status, retry.status)
			assert.Equal(t, advice, []string{first.header.Get("Stripe-Should-Retry"), retry.header.Get("Stripe-Should-Retry")}, key)
			assert.Equal(t, key == "declared", errorType(retry) == "api_error")
		}

		// stripe-go retries only an error that it cannot parse.
		fromGo := post("/", "", "Idempotency-Key: declared", "Account: go", "User-Agent: Stripe/v1 GoBindings/85.2.0")
		for _, got := range []reply{s.send(fromGo), s.send(fromGo)} {
			assert.Equal(t, kind == "", got.json()["code"] == "outcome_unknown", got.body)
		}
	}
}
