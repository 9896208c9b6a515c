package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// progressBytes is how much of a body a client must send or read within its
	// timeout. A body of any size passes at that pace, and a trickle does not.
	progressBytes = 64 << 10
	// lingerTimeout bounds the reading of an unwanted body while the response's end
	// waits for it.
	lingerTimeout = 2 * time.Second
)

// A client is the connection's side of one request: the ResponseWriter below the
// middleware, and the request's body. It keeps the deadlines of both. The server's
// own writer always takes a deadline, so errors from setting one are ignored.
type client struct {
	http.ResponseWriter
	conn   *http.ResponseController
	cfg    *Config
	upload *upload // nil if the request has no body

	// untimed means that the request is not guarded, and may pause for any time.
	untimed atomic.Bool
	// answered means that the auth endpoint has had its say in the middleware's place.
	answered bool
}

type clientKey struct{}

func clientFrom(ctx context.Context) *client { return ctx.Value(clientKey{}).(*client) }

// withClients serves each request through a [client].
func withClients(cfg *Config, next http.HandlerFunc) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := &client{ResponseWriter: w, conn: http.NewResponseController(w), cfg: cfg}
		r = r.WithContext(context.WithValue(r.Context(), clientKey{}, c)) // a copy: the server looks at its own's Body
		if r.ContentLength != 0 {
			c.upload = &upload{body: r.Body, client: c}
			r.Body = c.upload
		}
		next(c, r)
		c.extendWriteDeadline() // for what the server has yet to flush
		if c.upload != nil && !c.upload.ended.Load() {
			c.discardUpload()
		}
	})
}

// removeTimeLimits is for unguarded requests, which may be streams.
func (c *client) removeTimeLimits() {
	c.untimed.Store(true)
	_ = c.conn.SetReadDeadline(time.Time{})
	_ = c.conn.SetWriteDeadline(time.Time{})
}

func (c *client) extendWriteDeadline() {
	if !c.untimed.Load() {
		_ = c.conn.SetWriteDeadline(time.Now().Add(c.cfg.SendTimeout))
	}
}

// answer sends the response that respond writes, and drops whatever is written later.
func (c *client) answer(respond func(http.ResponseWriter)) {
	respond(c)
	c.answered = true
}

func (c *client) WriteHeader(status int) {
	if !c.answered {
		c.extendWriteDeadline()
		c.ResponseWriter.WriteHeader(status)
	}
}

func (c *client) Write(p []byte) (written int, err error) {
	if c.answered {
		return len(p), nil
	}
	for written < len(p) && err == nil {
		c.extendWriteDeadline()
		var n int
		n, err = c.ResponseWriter.Write(p[written:min(written+progressBytes, len(p))])
		written += n
	}
	return written, err
}

// FlushError serves http.ResponseController.
func (c *client) FlushError() error {
	c.extendWriteDeadline()
	return c.conn.Flush()
}

// Unwrap lets ReverseProxy hijack the connection.
func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }

// discardUpload reads out the body of a request that was answered without it. Many
// clients send all of it before they look for an answer, and would get a broken pipe
// in place of a 401, 413 or 503.
func (c *client) discardUpload() {
	limit := c.cfg.BodyTimeout
	if c.Header().Get("Content-Length") == "" {
		limit = min(limit, lingerTimeout)
	}
	// Neither failure matters: the client has had its answer, or has gone.
	_ = c.conn.SetReadDeadline(time.Now().Add(limit))
	_ = c.conn.Flush()
	c.upload.mu.Lock()
	defer c.upload.mu.Unlock()
	if c.upload.err == nil {
		_, _ = io.Copy(io.Discard, c.upload.body)
		c.upload.err = http.ErrBodyReadAfterClose
	}
}

// An upload is the body of a client's request.
type upload struct {
	body   io.Reader
	client *client
	ended  atomic.Bool

	// http.Transport may still be reading when the response has ended.
	mu  sync.Mutex
	err error // of the last read
	due int   // bytes to come before the deadline is extended
}

func (u *upload) Read(p []byte) (n int, err error) {
	u.mu.Lock()
	defer u.mu.Unlock()
	// http.Transport reads once more after the end, by when the server may have
	// closed the body. That error would cut off the response.
	if u.err != nil {
		return 0, u.err
	}
	if u.due <= 0 && !u.client.untimed.Load() {
		u.due = progressBytes
		_ = u.client.conn.SetReadDeadline(time.Now().Add(u.client.cfg.BodyTimeout))
	}
	n, u.err = u.body.Read(p[:min(len(p), progressBytes)])
	u.due -= n
	u.ended.Store(errors.Is(u.err, io.EOF))
	return n, u.err
}

// Close leaves the body to the server, so that the rest can still be discarded.
func (*upload) Close() error { return nil }
