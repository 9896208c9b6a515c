// Package oncerpc runs each remote procedure call once for its idempotency key.
//
// It is the part that does not depend on the RPC library. Make a [Guard] here, and give it to
// the interceptors of oncegrpc, onceconnect or onceconnectv2. A handler reaches its claim
// through [ClaimFrom].
//
// [Guard.Serve], [Guard.CheckStream] and [Client] are for those who write such interceptors.
//
// The tests of all four packages are in contrib/internal/rpctest.
//
// # Keys
//
// The key is the request's request_id field, as in Google's AIP-155, or the metadata
// idempotency-key, x-idempotency-key or x-idempotency. A call with two different keys is refused.
// If your request_id is a trace ID that changes on each try, set KeyField to "-" and list the field
// in IgnoreFields.
//
// Methods with idempotency_level = NO_SIDE_EFFECTS pass through, as do gRPC's health, reflection
// and channelz services, and streams without a key. A keyed call that is not protobuf, or that has
// no schema under Connect v2, is refused. Do not put the HTTP middleware in front of a guarded
// Connect handler, because both would claim the key.
//
// # What counts as the same call
//
// The method and the message's fields must match. The encoding, the library, the order of fields
// and of map entries, and the key's own field do not count. A field that the server does not know
// counts as it will once the server knows it, with three exceptions, each of which can cause a
// refusal and never a second run:
//
//   - A list of messages that look like a map's entries counts in any order.
//   - A message inside an unknown field counts byte for byte, as does an Any whose type is not
//     linked.
//   - Connect drops unknown members of JSON before any interceptor runs.
//
// # What an error does to its key
//
//   - INVALID_ARGUMENT, NOT_FOUND, ALREADY_EXISTS, FAILED_PRECONDITION, ABORTED, OUT_OF_RANGE,
//     UNIMPLEMENTED, UNAUTHENTICATED and PERMISSION_DENIED fail the record, and are replayed.
//   - One of those or RESOURCE_EXHAUSTED, with a RetryInfo or QuotaFailure detail of its own, lets
//     the retry run.
//   - Any other code, an error without a code, another guard's refusal and a panic leave the record
//     unknown. So put interceptors that turn your errors into statuses after the guard.
//
// No code frees a key by itself, because a handler may pass on the error of a call that it made
// after its effect. For the same reason those two details leave the record unknown after
// MarkNoReturn, and in an error that Connect got from another server. grpc-go does not show where a
// status was made, so wrap what you pass on, as with fmt.Errorf.
//
// [Options.Policy] overrules these rules. A handler overrules both with [onceward.Retryable] or
// [onceward.Final], which do not change the status that is sent.
//
// # Replays and verdicts
//
// A replay has the same message or status, details, header and trailer, and the header
// idempotent-replayed. Metadata that carries a credential reaches only the first caller. A reply is
// stored in base64, so it may take three quarters of the store's MaxResponseBytes. All three
// libraries replay each other's records.
//
// An operator gives a verdict's body in protobuf's JSON mapping: the reply, or for a failure a
// status such as {"code": 9, "message": "declined"}. The store cannot check that body. If it does
// not parse, that is logged when a retry arrives, and the retry gets [ReasonResponseGone] or
// [ReasonRequestFailed] until the verdict is amended.
//
// # Clients
//
// A client's interceptor retries UNAVAILABLE, a broken connection, and RESOURCE_EXHAUSTED with a
// RetryInfo of up to an hour. A grpc-go channel retries only a call that got no response header,
// and a Connect server always sends one. Against such a server, set [ClientOptions.MaxAttempts] in
// place of the service config. A channel's own retries repeat the age of their first attempt.
//
// Hedged copies of a call run once, and the later ones wait for the first. List UNAVAILABLE among a
// hedging policy's nonFatalStatusCodes, so that a copy whose wait is over does not fail the call.
package oncerpc
