package cli

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/internal/proxy"
	"github.com/onceward/onceward/onceprom"
)

func (a *app) proxyCommand() *cobra.Command {
	var f proxyFlags
	cmd := &cobra.Command{
		Use:   "proxy --listen ADDR --upstream URL (--auth-url URL | --scope-header NAME | --scope-credential NAME | --shared-scope)",
		Short: "Guard an HTTP service written in any language",
		Long: `Guard an HTTP service written in any language.

A request with an idempotency key is forwarded once, and its retries are
answered from the store, which is created if it does not exist. All other
traffic passes through. SIGTERM lets requests under way finish; a second one
ends the process.

A replay never reaches the upstream's own authentication, so say whose keys
are whose with one of the four scope flags. With --auth-url, your service is
asked before each replay: a refreshed token finds its earlier requests, and a
revoked one finds nothing.

Each flag may also come from a variable, such as ONCEWARD_AUTH_URL for --auth-url.
The command line wins.`,
		Example: `  onceward proxy --db keys.db --listen 127.0.0.1:8080 \
    --upstream http://127.0.0.1:3000 --auth-url http://127.0.0.1:3000/whoami`,
		Args:              flagsFromEnvironment,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			db, err := a.database(cmd)
			if err != nil {
				return err
			}
			if err := f.finish(cmd, db); err != nil {
				return err
			}
			defer interruptible(cmd)()
			return a.serveProxy(cmd, db, &f)
		},
	}
	f.store = a.opts.Store
	f.add(cmd)
	return cmd
}

func (a *app) serveProxy(cmd *cobra.Command, db string, f *proxyFlags) (err error) {
	f.store.Keys = a.opts.Store.Keys
	if f.store.Logger == nil {
		f.store.Logger = slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
		if a.json {
			f.store.Logger = slog.New(slog.NewJSONHandler(cmd.ErrOrStderr(), nil))
		}
	}
	log := f.store.Logger
	f.Guard.Logger = log
	warnOfUnknownVariables(cmd, log)
	if f.tlsCert != "" {
		if f.TLS, err = proxy.ServerTLS(f.tlsCert, f.tlsKey, log); err != nil {
			return fmt.Errorf("--tls-cert and --tls-key: %w", err)
		}
	}

	// Listening comes first, so that in an upgrade clients queue while the old
	// process drains and holds the file.
	l, err := net.Listen("tcp", f.listen)
	if err != nil {
		return fmt.Errorf("--listen: %w", err)
	}
	defer l.Close()
	if proxy.Loops(f.Upstream, l.Addr()) {
		return usagef("--upstream is the proxy's own address; give that of the service behind it")
	}
	if f.AuthURL != nil && proxy.Loops(f.AuthURL, l.Addr()) {
		return usagef("--auth-url is the proxy's own address; give that of the service behind it")
	}
	ready := []any{"listen", l.Addr().String(), "upstream", f.Upstream.String(), "profile", f.Guard.Profile.Name, "tls", f.TLS != nil}
	var monitor net.Listener
	if f.monitor != "" {
		if monitor, err = net.Listen("tcp", f.monitor); err != nil {
			return fmt.Errorf("--monitor-listen: %w", err)
		}
		defer monitor.Close()
		ready = append(ready, "monitor", monitor.Addr().String())
	}

	ctx := cmd.Context()
	store, err := openStore(ctx, db, f.store, f.lease)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, store.Close()) }()
	if err := admin.Serve(store); err != nil {
		return err
	}
	p, err := proxy.New(store, f.Config)
	if err != nil {
		return err
	}
	if err := declareKeying(ctx, store, f.keying); err != nil {
		return err
	}
	if f.keying.Replace {
		log.Warn("onceward: --accept-reruns lets any change of the scope or key flags pass; leave it out of the next start")
	}
	if monitor != nil {
		registry := prometheus.NewRegistry()
		registry.MustRegister(onceprom.NewCollector(store), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
		defer p.Monitor(ctx, monitor, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))()
	}
	log.Info("onceward: the proxy is ready", ready...)
	defer context.AfterFunc(ctx, func() { log.Info("onceward: the proxy is draining") })()
	return p.Serve(ctx, l)
}

// declareKeying adds the ways out to a refusal.
func declareKeying(ctx context.Context, store *onceward.Store, keying proxy.Keying) error {
	err := keying.Declare(ctx, store)
	if !errors.Is(err, onceward.ErrKeyingChanged) {
		return err
	}
	advice := "keep the earlier flags, or, if no retry of those requests is due, start once with --accept-reruns"
	if keying.Source == proxy.FromAuthURL || keying.Source == proxy.FromHeader {
		advice += "; records of --scope-credential NAME are still found with --former-scope-credential NAME"
	}
	if keying.SharedStore {
		advice += "; if they are another service's, give this one a --kind of its own as well"
	}
	return fmt.Errorf("%w; %s", err, advice)
}
