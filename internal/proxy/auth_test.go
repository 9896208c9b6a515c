package proxy

import (
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncehttp"
)

func authEndpoint(t *testing.T, handler http.HandlerFunc) *url.URL {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	u, err := ParseAuthURL(server.URL + "/whoami?token=hunter2")
	require.NoError(t, err)
	return u
}

// byToken takes "Bearer alice.2" for alice, and refuses a request with no such token.
func byToken(w http.ResponseWriter, r *http.Request) {
	caller, _, ok := strings.Cut(strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer "), ".")
	if !ok {
		answering(http.StatusUnauthorized, "Www-Authenticate", "Bearer")(w, r)
		return
	}
	w.Header().Set(scopeHeader, caller)
}

func TestARefreshedTokenReplaysAndARevokedOneDoesNot(t *testing.T) {
	t.Parallel()
	var revoked atomic.Bool
	auth := authEndpoint(t, func(w http.ResponseWriter, r *http.Request) {
		if revoked.Load() && r.Header.Get("Authorization") == "Bearer alice.1" {
			r.Header.Del("Authorization")
		}
		byToken(w, r)
	})
	g := start(t, setup{Config: Config{AuthURL: auth, StatusPath: "/status"}, upstream: created})
	status := func(token string) reply {
		return g.do(g.request(http.MethodGet, "/status?key=k", "", "Authorization", token))
	}
	assertAnswer(t, g.pay("k", "Authorization", "Bearer alice.1"), http.StatusCreated, "")
	revoked.Store(true)
	assert.True(t, g.pay("k", "Authorization", "Bearer alice.2").replayed())
	assert.Contains(t, status("Bearer alice.2").body, `"state":"completed"`)
	for _, got := range []reply{g.pay("k", "Authorization", "Bearer alice.1"), status("Bearer alice.1")} {
		assert.Equal(t, []any{401, "Unauthorized", "Bearer"}, []any{got.status, got.body, got.header.Get("Www-Authenticate")})
	}
	assert.EqualValues(t, 1, g.calls.Load())

	assertAnswer(t, status("Bearer bob.1"), http.StatusNotFound, "key_not_found")
	assert.False(t, g.pay("k", "Authorization", "Bearer bob.1").replayed())
}

func TestAnAuthEndpointThatNamesNobodyFailsClosed(t *testing.T) {
	t.Parallel()
	for name, endpoint := range map[string]http.HandlerFunc{
		"a bare 200":      answering(200),
		"a blank scope":   answering(200, scopeHeader, " "),
		"a missing value": answering(200, scopeHeader, "None"),
		"two scopes":      answering(200, scopeHeader, "a", scopeHeader, "b"),
		"a long scope":    answering(200, scopeHeader, strings.Repeat("hunter2", 40)),
		"a 500":           answering(500, scopeHeader, "a"),
		"a wrong path":    http.NotFound,
		"a login page":    answering(302, "Location", "/login?hunter2", scopeHeader, "a"),
		"no answer":       hangUp,
		"half an answer":  cutOff("HTTP/1.1 200 OK\r\nOnceward-Scope: a\r\nContent-Length: 9\r\n\r\n"),
		"silence":         newGate().serve,
		"an echo": func(w http.ResponseWriter, r *http.Request) {
			w.Header()[scopeHeader] = append(r.Header[scopeHeader], r.Header["Onceward_scope"]...)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cfg := Config{AuthURL: authEndpoint(t, endpoint)}
			if name == "silence" {
				cfg.AuthTimeout = 20 * time.Millisecond
			}
			g := start(t, setup{Config: cfg, upstream: created})
			got := g.pay("k", "Authorization", "Bearer hunter2", scopeHeader, "a", "Onceward_Scope", "a")
			assertAnswer(t, got, http.StatusServiceUnavailable, string(codeAuthUnavailable))
			assert.NotEmpty(t, got.header.Get("Retry-After"))
			assert.Zero(t, g.calls.Load())
			assert.Empty(t, g.records())
			assert.Contains(t, g.log.String(), "--auth-url did not name its caller")
			assert.NotContains(t, g.everythingKept(), "hunter2")
			assert.NotContains(t, g.log.String(), "superfluous", "the middleware's own refusal is dropped")
		})
	}
}

