package proxy

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httputil"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/oncehttp"
)

// The refusals that the proxy adds to the middleware's.
const (
	codeUnreachable oncehttp.Code = "upstream_unreachable"
	codeFailed      oncehttp.Code = "upstream_failed"
	codeTimeout     oncehttp.Code = "upstream_timeout"
)

var errTimedOut = errors.New("the upstream did not answer")

var errDuplicate = errors.New("the upstream answered a rerun with 409, which may be about the earlier attempt; if it is final, send " + outcomeHeader + ": failed with it")

// A forwarder is the handler inside the middleware.
type forwarder struct {
	Config
	transport transport
	buffers   bufferPool
	// encrypted means that the store has keys.
	encrypted bool
}

func newForwarder(cfg Config) *forwarder {
	return &forwarder{Config: cfg, transport: newTransport(nil)}
}

// silent is for ReverseProxy, whose one message responseBody gives with more to it.
var silent = log.New(io.Discard, "", 0)

func (f *forwarder) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	x := &exchange{forwarder: f, ResponseWriter: w, ctx: r.Context(), claim: oncehttp.ClaimFrom(r.Context()), echo: w.Header().Clone()}
	// Only the middleware sets a deadline. A lock-only route has one, but no claim.
	_, x.guarded = x.ctx.Deadline()
	client := clientFrom(x.ctx)
	if !x.guarded {
		client.removeTimeLimits()
	}
	x.upload = client.upload
	proxy := httputil.ReverseProxy{
		Transport: f.transport, BufferPool: &f.buffers, ErrorLog: silent,
		Rewrite: x.rewrite, ModifyResponse: x.receive, ErrorHandler: x.fail,
	}
	proxy.ServeHTTP(x, r)
}

// An exchange is one request's trip to the upstream, and the way back to its client.
type exchange struct {
	*forwarder
	http.ResponseWriter
	ctx     context.Context
	guarded bool
	claim   *onceward.Claim // nil unless the request has a key
	upload  *upload         // nil unless the request has a body
	echo    http.Header     // what the middleware has put in the response
}

// rewrite runs after ReverseProxy has removed the headers that the client's
// Connection names, so a client cannot have ours removed.
func (x *exchange) rewrite(r *httputil.ProxyRequest) {
	r.SetURL(x.Upstream)
	// ReverseProxy drops the parts of a query that Go would not parse.
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	if !x.UpstreamHost {
		r.Out.Host = r.In.Host
	}

	setForwarded(r)

	h := r.Out.Header
	removePrivate(h)
	removePrivate(r.Out.Trailer)
	// An upgrade to h2c would carry further requests past all of this, and a
	// guarded request's response has to be one that can be stored.
	if x.guarded || !strings.EqualFold(h.Get("Upgrade"), "websocket") {
		h.Del("Upgrade")
		h.Del("Connection")
	}
	if x.claim != nil {
		h.Set(operationHeader, x.claim.OperationID())
		h.Set(attemptHeader, strconv.Itoa(x.claim.Attempt()))
		h.Set("Accept-Encoding", "identity") // a retry may accept less than this request does
		h.Del("Expect")                      // the body is already here
	}
}

// receive acts on what the upstream's headers say about the outcome.
func (x *exchange) receive(resp *http.Response) error {
	if resp.StatusCode == http.StatusSwitchingProtocols {
		removePrivate(resp.Header)
		return nil
	}
	if x.guarded {
		detectTruncation(resp)
	}
	resp.Body = &responseBody{ReadCloser: resp.Body, exchange: x, resp: resp}
	removePrivate(resp.Trailer)
	if x.claim != nil {
		outcome, err := outcomeIn(resp.Header, outcomeHeader)
		if outcome == 0 && x.RerunUnknown && x.claim.Attempt() > 1 && resp.StatusCode == http.StatusConflict {
			// That is how an upstream turns a duplicate away. Replayed as a final
			// failure, it would tell the client to pay again under a new key.
			return errDuplicate
		}
		oncehttp.SetOutcome(x.ctx, outcome)
		if err != nil {
			x.report(err)
		} else if cause := resp.Header.Get(causeHeader); cause != "" {
			oncehttp.SetCause(x.ctx, errors.New(cause))
		}
		if omitsResponse(resp.Header) {
			x.claim.OmitResponse()
		}
		resp.Header.Del("Date") // a replay has its own
	}
	return nil
}

