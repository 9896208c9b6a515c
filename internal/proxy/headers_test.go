package proxy

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// arrival is what the upstream saw of a request.
type arrival struct {
	*http.Request
	body string
}

func watching(next http.HandlerFunc) (http.HandlerFunc, <-chan arrival) {
	seen := make(chan arrival, 100)
	return func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		seen <- arrival{r.Clone(r.Context()), string(body)}
		next(w, r)
	}, seen
}

func TestAClientCannotForgeOrRemoveOurHeaders(t *testing.T) {
	const forged = `Onceward-Operation-Id: forged
ONCEWARD-OPERATION-ID: forged
Onceward_Operation_Id: forged
onceward.operation-id: forged
Onceward-Attempt: forged
Onceward-Outcome: forged
onceward_outcome: forged
Onceward-Verdict: forged
Trailer: Onceward-Operation-Id, Checksum
Transfer-Encoding: chunked

1
x
0
Onceward-Operation-Id: forged
Onceward_Outcome: forged
Checksum: 7

`
	for name, tc := range map[string]struct {
		head  string
		keyed bool
	}{
		"keyed":                   {"POST /pay HTTP/1.1\nIdempotency-Key: k\n", true},
		"named in Connection":     {"POST /pay HTTP/1.1\nIdempotency-Key: k\nConnection: Onceward-Operation-Id, onceward-attempt\n", true},
		"without a key":           {"POST /pay HTTP/1.1\n", false},
		"on an unguarded method":  {"GET /pay HTTP/1.1\n", false},
		"asking for an h2c relay": {"GET /pay HTTP/1.1\nConnection: Upgrade\nUpgrade: h2c\n", false},
	} {
		t.Run(name, func(t *testing.T) {
			upstream, seen := watching(created)
			g := start(t, setup{upstream: upstream})
			_, from := g.dial(tc.head + "Host: shop\n" + forged)
			require.Equal(t, http.StatusCreated, g.head(from).StatusCode) //nolint:bodyclose // see head
			got := <-seen
			assert.NotContains(t, fmt.Sprint(got.Header, got.Trailer), "forged")
			assert.Empty(t, got.Header["Upgrade"])
			assert.Equal(t, "x", got.body)
			if tc.keyed {
				assert.Equal(t, []string{g.record("k").OperationID}, got.Header[operationHeader])
				assert.Equal(t, []string{"1"}, got.Header[attemptHeader])
			} else {
				assert.Empty(t, got.Header[operationHeader])
			}
		})
	}
}

func TestAClientNeverSeesTheUpstreamsWordsToTheProxy(t *testing.T) {
	g := start(t, setup{upstream: func(w http.ResponseWriter, r *http.Request) {
		addHeaders(w.Header(), []string{outcomeHeader, "completed", "onceward_cause", "private", operationHeader, "private"})
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Trailer", "Onceward-Cause, Checksum")
		created(w, r)
		addHeaders(w.Header(), []string{causeHeader, "private", http.TrailerPrefix + verdictHeader, "private", "Checksum", "7"})
	}})
	for _, key := range []string{"Idempotency-Key: k\n", "Idempotency-Key: k\n", ""} {
		_, from := g.dial("POST /pay HTTP/1.1\nHost: shop\nConnection: close\n" + key + "\n")
		wire, err := io.ReadAll(from)
		require.NoError(t, err)
		assert.Contains(t, string(wire), "201 Created")
		assert.Contains(t, string(wire), "Checksum: 7")
		assert.NotContains(t, strings.ToLower(string(wire)), "onceward")
	}
	assert.EqualValues(t, 2, g.calls.Load())
}

func TestTheUpstreamOverrulesTheStatusTable(t *testing.T) {
	const deleted = onceward.State(0)
	for _, tc := range []struct {
		status int
		says   []string
		want   onceward.State
	}{
		{503, nil, onceward.StateUnknown},
		{503, []string{"retryable"}, onceward.StateRetryable},
		{503, []string{`"Retryable"`}, onceward.StateRetryable},
		{500, []string{"failed"}, onceward.StateFailed},
		{409, []string{"COMPLETED"}, onceward.StateCompleted},
		{422, []string{"discard"}, deleted},
		{202, []string{"unknown"}, onceward.StateUnknown},
		{429, []string{"retryabel"}, onceward.StateUnknown},
		{429, []string{""}, onceward.StateUnknown},
		{429, []string{"retryable", "completed"}, onceward.StateUnknown},
	} {
		t.Run(fmt.Sprint(tc.status, tc.says), func(t *testing.T) {
			var headers []string
			for _, value := range tc.says {
				headers = append(headers, outcomeHeader, value)
			}
			g := start(t, setup{upstream: answering(tc.status, headers...)})
			got := g.pay("k")
			assert.Equal(t, tc.status, got.status)
			assert.Empty(t, got.header[outcomeHeader])
			if tc.want == deleted {
				assert.Empty(t, g.records())
				return
			}
			assert.Equal(t, tc.want, g.record("k").State)
			if tc.status == http.StatusTooManyRequests {
				assert.Contains(t, g.log.String(), "send one of completed")
			}
		})
	}
}

func TestTheUpstreamCanRecordACause(t *testing.T) {
	g := start(t, setup{upstream: answering(http.StatusServiceUnavailable, causeHeader, "the bank is down")})
	assert.Empty(t, g.pay("k").header[causeHeader])
	assert.Equal(t, "the bank is down", g.record("k").Error)
}

