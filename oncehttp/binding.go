package oncehttp

// This file is Options.BindRandomKeys. A binding says which scope has the record
// of one request under one random key. The request's own record stays in its
// caller's scope, so lists, purges and the status handler need not know of bindings.
//
// A binding is two records, each with a note that names the holder:
//
//   - The lock is reserved after the request's own record and before its handler
//     runs. Of two scopes that arrive at once, one gets it. If the process dies or
//     the outcome is unknown, the lock is left retryable and does not expire, as the
//     request's record does not. A sweep removes it once that record is gone.
//   - The receipt replaces the lock when the outcome is known, and expires with it.
//
// A binding counts only while its holder has a record of the key. One that was
// discarded, as after a 401, or purged leaves the key to the next scope.

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/onceward/onceward"
)

const (
	bindingScope = "onceward:random-keys"
	// lockScope is apart from the receipts, so that a sweep has few records to list.
	lockScope     = bindingScope + "/locks"
	bindingKind   = "onceward:random-key"
	holderNote    = "scope"
	keyNote       = "key"
	sweepInterval = time.Hour
	// bindingWait is how long a request waits for a lock whose holder has finished.
	bindingWait = 5 * time.Second
)

var errBoundElsewhere = errors.New("the same request and key came with another credential")

type binding struct {
	*guard
	// scope and key name the request's own record.
	scope, key string
	// identity is the plain digest of the request and its key, and digest is that as it is stored.
	identity, digest string
	lock             *onceward.Claim // nil until it is held
}

// runBound is run, with a handler that starts only if no other scope holds the request.
// A replay does not reach that handler, and so writes nothing.
func (in *incoming) runBound(req onceward.Request) *problem {
	if !in.BindRandomKeys || !isRandom(in.key) || in.guardedTwice(req) {
		return in.run(req)
	}
	identity := onceward.JoinScope(append([]string{req.Key, req.Fingerprint.String()}, in.scopes.parts...)...)
	b := &binding{guard: in.guard, scope: req.Scope, key: req.Key, identity: onceward.FingerprintBytes([]byte(identity)).String()}
	defer b.settle(context.WithoutCancel(in.r.Context()))

	next := in.next
	defer func() { in.next = next }()
	in.next = http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		err := b.acquire(r.Context())
		if err == nil {
			next.ServeHTTP(w, r)
			return
		}
		SetOutcome(r.Context(), Discard)
		in.Profile.refuse(w, b.refusal(err))
	})
	return in.run(req)
}

func (b *binding) refusal(err error) *problem {
	switch {
	case errors.Is(err, errBoundElsewhere):
		return &problem{code: CodeRequestMismatch, detail: "This request was already sent under this key with another credential, and may have taken effect. " +
			"It was not run again. Retry with that credential, or look the effect up. A new key could repeat the effect."}
	case errors.Is(err, onceward.ErrInProgress):
		return &problem{code: CodeInProgress}
	}
	b.logError("onceward: a request was refused because its key could not be bound to its scope", err, "scope", b.scope, "key", b.key)
	return &problem{code: CodeStoreUnavailable}
}

func (b *binding) request(ttl time.Duration) onceward.Request {
	return onceward.Request{
		Scope: bindingScope, Key: b.digest, Kind: bindingKind, Fingerprint: onceward.NoFingerprint,
		TTL: ttl, Timeout: b.Timeout, MarksNoReturn: true, Notes: map[string]string{holderNote: b.scope},
	}
}

// acquire takes the lock and makes b.scope the holder, or says why not.
func (b *binding) acquire(ctx context.Context) error {
	b.sweepLocksWhenDue()
	for {
		keys, err := b.store.DigestKeys(ctx)
		if err != nil {
			return err
		}
		if err := b.acquireUnder(ctx, keys); !errors.Is(err, errPlacesChanged) {
			return err
		}
	}
}

// acquireUnder is acquire for the digest keys that the store has.
func (b *binding) acquireUnder(ctx context.Context, keys []onceward.DigestKey) error {
	b.digest = keys[0].Digest(b.identity)
	req := b.request(onceward.Forever)
	req.Scope, req.Notes[keyNote] = lockScope, b.key
	lock, held, err := b.store.Reserve(ctx, req)
	if errors.Is(err, onceward.ErrInProgress) && held != nil {
		if err := b.checkHolder(ctx, held.Notes); err != nil {
			return err
		}
		req.Wait = bindingWait
		lock, _, err = b.store.Reserve(ctx, req)
	}
	if err != nil {
		return err
	}
	if lock == nil {
		return errors.New("the lock of its binding was resolved as completed; purge it")
	}
	if err := b.takeOver(ctx, lock, keys); err != nil {
		// Discard keeps a lock that an earlier holder left, with its note.
		return errors.Join(err, lock.Discard(ctx))
	}
	b.lock = lock
	return nil
}

