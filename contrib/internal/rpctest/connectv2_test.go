package rpctest

import (
	"context"
	"errors"
	"net"
	"net/http"
	"testing"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"connectrpc.com/connect/v2/connectproto"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward/contrib/onceconnectv2"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1/paymentsv1connectv2"
)

type connectV2 struct{ json, grpc bool }

func (c connectV2) serve(t *testing.T, listener net.Listener, r *rig) {
	mux := http.NewServeMux()
	connecthttp.Mount(mux, c.newServer(r))
	serveHTTP(t, listener, mux)
}

func (connectV2) newServer(r *rig) *connect.Server {
	outer := func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) (err error) {
			defer func() {
				if recover() != nil {
					err = connect.NewError(connect.CodeInternal, "panic")
				}
			}()
			info, _ := connect.CallInfoForServerContext(ctx)
			info.ResponseTrailer().Set("x-call", r.arrived())
			return next(ctx, spec, stream)
		}
	}
	chain := []connect.ServerInterceptor{outer, onceconnectv2.ServerInterceptor(r.guard)}
	if r.twice {
		chain = append(chain, onceconnectv2.ServerInterceptor(r.guard))
	}
	server := connect.NewServer(chain...)
	paymentsv1connectv2.RegisterPaymentsHandler(server, connectV2Service{r})
	return server
}

type connectV2Service struct{ rig *rig }

func (s connectV2Service) handle(ctx context.Context, req proto.Message) (*payment, error) {
	info, _ := connect.CallInfoForServerContext(ctx)
	setter := func(header *connect.Header) func(string, ...string) {
		return func(name string, values ...string) { addAll(header.Add, metadata{name: values}) }
	}
	fail := func(st *status.Status) error {
		failure := connect.NewError(connect.Code(st.GetCode()), st.GetMessage())
		for _, packed := range st.GetDetails() {
			detail, _ := connectproto.NewErrorDetail(packed)
			failure = failure.WithDetail(detail)
		}
		return failure
	}
	return s.rig.invoke(ctx, &invocation{req: req, setHeader: setter(info.ResponseHeader()), setTrailer: setter(info.ResponseTrailer()), fail: fail})
}

func (s connectV2Service) Charge(ctx context.Context, req *charge) (*payment, error) {
	return s.handle(ctx, req)
}

func (s connectV2Service) Refund(ctx context.Context, req *ref) (*payment, error) {
	return s.handle(ctx, req)
}

func (s connectV2Service) GetPayment(ctx context.Context, req *ref) (*payment, error) {
	return s.handle(ctx, req)
}

func (s connectV2Service) ChargeAll(ctx context.Context, stream paymentsv1connectv2.PaymentsChargeAllServerStream) (*payment, error) {
	req, err := stream.Receive()
	if err != nil {
		return nil, err
	}
	return s.handle(ctx, req)
}

func (c connectV2) dial(t *testing.T, addr string, opts *oncerpc.ClientOptions) client {
	var options []connecthttp.Option
	if c.json {
		options = append(options, connecthttp.WithProtoJSON())
	}
	if c.grpc {
		options = append(options, connecthttp.WithGRPC())
	}
	options = append(options, connecthttp.WithReadMaxBytes(1<<30))
	return newConnectV2Client(t, connecthttp.NewTransport(httpClient(t, c.grpc), "http://"+addr, options...), opts)
}

func newConnectV2Client(t *testing.T, transport connect.Transport, opts *oncerpc.ClientOptions) connectV2Client {
	var chain []connect.ClientInterceptor
	if opts != nil {
		retries, err := onceconnectv2.ClientInterceptor(*opts)
		require.NoError(t, err)
		chain = append(chain, retries)
	}
	return connectV2Client{paymentsv1connectv2.NewPaymentsClient(connect.NewClient(transport, chain...))}
}

type connectV2Client struct {
	paymentsv1connectv2.PaymentsClient
}

func (c connectV2Client) call(ctx context.Context, method string, req proto.Message, md metadata) answer {
	ctx, info := connect.NewClientContext(ctx)
	addAll(info.RequestHeader().Add, md)
	var a answer
	switch method {
	case chargeMethod:
		a = connectV2Answer(c.Charge(ctx, req.(*charge)))
	case refundMethod:
		a = connectV2Answer(c.Refund(ctx, req.(*ref)))
	default:
		a = connectV2Answer(c.GetPayment(ctx, req.(*ref)))
	}
	a.header, a.trailer = metadata{}, metadata{}
	for name, values := range info.ResponseHeader().All() {
		a.header.Append(name, values...)
	}
	for name, values := range info.ResponseTrailer().All() {
		a.trailer.Append(name, values...)
	}
	return a
}

func (c connectV2Client) stream(ctx context.Context, req *charge, md metadata) answer {
	ctx, info := connect.NewClientContext(ctx)
	addAll(info.RequestHeader().Add, md)
	stream, err := c.ChargeAll(ctx)
	if err != nil {
		return connectV2Answer(nil, err)
	}
	_ = stream.Send(req) // the next call has the error
	return connectV2Answer(stream.CloseAndReceive())
}

func connectV2Answer(res *payment, err error) answer {
	if err == nil {
		return answer{payment: res}
	}
	st := &status.Status{Code: int32(connect.CodeOf(err))}
	if failure, ok := errors.AsType[*connect.Error](err); ok {
		st.Message = failure.Message()
		for _, detail := range failure.Details() {
			st.Details = append(st.Details, connectproto.ErrorDetailToAny(detail))
		}
	}
	return answer{status: st, reason: onceconnectv2.ReasonOf(err)}
}
