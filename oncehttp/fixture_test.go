package oncehttp_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A setup describes a guarded service. Its zero value guards echoStatus, with
// the Account header or else "acme" as the scope.
type setup struct {
	oncehttp.Options
	store   onceward.Options
	path    string
	handler http.HandlerFunc
	outer   func(http.Handler) http.Handler
	http2   bool
	piped   bool // serve over net.Pipe, which works inside a synctest bubble
	// keepAlive makes the server read on after it has refused a large body. If it
	// closed at once, the reset could overtake the refusal.
	keepAlive bool
}

// A site is a setup being served, with its status handler at /status.
type site struct {
	t      *testing.T
	store  *onceward.Store
	path   string
	server *httptest.Server
	client *http.Client
	runs   atomic.Int32
	logs   logBuffer
}

func serve(t *testing.T, cfg setup) *site {
	t.Helper()
	s := &site{t: t, path: cfg.path}
	if s.path == "" {
		s.path = filepath.Join(t.TempDir(), "keys.db")
	}
	cfg.Logger = slog.New(slog.NewTextHandler(&s.logs, &slog.HandlerOptions{Level: slog.LevelDebug}))
	cfg.store.Logger = cfg.Logger
	var err error
	s.store, err = onceward.Open(s.path, cfg.store)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.store.Close() })

	if cfg.Scope == nil {
		cfg.Scope = func(r *http.Request) string {
			if account, ok := r.Header["Account"]; ok {
				return account[0]
			}
			return "acme"
		}
	}
	if cfg.handler == nil {
		cfg.handler = echoStatus
	}
	guard, err := oncehttp.Middleware(s.store, cfg.Options)
	require.NoError(t, err)
	status, err := oncehttp.StatusHandler(s.store, cfg.Options)
	require.NoError(t, err)
	guarded := guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		cfg.handler(w, r)
	}))
	if cfg.outer != nil {
		guarded = cfg.outer(guarded)
	}
	h := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/status" {
			status.ServeHTTP(w, r)
		} else {
			guarded.ServeHTTP(w, r)
		}
	})

	// A fresh connection each time, or the transport would resend by itself.
	transport := &http.Transport{DisableKeepAlives: !cfg.keepAlive}
	s.server = &httptest.Server{Config: &http.Server{Handler: h, ErrorLog: log.New(io.Discard, "", 0)}}
	if cfg.piped {
		pipes := &pipeListener{conns: make(chan net.Conn), closed: make(chan struct{})}
		s.server.Listener, transport.DialContext = pipes, pipes.dial
	} else {
		s.server.Listener, err = net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
	}
	if cfg.http2 {
		transport.Protocols = new(http.Protocols)
		transport.Protocols.SetUnencryptedHTTP2(true)
		s.server.Config.Protocols = transport.Protocols
	}
	s.server.Start()
	s.client = &http.Client{Transport: transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	t.Cleanup(s.server.Close)
	t.Cleanup(transport.CloseIdleConnections)
	return s
}

var serial atomic.Int64

