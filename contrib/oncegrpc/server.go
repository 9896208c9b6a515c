// Package oncegrpc has Onceward's interceptors for google.golang.org/grpc.
// Their options are in package oncerpc.
package oncegrpc

import (
	"context"
	"errors"
	"reflect"
	"slices"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// ServerOptions returns opts followed by both of the guard's interceptors, which therefore run
// after those in opts, such as authentication.
func ServerOptions(guard *oncerpc.Guard, opts ...grpc.ServerOption) []grpc.ServerOption {
	return slices.Concat(opts, []grpc.ServerOption{
		grpc.ChainUnaryInterceptor(UnaryServerInterceptor(guard)),
		grpc.ChainStreamInterceptor(StreamServerInterceptor(guard)),
	})
}

// UnaryServerInterceptor guards unary calls. A server needs [StreamServerInterceptor] as well.
//
// A guarded handler's metadata is held back with its reply, even by [grpc.SendHeader], and
// it cannot call [grpc.SetSendCompressor]. An earlier interceptor can.
func UnaryServerInterceptor(guard *oncerpc.Guard) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		call := incomingCall(ctx, info.FullMethod)
		call.Message, _ = req.(proto.Message)
		h := &handler{next: next, req: req, held: heldMetadata{method: info.FullMethod}}
		reply := guard.Serve(ctx, call, h)
		if reply == nil {
			header, trailer := h.held.snapshot()
			setMetadata(ctx, header, trailer)
			return h.res, h.err
		}
		setMetadata(ctx, fromWire(reply.Header), fromWire(reply.Trailer))
		if reply.Status != nil {
			return nil, status.ErrorProto(reply.Status)
		}
		return reply.Message, nil
	}
}

// setMetadata fails only if the caller has gone, and its retry gets the metadata.
func setMetadata(ctx context.Context, header, trailer metadata.MD) {
	_ = grpc.SetHeader(ctx, header)
	_ = grpc.SetTrailer(ctx, trailer)
}

func incomingCall(ctx context.Context, method string) *oncerpc.Call {
	md, _ := metadata.FromIncomingContext(ctx)
	return &oncerpc.Call{Method: method, Metadata: toWire(md)}
}

type handler struct {
	next     grpc.UnaryHandler
	req, res any
	err      error
	held     heldMetadata
}

func (h *handler) Run(ctx context.Context) oncerpc.Result {
	if oncerpc.ClaimFrom(ctx) != nil {
		ctx = grpc.NewContextWithServerTransportStream(ctx, &h.held)
	}
	res, err := h.next(ctx, h.req)
	h.res, h.err = res, unmarked(err)
	if err != nil {
		return oncerpc.Result{Err: err, Status: sentStatus(h.err).Proto(), PassedOn: reflect.TypeOf(h.err) != plainStatus}
	}
	message, _ := res.(proto.Message)
	return oncerpc.Result{Message: message}
}

func (h *handler) Metadata() (oncerpc.Metadata, oncerpc.Metadata) {
	header, trailer := h.held.snapshot()
	return toWire(header), toWire(trailer)
}

// plainStatus is the type of the errors that package status makes. gRPC also sends a status that
// is wrapped, or is inside a client library's error, and those are as a rule another server's.
var plainStatus = reflect.TypeOf(status.Error(codes.Unknown, ""))

// unmarked takes onceward.Retryable or onceward.Final off a status. gRPC would make the whole
// text of the wrapped error the status's message, its code included.
func unmarked(err error) error {
	inner := errors.Unwrap(err)
	if _, isStatus := inner.(interface{ GRPCStatus() *status.Status }); isStatus && inner.Error() == err.Error() {
		return inner
	}
	return err
}

// sentStatus returns what a server sends for a handler's error.
func sentStatus(err error) *status.Status {
	st, ok := status.FromError(err)
	switch {
	case !ok:
		return status.FromContextError(err)
	case st.Code() == codes.OK:
		return status.New(codes.Unknown, err.Error())
	}
	return st
}

// heldMetadata stands in for a call's stream, which takes no metadata once its caller has gone.
type heldMetadata struct {
	method string

	mu              sync.Mutex
	header, trailer metadata.MD
}

func (m *heldMetadata) Method() string { return m.method }

func (m *heldMetadata) SendHeader(md metadata.MD) error { return m.SetHeader(md) }

func (m *heldMetadata) SetHeader(md metadata.MD) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.header = metadata.Join(m.header, md)
	return nil
}

func (m *heldMetadata) SetTrailer(md metadata.MD) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.trailer = metadata.Join(m.trailer, md)
	return nil
}

// snapshot needs no copy, since the maps are replaced and never modified.
func (m *heldMetadata) snapshot() (header, trailer metadata.MD) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.header, m.trailer
}

// StreamServerInterceptor refuses a stream that has a key, in its metadata or in a message,
// because its caller expects a protection that a stream cannot have.
func StreamServerInterceptor(guard *oncerpc.Guard) grpc.StreamServerInterceptor {
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, next grpc.StreamHandler) error {
		call := incomingCall(stream.Context(), info.FullMethod)
		if refusal := guard.CheckStream(call); refusal != nil {
			return status.ErrorProto(refusal)
		}
		return next(server, &checkedStream{ServerStream: stream, guard: guard, method: info.FullMethod})
	}
}

type checkedStream struct {
	grpc.ServerStream
	guard  *oncerpc.Guard
	method string
}

func (s *checkedStream) RecvMsg(m any) error {
	if err := s.ServerStream.RecvMsg(m); err != nil {
		return err
	}
	message, _ := m.(proto.Message)
	return status.ErrorProto(s.guard.CheckStream(&oncerpc.Call{Method: s.method, Message: message}))
}
