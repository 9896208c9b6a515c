// Package proxy puts the oncehttp middleware in front of an HTTP service written
// in any language. It reaches the store only through its public API.
package proxy

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

const (
	maxHeaderBytes = 64 << 10
	// clientIdleTimeout outlasts the usual minute of a load balancer in front, so
	// that it is the one to close a connection.
	clientIdleTimeout = 2 * time.Minute
	// settleTimeout is what a drain gives a guarded request beyond its time limit,
	// for a reconciler to answer and for the outcome to be recorded.
	settleTimeout = 90 * time.Second
)

// Config describes a proxy.
type Config struct {
	// Upstream is the service, as [ParseUpstream] returns it.
	Upstream *url.URL
	// UpstreamHost sends the upstream its own name as Host, and not the client's.
	UpstreamHost bool
	// TLS, if set, is how clients connect. See [ServerTLS].
	TLS *tls.Config
	// Guard configures the middleware. Its Timeout must be set.
	Guard oncehttp.Options
	// AuthURL, if set, is asked who the caller is, in place of Guard.Scope. It has
	// AuthTimeout to answer.
	AuthURL     *url.URL
	AuthTimeout time.Duration
	// RerunUnknown says that the store's reconciler is [onceward.Rerun], so that an
	// attempt may reach the upstream while an earlier one still runs there.
	RerunUnknown bool
	// StatusPath, if set, is where callers ask what became of a key.
	StatusPath string
	// HeaderTimeout is the time that a client has to send its headers. BodyTimeout
	// is its time to send each 64 KiB of a guarded request, and SendTimeout its time
	// to read each 64 KiB of the response.
	HeaderTimeout, BodyTimeout, SendTimeout time.Duration
	// Grace is how long unguarded traffic may go on once a drain has begun.
	Grace time.Duration
}

// A Proxy guards one upstream.
type Proxy struct {
	cfg       Config
	store     *onceward.Store
	forwarder *forwarder
	handler   http.Handler
}

// New returns a proxy that keeps its records in store.
func New(store *onceward.Store, cfg Config) (*Proxy, error) {
	cfg.Guard.Logger = cmp.Or(cfg.Guard.Logger, slog.Default())
	forwarder := newForwarder(cfg)
	forwarder.encrypted = store != nil && store.Options().Keys != nil
	if cfg.AuthURL != nil {
		cfg.Guard.Scope = (&authenticator{Config: cfg, transport: forwarder.transport}).scope
	}
	guard, err := oncehttp.Middleware(store, cfg.Guard)
	if err != nil {
		return nil, err
	}
	status, err := oncehttp.StatusHandler(store, cfg.Guard)
	if err != nil {
		return nil, err
	}
	guarded := guard(forwarder)
	route := func(w http.ResponseWriter, r *http.Request) {
		// No ServeMux: it would redirect paths that are the upstream's to judge.
		if cfg.StatusPath != "" && r.URL.Path == cfg.StatusPath {
			status.ServeHTTP(w, r)
			return
		}
		guarded.ServeHTTP(w, r)
	}
	return &Proxy{cfg: cfg, store: store, forwarder: forwarder, handler: withClients(&cfg, route)}, nil
}

// Serve answers requests on l until ctx ends, and then drains: it accepts no more,
// lets guarded requests finish and be recorded, and cuts whatever else outlasts
// the grace period. It leaves the store shut down.
func (p *Proxy) Serve(ctx context.Context, l net.Listener) error {
	defer p.forwarder.transport.CloseIdleConnections()
	// Guarded work is detached from its client's context, and so from this one.
	clients, cutClients := context.WithCancel(context.Background())
	defer cutClients()
	server := p.newServer(p.handler)
	server.BaseContext = func(net.Listener) context.Context { return clients }
	defer server.Close()
	if p.cfg.TLS != nil {
		l = tls.NewListener(l, p.cfg.TLS)
	}
	served := make(chan error, 1)
	go func() { served <- server.Serve(l) }()
	var failure error
	select {
	case failure = <-served:
	case <-ctx.Done():
	}

	// Past its time a Shutdown only means that the next step has work to do.
	_ = within(p.cfg.Grace, server.Shutdown)
	cutClients()
	if err := within(p.cfg.Guard.Timeout+settleTimeout, p.store.Shutdown); err != nil {
		return errors.Join(failure, fmt.Errorf("draining: %w", err))
	}
	_ = within(p.cfg.Grace, server.Shutdown) // the last responses are recorded, but not yet sent
	return failure
}

func (p *Proxy) newServer(handler http.Handler) *http.Server {
	return &http.Server{
		Handler:           handler,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: p.cfg.HeaderTimeout,
		// A [client] moves these two on as its bodies make progress.
		ReadTimeout:  p.cfg.BodyTimeout,
		WriteTimeout: p.cfg.SendTimeout,
		IdleTimeout:  clientIdleTimeout,
		ErrorLog:     slog.NewLogLogger(p.cfg.Guard.Logger.Handler(), slog.LevelWarn),

		DisableGeneralOptionsHandler: true,
	}
}

func within(limit time.Duration, wait func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return wait(ctx)
}
