// Package onceward is an idempotency store that lives in a file. A client times out
// and retries; the work happens once, and the retry gets the first answer.
//
// Within one scope and one retention window, the work behind a key starts at most once,
// unless somebody who knows says that it may run again: the work itself, a [Reconciler]
// or an operator. No timer, crash or error says so for them. When the store cannot
// protect work, the work does not run.
//
// [Open] a store once, and run work under [Do]. A crash in the middle leaves the record
// unknown, until a reconciler or the onceward command gives a verdict. Work whose data
// lives in the same file can use [DoTx], which leaves nothing unknown. For net/http, see
// package oncehttp; for tests, oncetest.
package onceward