func TestSecretsAreNotKept(t *testing.T) {
	const token, card, cookie, minted = "tok_hunter2", "4242424242424242", "session=s3cr3t", "sk_minted_once"
	const path = "in_the_path"
	scope, err := CredentialScope("authorization")
	require.NoError(t, err)
	g := start(t, setup{Config: Config{Guard: oncehttp.Options{Scope: scope}}, upstream: inTurn(
		answering(http.StatusCreated, "Set-Cookie", cookie),
		hangUp,
		cutOff("HTTP/1.1 201 Created\r\nSet-Cookie: "+cookie+"\r\nContent-Length: 9\r\n\r\n"),
		func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set(omitHeader, "yes")
			_, _ = io.WriteString(w, minted)
		},
	)})
	send := func(key string) reply {
		return g.do(g.request(http.MethodPost, "/pay/"+path+"?access_token="+token, "card="+card,
			"Idempotency-Key", key, "Authorization", "Bearer "+token, "Cookie", cookie))
	}
	assert.Equal(t, cookie, send("paid").header.Get("Set-Cookie"))
	replay := send("paid")
	assert.True(t, replay.replayed())
	assert.Empty(t, replay.header["Set-Cookie"])
	assert.Empty(t, g.records()[0].Label)
	assertAnswer(t, send("dropped"), http.StatusBadGateway, string(codeFailed))
	assert.Error(t, send("cut").err)
	assert.Equal(t, minted, send("minted").body)
	assertAnswer(t, send("minted"), http.StatusGone, "response_gone")
	g.upstream.Close()
	assertAnswer(t, send("unreachable"), http.StatusBadGateway, string(codeUnreachable))

	kept := g.everythingKept()
	require.True(t, strings.Contains(kept, "forwarding failed") && strings.Contains(kept, "Created"), "the log and the file are read")
	for _, secret := range []string{token, card, cookie, minted} {
		assert.False(t, strings.Contains(kept, secret), secret)
	}
	assert.NotContains(t, g.log.String(), path, "only the record has the path, until it is final")
}

func TestAURLInACauseLosesItsQuery(t *testing.T) {
	g := start(t, setup{upstream: inTurn(
		answering(http.StatusServiceUnavailable, causeHeader, "POST https://bank.example/charge?api_key=hunter2 timed out"),
		cutOff("https://bank.example/charge?api_key=hunter2\r\n\r\n"), // not HTTP, so the error quotes it
	)})
	for _, key := range []string{"told", "quoted"} {
		g.pay(key)
		assert.Contains(t, g.record(key).Error, "bank.example/charge")
	}
	assert.False(t, strings.Contains(g.everythingKept(), "hunter2"))
}

func TestEachCallerHasItsOwnKeys(t *testing.T) {
	for name, build := range map[string]func(string) (func(*http.Request) string, error){"header": HeaderScope, "credential": CredentialScope} {
		t.Run(name, func(t *testing.T) {
			scope, err := build(" x-caller ")
			require.NoError(t, err)
			g := start(t, setup{Config: Config{Guard: oncehttp.Options{Scope: scope}, StatusPath: "/key-status"}, upstream: created})
			assert.False(t, g.pay("k", "X-Caller", "a").replayed())
			assert.True(t, g.pay("k", "X-Caller", "a").replayed())
			assert.False(t, g.pay("k", "X-Caller", "b").replayed())
			assertAnswer(t, g.pay("k"), http.StatusBadRequest, "scope_missing")
			assertAnswer(t, g.pay("k", "X-Caller", "a", "X-Caller", "c"), http.StatusBadRequest, "scope_missing")

			assert.Contains(t, g.do(g.request(http.MethodGet, "/key-status?key=k", "", "X-Caller", "a")).body, `"state":"completed"`)
			assertAnswer(t, g.do(g.request(http.MethodGet, "/key-status?key=k", "", "X-Caller", "c")), http.StatusNotFound, "key_not_found")
			assert.EqualValues(t, 2, g.calls.Load())
		})
	}
}

func TestACredentialsDigestNeverChanges(t *testing.T) {
	scope, err := CredentialScope("Authorization")
	require.NoError(t, err)
	for _, spelling := range []string{"Bearer abc", "bearer  abc"} {
		assert.Equal(t, "sha256:412bc094b8ed7ac0aadc6a200183cfd806510cfc9181614ec626a1caaa7c3594",
			scope(&http.Request{Header: http.Header{"Authorization": {spelling}}}))
	}
}

func TestBadSettingsAreRefusedWithoutRepeatingASecret(t *testing.T) {
	for _, name := range []string{"Authorization", "cookie", "X-API-Key", "X-Auth-Token"} {
		_, err := HeaderScope(name)
		assert.ErrorContains(t, err, "use --scope-credential")
	}
	for _, name := range []string{"", "Authorization: Bearer hunter2", "X-Key: hunter2-secret"} {
		for _, build := range []func(string) (func(*http.Request) string, error){HeaderScope, CredentialScope} {
			_, err := build(name)
			require.ErrorContains(t, err, "name alone")
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
	for _, text := range []string{"localhost:3000", "ftp://hunter2", "http://", "http://localhost:/hunter2", "http://me:hunter2@localhost", "http://localhost/?t=hunter2", "http://me:hunter2@[::"} {
		_, err := ParseUpstream(text)
		require.Error(t, err, text)
		assert.NotContains(t, err.Error(), "hunter2")
	}
}
