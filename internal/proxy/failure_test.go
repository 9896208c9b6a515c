package proxy

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func cutOff(start string) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
			_, _ = io.WriteString(conn, start)
			_ = conn.Close()
		}
	}
}

func TestAnUnclearOutcomeHoldsTheKeyOnEveryProfile(t *testing.T) {
	failures := map[string]struct {
		upstream http.HandlerFunc
		code     oncehttp.Code // none if the client's response breaks as well
	}{
		"dropped":         {hangUp, codeFailed},
		"not HTTP":        {cutOff("Traceback (most recent call last)\r\n\r\n"), codeFailed},
		"cut in the head": {cutOff("HTTP/1.1 201 Created\r\nContent-"), codeFailed},
		"cut in the body": {cutOff("HTTP/1.1 201 Created\r\nContent-Length: 99\r\n\r\npa"), ""},
		"cut in a stream": {cutOff("HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n2\r\npa\r\n"), ""},
		"cut in a 503 that said it did nothing": {
			cutOff("HTTP/1.1 503 No\r\nOnceward-Outcome: retryable\r\nContent-Length: 99\r\n\r\nno"), "",
		},
	}
	for _, profile := range oncehttp.Profiles() {
		t.Run(profile.Name, func(t *testing.T) {
			t.Parallel()
			g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: profile}}, upstream: func(w http.ResponseWriter, r *http.Request) {
				failures[r.URL.Query().Get("how")].upstream(w, r)
			}})
			for how, failure := range failures {
				key := strconv.FormatInt(g.calls.Load(), 10)
				send := func() reply {
					req := g.request(http.MethodPost, "/transactions/json?how="+url.QueryEscape(how), `{"requestId":`+key+`}`)
					for _, name := range profile.KeyHeaders {
						req.Header.Set(name, key)
					}
					req.Header.Set("Repeatability-First-Sent", time.Now().UTC().Format(http.TimeFormat))
					return g.do(req)
				}
				if first := send(); failure.code == "" {
					assert.Error(t, first.err, how)
				} else {
					assertAnswer(t, first, http.StatusBadGateway, string(failure.code))
				}
				assertAnswer(t, send(), cmp.Or(profile.Refusals[oncehttp.CodeOutcomeUnknown].Status, http.StatusConflict), "outcome_unknown")
			}
			assert.EqualValues(t, len(failures), g.calls.Load())
			for _, rec := range g.records() {
				assert.Equal(t, onceward.StateUnknown, rec.State)
				assert.Regexp(t, "cut off|without answering|malformed|unexpected EOF", rec.Error)
			}
		})
	}
}

func TestOnlyARequestThatIsGuardedByKeyIsToldToRetryWithIt(t *testing.T) {
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: oncehttp.Midaz()}}, upstream: hangUp})
	for path, safe := range map[string]bool{"/transactions/json": true, "/transactions/1/commit": false, "/accounts": false} {
		got := g.do(g.request(http.MethodPost, path, "{}", "X-Idempotency", "k"))
		assertAnswer(t, got, http.StatusBadGateway, string(codeFailed))
		assert.Equal(t, safe, strings.Contains(got.body, "with the same idempotency key"), path)
	}
}

func TestA500FromTheUpstreamHoldsTheKey(t *testing.T) {
	g := start(t, setup{upstream: answering(http.StatusInternalServerError)})
	assertAnswer(t, g.pay("k"), http.StatusInternalServerError, "")
	assertAnswer(t, g.pay("k"), http.StatusConflict, "outcome_unknown")
	assert.EqualValues(t, 1, g.calls.Load())
}

func TestATimeoutIsUnknownEvenWhereA504WouldRelease(t *testing.T) {
	t.Parallel()
	profile := oncehttp.Webhook()
	profile.KeyHeaders, profile.ScopePath = []string{"Idempotency-Key"}, false
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: profile, Timeout: 200 * time.Millisecond}}, upstream: newGate().serve})
	got := g.pay("k")
	for got.code() == string(codeUnreachable) { // on a slow machine, the time ran out before sending
		got = g.pay("k")
	}
	assertAnswer(t, got, http.StatusGatewayTimeout, string(codeTimeout))
	assertAnswer(t, g.pay("k"), http.StatusConflict, "outcome_unknown")
	assert.Contains(t, g.record("k").Error, "did not answer within 200ms")
}

func TestARequestThatCouldNotConnectIsReleased(t *testing.T) {
	g := start(t, setup{upstream: created})
	g.upstream.Close()
	assertAnswer(t, g.pay("k"), http.StatusBadGateway, string(codeUnreachable))
	first := g.record("k")
	require.Equal(t, onceward.StateRetryable, first.State)

	l, err := net.Listen("tcp", g.upstream.Listener.Addr().String())
	require.NoError(t, err)
	seen := make(chan http.Header, 1)
	back := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		seen <- r.Header
		created(w, r)
	})}
	go func() { _ = back.Serve(l) }()
	defer back.Close()
	assertAnswer(t, g.pay("k"), http.StatusCreated, "")
	h := <-seen
	assert.Equal(t, first.OperationID, h.Get(operationHeader))
	assert.Equal(t, "2", h.Get(attemptHeader))
}

