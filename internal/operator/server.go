package operator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/onceward/onceward"
)

const (
	// maxRequests bounds the operations under way on one socket.
	maxRequests = 64
	// flushEvery is how long a result or news of progress can wait in a buffer.
	flushEvery = 100 * time.Millisecond
)

// Serve answers on l until ctx ends. Then it cancels the operations under way, waits
// for them, and closes l.
func Serve(ctx context.Context, l net.Listener, store *onceward.Store) {
	h := &handler{store: store, slots: make(chan struct{}, maxRequests)}
	server := &http.Server{
		Handler:           h,
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ConnContext:       withConn,
		ReadHeaderTimeout: time.Minute,
	}
	stop := context.AfterFunc(ctx, func() { _ = server.Close() })
	_ = server.Serve(l) // it retries temporary errors itself; after any other, callers find no socket
	stop()
	_ = server.Close()
	for range maxRequests {
		h.slots <- struct{}{}
	}
}

type handler struct {
	store *onceward.Store
	slots chan struct{}
}

func (h *handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	out := &replier{w: w, enc: jsontext.NewEncoder(w, wire)}
	w.Header().Set("Content-Type", "application/jsonl")
	err := h.answer(r, out)
	_ = send(out, frame[None]{End: &end{faultOf(err)}}) // fails only if the caller has gone
}

func (h *handler) answer(r *http.Request, out *replier) error {
	name, _ := strings.CutPrefix(r.URL.Path, routePrefix)
	route := routes[name]
	if route == nil || r.Method != http.MethodPost {
		return fmt.Errorf("the service has no operation %s %q; use the CLI of its release: %w", r.Method, name, errors.ErrUnsupported)
	}
	select {
	case h.slots <- struct{}{}:
		defer func() { <-h.slots }()
	default:
		return fmt.Errorf("the service is running %d admin requests, which is the limit; end one and try again", maxRequests)
	}
	body, err := io.ReadAll(http.MaxBytesReader(out.w, r.Body, maxRequestBytes))
	if err != nil {
		return fmt.Errorf("%w: reading a request of at most %d bytes: %w", onceward.ErrInvalid, maxRequestBytes, err)
	}
	ctx, err := asPeer(r)
	if err != nil {
		return err
	}
	defer out.keepFlushing()()
	return route(ctx, h.store, body, out)
}

func (op Op[In, Out]) serve(ctx context.Context, store *onceward.Store, body []byte, out *replier) error {
	var in In
	// A filter that this release does not know must not be ignored: purge would delete more.
	if err := json.Unmarshal(body, &in, wire, json.RejectUnknownMembers(true)); err != nil {
		return fmt.Errorf("%w: the service cannot read the request; use the CLI of its release: %w", onceward.ErrInvalid, err)
	}
	return op.run(ctx, store, in, Sink[Out]{
		Item:     func(item Out) error { return send(out, frame[Out]{Item: &item}) },
		Progress: func(done, total int64) { out.progress.Store(&progress{done, total}) },
	})
}

// replier writes the frames of one answer.
type replier struct {
	// progress is the latest that is not yet sent. Upkeep reports it while it holds up
	// writers, so it must not wait for mu, which a slow reader keeps locked.
	progress atomic.Pointer[progress]

	mu  sync.Mutex
	w   http.ResponseWriter
	enc *jsontext.Encoder
}

func send[Out any](r *replier, f frame[Out]) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return json.MarshalEncode(r.enc, &f)
}

// keepFlushing sends progress and buffered results until stop is called.
func (r *replier) keepFlushing() (stop func()) {
	var loop sync.WaitGroup
	done := make(chan struct{})
	loop.Go(func() {
		ticks := time.Tick(flushEvery)
		for {
			select {
			case <-done:
				return
			case <-ticks:
			}
			// If the caller has gone, the operation's context says so.
			if p := r.progress.Swap(nil); p != nil {
				_ = send(r, frame[None]{Progress: p})
			}
			r.mu.Lock()
			_ = http.NewResponseController(r.w).Flush()
			r.mu.Unlock()
		}
	})
	return func() {
		close(done)
		loop.Wait()
	}
}
