package oncehttp

import (
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strconv"
	"strings"
	"time"
)

// maxRefusalBytes is how much of an error response is read to tell what it is.
const maxRefusalBytes = 64 << 10

var errExpired = errors.New("the key's retention ended before the request could be sent again")

// attempt sends the request once. It reads ahead in the response, so that a
// connection which breaks there is retried like one that broke earlier.
func (s *sending) attempt() (*http.Response, error) {
	ctx, cancel := s.attemptContext()
	req := s.req.Clone(ctx)
	// No GetBody: with it, Base would make attempts of its own.
	req.Body, req.GetBody, req.ContentLength = nil, nil, int64(len(s.body))
	if len(s.body) > 0 {
		req.Body = io.NopCloser(bytes.NewReader(s.body))
	}
	s.op.Attempts++
	s.op.Replayed, s.op.Refusal = false, ""
	resp, err := s.send(req, cancel)
	if err != nil {
		cancel()
		return nil, err
	}
	if resp.StatusCode == http.StatusSwitchingProtocols {
		cancel() // the connection is the caller's now, and its body must stay writable
		return resp, nil
	}

	var limit int64
	switch {
	case s.op.Key != "" && mediaTypeOf(resp.Header.Get("Content-Type")) != "text/event-stream":
		limit = defaultBodyLimit
	case resp.StatusCode >= http.StatusBadRequest:
		limit = maxRefusalBytes
	}
	if resp.Body == nil { // http.Client allows a transport this
		resp.Body = http.NoBody
	}
	rest := &attemptBody{Reader: resp.Body, body: resp.Body, cancel: cancel}
	ahead, err := io.ReadAll(io.LimitReader(resp.Body, limit))
	switch {
	case err != nil:
		_ = rest.Close()
		return nil, err
	case int64(len(ahead)) < limit:
		_ = rest.Close()
		resp.Body = io.NopCloser(bytes.NewReader(ahead))
	default:
		rest.Reader = io.MultiReader(bytes.NewReader(ahead), resp.Body)
		resp.Body = rest
	}
	// A replay is the handler's answer, even one that looks like a refusal.
	if s.op.Replayed = s.op.Key != "" && s.Profile.marksReplay(resp); !s.op.Replayed {
		s.op.Refusal = s.Profile.recognize(resp.StatusCode, ahead)
	}
	return resp, nil
}

func (s *sending) attemptContext() (context.Context, context.CancelFunc) {
	if s.AttemptTimeout > 0 {
		return context.WithTimeout(s.req.Context(), s.AttemptTimeout)
	}
	return context.WithCancel(s.req.Context())
}

// send cancels a retry that is still waiting for a connection when its key expires.
// One that has left in time may take as long as its work does.
func (s *sending) send(req *http.Request, cancel context.CancelFunc) (*http.Response, error) {
	if s.op.Key == "" || s.op.Attempts == 1 {
		return s.Base.RoundTrip(req)
	}
	late := time.AfterFunc(time.Until(s.op.Expires), cancel)
	trace := &httptrace.ClientTrace{WroteRequest: func(httptrace.WroteRequestInfo) { late.Stop() }}
	resp, err := s.Base.RoundTrip(req.WithContext(httptrace.WithClientTrace(req.Context(), trace)))
	if !late.Stop() && errors.Is(err, context.Canceled) && s.req.Context().Err() == nil {
		err = errExpired
	}
	return resp, err
}

// An attemptBody is a response body whose attempt lasts until it is closed.
type attemptBody struct {
	io.Reader
	body   io.Closer
	cancel context.CancelFunc
}

func (b *attemptBody) Close() error {
	defer b.cancel()
	return b.body.Close()
}

func discard(resp *http.Response) {
	if resp != nil {
		_ = resp.Body.Close()
	}
}

func (p *Profile) marksReplay(resp *http.Response) bool {
	if p.ReplayHeader != "" {
		return strings.EqualFold(resp.Header.Get(p.ReplayHeader), "true")
	}
	return slices.Contains(slices.Collect(maps.Values(p.ReplayStatus)), resp.StatusCode)
}

// forbidsRetry reports whether h has the headers with which this dialect says
// that a retry would get the same failure.
func (p *Profile) forbidsRetry(h http.Header) bool {
	for name, values := range p.ReplayUnknownHeader {
		if !slices.EqualFunc(h.Values(name), values, strings.EqualFold) {
			return false
		}
	}
	return len(p.ReplayUnknownHeader) > 0
}

func (s *sending) worthRetrying(resp *http.Response, err error) bool {
	switch {
	case s.op.Refusal == CodeInProgress, s.op.Refusal == CodeStoreUnavailable, s.op.Refusal == CodeServerBusy:
		return true
	case s.lockOnly: // nothing is kept, so whatever may have run would run again
		return false
	case err != nil:
		return !lasting(err)
	case s.op.Replayed, s.op.Refusal == CodeOutcomeUnknown, s.Profile.forbidsRetry(resp.Header):
		return false
	}
	return resp.StatusCode >= http.StatusInternalServerError || resp.StatusCode == http.StatusTooManyRequests
}

// lasting reports whether err comes of how the request or the client is set up,
// so that waiting would only delay the news.
func lasting(err error) bool {
	_, untrusted := errors.AsType[*tls.CertificateVerificationError](err)
	_, notTLS := errors.AsType[tls.RecordHeaderError](err)
	// net/http has no type or value for a request that it will not send.
	malformed := slices.ContainsFunc([]string{"net/http: invalid ", "unsupported protocol scheme", "http: no Host"},
		func(prefix string) bool { return strings.HasPrefix(err.Error(), prefix) })
	return untrusted || notTLS || malformed
}

// backoff returns the wait after resp, which may be nil. The jitter comes on top
// of a Retry-After, or all who were told the same would return together.
func backoff(ceiling time.Duration, resp *http.Response) time.Duration {
	wait := ceiling - rand.N(ceiling/2+1)
	if resp != nil {
		wait += min(retryAfter(resp.Header), math.MaxInt64-wait)
	}
	return wait
}

func retryAfter(h http.Header) time.Duration {
	value := strings.TrimSpace(h.Get("Retry-After"))
	if seconds, err := strconv.ParseFloat(value, 64); err == nil && seconds > 0 {
		return time.Duration(min(seconds, math.MaxInt32) * float64(time.Second))
	}
	at, err := http.ParseTime(value)
	if err != nil {
		return 0
	}
	now, err := http.ParseTime(h.Get("Date")) // the server's clock may not be ours
	if err != nil {
		now = time.Now()
	}
	return max(at.Sub(now), 0)
}
