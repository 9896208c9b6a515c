// Package onceconnect has Onceward's interceptors for version 1 of connectrpc.com/connect.
// Their options are in package oncerpc.
package onceconnect

import (
	"context"
	"net/http"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// ServerInterceptor guards unary calls, and refuses a stream that has a key. List it after
// the interceptors that authenticate. It does nothing on a client.
//
// To earlier interceptors a replay is a [connect.AnyResponse] that holds the generated message.
// It is not a [*connect.Response] of that type, and its metadata is in the [connect.CallInfo].
func ServerInterceptor(guard *oncerpc.Guard) connect.Interceptor { return server{guard} }

type server struct{ guard *oncerpc.Guard }

func (s server) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
		if req.Spec().IsClient {
			return next(ctx, req)
		}
		h := &handler{next: next, req: req, header: http.Header{}, trailer: http.Header{}}
		if info, ok := connect.CallInfoForHandlerContext(ctx); ok {
			h.header, h.trailer = info.ResponseHeader(), info.ResponseTrailer()
		}
		h.outerHeader, h.outerTrailer = toMetadata(h.header), toMetadata(h.trailer)

		reply := s.guard.Serve(ctx, newCall(req.Spec(), req.Header(), req.Any()), h)
		if reply == nil {
			return h.res, h.err
		}
		setAll(h.header, reply.Header)
		setAll(h.trailer, reply.Trailer)
		if reply.Status != nil {
			return nil, toError(reply.Status)
		}
		return replay{connect.NewResponse(&emptypb.Empty{}), reply.Message}, nil
	}
}

// A replay is a response whose type is known only at run time. Connect's own is generic.
type replay struct {
	connect.AnyResponse
	message proto.Message
}

func (r replay) Any() any { return r.message }

type handler struct {
	next connect.UnaryFunc
	req  connect.AnyRequest
	res  connect.AnyResponse
	err  error

	// header and trailer are those of the CallInfo, which earlier interceptors share.
	header, trailer http.Header
	// outerHeader and outerTrailer are what they held before the handler ran.
	outerHeader, outerTrailer oncerpc.Metadata
}

func (h *handler) Run(ctx context.Context) oncerpc.Result {
	h.res, h.err = h.next(ctx, h.req)
	if h.err != nil {
		return oncerpc.Result{Err: h.err, Status: toStatus(h.err), PassedOn: connect.IsWireError(h.err)}
	}
	message, _ := h.res.Any().(proto.Message)
	return oncerpc.Result{Message: message}
}

// Metadata gathers it from the three places where a handler can put it, as Connect does.
func (h *handler) Metadata() (header, trailer oncerpc.Metadata) {
	header, trailer = toMetadata(h.header), toMetadata(h.trailer)
	failure := asError(h.err)
	switch {
	case h.err == nil && h.res != nil:
		appendAll(header, h.res.Header())
		appendAll(trailer, h.res.Trailer())
	case failure == nil, connect.IsWireError(failure):
	case h.req.Peer().Protocol == connect.ProtocolConnect:
		appendAll(header, failure.Meta())
	default:
		appendAll(trailer, failure.Meta())
	}
	return header.Changes(h.outerHeader), trailer.Changes(h.outerTrailer)
}

func (server) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}

func (s server) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, conn connect.StreamingHandlerConn) error {
		if refusal := s.guard.CheckStream(newCall(conn.Spec(), conn.RequestHeader(), nil)); refusal != nil {
			return toError(refusal)
		}
		return next(ctx, &checkedStream{conn, s.guard})
	}
}

type checkedStream struct {
	connect.StreamingHandlerConn
	guard *oncerpc.Guard
}

func (s *checkedStream) Receive(message any) error {
	if err := s.StreamingHandlerConn.Receive(message); err != nil {
		return err
	}
	if refusal := s.guard.CheckStream(newCall(s.Spec(), nil, message)); refusal != nil {
		return toError(refusal)
	}
	return nil
}