// WriteHeader sees interim responses as well as the final one.
func (x *exchange) WriteHeader(status int) {
	h := x.Header()
	removePrivate(h)
	if status >= http.StatusOK {
		// ReverseProxy adds the upstream's values to these, and clears them after a 1xx.
		maps.Copy(h, x.echo)
		if _, set := h["Content-Type"]; !set {
			h["Content-Type"] = nil // or net/http would guess one
		}
		if x.uploading() {
			// To keep the connection, the server would discard the rest of the body.
			h.Set("Connection", "close")
		}
	}
	x.ResponseWriter.WriteHeader(status)
}

// Unwrap lets ReverseProxy flush, and hijack where the middleware allows it.
func (x *exchange) Unwrap() http.ResponseWriter { return x.ResponseWriter }

// fail answers for an upstream that did not. It sets the outcome itself, because
// a profile's table is about what the upstream says, and may release a 502.
func (x *exchange) fail(w http.ResponseWriter, _ *http.Request, err error) {
	outcome, code, status := oncehttp.Unknown, codeFailed, http.StatusBadGateway
	detail := "The service did not answer, and the request may have taken effect. Retry only with the same idempotency key."
	if x.claim == nil {
		detail = "The service did not answer, and the request may have taken effect. No idempotency key protects it, so find out before sending it again."
	}
	switch {
	case errors.Is(err, errNotSent):
		outcome, code = oncehttp.Release, codeUnreachable
		detail = "The service could not be reached, so nothing was done. Send the request again."
	case errors.Is(err, errDuplicate):
		code, status, detail = oncehttp.CodeOutcomeUnknown, 0, ""
	case errors.Is(x.ctx.Err(), context.DeadlineExceeded):
		code, status = codeTimeout, http.StatusGatewayTimeout
		err = fmt.Errorf("%w within %v", errTimedOut, x.Guard.Timeout)
	case errors.Is(err, io.EOF):
		err = errNoAnswer
	}
	oncehttp.SetOutcome(x.ctx, outcome)
	x.report(err)
	x.Guard.Profile.Refuse(w, code, status, detail)
}

// report tells the record and the log why forwarding failed. It leaves out the
// URL and the headers, either of which may hold a credential.
func (x *exchange) report(err error) {
	oncehttp.SetCause(x.ctx, err)
	if x.guarded || x.ctx.Err() == nil { // otherwise a client has merely left
		x.Guard.Logger.Warn("onceward: forwarding failed", "operation_id", x.claim.OperationID(), "error", x.loggable(err))
	}
}

// loggable withholds, for an encrypted store, any error that could quote the upstream's response.
func (x *exchange) loggable(err error) string {
	_, ofNetwork := errors.AsType[*net.OpError](err)
	is := func(target error) bool { return errors.Is(err, target) }
	if x.encrypted && !ofNetwork && !slices.ContainsFunc([]error{errNotSent, errNoAnswer, errTimedOut, errDuplicate, io.ErrUnexpectedEOF}, is) {
		return redact.Withheld
	}
	return redact.URLs(err.Error())
}

func (x *exchange) uploading() bool { return x.upload != nil && !x.upload.ended.Load() }

// A responseBody notices how the upstream's response ends.
type responseBody struct {
	io.ReadCloser
	exchange *exchange
	resp     *http.Response
}

func (b *responseBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err == io.EOF {
		removePrivate(b.resp.Trailer)
	} else if err != nil {
		// ReverseProxy now aborts the handler, which leaves the record unknown and
		// breaks the client's response too.
		b.exchange.report(fmt.Errorf("the upstream's %d response was cut off: %w", b.resp.StatusCode, err))
	}
	return n, err
}

// A bufferPool saves ReverseProxy from allocating 32 KiB for each response.
type bufferPool struct{ pool sync.Pool }

type buffer = [32 << 10]byte

func (p *bufferPool) Get() []byte {
	if b, ok := p.pool.Get().(*buffer); ok {
		return b[:]
	}
	return new(buffer)[:]
}

func (p *bufferPool) Put(b []byte) { p.pool.Put((*buffer)(b)) }
