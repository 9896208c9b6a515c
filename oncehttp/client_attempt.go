package oncehttp

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"time"
)

// maxRefusalBytes is how much of an error response is read to tell what it is.
const maxRefusalBytes = 64 << 10

// maxReadAhead is how much of the response to a keyed request is read before it is returned.
const maxReadAhead = 10 << 20

var errExpired = errors.New("the key's retention ended before the request could be sent again")

// attempt sends the request once. It reads ahead in the response, so that a
// connection which breaks there is retried like one that broke earlier.
func (s *sending) attempt() (*http.Response, error) {
	ctx, cancel := s.attemptContext()
	req := s.req.Clone(ctx)
	// No GetBody: with it, Base would make attempts of its own.
	req.Body, req.GetBody, req.ContentLength = nil, nil, s.body.Len()
	if req.ContentLength > 0 {
		req.Body = io.NopCloser(s.body.Reader())
	}
	s.setAge(req.Header)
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
		limit = maxReadAhead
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
	s.namedError = resp.StatusCode == http.StatusConflict && namesError(ahead)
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
	// release, if set, frees the request's body. The server may read it for as long as it responds.
	release func()
}

func (b *attemptBody) Close() error {
	if b.release != nil {
		defer b.release()
	}
	defer b.cancel()
	return b.body.Close()
}

func discard(resp *http.Response) {
	if resp != nil {
		_ = resp.Body.Close()
	}
}
