package proxy

import (
	"context"
	"errors"
	"io"
	"net"
	"net/http"
	"time"
)

const monitorTimeout = 10 * time.Second

// Monitor serves /metrics and /healthz on l until stop is called. They have a
// listener of their own because they are not for the proxy's clients. Health
// fails once ctx has ended, so that a load balancer notices a drain.
func (p *Proxy) Monitor(ctx context.Context, l net.Listener, metrics http.Handler) (stop func()) {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", metrics)
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, r *http.Request) {
		err := errors.New("the proxy is draining")
		if ctx.Err() == nil {
			err = p.store.Health(r.Context())
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		_, _ = io.WriteString(w, "ok\n")
	})
	server := p.newServer(http.TimeoutHandler(mux, monitorTimeout, "the store does not answer\n"))
	server.WriteTimeout += monitorTimeout
	go func() {
		if err := server.Serve(l); !errors.Is(err, http.ErrServerClosed) {
			p.cfg.Guard.Logger.Error("onceward: metrics and health are no longer served", "error", err)
		}
	}()
	return func() { _ = server.Close() }
}
