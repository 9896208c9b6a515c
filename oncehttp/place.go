package oncehttp

// Scopes and keys stay readable in an encrypted store. One that is a digest of a request or of a
// credential would let somebody who has the file test guesses, so it is stored as a keyed digest.
// A record from before the encryption, or from another store, is still found where it was put.

import (
	"context"
	"errors"
	"slices"

	"github.com/onceward/onceward"
)

// keyedPrefix begins a caller's name that has been replaced by its keyed digest.
const keyedPrefix = "keyed:"

// A place is where a record is kept.
type place struct{ scope, key string }

// places are all those where a request's record may be.
type places struct {
	// current is where a new record goes.
	current place
	earlier []place
	// digestKeys counts the store's digest keys at the time. It is zero if they do not matter.
	digestKeys int
}

// placesOf takes a derived key as the request's plain digest.
func (g *guard) placesOf(ctx context.Context, s scopes, key string, derived bool) (places, error) {
	p := places{current: place{s.current, key}}
	keys := []onceward.DigestKey{{}}
	if g.encrypted && (derived || g.SecretScope || g.SecretFormerScope) {
		var err error
		if keys, err = g.store.DigestKeys(ctx); err != nil {
			return p, err
		}
		p.digestKeys = len(keys)
	}
	under := func(k onceward.DigestKey, caller, scope string, secret bool) place {
		at := place{scope, key}
		if secret && scope != "" && k.Keyed() {
			at.scope, _ = g.joinScope(keyedPrefix+k.Digest(caller), s.parts) // a name of this form is never refused
		}
		if derived {
			at.key = k.Digest(key)
		}
		return at
	}
	add := func(at place) {
		if at.scope != "" && at != p.current && !slices.Contains(p.earlier, at) {
			p.earlier = append(p.earlier, at)
		}
	}
	p.current = under(keys[0], s.caller, s.current, g.SecretScope)
	for _, k := range keys {
		add(under(k, s.formerCaller, s.former, g.SecretFormerScope))
	}
	for _, k := range keys[1:] {
		add(under(k, s.caller, s.current, g.SecretScope))
	}
	return p, nil
}

// findEarlier returns the record in an earlier place that a request must be answered from, or
// nil. found is one that the caller has come across, or nil. A retryable record gives way to
// any in a later place, where its work may since have run, as under a refreshed token.
func (g *guard) findEarlier(ctx context.Context, p places, found *onceward.Record) (*onceward.Record, error) {
	for _, at := range p.earlier {
		if found != nil && found.State != onceward.StateRetryable {
			break
		}
		rec, err := g.find(ctx, at.scope, at.key)
		if err != nil {
			return nil, err
		}
		if rec != nil {
			found = rec
		}
	}
	if found == nil || found.State != onceward.StateRetryable {
		return found, nil
	}
	if current, err := g.find(ctx, p.current.scope, p.current.key); current != nil || err != nil {
		return nil, err
	}
	return found, nil
}

// errPlacesChanged means that another replica has begun the encryption, or a copy has brought
// records in. A duplicate may be running in a place that this request has not looked in.
var errPlacesChanged = errors.New("the store's digest keys have changed")

// placesChanged is returned in place of a refusal, and is never sent.
var placesChanged = &problem{code: CodeStoreUnavailable}

// confirmDigestKeys fails unless the store still has so many. It comes after a reservation.
// If it succeeds, whoever uses a later key will find that reservation among the earlier places.
func (g *guard) confirmDigestKeys(ctx context.Context, count int) error {
	if count == 0 {
		return nil
	}
	keys, err := g.store.DigestKeys(ctx)
	if err == nil && len(keys) != count {
		return errPlacesChanged
	}
	return err
}

// inPlaces calls run with the request's places, and again if they have changed meanwhile.
// That ends, since a store's digest keys only grow, and seldom.
func (c *call) inPlaces(s scopes, req onceward.Request, run func(places) *problem) *problem {
	for {
		p, err := c.placesOf(c.r.Context(), s, req.Key, req.DerivedKey)
		if err != nil {
			return c.lookUpFailed(err)
		}
		c.digestKeys = p.digestKeys
		if refused := run(p); refused != placesChanged {
			return refused
		}
	}
}
