package rpctest

import (
	"context"
	"errors"
	"net"
	"net/http"
	"testing"

	"connectrpc.com/connect"
	"github.com/stretchr/testify/require"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/onceward/onceward/contrib/onceconnect"
	"github.com/onceward/onceward/contrib/oncerpc"
	"github.com/onceward/onceward/examples/rpc/paymentsv1/paymentsv1connect"
)

type connectV1 struct{ web bool }

func serveHTTP(t *testing.T, listener net.Listener, handler http.Handler) {
	server := &http.Server{Handler: handler, Protocols: &http.Protocols{}}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
}

func httpClient(t *testing.T, http2 bool) *http.Client {
	transport := &http.Transport{Protocols: &http.Protocols{}}
	transport.Protocols.SetHTTP1(!http2)
	transport.Protocols.SetUnencryptedHTTP2(http2)
	t.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

func (connectV1) serve(t *testing.T, listener net.Listener, r *rig) {
	outer := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (res connect.AnyResponse, err error) {
			defer func() {
				if recover() != nil {
					err = connect.NewError(connect.CodeInternal, errors.New("panic"))
				}
			}()
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseTrailer().Set("x-call", r.arrived())
			if res, err = next(ctx, req); err == nil {
				_ = res.Any().(*payment) // also in a replay
			}
			return res, err
		}
	})
	chain := []connect.Interceptor{outer, onceconnect.ServerInterceptor(r.guard)}
	if r.twice {
		chain = append(chain, onceconnect.ServerInterceptor(r.guard))
	}
	_, handler := paymentsv1connect.NewPaymentsHandler(connectService{r}, connect.WithInterceptors(chain...))
	serveHTTP(t, listener, handler)
}

type connectService struct{ rig *rig }

// handle puts a name's first value in the CallInfo, and the others on the response or the error.
func (s connectService) handle(ctx context.Context, req proto.Message) (*connect.Response[payment], error) {
	info, _ := connect.CallInfoForHandlerContext(ctx)
	res := connect.NewResponse[payment](nil)
	setter := func(first, rest http.Header) func(string, ...string) {
		return func(name string, values ...string) {
			first.Add(name, values[0])
			for _, value := range values[1:] {
				rest.Add(name, value)
			}
		}
	}
	fail := func(st *status.Status) error {
		failure := connect.NewError(connect.Code(st.GetCode()), errors.New(st.GetMessage()))
		for _, packed := range st.GetDetails() {
			detail, _ := connect.NewErrorDetail(packed)
			failure.AddDetail(detail)
		}
		for name, values := range res.Trailer() {
			failure.Meta()[name] = values
		}
		return failure
	}
	var err error
	res.Msg, err = s.rig.invoke(ctx, &invocation{
		req: req, fail: fail,
		setHeader: setter(info.ResponseHeader(), res.Header()), setTrailer: setter(info.ResponseTrailer(), res.Trailer()),
	})
	if err != nil {
		return nil, err
	}
	return res, nil
}

func (s connectService) Charge(ctx context.Context, req *connect.Request[charge]) (*connect.Response[payment], error) {
	return s.handle(ctx, req.Msg)
}

func (s connectService) Refund(ctx context.Context, req *connect.Request[ref]) (*connect.Response[payment], error) {
	return s.handle(ctx, req.Msg)
}

func (s connectService) GetPayment(ctx context.Context, req *connect.Request[ref]) (*connect.Response[payment], error) {
	return s.handle(ctx, req.Msg)
}

func (s connectService) ChargeAll(ctx context.Context, stream *connect.ClientStream[charge]) (*connect.Response[payment], error) {
	if !stream.Receive() {
		return nil, stream.Err()
	}
	return s.handle(ctx, stream.Msg())
}

func (c connectV1) dial(t *testing.T, addr string, opts *oncerpc.ClientOptions) client {
	var options []connect.ClientOption
	if c.web {
		options = append(options, connect.WithGRPCWeb())
	}
	if opts != nil {
		retries, err := onceconnect.ClientInterceptor(*opts)
		require.NoError(t, err)
		options = append(options, connect.WithInterceptors(retries))
	}
	return connectClient{paymentsv1connect.NewPaymentsClient(httpClient(t, false), "http://"+addr, options...)}
}

type connectClient struct {
	paymentsv1connect.PaymentsClient
}

func (c connectClient) call(ctx context.Context, method string, req proto.Message, md metadata) answer {
	ctx, info := connect.NewClientContext(ctx)
	addAll(info.RequestHeader().Add, md)
	var a answer
	switch method {
	case chargeMethod:
		a = connectAnswer(c.Charge(ctx, connect.NewRequest(req.(*charge))))
	case refundMethod:
		a = connectAnswer(c.Refund(ctx, connect.NewRequest(req.(*ref))))
	default:
		a = connectAnswer(c.GetPayment(ctx, connect.NewRequest(req.(*ref))))
	}
	a.header, a.trailer = metadata{}, metadata{}
	for name, values := range info.ResponseHeader() {
		a.header.Append(name, values...)
	}
	for name, values := range info.ResponseTrailer() {
		a.trailer.Append(name, values...)
	}
	return a
}

func addAll(add func(name, value string), md metadata) {
	for name, values := range md {
		for _, value := range values {
			add(name, value)
		}
	}
}

func (c connectClient) stream(ctx context.Context, req *charge, md metadata) answer {
	stream := c.ChargeAll(ctx)
	addAll(stream.RequestHeader().Add, md)
	_ = stream.Send(req) // the next call has the error
	return connectAnswer(stream.CloseAndReceive())
}

func connectAnswer(res *connect.Response[payment], err error) answer {
	if err == nil {
		return answer{payment: res.Msg}
	}
	failure, _ := errors.AsType[*connect.Error](err)
	st := &status.Status{Code: int32(failure.Code()), Message: failure.Message()}
	for _, detail := range failure.Details() {
		st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return answer{status: st, reason: onceconnect.ReasonOf(err)}
}
