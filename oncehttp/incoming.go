package oncehttp

import (
	"cmp"
	"fmt"
	"net/http"

	"github.com/onceward/onceward"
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
	p, r := &in.Profile, in.original
	if refused := in.findKey(); refused != nil {
		return refused
	}
	if in.key == "" && in.RequireKey {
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
	req, refused := in.storeRequest()
	if refused != nil {
		return refused
	}
	if refused := in.runOnEarlierRecord(req); refused != noEarlierRecord {
		return refused
	}
	if isPlaceholder(in.key) {
		return keyInvalid(errPlaceholder)
	}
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
		Key: in.key, Kind: in.Kind, AdoptsKindless: true,
		TTL: cmp.Or(p.clientTTL(r.Header), in.TTL), ReferenceTTL: in.ReferenceTTL, Timeout: in.Timeout, Wait: in.Wait,
		IgnoreMismatch: p.IgnoreMismatch, MarksNoReturn: in.MarksNoReturn,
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

// notes calls Options.Notes, with the body in memory unless it is too large for that.
func (in *incoming) notes() (map[string]string, *problem) {
	if in.Notes == nil {
		return nil, nil
	}
	var body []byte
	if in.sent.Len() <= onceward.MaxParsedBytes {
		release, refused := in.claimForParsing(in.sent.Len())
		if refused != nil {
			return nil, refused
		}
		defer release()
		var err error
		if body, err = in.sent.Bytes(); err != nil {
			return nil, in.bufferFailed(err)
		}
	}
	notes := in.Notes(withBody(in.original, in.sent), body)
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
