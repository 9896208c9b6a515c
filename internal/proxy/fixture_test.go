package proxy

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/json"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// patience bounds a wait for something that is about to happen.
const patience = time.Minute

type setup struct {
	Config
	store    onceward.Options
	upstream http.HandlerFunc
	// tls serves the upstream over TLS, with HTTP/2 on offer.
	tls bool
}

// A rig is a proxy on loopback, with its store and its upstream.
type rig struct {
	tb       testing.TB
	addr, db string
	store    *onceward.Store
	upstream *httptest.Server
	client   *http.Client
	calls    atomic.Int64 // requests that reached the upstream
	log      logBuffer

	drain   context.CancelFunc
	stopped func() error // waits for Serve
}

func start(tb testing.TB, s setup) *rig {
	tb.Helper()
	g := &rig{tb: tb, db: filepath.Join(tb.TempDir(), "keys.db")}
	g.upstream = httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		g.calls.Add(1)
		s.upstream(w, r)
	}))
	if g.upstream.EnableHTTP2 = s.tls; s.tls {
		g.upstream.TLS = &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
		g.upstream.StartTLS()
	} else {
		g.upstream.Start()
	}
	tb.Cleanup(g.upstream.Close)

	var err error
	s.store.Logger = slog.New(slog.NewTextHandler(&g.log, &slog.HandlerOptions{Level: slog.LevelDebug}))
	g.store, err = onceward.Open(g.db, s.store)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, g.store.Close()) })

	if s.Upstream == nil {
		s.Upstream, err = ParseUpstream(g.upstream.URL)
		require.NoError(tb, err)
	}
	if s.Guard.Scope == nil {
		s.Guard.Scope = oncehttp.SharedScope
	}
	s.Guard.Logger, s.Guard.Timeout = s.store.Logger, cmp.Or(s.Guard.Timeout, patience)
	s.HeaderTimeout, s.BodyTimeout = cmp.Or(s.HeaderTimeout, patience), cmp.Or(s.BodyTimeout, patience)
	s.SendTimeout, s.AuthTimeout = cmp.Or(s.SendTimeout, patience), cmp.Or(s.AuthTimeout, patience)
	s.Grace = cmp.Or(s.Grace, 100*time.Millisecond)
	p, err := New(g.store, s.Config)
	require.NoError(tb, err)
	if s.tls {
		trust := g.upstream.Client().Transport.(*http.Transport).TLSClientConfig.Clone()
		trust.NextProtos = nil
		p.forwarder.transport = newTransport(trust)
	}

	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(tb, err)
	g.addr = l.Addr().String()
	ctx, cancel := context.WithCancel(context.Background())
	served := make(chan error, 1)
	go func() { served <- p.Serve(ctx, l) }()
	g.drain, g.stopped = cancel, sync.OnceValue(func() error { return <-served })
	// Fresh connections, or this client would itself resend a keyed request.
	g.client = &http.Client{Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true}}
	tb.Cleanup(func() {
		cancel()
		assert.NoError(tb, g.stopped())
	})
	return g
}

func created(w http.ResponseWriter, _ *http.Request) {
	w.WriteHeader(http.StatusCreated)
	_, _ = io.WriteString(w, "paid")
}

// hangUp is an upstream that has acted, and then dies without a word.
func hangUp(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	if conn, _, err := http.NewResponseController(w).Hijack(); err == nil {
		_ = conn.Close()
	}
}

// inTurn answers with each handler once, and then keeps to the last.
func inTurn(handlers ...http.HandlerFunc) http.HandlerFunc {
	var n atomic.Int64
	return func(w http.ResponseWriter, r *http.Request) { handlers[min(int(n.Add(1)), len(handlers))-1](w, r) }
}

func answering(status int, headers ...string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		addHeaders(w.Header(), headers)
		w.WriteHeader(status)
		_, _ = io.WriteString(w, http.StatusText(status))
	}
}

func addHeaders(h http.Header, pairs []string) {
	for i := 0; i < len(pairs); i += 2 {
		h[pairs[i]] = append(h[pairs[i]], pairs[i+1])
	}
}

// A gate is an upstream that holds each request until it is opened.
type gate struct {
	entered chan struct{}
	opened  chan struct{}
	open    func()
}

func newGate() *gate {
	g := &gate{entered: make(chan struct{}, 100), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	return g
}

func (g *gate) serve(w http.ResponseWriter, r *http.Request) {
	_, _ = io.Copy(io.Discard, r.Body)
	g.entered <- struct{}{}
	select {
	case <-g.opened:
		created(w, r)
	case <-r.Context().Done():
	}
}

type reply struct {
	status          int
	header, trailer http.Header
	body            string
	err             error
}

func (r reply) replayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

func (r reply) code() string {
	var body struct {
		Code  string
		Error struct{ Code string }
	}
	_ = json.Unmarshal([]byte(r.body), &body)
	return cmp.Or(body.Code, body.Error.Code)
}

func (g *rig) request(method, target, body string, headers ...string) *http.Request {
	req, err := http.NewRequestWithContext(g.tb.Context(), method, "http://"+g.addr+target, strings.NewReader(body))
	require.NoError(g.tb, err)
	addHeaders(req.Header, headers)
	return req
}

func (g *rig) do(req *http.Request) reply {
	resp, err := g.client.Do(req)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(body), err}
}

// pay sends the one payment that goes with key.
func (g *rig) pay(key string, headers ...string) reply {
	return g.do(g.request(http.MethodPost, "/pay", "amount=5", append(headers, "Idempotency-Key", key)...))
}

func (g *rig) inBackground(send func() reply) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- send() }()
	return done
}

// dial sends text as it is, with CRLF for each line's end.
func (g *rig) dial(text string) (net.Conn, *bufio.Reader) {
	conn, err := net.Dial("tcp", g.addr)
	require.NoError(g.tb, err)
	g.tb.Cleanup(func() { _ = conn.Close() })
	require.NoError(g.tb, conn.SetDeadline(time.Now().Add(patience)))
	_, err = io.WriteString(conn, strings.ReplaceAll(text, "\n", "\r\n"))
	require.NoError(g.tb, err)
	return conn, bufio.NewReader(conn)
}

// head reads a response, whose connection is closed in place of its body.
func (g *rig) head(from *bufio.Reader) *http.Response {
	resp, err := http.ReadResponse(from, nil)
	require.NoError(g.tb, err)
	return resp
}

func (g *rig) records() (all []*onceward.Record) {
	for rec, err := range g.store.List(g.tb.Context(), onceward.Filter{}) {
		require.NoError(g.tb, err)
		all = append(all, rec)
	}
	return all
}

func (g *rig) record(key string) *onceward.Record {
	g.tb.Helper()
	rec, err := g.store.Get(g.tb.Context(), "shared", key)
	require.NoError(g.tb, err)
	return rec
}

// everythingKept stops the proxy, and returns its files and its log.
func (g *rig) everythingKept() string {
	g.drain()
	require.NoError(g.tb, g.stopped())
	kept := g.log.String()
	files, err := filepath.Glob(g.db + "*")
	require.NoError(g.tb, err)
	for _, name := range files {
		data, err := os.ReadFile(name)
		require.NoError(g.tb, err)
		kept += string(data)
	}
	return kept
}

func assertAnswer(tb testing.TB, got reply, status int, code string) {
	tb.Helper()
	require.NoError(tb, got.err)
	assert.Equal(tb, status, got.status, got.body)
	assert.Equal(tb, code, got.code())
}

type logBuffer struct {
	mu  sync.Mutex
	buf bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buf.String()
}
