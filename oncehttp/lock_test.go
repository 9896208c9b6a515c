package oncehttp_test

import (
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

var (
	midazCommit = post(ledger+"/1a/commit", "", "X-Idempotency: k")
	midazCancel = post(ledger+"/1A/cancel", "")
)

func assertLocked(t *testing.T, got reply) {
	t.Helper()
	assert.Equal(t, 409, got.status)
	assert.Equal(t, "0486", got.json()["code"])
	assert.Empty(t, got.header[xMark])
	p := oncehttp.Midaz()
	assert.Equal(t, oncehttp.CodeInProgress, p.Recognize(got.status, []byte(got.body)))
}

func TestLockOnlyRoutesExcludeEachOtherAndKeepNothing(t *testing.T) {
	t.Parallel()
	g := newGate(t)
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz(), Wait: time.Hour}, handler: g.handler})
	running := s.hold(g, midazCommit)
	assertLocked(t, s.send(midazCommit))
	assertLocked(t, s.send(midazCancel))
	assert.True(t, s.reaches(post(ledger+"/2/commit", "")))
	g.open()
	assert.Empty(t, (<-running).header[xMark])

	for _, req := range []request{midazCommit.with("Answer: 500"), midazCommit.with("Answer: 422"), midazCommit, midazCancel} {
		assert.True(t, s.reaches(req))
	}
	assert.Empty(t, s.records())
}

func TestLockHoldsForFiveMinutesWhileItsWorkMayStillRun(t *testing.T) {
	t.Parallel()
	for name, commit := range map[string]http.HandlerFunc{
		"declared unknown": func(w http.ResponseWriter, r *http.Request) {
			oncehttp.SetOutcome(r.Context(), oncehttp.Unknown)
			w.WriteHeader(http.StatusInternalServerError)
		},
		"a gateway's timeout": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusGatewayTimeout) },
		"out of time, silent": func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() },
		"out of time, 503": func(w http.ResponseWriter, r *http.Request) {
			<-r.Context().Done()
			w.WriteHeader(http.StatusServiceUnavailable)
		},
		"aborted": func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := serve(t, setup{
					Options: oncehttp.Options{Profile: oncehttp.Midaz(), Timeout: time.Second}, piped: true,
					store: onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun}},
					handler: func(w http.ResponseWriter, r *http.Request) {
						if r.Header.Get("X-Idempotency") != "" {
							commit(w, r)
						}
					},
				})
				s.try(midazCommit)
				time.Sleep(299 * time.Second)
				assertLocked(t, s.send(midazCancel))
				time.Sleep(2 * time.Second)
				assert.True(t, s.reaches(midazCancel))
			})
		})
	}
}

func TestLockOutlivesACrashUnlessItsWorkIsATransaction(t *testing.T) {
	t.Parallel()
	for _, transactional := range []bool{false, true} {
		g, opts := newGate(t), oncehttp.Options{Profile: oncehttp.Midaz(), Transactional: transactional}
		s := serve(t, setup{Options: opts, handler: g.handler})
		running := s.hold(g, midazCommit)
		assert.Equal(t, transactional, serve(t, setup{Options: opts, path: s.crashed()}).reaches(midazCancel))
		g.open()
		<-running
	}
}
