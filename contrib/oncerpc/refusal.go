package oncerpc

import (
	"cmp"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/durationpb"
)

// A Reason says why a guard refused a call. It is sent in a google.rpc.ErrorInfo whose
// domain is "onceward".
type Reason string

const errorDomain = "onceward"

// The reasons, each with the code that it is sent under.
const (
	ReasonKeyMissing       Reason = "KEY_MISSING"       // INVALID_ARGUMENT: no key where one is required
	ReasonKeyInvalid       Reason = "KEY_INVALID"       // INVALID_ARGUMENT: a bad key, or two different keys
	ReasonAgeInvalid       Reason = "AGE_INVALID"       // INVALID_ARGUMENT: the age is not a number of seconds
	ReasonRequestInvalid   Reason = "REQUEST_INVALID"   // INVALID_ARGUMENT: the request is past a limit
	ReasonRequestMismatch  Reason = "REQUEST_MISMATCH"  // INVALID_ARGUMENT: another request used this key
	ReasonScopeMissing     Reason = "SCOPE_MISSING"     // UNAUTHENTICATED: the call has no usable scope
	ReasonKeyUnsupported   Reason = "KEY_UNSUPPORTED"   // UNIMPLEMENTED: a stream, or not protobuf
	ReasonInProgress       Reason = "IN_PROGRESS"       // UNAVAILABLE: the first call is still running
	ReasonStoreUnavailable Reason = "STORE_UNAVAILABLE" // UNAVAILABLE: the store cannot record the call
	ReasonOutcomeUnknown   Reason = "OUTCOME_UNKNOWN"   // UNKNOWN: held until there is a verdict
	ReasonResponseGone     Reason = "RESPONSE_GONE"     // ALREADY_EXISTS: it ran, but its response is not kept
	ReasonRequestFailed    Reason = "REQUEST_FAILED"    // FAILED_PRECONDITION: it failed for good, and no status is kept
	ReasonRequestTooOld    Reason = "REQUEST_TOO_OLD"   // FAILED_PRECONDITION: any record of it would have expired
)

// UNAVAILABLE is the one code that retry and hedging policies commonly list. ABORTED would
// tell a client to start over, which means a new key.
var refusals = map[Reason]struct {
	code       code.Code
	retryDelay time.Duration
	message    string
}{
	ReasonKeyMissing:       {code.Code_INVALID_ARGUMENT, 0, "This call needs an idempotency key, in the metadata " + KeyMetadata + "."},
	ReasonKeyInvalid:       {code.Code_INVALID_ARGUMENT, 0, "The idempotency key is not valid."},
	ReasonAgeInvalid:       {code.Code_INVALID_ARGUMENT, 0, "The call's age is not valid."},
	ReasonRequestInvalid:   {code.Code_INVALID_ARGUMENT, 0, "The request cannot be recorded."},
	ReasonRequestMismatch:  {code.Code_INVALID_ARGUMENT, 0, "This key was used for a different request. Repeat that request, or use a new key for a new one."},
	ReasonScopeMissing:     {code.Code_UNAUTHENTICATED, 0, "The call does not say whose idempotency key this is. Send it with the caller's identity."},
	ReasonKeyUnsupported:   {code.Code_UNIMPLEMENTED, 0, "An idempotency key protects only a unary call with protobuf messages, so this one is refused."},
	ReasonInProgress:       {code.Code_UNAVAILABLE, time.Second, "An earlier call is still being processed. Retry later, and keep the same key."},
	ReasonStoreUnavailable: {code.Code_UNAVAILABLE, time.Second, "The call could not be recorded, so it was not processed. Retry with the same key."},
	ReasonOutcomeUnknown:   {code.Code_UNKNOWN, 10 * time.Second, "The call was interrupted and may have taken effect. Keep the key and retry later: a new key could repeat the effect."},
	ReasonResponseGone:     {code.Code_ALREADY_EXISTS, 0, "This call has already been processed, but its response is not kept. Do not send it again under a new key."},
	ReasonRequestFailed:    {code.Code_FAILED_PRECONDITION, 0, "This call failed for good. Use a new key to try again."},
	ReasonRequestTooOld:    {code.Code_FAILED_PRECONDITION, 0, "This call was first sent longer ago than keys are kept, so it was not processed. An earlier try may have been: find out before using a new key."},
}

// refuse returns a reply with no metadata: gRPC's clients retry only a call that got no header.
// An empty message is the reason's usual one.
func refuse(reason Reason, message string) *Reply {
	usual := refusals[reason]
	details := []proto.Message{&errdetails.ErrorInfo{Reason: string(reason), Domain: errorDomain}}
	if usual.retryDelay > 0 {
		details = append(details, &errdetails.RetryInfo{RetryDelay: durationpb.New(usual.retryDelay)})
	}
	st := &status.Status{Code: int32(usual.code), Message: cmp.Or(message, usual.message)}
	for _, detail := range details {
		packed, _ := anypb.New(detail) // constants always encode
		st.Details = append(st.Details, packed)
	}
	return &Reply{Status: st}
}

// ReasonOf returns which of a guard's refusals a status is, or "" if it is none.
// Each interceptor's package has the same for its errors.
func ReasonOf(st *status.Status) Reason {
	for _, packed := range st.GetDetails() {
		var info errdetails.ErrorInfo
		if packed.UnmarshalTo(&info) == nil && info.GetDomain() == errorDomain {
			return Reason(info.GetReason())
		}
	}
	return ""
}
