package oncehttp

import (
	"context"
	"errors"
	"math"
	"net/http"

	"github.com/onceward/onceward"
)

// Reconciler makes a reconciler for guarded HTTP work, to give to
// [onceward.Open] under the middleware's [Options.Kind].
//
// lookUp finds out what became of rec, by its operation ID or notes. If it
// writes to w, as the handler would have, that becomes the verdict's response
// and is what retries get. A completed verdict with no response answers 410.
func Reconciler(lookUp func(ctx context.Context, w http.ResponseWriter, rec *onceward.Record) (onceward.Verdict, error)) onceward.Reconciler {
	return func(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
		// The store applies its own limit to a verdict's response.
		out := newRecorder(noClient{}, math.MaxInt, &share{budget: &budget{}})
		verdict, err := lookUp(ctx, out, rec)
		if err != nil || out.status == 0 {
			return verdict, err
		}
		var whole bool
		if verdict.Response, whole = out.response(); !whole {
			return onceward.Verdict{}, errors.New("the reconciler's response is not as long as its Content-Length")
		}
		return verdict, nil
	}
}

// noClient is the far end of a response that is only recorded.
type noClient http.Header

func (n noClient) Header() http.Header       { return http.Header(n) }
func (noClient) WriteHeader(int)             {}
func (noClient) Write(p []byte) (int, error) { return len(p), nil }
