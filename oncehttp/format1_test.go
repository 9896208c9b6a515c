package oncehttp_test

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// serveFormat1 serves a copy of the store that commit 6520e5e wrote for format1Cases,
// and returns the named case's request.
func serveFormat1(t *testing.T, name string) (*site, request) {
	packed, err := os.ReadFile("testdata/format1.db.gz")
	require.NoError(t, err)
	zip, err := gzip.NewReader(bytes.NewReader(packed))
	require.NoError(t, err)
	data, err := io.ReadAll(zip)
	require.NoError(t, err)
	path := filepath.Join(t.TempDir(), "keys.db")
	require.NoError(t, os.WriteFile(path, data, 0o600))

	c := format1Cases()[name]
	opts := c.options()
	opts.Kind = "given since"
	return serve(t, setup{Options: opts, path: path}), c.request.with("Account: " + name)
}

// replacing returns r with one of its headers replaced.
func (r request) replacing(old, header string) request {
	lines := strings.Replace(strings.Join(r.headers, "\n"), old, header, 1)
	r.headers = strings.Split(lines, "\n")
	return r
}

func TestRequestsStoredInFormat1StillReplay(t *testing.T) {
	t.Parallel()
	for name := range format1Cases() {
		if name == "account, released" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, req := serveFormat1(t, name)
			assert.Equal(t, "stored for "+name, s.sendTo("api.example", req).body)
			s.ran(0)
		})
	}
}

func TestAFormat1RecordAnswersOnlyItsOwnRequest(t *testing.T) {
	t.Parallel()
	s, req := serveFormat1(t, "undefined")
	req.body = `{"amount":11}`
	assertRefused(t, s.send(req), 400, "key_invalid")
	s.ran(0)

	s, req = serveFormat1(t, "repeated key")
	req.body = `{"amount":11}`
	assertRefused(t, s.send(req), 422, "request_mismatch")
	assert.Equal(t, 200, s.send(request{line: "GET /status", headers: req.headers}).status)

	s, req = serveFormat1(t, "account")
	assert.Equal(t, 200, s.send(request{line: "GET /status", headers: req.headers}).status)
	req.body = "amount=11"
	assert.Equal(t, 201, s.send(req.replacing("acct_1", "acct_2")).status)
}

func TestANewAttemptOnAFormat1RecordIsFoundAgain(t *testing.T) {
	t.Parallel()
	s, req := serveFormat1(t, "account, released")
	req = req.replacing("Answer: 429", "Answer: 201")
	assertReplay(t, s.send(req), s.send(req))
	rec, err := s.store.Get(t.Context(), "account, released", "k")
	require.NoError(t, err)
	assert.Equal(t, 2, rec.Attempt, "it kept its operation ID")
	assert.False(t, s.send(req.replacing("acct_1", "acct_2")).replayed())
	s.ran(2)
}

func TestANewRecordIsNeverTakenForOneOfFormat1(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{Options: oncehttp.Options{Profile: oncehttp.Midaz()}})
	keyless := post(format1Path, "{}")
	for _, req := range []request{keyless, keyless.with("Content-Type: application/json; version=2"), keyless.with(keyK)} {
		s.send(req)
		s.send(req)
	}
	s.ran(3)
}

func TestRecordsInTheFormerScopeAreFound(t *testing.T) {
	t.Parallel()
	before := serve(t, setup{})
	first := before.send(payment.with("Account: token-1"))
	require.NoError(t, before.store.Close())

	s := serve(t, setup{path: before.path, Options: oncehttp.Options{FormerScope: formerToken}})
	assertReplay(t, first, s.send(payment.with("Token: token-1")))
	assert.Equal(t, 200, s.send(request{line: "GET /status?key=k"}.with("Token: token-1")).status)
	s.ran(0)
	s.send(payment.with("Token: token-2"))
	assert.Equal(t, "acme", s.record().Scope)
}

func formerToken(r *http.Request) string { return r.Header.Get("Token") }

func TestAnEarlierRecordThatEndsBetweenDuplicatesLetsOneRun(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	s.send(payment.with("Account: token-1"))
	require.NoError(t, s.store.Close())

	// The record ends after the slow request has found it, and before that request reserves.
	retry := payment.with("Token: token-1")
	var duplicate reply
	endRecord := func() {
		_, err := s.store.Purge(t.Context(), onceward.Filter{Scope: "token-1"})
		assert.NoError(t, err)
		duplicate = s.try(retry)
	}
	s = serve(t, setup{path: s.path, Options: oncehttp.Options{FormerScope: formerToken}, outer: func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Slow") != "" {
				r = r.WithContext(&beforeReserving{Context: r.Context(), hook: sync.OnceFunc(endRecord)})
			}
			next.ServeHTTP(w, r)
		})
	}})
	slow := s.send(retry.with("Slow: yes"))
	assertReplay(t, duplicate, slow)
	s.ran(1)
	assert.Len(t, s.records(), 1)
}

// beforeReserving calls hook when a guard looks for an outer one, its last step before it reserves.
type beforeReserving struct {
	context.Context
	hook func()
}

func (c *beforeReserving) Value(key any) any {
	if fmt.Sprintf("%T", key) == "oncehttp.exchangeKey" {
		c.hook()
	}
	return c.Context.Value(key)
}

func TestAReleasedRecordInTheFormerScopeDoesNotRunWhatHasRunSince(t *testing.T) {
	t.Parallel()
	before := serve(t, setup{})
	before.send(payment.with("Account: token-1", "Answer: 429"))
	require.NoError(t, before.store.Close())

	s := serve(t, setup{path: before.path, Options: oncehttp.Options{FormerScope: formerToken}})
	assertReplay(t, s.send(payment.with("Token: token-2")), s.send(payment.with("Token: token-1")))
	s.ran(1)
}
