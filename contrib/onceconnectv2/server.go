// Package onceconnectv2 has Onceward's interceptors for connectrpc.com/connect/v2.
// Their options are in package oncerpc.
package onceconnectv2

import (
	"context"
	"errors"
	"fmt"
	"io"

	"connectrpc.com/connect/v2"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward/contrib/oncerpc"
)

// ServerInterceptor guards unary calls, and refuses a stream that has a key. List it after
// the interceptors that authenticate.
func ServerInterceptor(guard *oncerpc.Guard) connect.ServerInterceptor {
	return func(next connect.ServerFunc) connect.ServerFunc {
		return func(ctx context.Context, spec connect.Spec, stream connect.ServerStream) error {
			info, ok := connect.CallInfoForServerContext(ctx)
			if !ok {
				info = &connect.CallInfo{}
			}
			call := newCall(spec, info.RequestHeader(), nil)
			// Without a schema the request cannot be read ahead of its handler.
			if spec.StreamType == connect.StreamTypeUnary {
				call.Message = call.NewRequest()
			}
			if call.Message != nil {
				h := &handler{next: next, spec: spec, info: info, req: call.Message}
				return h.serve(ctx, guard, call, stream)
			}
			if refusal := guard.CheckStream(call); refusal != nil {
				return toError(refusal)
			}
			return next(ctx, spec, &checkedStream{stream, guard, spec})
		}
	}
}

// A handler is the rest of the chain for a unary call. It is also the stream that this is given,
// which has the request ready and holds the response back.
type handler struct {
	next connect.ServerFunc
	spec connect.Spec
	info *connect.CallInfo
	// outerHeader and outerTrailer are what info held before the handler ran.
	outerHeader, outerTrailer oncerpc.Metadata

	req proto.Message // nil once it has been received
	res any
	err error
}

func (h *handler) serve(ctx context.Context, guard *oncerpc.Guard, call *oncerpc.Call, stream connect.ServerStream) error {
	if err := stream.Receive(call.Message); err != nil {
		return err
	}
	h.outerHeader, h.outerTrailer = toMetadata(h.info.ResponseHeader()), toMetadata(h.info.ResponseTrailer())
	reply := guard.Serve(ctx, call, h)
	if reply == nil {
		if h.err != nil {
			return h.err
		}
		return stream.Send(h.res)
	}
	setAll(h.info.ResponseHeader(), reply.Header)
	setAll(h.info.ResponseTrailer(), reply.Trailer)
	if reply.Status != nil {
		return toError(reply.Status)
	}
	return stream.Send(reply.Message)
}

func (h *handler) Run(ctx context.Context) oncerpc.Result {
	h.err = h.next(ctx, h.spec, h)
	if h.err == nil && h.res == nil {
		h.err = errors.New("onceward: the handler sent no response")
	}
	if h.err != nil {
		return oncerpc.Result{Err: h.err, Status: sentStatus(h.err)}
	}
	message, _ := h.res.(proto.Message)
	return oncerpc.Result{Message: message}
}

func (h *handler) Metadata() (header, trailer oncerpc.Metadata) {
	return toMetadata(h.info.ResponseHeader()).Changes(h.outerHeader), toMetadata(h.info.ResponseTrailer()).Changes(h.outerTrailer)
}

// Receive copies by encoding, which also works between a generated and a dynamic message.
func (h *handler) Receive(dst any) error {
	if h.req == nil {
		return io.EOF
	}
	message, ok := dst.(proto.Message)
	if !ok {
		return fmt.Errorf("onceward: the handler's request is a %T, and its schema has a protobuf message", dst)
	}
	wire, err := proto.Marshal(h.req)
	if err != nil {
		return err
	}
	h.req = nil
	return proto.Unmarshal(wire, message)
}

func (h *handler) SendHeaders() error { return nil }

func (h *handler) Send(res any) error {
	if h.res != nil {
		return errors.New("onceward: a unary handler sent a second response")
	}
	h.res = res
	return nil
}

type checkedStream struct {
	connect.ServerStream
	guard *oncerpc.Guard
	spec  connect.Spec
}

func (s *checkedStream) Receive(message any) error {
	if err := s.ServerStream.Receive(message); err != nil {
		return err
	}
	if refusal := s.guard.CheckStream(newCall(s.spec, nil, message)); refusal != nil {
		return toError(refusal)
	}
	return nil
}
