package oncehttp

// This file finds a request's record where earlier rules put it: under
// Options.FormerScope, under a digest that is not keyed, or under the scope and key
// of file format 1. Without it a retry across such a change would run again.

import (
	"context"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/adapter"
)

// format1Key returns the key that format 1 read from a header's value, repeats and
// all, or "" if it read none.
func format1Key(field string) string {
	key, _ := unquoteKey(field)
	if len(key) > onceward.MaxKeyBytes {
		return ""
	}
	return key
}

func storedInFormat1(rec *onceward.Record) bool {
	return rec != nil && rec.Fingerprint == rec.Fingerprint.Former()
}

// noEarlierRecord is returned in place of a refusal, and is never sent.
var noEarlierRecord = &problem{code: CodeStoreUnavailable}

// runOnEarlierRecord answers req from the record that earlier rules gave it. It returns
// noEarlierRecord if there is none, or if it ends before it is reserved. New work must not
// start in that place, because a duplicate may have found it empty and gone to the current one.
func (in *incoming) runOnEarlierRecord(p places, req onceward.Request) *problem {
	placeholder, adopted := adapter.IsPlaceholderKey(in.key), req
	format1, err := in.adoptFormat1Record(&adopted, placeholder)
	rec := format1
	if err == nil && !placeholder {
		rec, err = in.findEarlier(in.original.Context(), p, format1)
	}
	if err != nil {
		return in.lookUpFailed(err)
	}
	if rec == nil {
		return noEarlierRecord
	}
	if rec == format1 {
		req = adopted
	}
	req.Scope, req.Key, in.earlier = rec.Scope, rec.Key, rec.OperationID
	defer func() { in.earlier = "" }()
	return in.runBound(req)
}

// adoptFormat1Record returns the record that format 1 stored for req under another scope or
// key, or nil. It gives req the fingerprint to use there.
func (in *incoming) adoptFormat1Record(req *onceward.Request, placeholder bool) (*onceward.Record, error) {
	key, repeated := in.key, false
	switch {
	case in.keyHeader != "" && !in.inUsualHeader:
		key = format1Key(in.original.Header.Get(in.keyHeader))
		repeated = key != in.key
	case in.Profile.DeriveKey && !placeholder:
		// Format 1 derived a key where it overlooked a usual header or a form's field.
		key = req.Fingerprint.Former().String()
	}
	for _, scope := range []string{in.scopes.format1, in.scopes.formerFormat1} {
		sameScope := scope == in.scopes.current || scope == in.scopes.former
		if scope == "" || sameScope && key == req.Key && !placeholder {
			continue
		}
		rec, err := in.find(in.original.Context(), scope, key)
		if err != nil {
			return nil, err
		}
		if rec == nil {
			continue
		}
		// Nothing is stored under a repeated key any more, so that record is this key's.
		if repeated && sameScope && !placeholder {
			return rec, nil
		}
		// Other requests still use this scope and key, so the record must be this very
		// request's. A new attempt stores a fingerprint that says whose it is.
		adopted := onceward.FingerprintParts(
			onceward.Part{Name: "request", Fingerprint: req.Fingerprint},
			onceward.Part{Name: "key", Fingerprint: onceward.FingerprintBytes([]byte(onceward.JoinScope(in.scopes.parts...) + " " + req.Key))},
		).WithFormer(req.Fingerprint)
		if adopted.Equal(rec.Fingerprint) {
			req.Fingerprint = adopted
			return rec, nil
		}
	}
	return nil, nil
}

// wasParsedWhole reports whether format 1 may have a record of this request with a
// digest of its parsed body, though that is too large to be parsed today. It can only
// if MaxRequestBytes was raised.
func (in *incoming) wasParsedWhole() (bool, *problem) {
	if in.MaxRequestBytes == 0 || in.sent.Len() <= onceward.MaxParsedBytes {
		return false, nil
	}
	mediaType := mediaTypeOf(in.original.Header.Get("Content-Type"))
	if !isJSONType(mediaType) && mediaType != formMediaType {
		return false, nil
	}
	if in.Profile.DeriveKey && (in.key == "" || in.inUsualHeader) {
		return true, nil // the record cannot be found without that digest
	}
	key := in.key
	if in.keyHeader != "" {
		key = format1Key(in.original.Header.Get(in.keyHeader))
	}
	for _, scope := range []string{in.scopes.format1, in.scopes.formerFormat1} {
		rec, err := in.find(in.original.Context(), scope, key)
		if err != nil {
			return false, in.lookUpFailed(err)
		}
		if storedInFormat1(rec) {
			return true, nil
		}
	}
	return false, nil
}

// findForStatus returns the record of a key, or nil. With no request to compare, it
// takes a record from a wider scope only if format 1 stored it.
func (g *guard) findForStatus(ctx context.Context, s scopes, key, oldKey string) (*onceward.Record, error) {
	p, err := g.placesOf(ctx, s, key, false)
	if err != nil {
		return nil, err
	}
	type candidate struct {
		place
		format1Only bool
	}
	candidates := []candidate{{place: place{s.current, oldKey}}, {place: place{s.former, oldKey}}, {place: p.current}}
	if oldKey == key {
		candidates = candidates[2:]
	}
	for _, at := range p.earlier {
		candidates = append(candidates, candidate{place: at})
	}
	for _, at := range append(candidates, candidate{place{s.format1, oldKey}, true}, candidate{place{s.formerFormat1, oldKey}, true}) {
		rec, err := g.find(ctx, at.scope, at.key)
		if err != nil {
			return nil, err
		}
		if rec != nil && (!at.format1Only || storedInFormat1(rec)) {
			return rec, nil
		}
	}
	return nil, nil
}

func (c *call) lookUpFailed(err error) *problem {
	if c.r.Context().Err() == nil {
		c.logError("onceward: a request was refused because the store could not be read", err)
	}
	return &problem{code: CodeStoreUnavailable}
}