func TestAFailedHandshakeIsReleased(t *testing.T) {
	other := start(t, setup{upstream: created})
	notTLS, err := ParseUpstream("https://" + other.upstream.Listener.Addr().String())
	require.NoError(t, err)
	g := start(t, setup{Config: Config{Upstream: notTLS}})
	assertAnswer(t, g.pay("k"), http.StatusBadGateway, string(codeUnreachable))
	assert.Equal(t, onceward.StateRetryable, g.record("k").State)
}

func TestARequestIsNotResentWhenAReusedConnectionFails(t *testing.T) {
	for _, tc := range []struct{ name, method, body, keyHeader string }{
		{"keyed, with no body", http.MethodPost, "", "Idempotency-Key"},
		{"keyed, with a body", http.MethodPost, "amount=5", "Idempotency-Key"},
		{"keyed DELETE", http.MethodDelete, "", "Idempotency-Key"},
		{"unguarded, with another profile's key", http.MethodPost, "", "X-Idempotency-Key"},
	} {
		for _, secure := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/tls=%v", tc.name, secure), func(t *testing.T) {
				for reused := false; !reused; { // a slow machine may let the connection lapse
					peers := make(chan string, 10)
					answer := inTurn(created, hangUp, created)
					g := start(t, setup{tls: secure, upstream: func(w http.ResponseWriter, r *http.Request) {
						assert.Equal(t, "HTTP/1.1", r.Proto, "HTTP/2 resends by itself")
						peers <- r.RemoteAddr
						answer(w, r)
					}})
					assertAnswer(t, g.pay("warm"), http.StatusCreated, "")
					assertAnswer(t, g.do(g.request(tc.method, "/pay", tc.body, tc.keyHeader, "k")), http.StatusBadGateway, string(codeFailed))
					require.EqualValues(t, 2, g.calls.Load())
					first := <-peers
					reused = first == <-peers
				}
			})
		}
	}
}

func TestAConnectionThatTheUpstreamClosedWhileIdleCostsNothing(t *testing.T) {
	for _, secure := range []bool{false, true} {
		closed := make(chan struct{}, 1)
		g := start(t, setup{tls: secure, upstream: func(w http.ResponseWriter, r *http.Request) {
			cutOff("HTTP/1.1 201 Created\r\nContent-Length: 4\r\n\r\npaid")(w, r)
			closed <- struct{}{}
		}})
		const payments = 20
		for i := range payments {
			assertAnswer(t, g.pay(strconv.Itoa(i)), http.StatusCreated, "")
			<-closed
		}
		assert.EqualValues(t, payments, g.calls.Load())
	}
}

// The hook closes the connection in the moment between its leaving the pool and
// the first write, which is the one that http.Transport leaves to its caller.
func TestARequestMovesToAnotherConnectionIfNoneOfItWasWritten(t *testing.T) {
	bodies := make(chan string, 100)
	g := start(t, setup{upstream: func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		bodies <- string(body)
		w.WriteHeader(http.StatusNoContent)
	}})
	transport := newTransport(nil)
	defer transport.CloseIdleConnections()
	for moved := false; !moved; {
		req := g.request(http.MethodPost, "/pay", "amount=5")
		req.URL.Host, req.GetBody = g.upstream.Listener.Addr().String(), nil
		req = req.WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
			if info.Reused {
				moved = true
				_ = info.Conn.Close()
			}
		}}))
		resp, err := transport.RoundTrip(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		assert.Equal(t, "amount=5", <-bodies)
		assert.Empty(t, bodies)
	}
}

func TestAClientThatHangsUpLeavesTheResultForItsRetry(t *testing.T) {
	slow := newGate()
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Wait: patience}}, upstream: slow.serve})
	conn, _ := g.dial("POST /pay HTTP/1.1\nHost: shop\nIdempotency-Key: k\nContent-Length: 8\n\namount=5")
	<-slow.entered
	require.NoError(t, conn.Close())
	retry := g.inBackground(func() reply { return g.pay("k") })
	slow.open()
	got := <-retry
	assertAnswer(t, got, http.StatusCreated, "")
	assert.True(t, got.replayed())
	assert.EqualValues(t, 1, g.calls.Load())
}

func TestALockOutlastsARequestThatMayStillBeRunning(t *testing.T) {
	t.Parallel()
	for name, upstream := range map[string]http.HandlerFunc{
		"timed out": newGate().serve,
		"dropped":   hangUp,
		"cut off":   cutOff("HTTP/1.1 201 Created\r\nContent-Length: 99\r\n\r\npa"),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			g := start(t, setup{Config: Config{Guard: oncehttp.Options{Profile: oncehttp.Midaz(), Timeout: 300 * time.Millisecond}}, upstream: upstream})
			for g.calls.Load() == 0 { // on a slow machine, the time runs out before sending
				g.do(g.request(http.MethodPost, "/transactions/1/commit", "{}"))
			}
			assertAnswer(t, g.do(g.request(http.MethodPost, "/transactions/1/cancel", "{}")), http.StatusConflict, "0486")
			assert.EqualValues(t, 1, g.calls.Load(), "the cancel did not run beside the commit")
		})
	}
}
