package oncerpc

import (
	"slices"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/onceward/onceward"
)

// states says what a handler's error does to its record. The codes that are missing leave it
// unknown, since each can follow finished work: RESOURCE_EXHAUSTED, for one, is also what a
// reply over the size limit becomes. Package oncehttp judges gRPC responses alike.
var states = map[code.Code]onceward.State{
	code.Code_INVALID_ARGUMENT:    onceward.StateFailed,
	code.Code_NOT_FOUND:           onceward.StateFailed,
	code.Code_ALREADY_EXISTS:      onceward.StateFailed,
	code.Code_FAILED_PRECONDITION: onceward.StateFailed,
	code.Code_ABORTED:             onceward.StateFailed,
	code.Code_OUT_OF_RANGE:        onceward.StateFailed,
	code.Code_UNIMPLEMENTED:       onceward.StateFailed,
	code.Code_PERMISSION_DENIED:   onceward.StateRetryable,
	code.Code_UNAUTHENTICATED:     onceward.StateRetryable,
}

// judge returns the state that an error's status stands for.
func judge(st *status.Status) onceward.State {
	state, listed := states[codeOf(st)]
	switch {
	case ReasonOf(st) != "":
		// It is another guard's refusal, passed on. It says nothing of this handler's own
		// effects, and may mean that the other's work has run.
		return onceward.StateUnknown
	case invitesRetry(st) && (listed || codeOf(st) == code.Code_RESOURCE_EXHAUSTED):
		return onceward.StateRetryable
	case listed:
		return state
	}
	return onceward.StateUnknown
}

// invitesRetry reports whether a status says that the same call may succeed later.
func invitesRetry(st *status.Status) bool {
	return readDetail(st, &errdetails.RetryInfo{}) || readDetail(st, &errdetails.QuotaFailure{})
}

// turnsAway reports whether the handler refused the caller, and so never looked at the request.
func turnsAway(st *status.Status) bool { return states[codeOf(st)] == onceward.StateRetryable }

func codeOf(st *status.Status) code.Code { return code.Code(st.GetCode()) }

// readDetail fills in detail from the first of its type, and reports whether there is one.
func readDetail(st *status.Status, detail proto.Message) bool {
	return slices.ContainsFunc(st.GetDetails(), func(packed *anypb.Any) bool { return packed.UnmarshalTo(detail) == nil })
}
