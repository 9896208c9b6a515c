// Package oncehttp guards net/http handlers with a [onceward.Store], so that a
// retried request runs once and the retry gets the first response.
//
// [Middleware] builds the guard. A [Profile] says how it speaks on the wire;
// the default follows the IETF Idempotency-Key draft. Inside a guarded handler,
// [ClaimFrom], [SetOutcome] and [SetCause] reach the request's record.
// [Reconciler] settles requests that a crash interrupted, [Resumer] finishes those
// whose client has gone, and [StatusHandler] tells callers what became of a key.
//
// # Keys
//
// A key has 1 to 255 characters, none of them a control character, and its letter case counts. The
// same key may be quoted as a structured field, or repeated as in "abc, abc". It is looked for in
// the profile's headers, then at its KeyMember, and then in Idempotency-Key, X-Idempotency-Key and
// X-Idempotency.
//
// A client's missing value is refused, since unrelated requests would share it. Examples are
// undefined, null, None, NaN, <nil>, a UUID of zeros, order-undefined, [object Object], and an
// unexpanded template such as {{$guid}} or ${id}.
//
// A profile with a KeyMember buffers every request that it may guard. It finds the member in JSON,
// and in a form, where /entry/0/id is the field entry[0][id], entry[][id] or entry.0.id. The body
// may be in gzip or deflate. A body that could hide the key gets 400 unless a header names one:
// broken JSON or a broken form, XML, UTF-16, Protocol Buffers, or a body with no key in its first
// 10 MiB.
//
// # What counts as the same request
//
// A host's name counts, but not its letter case or port, and a request to an IP address or
// localhost matches any name. A gateway in front must pass the Host on. If your hosts are tenants,
// put the host in the scope. In the query, escapes and the order of names do not count. A media
// type's parameters count, except a UTF-8 or ASCII charset and a multipart boundary. The body
// counts as in [onceward.FingerprintBody], after any gzip or deflate is removed. One that would
// decode past MaxRequestBytes, or past both 10 MiB and 100 times its size, counts as it was sent.
//
// Under [Options.BindRandomKeys], a key is plainly random if it holds a UUID that is not made from
// a name, or a token of 16 or more characters that does not read as words or a date. Each such
// request costs four more writes when it runs, and a small record in the reserved scope
// onceward:random-keys. After a crash or an unknown outcome that record is in
// onceward:random-keys/locks, until an hourly sweep finds the request's record gone.
//
// Until its outcome is final, a record has the request's method and the route's pattern as its
// label, or else the path. The query is never stored.
//
// # Request bodies
//
// A body is buffered before the handler runs. Past 256 KiB it waits in a private temporary file, or
// up to 16 MiB in memory if there can be no file. A quarter of that folder's volume, at most 1 GiB,
// is left free. Parsing a large body counts as five times its size against half of
// MaxBufferedBytes, and bodies wait their turn for that.
//
// A body that middleware in front has consumed gets 500 and does not run, except a form that
// ParseForm has read. A partial read cannot be seen behind a reader that is not net/http's, or in
// HTTP/2 without a Content-Length. An empty body of unknown length that has a Content-Type counts
// as consumed, unless it is chunked HTTP/1.1 that nobody has read.
//
// # Outcomes
//
// [SetOutcome] overrules [Options.Policy], which overrules the profile's table. In that table, a
// 4xx that would fail is released if it has Retry-After, or Stripe-Should-Retry or X-Should-Retry
// set to true. After MarkNoReturn, the table's Discard and Release become Unknown, or Fail for a
// 400. A panic is Unknown whatever was set, and is passed on. A handler that writes nothing has
// answered 200, unless its context has ended or it has called [SetCause]; then the outcome is
// unknown.
//
// A redirect is stored like any response. A request that follows it under the same key, to the
// exact URL in Location, takes over the key and runs once. So a gateway that rewrites paths must
// leave Location in the form that the middleware sees. That request takes its own steps, even
// those whose names the redirecting handler used. A redirect that a verdict gave is only replayed.
//
// gRPC, gRPC-Web and Connect streams report errors under a 200, so their own status is judged. OK
// counts as 200; INVALID_ARGUMENT and OUT_OF_RANGE as 400; UNAUTHENTICATED as 401;
// PERMISSION_DENIED as 403; NOT_FOUND and UNIMPLEMENTED as 404; ALREADY_EXISTS, FAILED_PRECONDITION
// and ABORTED as 409; and DEADLINE_EXCEEDED as 504. Any other counts as 500, as does a Connect
// stream that ends in an error, and a stream whose end cannot be read.
//
// A verdict that gives a body and no status is answered with 200 if it is completed, and with 422
// if it is failed.
//
// # Steps
//
// Under [Options.InSteps], once a step may have had its effect, the handler's end counts as
// follows. A policy and SetOutcome overrule all but the first.
//
//   - While a step is running or unknown, the record is unknown and no response is stored.
//   - A 2xx completes the record, and so does a 3xx if this attempt has reached a step.
//   - A 4xx that the default profile counts as Fail fails it, even where your profile would free
//     the key.
//   - Such a 4xx or a 3xx before this attempt has reached a step leaves the record unfinished, and
//     the client gets [CodeUnfinished]. So does that 4xx after a step's error that is neither Final
//     nor Retryable, and so does writing nothing after the time limit, SetCause or a step's error.
//   - Any other 4xx, a 5xx, a panic and a crash leave it unfinished too, and the response is sent.
//
// A request with an empty input is not resumed. Nor is one whose first attempt was turned away with
// a 4xx before any step or note. An input is stored before a handler has checked it, so the
// resumer's handler must make every check too.
//
// # Responses and replays
//
// A replay has the same status, body, trailers and headers that the handler set. Headers that are
// set outside the middleware have the values of the retry. Hop-by-hop headers, and those that carry
// credentials, such as Set-Cookie, Authorization, X-Api-Key, X-Auth-Token and X-Hook-Secret, reach
// only the first client. The handler sees an Accept-Encoding of gzip or identity at most, and a
// gzipped body is decoded for a retry that does not accept it.
//
// A flush sends the bytes so far, unless that would reveal the end: with a Content-Length, a JSON
// media type, or status 204 or 304. A 1xx goes out at once, and is not replayed. Deadlines and full
// duplex work through [http.ResponseController], and Hijack does not. If a handler writes more or
// less than its Content-Length, the retry gets 410.
//
// A handler's writes do not wait for the client. The exception is a response that is too large to
// store, once it has no room or is 1 GiB ahead. Its client is then cut off after half of the time
// limit, or at once under [Options.Transactional]. In the whole process, 24 MiB of large bodies are
// written to stores at a time and as much is read, and the rest wait their turn.
//
// Under Transactional, a handler that reports success after its transaction was rolled back gets
// 503 and frees the key, unless it calls SetOutcome.
//
// # The client
//
// [NewTransport] reads a request's body whole before the first attempt. It reads up to 10 MiB of
// the response before it returns, so that a break there can be retried; the rest streams, as does
// text/event-stream. A 409 with no error code is retried only three times if the key is new and no
// attempt was lost, and not at all if the profile has a code of its own for work in progress. An
// http.Client wraps an [OperationError] in an error that quotes the URL's query, so log the inner
// one if that holds a secret.
package oncehttp
