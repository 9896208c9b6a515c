package oncehttp

import (
	"context"
	"errors"
	"net/http"

	"github.com/onceward/onceward"
)

// Reconciler makes a reconciler for guarded HTTP work, to give to
// [onceward.Open] under the middleware's [Options.Kind].
//
// lookUp finds out what became of rec, by its operation ID or notes. If it
// writes to w, as the handler would have, that becomes the verdict's response
// and is what retries get. A completed verdict with no response answers 410.
// Headers that carry credentials are not stored.
//
// rec.Label has the request's method and route. Under "kind/step" it is asked about
// rec.Step, and the body that it writes is that step's value, as JSON. With
// rec.OperationIDLost, a restore has lost the ID that the work used: see
// [onceward.Verdict.WithoutID].
func Reconciler(lookUp func(ctx context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error)) onceward.Reconciler {
	return func(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		// The store applies its own limit to a verdict's response.
		out := newMemoryRecorder(nil)
		verdict, err := lookUp(ctx, out, rec)
		if err != nil {
			return verdict, err
		}
		if out.status == 0 {
			verdict.Response.Header = storedHeader(verdict.Response.Header, nil)
			verdict.Response.Trailer = storedHeader(verdict.Response.Trailer, nil)
			return verdict, nil
		}
		if !out.whole() {
			return onceward.Verdict{}, errors.New("the reconciler's response is not as long as its Content-Length")
		}
		verdict.Response, err = out.response()
		return verdict, err
	}
}