func TestTheAuthEndpointSeesWhatTheUpstreamWould(t *testing.T) {
	t.Parallel()
	endpoint, asked := watching(byToken)
	upstream, forwarded := watching(answering(http.StatusCreated, scopeHeader, "private"))
	auth := authEndpoint(t, endpoint)
	g := start(t, setup{Config: Config{AuthURL: auth}, upstream: upstream})
	answer := g.do(g.request(http.MethodPut, "/pay/a%2Fb?x=1", "amount=5",
		"Idempotency-Key", "k", "Authorization", "Bearer alice.1", "Cookie", "a=b", "If-None-Match", "*",
		"Connection", "X-Tenant", "X-Tenant", "forged", scopeHeader, "forged", "X-Forwarded-Host", "forged",
		"X-Forwarded-Uri", "forged", "X_Forwarded_Method", "forged", "X-Original-Url", "forged"))
	assertAnswer(t, answer, http.StatusCreated, "")
	assert.Empty(t, answer.header[scopeHeader])
	assert.Empty(t, (<-forwarded).Header[scopeHeader])

	got := <-asked
	assert.Empty(t, asked)
	assert.Equal(t, []string{"GET", auth.Host, "/whoami?token=hunter2", ""}, []string{got.Method, got.Host, got.RequestURI, got.body})
	for name, want := range map[string]string{
		"Authorization": "Bearer alice.1", "Cookie": "a=b", "If-None-Match": "", "X-Forwarded-For": "127.0.0.1",
		"X-Forwarded-Method": "PUT", "X-Forwarded-Uri": "/pay/a%2Fb?x=1", "X-Forwarded-Host": g.addr,
	} {
		assert.Equal(t, want, got.Header.Get(name), name)
	}
	for name, values := range got.Header {
		assert.NotContains(t, values, "forged", name)
	}
}

func TestAnAuthEndpointOnTheUpstreamGetsTheClientsHost(t *testing.T) {
	t.Parallel()
	auth := authEndpoint(t, func(w http.ResponseWriter, r *http.Request) { w.Header().Set(scopeHeader, r.Host) })
	g := start(t, setup{Config: Config{AuthURL: auth, Upstream: &url.URL{Scheme: "http", Host: auth.Host}}})
	assertAnswer(t, g.pay("k"), http.StatusOK, "")
	assert.Equal(t, g.addr, g.records()[0].Scope)
}

func TestTheAuthEndpointIsAskedAboutEveryRequestThatHasARecord(t *testing.T) {
	t.Parallel()
	profile := oncehttp.Midaz()
	g := start(t, setup{Config: Config{AuthURL: authEndpoint(t, byToken), Guard: oncehttp.Options{Profile: profile}}, upstream: created})
	for path, want := range map[string]int{"/transactions/json": 401, "/transactions/1/commit": 401, "/login": 201} {
		assert.Equal(t, want, g.do(g.request(http.MethodPost, path, "{}")).status, path)
	}
	assert.EqualValues(t, 1, g.calls.Load())
}

func TestAStrangerIsRefusedBeforeItsBodyIsRead(t *testing.T) {
	t.Parallel()
	g := start(t, setup{Config: Config{AuthURL: authEndpoint(t, byToken)}})
	_, from := g.dial("POST /upload HTTP/1.1\nHost: shop\nIdempotency-Key: k\nContent-Length: 99999999\n\n")
	assert.Equal(t, http.StatusUnauthorized, g.head(from).StatusCode) //nolint:bodyclose // see head
}

func TestARefusalReachesTheClientWithoutOurHeadersOrAHugeBody(t *testing.T) {
	t.Parallel()
	auth := authEndpoint(t, func(w http.ResponseWriter, _ *http.Request) {
		addHeaders(w.Header(), []string{"Retry-After", "7", scopeHeader, "private", "Cache-Control", "public"})
		w.WriteHeader(http.StatusTooManyRequests)
		_, _ = io.WriteString(w, strings.Repeat("x", maxRefusalBytes+1))
	})
	got := start(t, setup{Config: Config{AuthURL: auth}}).pay("k")
	require.NoError(t, got.err)
	assert.Equal(t, []any{429, "", "7", "no-store"}, []any{got.status, got.body, got.header.Get("Retry-After"), got.header.Get("Cache-Control")})
	assert.Empty(t, got.header[scopeHeader])
}
