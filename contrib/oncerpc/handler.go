package oncerpc

import (
	"context"
	"fmt"

	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
)

// guarded is what a handler reaches through its context.
type guarded struct {
	claim *onceward.Claim
	// attempt is nil under a resumer.
	attempt *attempt
}

type guardedKey struct{}

// guardedFrom returns the zero value for a context that has no claim.
func guardedFrom(ctx context.Context) guarded {
	g, _ := ctx.Value(guardedKey{}).(guarded)
	return g
}

// withoutClaim hides the claim of a caller in the same process.
func withoutClaim(ctx context.Context) context.Context {
	if ClaimFrom(ctx) == nil {
		return ctx
	}
	return context.WithValue(ctx, guardedKey{}, guarded{})
}

// ClaimFrom returns the claim of the guarded call that ctx belongs to. It is nil for an
// unguarded call, and the claim's read-only methods, Note, MarkNoReturn and OmitResponse are
// safe on nil.
//
// A handler may settle the claim itself. The guard then stores nothing, and sends what the
// handler returns.
func ClaimFrom(ctx context.Context) *onceward.Claim { return guardedFrom(ctx).claim }

// Commit runs fn once, in one of store's transactions, and commits its writes together with its
// reply and the metadata that has been set through the context. The handler returns what
// Commit does: the caller is sent that reply in any case, or UNAVAILABLE if the store fails.
// An error from fn rolls the writes back, and comes back as it is. See [onceward.Tx] for what
// fn may do, and [MethodOptions.Transactional] for a handler that does nothing else.
//
// A call that has no claim, as one without a key, commits through [onceward.Store.Update].
func Commit[Res proto.Message](ctx context.Context, store *onceward.Store, fn func(context.Context, *onceward.Tx) (Res, error)) (Res, error) {
	var res, none Res
	claim, a := ClaimFrom(ctx), guardedFrom(ctx).attempt
	var err error
	switch {
	case store == nil, a != nil && a.store != store:
		err = invalid("Commit needs the store that guards the call, since a record and its writes share one file")
	case claim == nil:
		err = store.Update(ctx, func(ctx context.Context, tx *onceward.Tx) (err error) {
			res, err = fn(ctx, tx)
			return err
		})
	default:
		err = claim.CompleteTx(ctx, func(ctx context.Context, tx *onceward.Tx) (resp onceward.Response, err error) {
			if res, err = fn(ctx, tx); err != nil {
				return resp, err
			}
			reply := &Reply{Message: res}
			if a != nil {
				reply.Header, reply.Trailer = a.handler.Metadata()
			}
			if resp, err = encode(reply); err != nil {
				return resp, fmt.Errorf("%w: the reply cannot be stored, so its writes are rolled back: %w", onceward.ErrInvalid, err)
			}
			return resp, nil
		})
	}
	if err != nil {
		return none, err
	}
	return res, nil
}
