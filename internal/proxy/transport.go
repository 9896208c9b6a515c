package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

const (
	connectTimeout = 10 * time.Second
	// upstreamIdleTimeout is below the keep-alive time of the usual servers, of
	// which gunicorn's 2 s is the shortest. A request that crosses the upstream's
	// close on the wire cannot be told from one that crashed it.
	upstreamIdleTimeout    = time.Second
	maxIdleConns           = 1024
	maxResponseHeaderBytes = 1 << 20
)

var (
	// errNotSent marks a failure before any byte of the request had left.
	errNotSent  = errors.New("the request was not sent")
	errNoAnswer = errors.New("the upstream closed the connection without answering")
)

// A transport sends each request at most once, and knows when it sent none of it.
//
// http.Transport takes a request with an Idempotency-Key for safe to repeat, and
// resends it when a reused connection fails. Over HTTP/2 it also resends after
// some stream errors, at a level where nothing can stop it, and a shared
// connection's bytes are no one request's. So this one speaks HTTP/1.1 only, and
// counts what it writes.
type transport struct {
	*http.Transport
}

// newTransport returns a transport. A nil config trusts the system's roots.
func newTransport(config *tls.Config) transport {
	plain := &net.Dialer{Timeout: connectTimeout}
	secure := &tls.Dialer{NetDialer: plain, Config: config}
	var protocols http.Protocols
	protocols.SetHTTP1(true)
	return transport{&http.Transport{
		Protocols:      &protocols,
		DialContext:    counted(plain.DialContext),
		DialTLSContext: counted(secure.DialContext),
		// Proxy is asked before each try, and is the one hook that can refuse it.
		Proxy: func(r *http.Request) (*url.URL, error) {
			if r.Context().Value(deliveryKey{}).(*delivery).began() {
				return nil, errNoAnswer
			}
			return nil, nil
		},
		DisableCompression:     true,
		IdleConnTimeout:        upstreamIdleTimeout,
		MaxIdleConnsPerHost:    maxIdleConns,
		MaxResponseHeaderBytes: maxResponseHeaderBytes,
		ExpectContinueTimeout:  time.Second,
	}}
}

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) {
	d := new(delivery)
	ctx := context.WithValue(r.Context(), deliveryKey{}, d)
	r = r.WithContext(httptrace.WithClientTrace(ctx, &httptrace.ClientTrace{GotConn: d.use}))
	if r.Body != nil {
		d.body = r.Body
		r.Body = io.NopCloser(d) // a failed try must not close it; ReverseProxy does
	}
	for {
		d.reused = false
		resp, err := t.Transport.RoundTrip(r)
		switch {
		case err == nil && resp.StatusCode == http.StatusSwitchingProtocols:
			d.conn.upgraded.Store(true)
			return resp, nil
		case err == nil:
			if resp.StatusCode/100 == 4 && endsAtClose(resp) {
				resp.Body = refusalBody{resp.Body}
			}
			return resp, nil
		case d.began():
			return nil, err
		case !d.reused || d.bodyTouched.Load() || ctx.Err() != nil:
			return nil, fmt.Errorf("%w: %w", errNotSent, err)
		}
		// That connection died while idle, and is now gone from the pool.
	}
}

// A refusalBody takes a reset for its end. That is how a connection closes when the
// upstream has refused a request and left its body unread.
type refusalBody struct{ io.ReadCloser }

func (b refusalBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, syscall.ECONNRESET) {
		err = io.EOF
	}
	return n, err
}

// A delivery follows one request through the connections that it is given.
type delivery struct {
	// These belong to the goroutine that calls RoundTrip.
	conn   *conn
	before int64 // what conn had written when the request got it
	reused bool

	body        io.Reader
	bodyTouched atomic.Bool
}

type deliveryKey struct{}

func (d *delivery) use(info httptrace.GotConnInfo) {
	d.conn, d.reused = info.Conn.(*conn), info.Reused
	d.before = d.conn.written.Load()
	// http.Transport watches idle connections, but on a busy machine its watcher
	// may not have run since the upstream hung up.
	if d.reused && readable(d.conn.socket()) {
		_ = d.conn.Close()
	}
}

// began reports whether any of the request may have left. It is exact after a try
// has failed, because http.Transport waits for its writer to stop.
func (d *delivery) began() bool {
	return d.conn != nil && d.conn.written.Load() != d.before
}

func (d *delivery) Read(p []byte) (int, error) {
	d.bodyTouched.Store(true)
	return d.body.Read(p)
}

// A conn counts the bytes written to it. It lies above TLS, whose own messages
// are no part of a request.
type conn struct {
	net.Conn
	written atomic.Int64
	// upgraded means that http.Transport has handed the connection over.
	upgraded  atomic.Bool
	closed    chan struct{}
	closeOnce sync.Once
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

func counted(dial dialFunc) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		c, err := dial(ctx, network, address)
		if err != nil {
			return nil, err
		}
		return &conn{Conn: c, closed: make(chan struct{})}, nil
	}
}

// Write counts first and corrects afterwards, so that the count is never too low.
//
// An upstream may answer and hang up without reading the request's body. On a failed
// write http.Transport would close the connection with that answer unread. So the
// failure is held back until it closes the connection for another reason: it has read
// the answer, or found none, or the request was cancelled.
func (c *conn) Write(p []byte) (int, error) {
	c.written.Add(int64(len(p)))
	n, err := c.Conn.Write(p)
	c.written.Add(int64(n - len(p)))
	if err != nil && !c.upgraded.Load() {
		<-c.closed
	}
	return n, err
}

func (c *conn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

// CloseWrite passes on the half-close of an upgraded connection.
func (c *conn) CloseWrite() error {
	return c.Conn.(interface{ CloseWrite() error }).CloseWrite()
}

func (c *conn) socket() *net.TCPConn {
	if secure, ok := c.Conn.(*tls.Conn); ok {
		return secure.NetConn().(*net.TCPConn)
	}
	return c.Conn.(*net.TCPConn)
}
