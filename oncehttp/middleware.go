package oncehttp

import (
	"net/http"
	"sync/atomic"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

// Middleware returns a guard that runs a handler once for each key, and answers
// retries from store. Place it after authentication and authorization, because
// a replay skips whatever the handler itself checks. A bad option gets an error
// that matches [onceward.ErrInvalid].
//
// A guarded handler keeps running when its client hangs up: its context keeps
// the request's values, and ends only at the time limit or when store closes.
// Its response is held back until the outcome is durable.
func Middleware(store *onceward.Store, opts Options) (func(http.Handler) http.Handler, error) {
	g, err := newGuard(store, opts)
	if err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { g.serve(w, r, next) })
	}, nil
}

type guard struct {
	Options
	store        *onceward.Store
	encrypted    bool      // the store has keys
	routes       []pattern // of Profile.Routes, in order
	scopePattern pattern
	budget       *budget
	temp         *tempDir
	nextSweep    atomic.Int64 // when the locks of bindings are next swept, in Unix seconds
}

func newGuard(store *onceward.Store, opts Options) (*guard, error) {
	if store == nil {
		return nil, invalid("the store is nil: open one with onceward.Open")
	}
	g, err := newStorelessGuard(opts)
	if err != nil {
		return nil, err
	}
	if g.Transactional {
		if err := store.Require(onceward.FileTransactions); err != nil {
			return nil, err
		}
	}
	g.store, g.encrypted = store, store.Options().Keys != nil
	g.temp.encrypts = g.encrypted
	return g, nil
}

// newStorelessGuard returns a guard that can tell routes and judge responses, and reserve nothing.
func newStorelessGuard(opts Options) (*guard, error) {
	opts, err := opts.checked()
	if err != nil {
		return nil, err
	}
	g := &guard{Options: opts, budget: defaultBudget, temp: newTempDir(opts.TempDir, opts.MaxTempBytes)}
	if opts.MaxBufferedBytes > 0 {
		g.budget = newBudget(opts.MaxBufferedBytes)
	}
	for _, route := range g.Profile.Routes {
		g.routes = append(g.routes, compilePattern(route.Pattern))
	}
	if g.Profile.ScopePattern != "" {
		g.scopePattern = compilePattern(g.Profile.ScopePattern)
	}
	return g, nil
}

// logError leaves out the secrets of any URL in err.
func (g *guard) logError(message string, err error, args ...any) {
	g.Logger.Error(message, append(args, "error", redact.URLs(err.Error()))...)
}

func (g *guard) serve(w http.ResponseWriter, r *http.Request, next http.Handler) {
	lock, guarded := g.route(r)
	if (!guarded || lock != "") && g.Profile.demandsRepeatability(r) {
		g.Profile.refuse(w, &problem{code: CodeNotRepeatable})
		return
	}
	if !guarded {
		next.ServeHTTP(w, r)
		return
	}
	c := &call{guard: g, w: w, r: r, next: next, memory: share{budget: g.budget}}
	defer c.memory.release()
	if lock != "" {
		if refused := c.serveLocked(lock); refused != nil {
			g.Profile.refuse(w, refused)
		}
		return
	}
	in := &incoming{call: c, original: r, path: requestPath(r)}
	defer in.close()
	if refused := in.serve(); refused != nil {
		g.Profile.markFirst(w.Header())
		g.Profile.refuse(w, refused)
	}
}
