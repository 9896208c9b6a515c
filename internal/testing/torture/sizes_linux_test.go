package torture

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// A probe builds an input of size n. What it returns gives that to the product, and
// reports whether it was taken in full. It fails the test on a refusal of the wrong kind.
type probe func(t *testing.T, s *onceward.Store, n int) func() bool

var sizeLimits = []struct {
	row, figure string
	most        int
	probe       probe
	// scans is the bytes for each unit that may be spent on input past the limit, which is still digested.
	scans uint64
}{
	{"Scope, key", "1,024", 1024, inRequest(func(r *onceward.Request, n int) { r.Scope = text(n) }), 0},
	{"Scope, key", "1,024", 1024, inRequest(func(r *onceward.Request, n int) { r.Key = text(n) }), 0},
	{names, "255", 255, inRequest(func(r *onceward.Request, n int) { r.Kind = text(n) }), 0},
	{names, "255", 255, inRequest(func(r *onceward.Request, n int) { r.OperationID = text(n) }), 0},
	{names, "255", 255, inRequest(func(r *onceward.Request, n int) { r.Notes = map[string]string{text(n): ""} }), 0},
	{names, "255", 255, inResolution(func(r *onceward.Resolution, n int) { r.By = text(n) }), 0},
	{"A request's `Label`; its `Input`", "1,024", 1024, inRequest(func(r *onceward.Request, n int) { r.Label = text(n) }), 0},
	{"A request's `Label`; its `Input`", "1 MiB", 1 << 20, inRequest(func(r *onceward.Request, n int) { r.Input = make([]byte, n) }), 0},
	{"Notes on a record", "4,096", 4096, inRequest(func(r *onceward.Request, n int) { r.Notes = map[string]string{"a": text(n)} }), 0},
	{"Notes on a record", "64", 64, inRequest(func(r *onceward.Request, n int) {
		r.Notes = map[string]string{}
		for i := range n {
			r.Notes[fmt.Sprint(i)] = text(4096)
		}
	}), 0},
	{"A verdict's reason", "4,096", 4096, inResolution(func(r *onceward.Resolution, n int) { r.Verdict.Reason = text(n) }), 0},
	{"The text of a failure", "4,096", 4096, failureText, 0},
	{"Stored body", "10 MiB", 10 << 20, inResponse(func(n int) onceward.Response { return onceward.Response{Body: make([]byte, n)} }), 0},
	{"Stored headers and trailers", "1 MiB", 1 << 20, inResponse(func(n int) onceward.Response {
		// Each name and value counts one byte more.
		return onceward.Response{Header: http.Header{"A": {text(n / 2)}}, Trailer: http.Header{"B": {text(n - n/2 - 6)}}}
	}), 0},
	{"`Location` kept after the response is gone", "8 KiB", 8 << 10, location, 0},

	{"JSON nesting", "1,000", 1000, inBody("application/json", func(n int, pad string) string {
		return strings.Repeat("[", n) + pad + strings.Repeat("]", n)
	}), 0},
	{"Form fields, multipart parts", "10,000", 10_000, inBody("application/x-www-form-urlencoded", func(n int, pad string) string {
		return strings.Repeat("a=1&", n-1) + "b=+" + strings.ReplaceAll(pad+"+", " +", "%20")
	}), 16},
	{"Form fields, multipart parts", "10,000", 10_000, inMultipart(func(n int) (int, int) { return n, 1 }), 0},
	{"Headers of one multipart part", "100", 100, inMultipart(func(n int) (int, int) { return 1, n }), 0},
	{"Nesting of a Go value", "1,000", 1000, nestedValue, 0},
	{"Parts of a fingerprint that a mismatch can name", "64", 64, namedPart, 0},

	{"Key", "255", 255, overHTTP(http.StatusBadRequest, func(n int) (string, io.Reader) { return text(n), nil }), 0},
	{"Request body with a key", "1 GiB", 10 << 20, overHTTP(http.StatusRequestEntityTooLarge, func(n int) (string, io.Reader) {
		return rand.Text(), io.MultiReader(strings.NewReader(text(n))) // which hides its length
	}), 0},
}

const names = "Kind, operation ID, a note's name, who resolved"

func text(n int) string { return strings.Repeat("x", n) }

func taken(t *testing.T, err, refusal error) bool {
	if err != nil {
		require.ErrorIs(t, err, refusal)
	}
	return err == nil
}

func claimed(t *testing.T, s *onceward.Store) (onceward.Request, *onceward.Claim) {
	req := request(rand.Text())
	c, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	return req, c
}

func inRequest(set func(*onceward.Request, int)) probe {
	return func(t *testing.T, s *onceward.Store, n int) func() bool {
		req := request(rand.Text())
		set(&req, n)
		return func() bool {
			ran := false
			_, err := s.Run(t.Context(), req, func(context.Context, *onceward.Claim) error { ran = true; return nil })
			require.Equal(t, err == nil, ran)
			return taken(t, err, onceward.ErrInvalid)
		}
	}
}

