package oncehttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"net/http"

	"github.com/onceward/onceward"
)

// errRefused rolls back a transaction whose response says that it did not succeed.
var errRefused = errors.New("the response is a refusal")

// Commit runs fn once, in one of store's transactions, and commits its writes together
// with the response that it writes. The client is sent exactly that response, once it is
// durable, or 503 if the store fails; what the handler writes afterwards is dropped. Like
// any stored response it has no Set-Cookie or other header that carries a credential.
// See [onceward.Tx] for what fn may do, and
// [Options.Transactional] for a route that does nothing else.
//
// If fn answers 400 or above, its writes are rolled back, and the response is written to w
// as the handler's own. If Commit returns an error, which may be fn's, nothing has been
// written to w.
//
// A request that has no claim, as one without a key, commits through [onceward.Store.Update].
// Up to 10 MiB of its unread body is read first, so that fn never waits for the client.
func Commit(store *onceward.Store, w http.ResponseWriter, r *http.Request, fn func(http.ResponseWriter, *http.Request, *onceward.Tx) error) error {
	x := exchangeFrom(r.Context())
	if x == nil || x.claim == nil {
		x = &exchange{store: store, limit: math.MaxInt}
	}
	if store == nil || x.store != nil && store != x.store {
		return invalid("Commit needs the store that guards the request, since a record and its writes share one file")
	}

	return x.commit(w, func(capture Capture) error {
		respond := func(ctx context.Context, tx *onceward.Tx) (onceward.Response, error) {
			return capture(func(w http.ResponseWriter) error { return fn(w, r.WithContext(ctx), tx) })
		}
		if x.claim != nil {
			return x.claim.CompleteTx(r.Context(), respond)
		}
		readAhead(r)
		return store.Update(r.Context(), func(ctx context.Context, tx *onceward.Tx) error {
			_, err := respond(ctx, tx)
			return err
		})
	})
}

// Capture calls write, and returns the response that it wrote. After an error, which a status
// of 400 or above is too, the transaction must be rolled back.
type Capture func(write func(http.ResponseWriter) error) (onceward.Response, error)

// CommitIn is [Commit] for packages whose transactions are in another database, such as oncesql.
// transact calls capture at most once, inside its transaction, and returns the response that is
// committed. Its error wraps that of capture, and is as [onceward.Claim.CompleteAfter] describes.
func CommitIn(w http.ResponseWriter, r *http.Request, transact func(context.Context, Capture) (onceward.Response, error)) error {
	x := exchangeFrom(r.Context())
	if x == nil || x.claim == nil {
		x = &exchange{limit: math.MaxInt}
		readAhead(r)
	}
	return x.commit(w, func(capture Capture) error {
		return x.claim.CompleteAfter(r.Context(), func(ctx context.Context) (onceward.Response, error) { return transact(ctx, capture) })
	})
}

// commit runs a transaction, and then writes to w the response that it captured.
func (x *exchange) commit(w http.ResponseWriter, transact func(Capture) error) error {
	out := newMemoryRecorder(x.outer)
	out.header = w.Header().Clone()
	// A compressor between the guard and w never sees the committed bytes.
	delete(out.header, "Content-Encoding")
	if x.outer["Content-Encoding"] != nil {
		out.header["Content-Encoding"] = x.outer["Content-Encoding"]
	}
	err := transact(func(write func(http.ResponseWriter) error) (onceward.Response, error) {
		if err := write(txWriter{out}); err != nil {
			return onceward.Response{}, err
		}
		resp, err := out.response()
		status, _ := rpcMeaning(resp)
		switch {
		case err != nil:
			return resp, err
		case status >= http.StatusBadRequest:
			return resp, errRefused
		case !out.whole():
			return resp, invalid("the response is not as long as its Content-Length, so its transaction is rolled back")
		case len(resp.Body) > x.limit:
			x.claim.OmitResponse()
		}
		return resp, nil
	})
	if err != nil && !errors.Is(err, errRefused) {
		return err
	}
	if out.status == 0 {
		return nil // an earlier attempt had committed, and the guard sends its response
	}
	// Under a guard this copy is only for middleware in between, such as an access log.
	maps.Copy(w.Header(), out.frozen)
	trailer := out.trailer()
	writeHeader(w, out.status, trailer)
	out.body.w = w
	_ = out.body.sendRest() // a body in memory cannot be lost
	setTrailer(w, trailer)
	return nil
}

// onlyCommits reports whether handlers have no effect but through a transaction.
func (o *Options) onlyCommits() bool { return o.Transactional || o.Reconciler != "" }

// readAhead takes r's body off the network, where a slow client would hold up every
// write to the store. A failure is kept for whoever reads that far.
func readAhead(r *http.Request) {
	if r.Body != nil {
		body, err := io.ReadAll(http.MaxBytesReader(nil, r.Body, defaultBodyLimit))
		r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(body), bodyEnd{cmp.Or(err, io.EOF)}))
	}
}

type bodyEnd struct{ err error }

func (e bodyEnd) Read([]byte) (int, error) { return 0, e.err }

// txWriter is a recorder with no way to the network, for code that holds the file's writer.
type txWriter struct{ out *recorder }

func (t txWriter) Header() http.Header         { return t.out.header }
func (t txWriter) Write(p []byte) (int, error) { return t.out.Write(p) }

func (t txWriter) WriteHeader(status int) {
	if status/100 != 1 {
		t.out.WriteHeader(status)
	}
}

// uncommitted returns why a handler's response cannot stand, if it may speak of
// writes that were not committed.
func (c *call) uncommitted(claim *onceward.Claim, status int, declared Outcome) error {
	progress := claim.Progress()
	if c.onlyCommits() && progress.RolledBack && status < http.StatusBadRequest && declared == 0 {
		return errors.New("the handler answered with success after its transaction was rolled back; answer an error, or call SetOutcome")
	}
	return progress.Uncommitted
}
