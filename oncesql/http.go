package oncesql

import (
	"context"
	"database/sql"
	"net/http"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// Middleware is [oncehttp.Middleware] for handlers that have no effect but through [Commit]. After any
// failure or crash, the retry runs or is replayed. No response is streamed. It calls [Attach], and ctx
// bounds only that.
//
// It refuses the options Transactional, MarksNoReturn, InSteps and Input. A handler that has other
// effects too goes under oncehttp.Middleware with InSteps, and makes its transaction a [Step].
func Middleware(ctx context.Context, store *onceward.Store, db *sql.DB, opts oncehttp.Options) (func(http.Handler) http.Handler, error) {
	a, err := attachAtStart(ctx, store, db)
	if err != nil {
		return nil, err
	}
	opts.Reconciler = a.reference("", "") // the operation IDs of HTTP requests are random
	guard, err := oncehttp.Middleware(store, opts)
	if err != nil {
		return nil, err
	}
	return func(next http.Handler) http.Handler {
		guarded := guard(next)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			guarded.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), arrivalKey{}, arrival{a, time.Now()})))
		})
	}, nil
}

// An arrival is what Middleware leaves in a request's context.
type arrival struct {
	attachment *attachment
	at         time.Time
}

type arrivalKey struct{}

// Commit runs fn in a transaction of the database that [Middleware] was given, and commits it with
// the response that fn writes. The client and every retry are sent exactly that response, and what the
// handler writes afterwards is dropped. Like any stored response it has no Set-Cookie or other header
// that carries a credential.
//
// If fn answers 400 or above, its transaction is rolled back, and the response is written to w as the
// handler's own. If Commit returns an error, which may wrap fn's, nothing has been written to w. If that
// error leaves the commit in doubt, the client gets 503 whatever the handler writes, and its retry finds out.
//
// A request that has no key commits without a receipt.
func Commit(w http.ResponseWriter, r *http.Request, fn func(http.ResponseWriter, *http.Request, *sql.Tx) error, opts ...Option) error {
	arrived, ok := r.Context().Value(arrivalKey{}).(arrival)
	if !ok {
		return invalid("oncesql.Commit needs a handler under oncesql.Middleware, which knows the database and recovers from crashes")
	}
	a, c := arrived.attachment, oncehttp.ClaimFrom(r.Context())
	if err := checkNotNested(r.Context(), a.db); err != nil {
		return err
	}
	if c != nil && (c.Store() != a.store || !a.isNamedBy(c.Record().Reconciler)) {
		return invalid("another guard has reserved this request; take it off the route, and leave oncesql.Middleware")
	}
	return oncehttp.CommitIn(w, r, func(ctx context.Context, capture oncehttp.Capture) (onceward.Response, error) {
		resp, _, err := a.newAttempt(c, "", arrived.at, opts).run(ctx, func(ctx context.Context, tx *sql.Tx) (onceward.Response, error) {
			return capture(func(w http.ResponseWriter) error { return fn(w, r.WithContext(ctx), tx) })
		})
		return resp, err
	})
}
