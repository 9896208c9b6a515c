package oncehttp

import (
	"crypto/tls"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
)

// shouldRetryHeader is how Stripe, and servers that follow it, overrule a status.
const shouldRetryHeader = "Stripe-Should-Retry"

// maxUnlikelyConflicts is how often a bare 409 is retried when no other attempt under
// the key is known that could still be running. It is then most likely the handler's own.
const maxUnlikelyConflicts = 3

// worthRetrying judges the attempt that has just ended.
func (s *sending) worthRetrying(resp *http.Response, err error) bool {
	switch {
	case s.op.Refusal == CodeInProgress, s.op.Refusal == CodeStoreUnavailable, s.op.Refusal == CodeServerBusy:
		return true
	case s.op.Refusal == CodeTooOld, s.op.Refusal == CodeNotRepeatable:
		return false
	case s.lockOnly: // nothing is kept, so whatever may have run would run again
		return false
	case err != nil:
		return !lasting(err)
	case resp.StatusCode < http.StatusBadRequest:
		return false
	case s.op.Replayed && resp.StatusCode < http.StatusInternalServerError:
		return false // it is final, whatever headers were stored with it
	}
	switch strings.ToLower(resp.Header.Get(shouldRetryHeader)) {
	case "true":
		return true
	case "false":
		return false
	}
	if s.op.Replayed || s.op.Refusal == CodeOutcomeUnknown || s.Profile.forbidsRetry(resp.Header) {
		return false
	}
	switch resp.StatusCode {
	case http.StatusRequestTimeout, http.StatusTooEarly, http.StatusTooManyRequests:
		return true
	case http.StatusConflict:
		return s.conflictMayPass(resp)
	}
	return resp.StatusCode >= http.StatusInternalServerError
}

// conflictMayPass judges a 409 that is no replay. The IETF draft answers a duplicate of a
// running request with 409, and gives that no code. A dialect that has its own code for
// it means something else by a bare 409.
func (s *sending) conflictMayPass(resp *http.Response) bool {
	switch {
	case s.op.Key == "", s.op.Refusal != "":
		return false
	case resp.Header.Get("Retry-After") != "":
		return true
	case s.namedError, s.Profile.Refusals[CodeInProgress].Code != "":
		return false
	case s.mayBeRunning:
		return true
	}
	s.unlikelyConflicts++
	return s.unlikelyConflicts <= maxUnlikelyConflicts
}

// namesError reports whether an error response is JSON with a code, at its top or in its
// "error" member.
func namesError(body []byte) bool {
	type coded struct {
		Code  jsontext.Value `json:"code"`
		Error jsontext.Value `json:"error"`
	}
	var outer, inner coded
	// What is no JSON object has no code.
	_ = json.Unmarshal(body, &outer)
	_ = json.Unmarshal(outer.Error, &inner)
	// A number is usually the status again.
	return outer.Code.Kind() == '"' || inner.Code.Kind() == '"'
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