// echoStatus answers with the status in the Answer header, or 201, and a body
// that differs on every run. A request's header Answer-X becomes the response's X.
func echoStatus(w http.ResponseWriter, r *http.Request) {
	status, err := strconv.Atoi(r.Header.Get("Answer"))
	if err != nil {
		status = http.StatusCreated
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Location", "/payments/1")
	for name, values := range r.Header {
		if name, ok := strings.CutPrefix(name, "Answer-"); ok {
			w.Header()[name] = values
		}
	}
	w.WriteHeader(status)
	fmt.Fprintf(w, `{"serial":%d}`, serial.Add(1))
}

// A gate holds requests that have a Hold header inside the handler.
type gate struct {
	entered, opened chan struct{}
	open            func()
}

func newGate(t *testing.T) *gate {
	g := &gate{entered: make(chan struct{}, 100), opened: make(chan struct{})}
	g.open = sync.OnceFunc(func() { close(g.opened) })
	context.AfterFunc(t.Context(), g.open)
	return g
}

func (g *gate) wait() {
	g.entered <- struct{}{}
	<-g.opened
}

func (g *gate) handler(w http.ResponseWriter, r *http.Request) {
	if r.Header.Get("Hold") != "" {
		g.wait()
	}
	echoStatus(w, r)
}

// A request's line is "METHOD target"; its headers are "Name: value".
type request struct {
	line, body string
	headers    []string
}

func post(target, body string, headers ...string) request {
	return request{"POST " + target, body, headers}
}

func (r request) with(headers ...string) request {
	r.headers = append(headers, r.headers...)
	return r
}

const keyK = "Idempotency-Key: k"

var payment = post("/payments", `{"amount":10}`, keyK)

type reply struct {
	status          int
	header, trailer http.Header
	body            string
	err             error
}

func (r reply) json() map[string]any {
	var members map[string]any
	_ = json.Unmarshal([]byte(r.body), &members)
	return members
}

func (r reply) replayed() bool { return r.header.Get("Idempotent-Replayed") == "true" }

func (s *site) build(ctx context.Context, r request) *http.Request { return r.to(ctx, s.server.URL) }

func (r request) to(ctx context.Context, origin string) *http.Request {
	method, target, _ := strings.Cut(r.line, " ")
	req, err := http.NewRequestWithContext(ctx, method, origin+target, strings.NewReader(r.body))
	if err != nil {
		panic(err)
	}
	for _, line := range r.headers {
		name, value, _ := strings.Cut(line, ":")
		req.Header.Add(name, strings.TrimSpace(value))
	}
	if req.Header.Get("Content-Type") == "" {
		req.Header.Set("Content-Type", "application/json")
	}
	return req
}

func (s *site) do(req *http.Request) reply {
	resp, err := s.client.Do(req)
	if err != nil {
		return reply{err: err}
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	return reply{resp.StatusCode, resp.Header, resp.Trailer, string(body), err}
}

func (s *site) try(r request) reply { return s.do(s.build(s.t.Context(), r)) }

func (s *site) send(r request) reply {
	s.t.Helper()
	got := s.try(r)
	require.NoError(s.t, got.err)
	return got
}

func (s *site) start(ctx context.Context, r request) <-chan reply {
	done := make(chan reply, 1)
	go func() { done <- s.do(s.build(ctx, r)) }()
	return done
}

// hold starts r and returns once g holds it.
func (s *site) hold(g *gate, r request) <-chan reply {
	done := s.start(s.t.Context(), r.with("Hold: yes"))
	<-g.entered
	return done
}

func (s *site) record() *onceward.Record {
	s.t.Helper()
	rec, err := s.store.Get(s.t.Context(), "acme", "k")
	require.NoError(s.t, err)
	return rec
}

func (s *site) records() (all []*onceward.Record) {
	for rec, err := range s.store.List(s.t.Context(), onceward.Filter{}) {
		require.NoError(s.t, err)
		all = append(all, rec)
	}
	return all
}

// crashed returns the path of what a kill would leave of s's file just now.
func (s *site) crashed() string {
	// In the order of names, a journal comes after its file, and so is not the older.
	folder := s.t.TempDir()
	require.NoError(s.t, os.CopyFS(folder, os.DirFS(filepath.Dir(s.path))))
	return filepath.Join(folder, filepath.Base(s.path))
}

func (s *site) ran(want int) {
	s.t.Helper()
	assert.Equal(s.t, want, int(s.runs.Load()), "runs of the handler")
}

func assertRefused(t *testing.T, got reply, status int, code string) {
	t.Helper()
	assert.Equal(t, status, got.status, got.body)
	assert.Equal(t, "application/problem+json", got.header.Get("Content-Type"))
	assert.Equal(t, code, got.json()["code"])
}

// assertReplay checks that second is first again, apart from the marker.
func assertReplay(t *testing.T, first, second reply) {
	t.Helper()
	assert.False(t, first.replayed())
	assert.True(t, second.replayed(), "marked as a replay")
	for _, r := range []*reply{&first, &second} {
		r.header = r.header.Clone()
		r.header.Del("Date")
		r.header.Del("Idempotent-Replayed")
	}
	assert.Equal(t, first, second)
}

type logBuffer struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

type pipeListener struct {
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func (l *pipeListener) dial(context.Context, string, string) (net.Conn, error) {
	client, server := net.Pipe()
	l.conns <- server
	return client, nil
}

func (l *pipeListener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *pipeListener) Close() error {
	l.once.Do(func() { close(l.closed) })
	return nil
}

func (l *pipeListener) Addr() net.Addr { return &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 80} }
