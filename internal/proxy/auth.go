package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/oncehttp"
)

const (
	codeAuthUnavailable oncehttp.Code = "auth_unavailable"

	// maxCallerBytes leaves room in a scope for escapes and for a profile's parts.
	maxCallerBytes  = 255
	maxRefusalBytes = 64 << 10
)

// refusalStatuses are about the caller. Any other status, such as a 404 or a redirect
// to a login page, would be taken by the client for the result of its own request.
var refusalStatuses = []int{
	http.StatusBadRequest, http.StatusUnauthorized, http.StatusPaymentRequired, http.StatusForbidden, http.StatusTooManyRequests,
}

// missingValues are how languages print a value that is not there. As a scope, one
// would be shared by every caller whom the endpoint failed to identify.
var missingValues = []string{"", "undefined", "null", "none", "nil", "<nil>", "[object object]"}

// targetHeaders tell forward auth services which request to judge, so a client must
// not be able to send them.
var targetHeaders = []string{"X-Forwarded-Method", "X-Forwarded-Uri", "X-Original-Method", "X-Original-Uri", "X-Original-Url"}

// An authenticator asks the auth endpoint who a request's caller is. It keeps no
// answers, so a revoked credential is refused at once.
type authenticator struct {
	Config
	transport transport
}

// scope is the middleware's Options.Scope, so the endpoint is asked about just those
// requests that can read or write a record. If it names no caller, scope answers the
// client itself, and its empty result stops the middleware.
func (a *authenticator) scope(r *http.Request) string {
	client := clientFrom(r.Context())
	caller, refused, err := a.ask(r)
	switch {
	case err != nil:
		if r.Context().Err() == nil { // otherwise the client has merely left
			a.Guard.Logger.Warn("onceward: a request was refused because --auth-url did not name its caller", "error", redact.URLs(err.Error()))
		}
		client.answer(a.unavailable)
	case refused != nil:
		client.answer(refused.send)
	}
	return caller
}

func (a *authenticator) unavailable(w http.ResponseWriter) {
	w.Header().Set("Retry-After", "1")
	a.Guard.Profile.Refuse(w, codeAuthUnavailable, http.StatusServiceUnavailable,
		"The caller could not be identified, so this request was not processed. Retry with the same key.")
}

// ask returns one of its three results. An error holds no URL and no header's value.
func (a *authenticator) ask(r *http.Request) (caller string, refused *refusal, err error) {
	ctx, cancel := context.WithTimeoutCause(r.Context(), a.AuthTimeout, fmt.Errorf("it did not answer within %v", a.AuthTimeout))
	defer cancel()
	resp, err := a.transport.RoundTrip(a.question(r).WithContext(ctx))
	if err != nil {
		return "", nil, err
	}
	defer resp.Body.Close()
	if resp.StatusCode/100 != 2 && !slices.Contains(refusalStatuses, resp.StatusCode) {
		return "", nil, fmt.Errorf("it answered %d; answer 2xx with %s, or refuse with one of %v", resp.StatusCode, scopeHeader, refusalStatuses)
	}
	body, err := io.ReadAll(io.LimitReader(resp.Body, maxRefusalBytes+1))
	if err != nil {
		return "", nil, fmt.Errorf("its %d response was cut off: %w", resp.StatusCode, err)
	}
	if resp.StatusCode/100 != 2 {
		return "", &refusal{resp.StatusCode, resp.Header, body}, nil
	}
	caller, err = callerIn(resp.Header)
	return caller, nil, err
}

// question is a GET with the headers that the upstream would get for r.
func (a *authenticator) question(r *http.Request) *http.Request {
	h := r.Header.Clone()
	removeHopByHop(h)
	removePrivate(h)
	removeSpellings(h, "x", targetHeaders)
	// These are about the body or the resource, and could draw a 304 or a 412.
	for _, name := range [...]string{
		"Content-Encoding", "Expect", "If-Match", "If-Modified-Since", "If-None-Match", "If-Range", "If-Unmodified-Since", "Range",
	} {
		h.Del(name)
	}
	out := &http.Request{Method: http.MethodGet, URL: a.AuthURL, Header: h}
	setForwarded(&httputil.ProxyRequest{In: r, Out: out})
	if a.AuthURL.Host != a.Upstream.Host {
		// Another server has only this header to tell it which host the request is for.
		removeSpellings(h, "x", []string{"X-Forwarded-Host"})
		h.Set("X-Forwarded-Host", r.Host)
	} else if !a.UpstreamHost {
		out.Host = r.Host
	}
	h.Set("X-Forwarded-Method", r.Method)
	h.Set("X-Forwarded-Uri", r.URL.RequestURI())
	h.Set("Cache-Control", "no-cache, no-store")
	h.Set("Accept-Encoding", "identity")
	return out
}

func callerIn(h http.Header) (string, error) {
	values := slices.Compact(h[scopeHeader])
	switch {
	case len(values) == 0:
		return "", errors.New("it answered 2xx with no " + scopeHeader + " header")
	case len(values) > 1:
		return "", errors.New("it sent two different values of " + scopeHeader)
	case slices.Contains(missingValues, strings.ToLower(strings.TrimSpace(values[0]))):
		return "", errors.New("its " + scopeHeader + " is blank, or a missing value such as null")
	case len(values[0]) > maxCallerBytes:
		return "", fmt.Errorf("its %s is longer than %d bytes; send an account's ID", scopeHeader, maxCallerBytes)
	}
	return values[0], nil
}

// A refusal is the auth endpoint's answer to a caller whom it turns away.
type refusal struct {
	status int
	header http.Header
	body   []byte
}

func (r *refusal) send(w http.ResponseWriter) {
	removeHopByHop(r.header)
	removePrivate(r.header)
	if len(r.body) > maxRefusalBytes {
		r.body = nil
		r.header.Del("Content-Type")
		r.header.Del("Content-Encoding")
	}
	h := w.Header()
	h["Content-Type"] = nil // or net/http would guess one
	maps.Copy(h, r.header)
	h.Set("Content-Length", strconv.Itoa(len(r.body)))
	h.Set("Cache-Control", "no-store")
	w.WriteHeader(r.status)
	_, _ = w.Write(r.body) // fails only if the client has gone
}
