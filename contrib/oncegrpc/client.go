package oncegrpc

import (
	"cmp"
	"context"

	statuspb "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// RetryConfig is a service config, for [grpc.WithDefaultServiceConfig], under which a channel
// retries UNAVAILABLE. It covers every method, so use it only with [UnaryClientInterceptor], and
// with a server that guards them all.
const RetryConfig = `{"methodConfig": [{"name": [{}], "retryPolicy": {
	"maxAttempts": 5, "initialBackoff": "0.2s", "maxBackoff": "10s", "backoffMultiplier": 2,
	"retryableStatusCodes": ["UNAVAILABLE"]}}]}`

// UnaryClientInterceptor gives each call that may have side effects an idempotency key, unless it
// has one. The channel's own retries keep that key, and so do those of later interceptors.
// The request is never modified. A bad option gets an error that matches onceward.ErrInvalid.
func UnaryClientInterceptor(opts oncerpc.ClientOptions) (grpc.UnaryClientInterceptor, error) {
	opts.MaxAttempts = cmp.Or(opts.MaxAttempts, 1)
	client, err := oncerpc.NewClient(opts)
	if err != nil {
		return nil, err
	}
	return func(ctx context.Context, method string, req, res any, conn *grpc.ClientConn, next grpc.UnaryInvoker, callOpts ...grpc.CallOption) (err error) {
		own, _ := metadata.FromOutgoingContext(ctx)
		call := &oncerpc.Call{Method: method, Metadata: toWire(own)}
		call.Message, _ = req.(proto.Message)
		client.Invoke(ctx, call, func(ctx context.Context, added oncerpc.Metadata) (*statuspb.Status, bool) {
			err = next(metadata.NewOutgoingContext(ctx, metadata.Join(own, fromWire(added))), method, req, res, conn, callOpts...)
			return status.Convert(err).Proto(), true // grpc-go calls a broken connection UNAVAILABLE
		})
		return err
	}, nil
}

// ReasonOf returns which of a guard's refusals an error is, or "" if it is none.
func ReasonOf(err error) oncerpc.Reason { return oncerpc.ReasonOf(status.Convert(err).Proto()) }
