package onceconnectv2

import (
	"context"
	"errors"
	"io"
	"slices"

	"connectrpc.com/connect/v2"
	"google.golang.org/genproto/googleapis/rpc/status"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// ClientInterceptor gives each unary call that may have side effects an idempotency key, unless
// it has one, and retries it under that key. Use it only with a server that guards those calls.
// The request and its header are left as they were. A bad option gets an error that matches
// onceward.ErrInvalid.
func ClientInterceptor(opts oncerpc.ClientOptions) (connect.ClientInterceptor, error) {
	client, err := oncerpc.NewClient(opts)
	if err != nil {
		return nil, err
	}
	return func(next connect.ClientFunc) connect.ClientFunc {
		return func(ctx context.Context, spec connect.Spec) (connect.ClientStream, error) {
			if spec.StreamType != connect.StreamTypeUnary {
				return next(ctx, spec)
			}
			info, ok := connect.CallInfoForClientContext(ctx)
			if !ok {
				ctx, info = connect.NewClientContext(ctx)
			}
			ctx, cancel := context.WithCancel(ctx)
			return &unaryCall{client: client, next: next, spec: spec, info: info, ctx: ctx, cancel: cancel}, nil
		}
	}, nil
}

// A unaryCall keeps its request until the response is asked for, and opens a stream for each try.
type unaryCall struct {
	client *oncerpc.Client
	next   connect.ClientFunc
	spec   connect.Spec
	info   *connect.CallInfo
	ctx    context.Context
	cancel context.CancelFunc

	req      any
	received bool
}

func (c *unaryCall) SendHeaders() error { return nil }
func (c *unaryCall) CloseSend() error   { return nil }

func (c *unaryCall) Close() error {
	c.cancel()
	return nil
}

func (c *unaryCall) Send(req any) error {
	if c.req != nil {
		return errors.New("onceward: a unary call has one request")
	}
	c.req = req
	return nil
}

func (c *unaryCall) Receive(res any) (err error) {
	if c.received {
		return io.EOF
	}
	c.received = true
	defer c.cancel()
	call := newCall(c.spec, c.info.RequestHeader(), c.req)
	c.client.Invoke(c.ctx, call, func(ctx context.Context, added oncerpc.Metadata) (*status.Status, bool) {
		header, own := c.info.RequestHeader(), oncerpc.Metadata{}
		for name, values := range added {
			own[name] = header.Values(name)
			header.SetValues(name, slices.Concat(own[name], values))
		}
		// A key that was left there would make the next call with this context a retry of this one.
		defer setAll(header, own)
		err = c.try(ctx, res)
		return toStatus(err), asError(err).IsRemote()
	})
	return err
}

func (c *unaryCall) try(ctx context.Context, res any) error {
	*c.info.ResponseHeader(), *c.info.ResponseTrailer() = connect.Header{}, connect.Header{}
	stream, err := c.next(ctx, c.spec)
	if err != nil {
		return err
	}
	defer stream.Close()
	// After io.EOF, it is Receive that has the server's error.
	if err := stream.Send(c.req); err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	return stream.Receive(res)
}