func inResolution(set func(*onceward.Resolution, int)) probe {
	return func(t *testing.T, s *onceward.Store, n int) func() bool {
		req, c := claimed(t, s)
		require.NoError(t, c.Abandon(t.Context(), onceward.Response{}, nil))
		r := onceward.Resolution{Scope: req.Scope, Key: req.Key, Verdict: onceward.Verdict{State: onceward.StateFailed, Reason: "declined"}}
		set(&r, n)
		return func() bool {
			_, err := s.Resolve(t.Context(), r)
			return taken(t, err, onceward.ErrInvalid)
		}
	}
}

func inResponse(build func(int) onceward.Response) probe {
	return func(t *testing.T, s *onceward.Store, n int) func() bool {
		req, c := claimed(t, s)
		resp := build(n)
		return func() bool {
			require.NoError(t, c.Complete(t.Context(), resp))
			_, rec, err := s.Reserve(t.Context(), req)
			require.True(t, err != nil || len(rec.Response.Body) == len(resp.Body), "the body was cut")
			return taken(t, err, onceward.ErrResponseGone)
		}
	}
}

func failureText(t *testing.T, s *onceward.Store, n int) func() bool {
	req, c := claimed(t, s)
	cause := errors.New(text(n))
	return func() bool {
		require.NoError(t, c.Fail(t.Context(), onceward.Response{}, cause))
		rec, err := s.Get(t.Context(), req.Scope, req.Key)
		require.NoError(t, err)
		require.InDelta(t, 4090, len(rec.Error), 6)
		return rec.Error == cause.Error()
	}
}

func location(t *testing.T, s *onceward.Store, n int) func() bool {
	req, c := claimed(t, s)
	c.OmitResponse()
	resp := onceward.Response{Status: http.StatusCreated, Header: http.Header{"Location": {text(n)}}}
	return func() bool {
		require.NoError(t, c.Complete(t.Context(), resp))
		_, rec, err := s.Reserve(t.Context(), req)
		require.ErrorIs(t, err, onceward.ErrResponseGone)
		return len(rec.Response.Header) > 0
	}
}

// inBody takes a body to be within its limit if padding, which has no meaning, does not count.
func inBody(contentType string, build func(n int, pad string) string) probe {
	return func(_ *testing.T, _ *onceward.Store, n int) func() bool {
		return sameBodies(contentType, build(n, ""), contentType, build(n, " "))
	}
}

func sameBodies(typeA, a, typeB, b string) func() bool {
	bodyA, bodyB := []byte(a), []byte(b)
	return func() bool {
		return onceward.FingerprintBody(typeA, bodyA, onceward.JSONRules{}).Equal(onceward.FingerprintBody(typeB, bodyB, onceward.JSONRules{}))
	}
}

func inMultipart(shape func(n int) (parts, headers int)) probe {
	return func(_ *testing.T, _ *onceward.Store, n int) func() bool {
		parts, headers := shape(n)
		// The letter case of a header's name counts only in bytes.
		body := func(name string) string {
			return strings.Repeat("--b\r\n"+strings.Repeat(name+": 1\r\n", headers)+"\r\nv\r\n", parts) + "--b--\r\n"
		}
		return sameBodies("multipart/mixed; boundary=b", body("X-A"), "multipart/mixed; boundary=b", body("x-a"))
	}
}

func nestedValue(t *testing.T, _ *onceward.Store, n int) func() bool {
	type nest []nest
	v := nest{}
	for range n - 1 {
		v = nest{v}
	}
	return func() bool {
		_, err := onceward.FingerprintValue(v, onceward.JSONRules{})
		return taken(t, err, onceward.ErrInvalid)
	}
}

func namedPart(t *testing.T, s *onceward.Store, n int) func() bool {
	req, parts := request(rand.Text()), make([]onceward.Part, n)
	for i := range parts {
		parts[i] = onceward.Part{Name: fmt.Sprint("part ", i), Fingerprint: onceward.NoFingerprint}
	}
	req.Fingerprint = onceward.FingerprintParts(parts...)
	_, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	parts[n-1].Fingerprint = onceward.FingerprintBytes(nil)
	return func() bool {
		req.Fingerprint = onceward.FingerprintParts(parts...)
		_, _, err := s.Reserve(t.Context(), req)
		var mismatch *onceward.MismatchError
		require.ErrorAs(t, err, &mismatch)
		return mismatch.Part == parts[n-1].Name
	}
}

func overHTTP(refusal int, build func(n int) (key string, body io.Reader)) probe {
	return func(t *testing.T, s *onceward.Store, n int) func() bool {
		key, body := build(n)
		return func() bool {
			status, ran := post(t, s, key, body)
			if !ran {
				require.Equal(t, refusal, status)
			}
			return ran
		}
	}
}

func post(t *testing.T, s *onceward.Store, key string, body io.Reader) (status int, ran bool) {
	// A body at the default limit would take too long.
	guard, err := oncehttp.Middleware(s, oncehttp.Options{Scope: oncehttp.SharedScope, MaxRequestBytes: 10 << 20})
	require.NoError(t, err)
	r, w := httptest.NewRequest(http.MethodPost, "/", body), httptest.NewRecorder()
	r.Header.Set("Idempotency-Key", key)
	guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { ran = true })).ServeHTTP(w, r)
	return w.Code, ran
}
