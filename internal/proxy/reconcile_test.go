package proxy

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func endpoint(t *testing.T, rest string, handler http.HandlerFunc) (onceward.Reconciler, *httptest.Server) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	u, err := ParseURL(server.URL + rest)
	require.NoError(t, err)
	return Reconciler(u), server
}

func reconciledBy(r onceward.Reconciler) onceward.Options {
	return onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": r}, QuietPeriod: time.Nanosecond}
}

func TestOnlyAnExplicitVerdictCounts(t *testing.T) {
	type retry struct {
		status int
		code   string
		calls  int64
	}
	held := retry{http.StatusConflict, "outcome_unknown", 1}
	for name, tc := range map[string]struct {
		endpoint http.HandlerFunc
		want     retry
	}{
		"it happened":            {answering(202, verdictHeader, "completed"), retry{202, "", 1}},
		"it failed":              {answering(402, verdictHeader, "Failed"), retry{402, "", 1}},
		"it did not happen":      {answering(404, verdictHeader, "retryable"), retry{201, "", 2}},
		"its result is a secret": {answering(201, verdictHeader, "completed", omitHeader, "true"), retry{410, "response_gone", 1}},
		"still unknown":          {answering(200, verdictHeader, "unknown"), held},
		"a stray 404":            {http.NotFound, held},
		"a bare 200":             {answering(200), held},
		"a 503 that did nothing": {answering(503, outcomeHeader, "retryable"), held},
		"a misspelt verdict":     {answering(200, verdictHeader, "retry"), held},
		"two verdicts":           {answering(200, verdictHeader, "retryable", verdictHeader, "completed"), held},
		"no answer":              {hangUp, held},
		"half an answer":         {cutOff("HTTP/1.1 200 OK\r\nOnceward-Verdict: retryable\r\nContent-Length: 9\r\n\r\n"), held},
		"a redirect to a verdict": {func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path == "/elsewhere" {
				w.Header().Set(verdictHeader, "retryable")
				return
			}
			http.Redirect(w, r, "/elsewhere", http.StatusFound)
		}, held},
	} {
		t.Run(name, func(t *testing.T) {
			reconciler, _ := endpoint(t, "/reconcile", tc.endpoint)
			g := start(t, setup{store: reconciledBy(reconciler), upstream: inTurn(hangUp, created)})
			assertAnswer(t, g.pay("k"), http.StatusBadGateway, string(codeFailed))
			got := g.pay("k")
			assert.Equal(t, tc.want, retry{got.status, got.code(), g.calls.Load()})
			assert.Empty(t, got.header[verdictHeader])
		})
	}
}

func TestOnlyACertainVerdictSkipsTheQuietPeriod(t *testing.T) {
	for certain, want := range map[string]int{"True": http.StatusCreated, "false": http.StatusConflict, "probably": http.StatusConflict, "": http.StatusConflict} {
		reconciler, _ := endpoint(t, "", answering(http.StatusNotFound, verdictHeader, "retryable", certainHeader, certain))
		g := start(t, setup{store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": reconciler}}, upstream: inTurn(hangUp, created)})
		assertAnswer(t, g.pay("k"), http.StatusBadGateway, string(codeFailed))
		assert.Equal(t, want, g.pay("k").status, certain)
	}
}

func TestARerunThatMeetsTheFirstAttemptIsNotAFinalFailure(t *testing.T) {
	conflict := answering(http.StatusConflict)
	g := start(t, setup{Config: Config{RerunUnknown: true}, store: reconciledBy(onceward.Rerun), upstream: inTurn(
		hangUp, conflict, created,
		hangUp, answering(http.StatusConflict, outcomeHeader, "failed"),
		conflict,
	)})
	assertAnswer(t, g.pay("k"), http.StatusBadGateway, string(codeFailed))
	assertAnswer(t, g.pay("k"), http.StatusConflict, "outcome_unknown")
	assertAnswer(t, g.pay("k"), http.StatusCreated, "")

	g.pay("said to be final")
	for _, key := range []string{"said to be final", "at the first attempt"} {
		assertAnswer(t, g.pay(key), http.StatusConflict, "")
		assert.Equal(t, onceward.StateFailed, g.record(key).State, key)
	}
}

func TestAVerdictsResponseIsWhatRetriesGet(t *testing.T) {
	reconciler, _ := endpoint(t, "", answering(http.StatusCreated,
		verdictHeader, "completed", causeHeader, "found in the ledger", "Location", "/pay/7", "Set-Cookie", "a=b"))
	g := start(t, setup{store: reconciledBy(reconciler), upstream: hangUp})
	g.pay("k")
	got := g.pay("k")
	assert.Equal(t, []any{true, "Created", "/pay/7"}, []any{got.replayed(), got.body, got.header.Get("Location")})
	assert.Empty(t, got.header["Set-Cookie"])
	assert.Equal(t, "found in the ledger", g.record("k").Reason)
}

func TestTheQuestionStaysText(t *testing.T) {
	handler, seen := watching(answering(http.StatusOK, verdictHeader, "unknown"))
	reconciler, _ := endpoint(t, "/reconcile?token=t", handler)
	rec := &onceward.Record{OperationID: "../a&operation_id=b #%41+?", Scope: "x\r\nOnceward-Verdict: retryable", Key: `";é`}
	_, err := reconciler(t.Context(), rec)
	require.NoError(t, err)
	got := <-seen
	assert.Equal(t, "/reconcile", got.URL.Path)
	assert.Equal(t, url.Values{"token": {"t"}, "operation_id": {rec.OperationID}, "scope": {rec.Scope}, "key": {rec.Key}}, got.URL.Query())
	assert.Equal(t, []string{rec.OperationID}, got.Header[operationHeader])

	_, err = reconciler(t.Context(), &onceward.Record{OperationID: "a\r\nX-More: b"})
	require.Error(t, err)
	assert.Empty(t, seen)
}

func TestAnEndpointsTokenIsNotLogged(t *testing.T) {
	reconciler, server := endpoint(t, "/reconcile?token=hunter2", http.NotFound)
	server.Close()
	_, err := reconciler(t.Context(), &onceward.Record{OperationID: "1"})
	require.ErrorContains(t, err, "asking the reconcile endpoint")
	assert.NotContains(t, err.Error(), "hunter2")
}
