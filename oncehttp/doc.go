// Package oncehttp guards net/http handlers with a [onceward.Store], so that a
// retried request runs once and the retry gets the first response.
//
// [Middleware] builds the guard. A [Profile] says how it speaks on the wire;
// the default follows the IETF Idempotency-Key draft. Inside a guarded handler,
// [ClaimFrom], [SetOutcome] and [SetCause] reach the request's record.
// [Reconciler] settles requests that a crash interrupted, [Resumer] finishes those
// whose client has gone, and [StatusHandler] tells callers what became of a key.
package oncehttp