func (b *binding) takeOver(ctx context.Context, lock *onceward.Claim, keys []onceward.DigestKey) error {
	if err := b.confirmDigestKeys(ctx, len(keys)); err != nil {
		return err
	}
	others := []place{{bindingScope, b.digest}}
	for _, earlier := range keys[1:] {
		// A lock is looked for first, because its receipt is written before it goes.
		digest := earlier.Digest(b.identity)
		others = append(others, place{lockScope, digest}, place{bindingScope, digest})
	}
	for _, at := range others {
		other, err := b.find(ctx, at.scope, at.key)
		if other != nil {
			err = b.checkHolder(ctx, other.Notes)
		}
		if err != nil {
			return err
		}
	}
	// The note is an earlier holder's if one left the lock behind.
	notes := lock.Notes()
	if err := b.checkHolder(ctx, notes); err != nil || notes[holderNote] == b.scope {
		return err
	}
	return lock.Note(ctx, holderNote, b.scope)
}

// checkHolder fails if the notes name another scope that has a record of the key.
func (b *binding) checkHolder(ctx context.Context, notes map[string]string) error {
	if notes[holderNote] == b.scope {
		return nil
	}
	rec, err := b.find(ctx, notes[holderNote], b.key)
	if rec != nil {
		return errBoundElsewhere
	}
	return err
}

// settle gives up the lock once the request's record is settled. The lock is kept
// unless it is sure not to be needed. The store logs a failure to write it.
func (b *binding) settle(ctx context.Context) {
	if b.lock == nil {
		return
	}
	rec, err := b.find(ctx, b.scope, b.key)
	if err == nil && (rec == nil || b.writeReceipt(ctx, rec)) {
		_ = b.lock.Discard(ctx)
		return
	}
	_ = b.lock.Release(ctx, errors.New("kept, because the record of its request may never expire"))
}

// writeReceipt reports whether it stored a receipt that lasts as long as rec.
func (b *binding) writeReceipt(ctx context.Context, rec *onceward.Record) bool {
	if rec.ExpiresAt.IsZero() || rec.State == onceward.StateUnknown {
		return false
	}
	req := b.request(rec.ExpiresAt.Sub(rec.UpdatedAt))
	claim, earlier, err := b.store.Reserve(ctx, req)
	if earlier != nil {
		if _, err := b.store.Purge(ctx, onceward.Filter{Scope: req.Scope, Key: req.Key}); err != nil {
			return false
		}
		claim, _, err = b.store.Reserve(ctx, req)
	}
	if err != nil || claim == nil {
		return false
	}
	// A later attempt would keep the note and the retention of one that was interrupted.
	return claim.Complete(ctx, onceward.Response{}) == nil && claim.Attempt() == 1
}

// sweepLocksWhenDue starts a sweep in the background, unless one has started lately.
func (g *guard) sweepLocksWhenDue() {
	due, now := g.nextSweep.Load(), time.Now()
	if now.Unix() >= due && g.nextSweep.CompareAndSwap(due, now.Add(sweepInterval).Unix()) {
		go g.sweepLocks(context.Background())
	}
}

// sweepLocks purges the locks whose holder has no record of the key any more. It ends when
// the store closes, and leaves whatever fails to the next sweep.
func (g *guard) sweepLocks(ctx context.Context) {
	for lock, err := range g.store.List(ctx, onceward.Filter{Scope: lockScope, State: onceward.StateRetryable}) {
		if err != nil {
			return
		}
		rec, err := g.find(ctx, lock.Notes[holderNote], lock.Notes[keyNote])
		if rec == nil && err == nil {
			// Until spares a lock that somebody has taken since it was listed.
			_, _ = g.store.Purge(ctx, onceward.Filter{Scope: lockScope, Key: lock.Key, Until: lock.UpdatedAt.Add(time.Nanosecond)})
		}
	}
}
