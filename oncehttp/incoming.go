package oncehttp

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
)

// An incoming is a request on a guarded route, while it is being turned into a
// request to the store.
type incoming struct {
	*call
	original *http.Request
	path     string

	// key is empty if the request names none, and keyHeader if no header held it.
	key, keyHeader string
	// inUsualHeader means that the key came from a header that is not the profile's own.
	inUsualHeader bool
	scopes        scopes

	// sent is the body as it arrived, and content is what it decodes to. They are
	// one buffer if it has no content coding, or cannot be decoded.
	sent, content *buffer
}

// serve answers the request, or returns the refusal to answer it with.
func (in *incoming) serve() *problem {
	p, r, arrived := &in.Profile, in.original, time.Now()
	if refused := in.findKey(); refused != nil {
		return refused
	}
	if in.key == "" && (in.RequireKey || p.demandsRepeatability(r)) {
		return p.keyMissing()
	}
	if in.key == "" && !p.DeriveKey {
		in.store.CountUnguarded()
		in.dropContent()
		in.callNext(in.w, in.r)
		return nil
	}
	if p.EchoKey && in.keyHeader != "" {
		in.w.Header().Set(in.keyHeader, r.Header.Get(in.keyHeader))
	}
	setHeaders(in.w.Header(), p.AcceptedHeader)
	if refused := in.readAge(arrived); refused != nil {
		return refused
	}
	req, refused := in.storeRequest()
	if refused != nil {
		return refused
	}
	return in.inPlaces(in.scopes, req, func(p places) *problem { return in.runIn(p, req) })
}

// runIn answers req from its record, wherever among p that is, or makes one in the current place.
func (in *incoming) runIn(p places, req onceward.Request) *problem {
	if refused := in.runOnEarlierRecord(p, req); refused != noEarlierRecord {
		return refused
	}
	if adapter.IsPlaceholderKey(in.key) {
		return keyInvalid(errPlaceholder)
	}
	req.Scope, req.Key = p.current.scope, p.current.key
	return in.runBound(req)
}

// findKey looks in the profile's headers, then in its body member, and then in the usual headers.
func (in *incoming) findKey() *problem {
	p, h := &in.Profile, in.original.Header
	var err error
	if in.key, in.keyHeader, err = p.keyIn(h, p.KeyHeaders); err != nil {
		return keyInvalid(err)
	}
	if in.key == "" && p.KeyMember != "" {
		if refused := in.findMemberKey(); refused != nil {
			return refused
		}
	}
	if in.key == "" {
		if in.key, in.keyHeader, err = p.keyIn(h, usualKeyHeaders); err != nil {
			return keyInvalid(err)
		}
		in.inUsualHeader = in.key != ""
	}
	return nil
}

// storeRequest returns what to reserve. The scope comes before the body, so that a
// caller who has none takes up no room.
func (in *incoming) storeRequest() (onceward.Request, *problem) {
	p, r := &in.Profile, in.original
	req := onceward.Request{
		Key: in.key, Kind: in.Kind, AdoptsKindless: true, Label: in.label(),
		TTL: cmp.Or(p.clientTTL(r.Header), in.TTL), ReferenceTTL: in.ReferenceTTL, Timeout: in.Timeout, Wait: in.Wait,
		IgnoreMismatch: p.IgnoreMismatch, MarksNoReturn: in.MarksNoReturn, InSteps: in.InSteps, Reconciler: in.Reconciler,
	}
	var refused *problem
	if in.scopes, refused = in.scopesOf(r, requestMethod(r), in.path); refused != nil {
		return req, refused
	}
	req.Scope = in.scopes.current
	if refused = in.readBody(); refused != nil {
		return req, refused
	}
	if req.Fingerprint, refused = in.fingerprint(); refused != nil {
		return req, refused
	}
	if req.Input, refused = in.input(); refused != nil {
		return req, refused
	}
	in.dropContent()
	if in.key == "" {
		req.Key, req.DerivedKey = req.Fingerprint.String(), true
	}
	if !in.IgnoreHost {
		// Another host is a mismatch. As another scope, it would run a retry again.
		req.Destination = hostName(r)
	}
	req.Notes, refused = in.notes()
	return req, refused
}

// withBytes calls use with a request that reads body, and with that body in memory unless it is too large for that.
func (in *incoming) withBytes(body *buffer, use func(*http.Request, []byte)) *problem {
	var data []byte
	if body.Len() <= onceward.MaxParsedBytes {
		release, refused := in.claimForParsing(body.Len())
		if refused != nil {
			return refused
		}
		defer release()
		var err error
		if data, err = body.Bytes(); err != nil {
			return in.bufferFailed(err)
		}
	}
	use(withBody(in.original, body), data)
	return nil
}

// input calls Options.Input.
func (in *incoming) input() (input []byte, refused *problem) {
	if in.Input == nil {
		return nil, nil
	}
	if refused := in.withBytes(in.content, func(r *http.Request, body []byte) { input = in.Input(r, body) }); refused != nil {
		return nil, refused
	}
	// A function that returns the body gives nothing for one that was too large to hand over.
	if len(input) > onceward.MaxInputBytes || len(input) == 0 && in.content.Len() > onceward.MaxParsedBytes {
		return nil, &problem{code: CodeRequestTooLarge, detail: fmt.Sprintf("The server can keep only %d bytes of a request to finish it from.", onceward.MaxInputBytes)}
	}
	return slices.Clone(input), nil // the body's buffer may be given back before the reservation
}

// notes calls Options.Notes.
func (in *incoming) notes() (notes map[string]string, refused *problem) {
	if in.Notes == nil {
		return nil, nil
	}
	if refused := in.withBytes(in.sent, func(r *http.Request, body []byte) { notes = in.Notes(r, body) }); refused != nil {
		return nil, refused
	}
	if err := validate(onceward.Request{Notes: notes}); err != nil {
		in.logError("onceward: a request was refused for what Options.Notes returned", err)
		return nil, &problem{code: CodeRequestTooLarge, detail: fmt.Sprintf("The server cannot store its notes on this request (%v).", err)}
	}
	return notes, nil
}

// dropContent frees the decoded copy of the body, which the handler does not need.
func (in *incoming) dropContent() {
	if in.content != nil && in.content != in.sent {
		in.content.Close()
	}
	in.content = nil
}

func (in *incoming) close() {
	in.dropContent()
	if in.sent != nil {
		in.sent.Close()
	}
}
