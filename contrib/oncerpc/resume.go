package oncerpc

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceproto"
)

// Resumer makes a resumer for a method that has [MethodOptions.KeepRequest], to give to
// [onceward.Open] under the method's full name. Req must be a generated message.
//
// finish is usually what the method's handler calls. Its context has the claim, and nothing
// else of the first call: keep the caller's identity in [Options.Notes]. Its reply is what a
// late retry gets. Its error means what it does under [onceward.Do], and after
// [onceward.Final] a retry gets [ReasonRequestFailed].
func Resumer[Req, Res proto.Message](finish func(context.Context, Req) (Res, error)) onceward.Resumer {
	return func(ctx context.Context, claim *onceward.Claim, input []byte) (onceward.Response, error) {
		var none Req
		req := none.ProtoReflect().New().Interface().(Req)
		if err := onceproto.Unmarshal(input, req); err != nil {
			return onceward.Response{}, onceward.Retryable(err)
		}
		res, err := finish(context.WithValue(ctx, guardedKey{}, guarded{claim: claim}), req)
		if err != nil {
			return onceward.Response{}, err
		}
		resp, unstorable := encode(&Reply{Message: res})
		if unstorable != nil {
			claim.OmitResponse()
		}
		return resp, nil
	}
}
