package onceconnectv2

import (
	"context"
	"errors"
	"os"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connectproto"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/onceward/onceward/contrib/oncerpc"
)

func newCall(spec connect.Spec, header *connect.Header, message any) *oncerpc.Call {
	call := &oncerpc.Call{
		Method: spec.Procedure, Metadata: toMetadata(header),
		NoSideEffects: spec.IdempotencyLevel == connect.IdempotencyNoSideEffects,
	}
	call.Message, _ = message.(proto.Message)
	call.Schema, _ = spec.Schema.(protoreflect.MethodDescriptor)
	return call
}

func toMetadata(header *connect.Header) oncerpc.Metadata {
	metadata := make(oncerpc.Metadata, header.Len())
	for name, values := range header.All() {
		metadata.Append(name, values...)
	}
	return metadata
}

// setAll removes a name that has no values.
func setAll(header *connect.Header, metadata oncerpc.Metadata) {
	for name, values := range metadata {
		if len(values) == 0 {
			header.Delete(name)
		} else {
			header.SetValues(name, values)
		}
	}
}

func asError(err error) *connect.Error {
	failure, _ := errors.AsType[*connect.Error](err)
	return failure
}

// sentStatus returns what a server sends for a handler's error. Only the handler's own
// *connect.Error shows its message, so a replay must not show another's.
func sentStatus(err error) *status.Status {
	failure, code := asError(err), connect.CodeUnknown
	switch {
	case failure.IsRemote():
		code = connect.CodeInternal
	case failure != nil:
		return toStatus(failure)
	case errors.Is(err, context.Canceled):
		code = connect.CodeCanceled
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		code = connect.CodeDeadlineExceeded
	}
	return &status.Status{Code: int32(code)}
}

// toStatus returns nil for an error that has no code.
func toStatus(err error) *status.Status {
	failure := asError(err)
	if failure == nil {
		return nil
	}
	st := &status.Status{Code: int32(failure.Code()), Message: failure.Message()}
	for _, detail := range failure.Details() {
		st.Details = append(st.Details, connectproto.ErrorDetailToAny(detail))
	}
	return st
}

func toError(st *status.Status) error {
	failure := connect.NewError(connect.Code(st.GetCode()), st.GetMessage())
	for _, packed := range st.GetDetails() {
		detail, _ := connectproto.NewErrorDetail(packed) // an Any is taken as it is
		failure = failure.WithDetail(detail)
	}
	return failure
}

// ReasonOf returns which of a guard's refusals an error is, or "" if it is none.
func ReasonOf(err error) oncerpc.Reason { return oncerpc.ReasonOf(toStatus(err)) }
