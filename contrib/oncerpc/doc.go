// Package oncerpc runs each remote procedure call once for its idempotency key.
//
// It is the part that does not depend on the RPC library. Make a [Guard] here, and give it to
// the interceptors of oncegrpc, onceconnect or onceconnectv2. A handler reaches its claim
// through [ClaimFrom].
//
// [Guard.Serve], [Guard.CheckStream] and [Client] are for those who write such interceptors.
//
// The tests of all four packages are in contrib/internal/rpctest.
package oncerpc
