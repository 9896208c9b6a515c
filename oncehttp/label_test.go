package oncehttp_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestAnUnknownRecordSaysWhatItsRequestWas(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	guard, err := oncehttp.Middleware(s.store, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(t, err)
	fails := http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) })
	route := func(pattern string, h http.Handler) http.Handler {
		mux := http.NewServeMux()
		mux.Handle(pattern, h)
		return mux
	}
	for key, c := range map[string]struct {
		handler       http.Handler
		target, label string
	}{
		"no router":         {guard(fails), "/orders/7?token=secret", "POST /orders/7"},
		"a route":           {route("POST /orders/{id}", guard(fails)), "/orders/7?token=secret", "POST /orders/{id}"},
		"any method":        {route("/orders/{id}/{$}", guard(fails)), "/orders/7/", "POST /orders/{id}/"},
		"a mux inside":      {route("/", guard(route("POST /orders/{id}", fails))), "/orders/7", "POST /orders/{id}"},
		"a subtree":         {route("/orders/", guard(fails)), "/orders/7", "POST /orders/7"},
		"a stripped prefix": {http.StripPrefix("/v1", guard(fails)), "/v1/orders", "POST /v1/orders"},
		"an escape code":    {guard(fails), "/a%1b%0Ab", "POST /a%1B%0Ab"},
		"a long path":       {guard(fails), "/" + strings.Repeat("p", 5000), "POST /" + strings.Repeat("p", 1015) + "..."},
	} {
		r := httptest.NewRequest(http.MethodPost, c.target, nil)
		r.Header.Set("Idempotency-Key", key)
		c.handler.ServeHTTP(httptest.NewRecorder(), r)
		assert.Equal(t, c.label, s.recordOf(key).Label, key)
	}
}

func TestAReconcilerGetsTheLabelAndAFinalRecordHasNone(t *testing.T) {
	t.Parallel()
	lookUp := oncehttp.Reconciler(func(_ context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error) {
		_, err := w.Write([]byte(rec.Label))
		return onceward.Verdict{State: onceward.StateCompleted}, err
	})
	s := serve(t, setup{store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": lookUp}}})
	s.send(payment.with("Answer: 500"))
	assert.Equal(t, "POST /payments", s.send(payment).body)
	assert.Empty(t, s.record().Label)
}
