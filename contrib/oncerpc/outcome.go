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

// refusing has the codes that leave a record failed. The others leave it unknown, since each can
// follow finished work: RESOURCE_EXHAUSTED, for one, is also what a reply over the size limit becomes.
//
// A denial does not free the key, as it does in package oncehttp. Callers are authenticated before
// the guard, so it may well be another server's, to a call that the handler made after its effect.
var refusing = []code.Code{
	code.Code_INVALID_ARGUMENT, code.Code_NOT_FOUND, code.Code_ALREADY_EXISTS, code.Code_FAILED_PRECONDITION,
	code.Code_ABORTED, code.Code_OUT_OF_RANGE, code.Code_UNIMPLEMENTED, code.Code_PERMISSION_DENIED, code.Code_UNAUTHENTICATED,
}

// judge returns the state that an error's status stands for.
func judge(st *status.Status) onceward.State {
	refuses := slices.Contains(refusing, codeOf(st))
	switch {
	case ReasonOf(st) != "":
		// It is another guard's refusal, passed on. It says nothing of this handler's own
		// effects, and may mean that the other's work has run.
		return onceward.StateUnknown
	case invitesRetry(st) && (refuses || codeOf(st) == code.Code_RESOURCE_EXHAUSTED):
		return onceward.StateRetryable
	case refuses:
		return onceward.StateFailed
	}
	return onceward.StateUnknown
}

// invitesRetry reports whether a status says that the same call may succeed later.
func invitesRetry(st *status.Status) bool {
	return readDetail(st, &errdetails.RetryInfo{}) || readDetail(st, &errdetails.QuotaFailure{})
}

func codeOf(st *status.Status) code.Code { return code.Code(st.GetCode()) }

// readDetail fills in detail from the first of its type, and reports whether there is one.
func readDetail(st *status.Status, detail proto.Message) bool {
	return slices.ContainsFunc(st.GetDetails(), func(packed *anypb.Any) bool { return packed.UnmarshalTo(detail) == nil })
}
