package onceconnect

import (
	"context"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// ClientInterceptor gives each unary call that may have side effects an idempotency key, unless
// it has one, and retries it under that key. Use it only with a server that guards those calls.
// The request is never modified. A bad option gets an error that matches onceward.ErrInvalid.
func ClientInterceptor(opts oncerpc.ClientOptions) (connect.Interceptor, error) {
	client, err := oncerpc.NewClient(opts)
	if err != nil {
		return nil, err
	}
	return connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (res connect.AnyResponse, err error) {
			if !req.Spec().IsClient {
				return next(ctx, req)
			}
			client.Invoke(ctx, newCall(req.Spec(), req.Header(), req.Any()), func(ctx context.Context, added oncerpc.Metadata) (*status.Status, bool) {
				res, err = next(ctx, withMetadata(req, added))
				return toStatus(err), connect.IsWireError(err)
			})
			return res, err
		}
	}), nil
}

// A try is a request with a header of its own. A key that was left in the caller's header
// would make its next call with that request a retry of this one.
type try struct {
	connect.AnyRequest
	header http.Header
}

func (t try) Header() http.Header { return t.header }

func withMetadata(req connect.AnyRequest, added oncerpc.Metadata) try {
	header := req.Header().Clone()
	for name, values := range added {
		for _, value := range values {
			header.Add(name, value)
		}
	}
	return try{req, header}
}
