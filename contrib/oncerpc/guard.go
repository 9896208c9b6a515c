package oncerpc

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceproto"
)

// A Guard runs a handler once for each key, and answers retries from its store. Place its
// interceptor after authentication and authorization, because a replay skips whatever the
// handler itself checks. One guard can serve several servers at once.
//
// A guarded handler keeps running when its caller hangs up: its context keeps the call's
// values, and ends only at the time limit or when the store closes. Its reply is held back
// until the outcome is durable.
type Guard struct {
	store *onceward.Store
	opts  Options
	log   *slog.Logger
}

// NewGuard returns a guard. A bad option gets an error that matches [onceward.ErrInvalid].
func NewGuard(store *onceward.Store, opts Options) (*Guard, error) {
	if store == nil {
		return nil, invalid("the store is nil: open one with onceward.Open")
	}
	opts, err := opts.checked()
	if err != nil {
		return nil, err
	}
	for _, method := range opts.Methods {
		if !method.Transactional {
			continue
		}
		if err := store.Require(onceward.FileTransactions); err != nil {
			return nil, err
		}
	}
	return &Guard{store: store, opts: opts, log: store.Options().Logger}, nil
}

// A Handler is the rest of a library's chain of interceptors, for one call.
type Handler interface {
	// Run calls it. If the context has a claim, nothing may be sent meanwhile.
	Run(context.Context) Result
	// Metadata returns what it has set for the response so far.
	Metadata() (header, trailer Metadata)
}

// A Result is what a handler returned.
type Result struct {
	Message proto.Message
	// Err is its error, and Status is what its library would send for that.
	Err    error
	Status *status.Status
	// PassedOn means that the status may be that of a call which the handler made.
	PassedOn bool
}

// A Reply is what to send in place of a handler's result: a message, or else a status.
type Reply struct {
	Message         proto.Message
	Status          *status.Status
	Header, Trailer Metadata
}

// Serve runs the handler of a unary call at most once, on the calling goroutine. It returns
// nil if the handler ran and its result is to be sent.
func (g *Guard) Serve(ctx context.Context, call *Call, handler Handler) *Reply {
	if !g.guards(call) {
		handler.Run(withoutClaim(ctx))
		return nil
	}
	key, err := call.key(g.opts.KeyField)
	switch {
	case err != nil:
		return refuse(ReasonKeyInvalid, fmt.Sprintf("The idempotency key is not valid: %v.", err))
	case key == "" && (g.opts.RequireKey || g.opts.Methods[call.Method].RequireKey):
		return refuse(ReasonKeyMissing, "")
	case key == "":
		g.store.CountUnguarded()
		handler.Run(withoutClaim(ctx))
		return nil
	}
	req, refusal := g.storeRequest(ctx, call, key)
	if refusal != nil {
		return refusal
	}
	a := &attempt{Guard: g, call: call, req: req, handler: handler}
	if a.repeats(guardedFrom(ctx).attempt) {
		// The guard is installed twice. Reserving again would find our own record in progress.
		handler.Run(ctx)
		return nil
	}
	return a.serve(ctx)
}

// CheckStream returns the status that refuses a stream which has a key, and otherwise nil.
// Call it when the stream opens, and again with each message that is received.
func (g *Guard) CheckStream(call *Call) *status.Status {
	if len(call.sentKeys(g.opts.KeyField)) == 0 || !g.guards(call) {
		return nil
	}
	return refuse(ReasonKeyUnsupported, "").Status
}

func (g *Guard) guards(call *Call) bool {
	return !g.opts.Methods[call.Method].Unguarded && call.hasSideEffects()
}

// storeRequest returns what to reserve, or else a refusal.
func (g *Guard) storeRequest(ctx context.Context, call *Call, key string) (onceward.Request, *Reply) {
	method := g.opts.Methods[call.Method]
	req := onceward.Request{
		Scope: g.opts.Scope(ctx, call), Key: key, Kind: call.Method, Label: call.Method,
		TTL: g.opts.TTL, ReferenceTTL: g.opts.ReferenceTTL, Timeout: g.opts.Timeout, Wait: g.opts.Wait,
		MarksNoReturn: method.MarksNoReturn || method.Transactional, InSteps: method.InSteps,
	}
	switch {
	case call.Message == nil:
		return req, refuse(ReasonKeyUnsupported, "")
	case strings.TrimSpace(req.Scope) == "":
		return req, refuse(ReasonScopeMissing, "")
	case len(req.Scope) > onceward.MaxScopeBytes:
		return req, refuse(ReasonScopeMissing, fmt.Sprintf("The caller's scope is longer than %d bytes.", onceward.MaxScopeBytes))
	}
	if deadline, ok := ctx.Deadline(); ok {
		// A refusal tells the caller more than its own deadline would.
		req.Wait = max(min(req.Wait, time.Until(deadline)/10*9), 0)
	}
	var err error
	if req.Age, err = call.age(); err != nil {
		return req, refuse(ReasonAgeInvalid, fmt.Sprintf("The metadata %s is not valid: %v.", AgeMetadata, err))
	}
	if err := g.describe(ctx, call, &req); err != nil {
		return req, refuse(ReasonRequestInvalid, fmt.Sprintf("The request cannot be recorded (%v).", err))
	}
	return req, nil
}

// describe fills in what comes from the message, before the handler can change that.
func (g *Guard) describe(ctx context.Context, call *Call, req *onceward.Request) (err error) {
	method := g.opts.Methods[call.Method]
	ignore := method.IgnoreFields
	if field := call.keyField(g.opts.KeyField); field != nil {
		// A retry may bring the same key in its metadata.
		ignore = append([]string{string(field.Name())}, ignore...)
	}
	message, err := onceproto.Fingerprint(call.Message, ignore...)
	if err != nil {
		return err
	}
	parts := []onceward.Part{{Name: "message", Fingerprint: message}}
	for _, name := range g.opts.FingerprintMetadata {
		// One that is absent adds nothing, so that listing it changes few fingerprints.
		if values := call.Metadata[name]; len(values) > 0 {
			parts = append(parts, onceward.Part{Name: "metadata " + name, Fingerprint: onceward.FingerprintBytes([]byte(strings.Join(values, ",")))})
		}
	}
	req.Fingerprint = onceward.FingerprintParts(parts...)

	if method.KeepRequest {
		if req.Input, err = onceproto.Marshal(call.Message); err != nil {
			return err
		}
	}
	if g.opts.Notes != nil {
		req.Notes = g.opts.Notes(ctx, call)
	}
	return req.Validate()
}
