package oncehttp

import (
	"bytes"
	"context"
	"fmt"
	"net/http"

	"github.com/onceward/onceward"
)

// Resumer makes a resumer for guarded HTTP work, to give to [onceward.Open] under the
// middleware's [Options.Kind]. Give it the options of that middleware. A bad one gets an error
// that matches [onceward.ErrInvalid].
//
// The handler gets a POST to "/" whose body is what [Options.Input] returned. Nothing else of
// the first request is there: no header, and none of the context's values. It is a guarded
// handler in every other way, so [ClaimFrom], [SetOutcome] and [Commit] work, its status is
// judged by the policy and the profile, and the client's late retry gets its response.
func Resumer(opts Options, handler http.Handler) (onceward.Resumer, error) {
	if handler == nil {
		return nil, invalid("the resumer's handler is nil")
	}
	opts.Scope = SharedScope // a record that is resumed has its scope already
	g, err := newStorelessGuard(opts)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, claim *onceward.Claim, input []byte) (onceward.Response, error) {
		r, err := http.NewRequestWithContext(ctx, http.MethodPost, "/", bytes.NewReader(input))
		if err != nil {
			return onceward.Response{}, onceward.Retryable(err)
		}
		c := &call{guard: g, w: noClient{}, r: r, next: handler, memory: share{budget: g.budget}}
		defer c.memory.release()
		return onceward.Response{}, c.resume(ctx, claim)
	}, nil
}

// resume runs the handler for no client, and settles the claim. It returns an error, for
// the store to log, unless the operation is over.
func (c *call) resume(ctx context.Context, claim *onceward.Claim) error {
	defer func() {
		if c.out != nil {
			c.out.close()
		}
	}()
	if err := c.work(ctx, "", "", &attempt{claim: claim}); err != nil {
		return err
	}
	if state := claim.Progress().State; state != onceward.StateCompleted && state != onceward.StateFailed {
		return fmt.Errorf("its handler answered %d, which left it %v", c.out.status, state)
	}
	return nil
}
