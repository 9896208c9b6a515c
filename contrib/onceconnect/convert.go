package onceconnect

import (
	"context"
	"errors"
	"net/http"
	"os"

	"connectrpc.com/connect"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/onceward/onceward/contrib/oncerpc"
)

func newCall(spec connect.Spec, header http.Header, message any) *oncerpc.Call {
	call := &oncerpc.Call{
		Method: spec.Procedure, Metadata: toMetadata(header),
		NoSideEffects: spec.IdempotencyLevel == connect.IdempotencyNoSideEffects,
	}
	call.Message, _ = message.(proto.Message)
	call.Schema, _ = spec.Schema.(protoreflect.MethodDescriptor)
	return call
}

func toMetadata(header http.Header) oncerpc.Metadata {
	metadata := make(oncerpc.Metadata, len(header))
	appendAll(metadata, header)
	return metadata
}

func appendAll(metadata oncerpc.Metadata, header http.Header) {
	for name, values := range header {
		metadata.Append(name, values...)
	}
}

func setAll(header http.Header, metadata oncerpc.Metadata) {
	for name, values := range metadata {
		header[http.CanonicalHeaderKey(name)] = values
	}
}

func asError(err error) *connect.Error {
	failure, _ := errors.AsType[*connect.Error](err)
	return failure
}

// toStatus returns what Connect sends for an error, or nil for nil.
func toStatus(err error) *status.Status {
	failure := asError(err)
	switch {
	case err == nil:
		return nil
	case failure != nil:
	case errors.Is(err, context.Canceled):
		failure = connect.NewError(connect.CodeCanceled, err)
	case errors.Is(err, context.DeadlineExceeded), errors.Is(err, os.ErrDeadlineExceeded):
		failure = connect.NewError(connect.CodeDeadlineExceeded, err)
	default:
		failure = connect.NewError(connect.CodeUnknown, err)
	}
	st := &status.Status{Code: int32(failure.Code()), Message: failure.Message()}
	for _, detail := range failure.Details() {
		st.Details = append(st.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return st
}

func toError(st *status.Status) error {
	failure := connect.NewError(connect.Code(st.GetCode()), errors.New(st.GetMessage()))
	for _, packed := range st.GetDetails() {
		detail, _ := connect.NewErrorDetail(packed) // an Any is taken as it is
		failure.AddDetail(detail)
	}
	return failure
}

// ReasonOf returns which of a guard's refusals an error is, or "" if it is none.
func ReasonOf(err error) oncerpc.Reason { return oncerpc.ReasonOf(toStatus(err)) }
