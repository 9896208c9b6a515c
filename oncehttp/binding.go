package oncehttp

// This file is Options.BindRandomKeys. A binding says which scope has the record
// of one request under one random key. The request's own record stays in its
// caller's scope, so lists, purges and the status handler need not know of bindings.
//
// A binding is two records in bindingScope, each with a note that names the holder:
//
//   - The lock is reserved after the request's own record and before its handler
//     runs. Of two scopes that arrive at once, one gets it. If the process dies or
//     the outcome is unknown, the lock is left retryable and never expires, as the
//     request's record does not.
//   - The receipt replaces the lock when the outcome is known, and expires with it.
//
// A binding counts only while its holder has a record of the key. One that was
// discarded, as after a 401, or purged leaves the key to the next scope.

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/redact"
)

const (
	bindingScope = "onceward:random-keys"
	bindingKind  = "onceward:random-key"
	holderNote   = "scope"
	// bindingWait is how long a request waits for a lock whose holder has finished.
	bindingWait = 5 * time.Second
)

var errBoundElsewhere = errors.New("the same request and key came with another credential")

type binding struct {
	*guard
	// scope and key name the request's own record.
	scope, key string
	digest     string
	lock       *onceward.Claim // nil until it is held
}

// runBound is run, with a handler that starts only if no other scope holds the request.
// A replay does not reach that handler, and so writes nothing.
func (in *incoming) runBound(req onceward.Request) *problem {
	if outer := exchangeFrom(in.r.Context()); outer != nil && outer.store == in.store && outer.scope == req.Scope && outer.key == req.Key {
		return in.run(req) // guarded twice, and the binding is the outer guard's
	}
	identity := onceward.JoinScope(append([]string{req.Key, req.Fingerprint.String()}, in.scopes.parts...)...)
	b := &binding{guard: in.guard, scope: req.Scope, key: req.Key, digest: onceward.FingerprintBytes([]byte(identity)).String()}
	defer b.settle(context.WithoutCancel(in.r.Context()))

	next := in.next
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
	b.Logger.Error("onceward: a request was refused because its key could not be bound to its scope", "scope", b.scope, "key", b.key, "error", redact.URLs(err.Error()))
	return &problem{code: CodeStoreUnavailable}
}

func (b *binding) request(key string, ttl time.Duration) onceward.Request {
	return onceward.Request{
		Scope: bindingScope, Key: key, Kind: bindingKind, Fingerprint: onceward.NoFingerprint,
		TTL: ttl, Timeout: b.Timeout, MarksNoReturn: true, Notes: map[string]string{holderNote: b.scope},
	}
}

// acquire takes the lock and makes b.scope the holder, or says why not.
func (b *binding) acquire(ctx context.Context) error {
	req := b.request(b.digest+"/lock", onceward.Forever)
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
	if err := b.takeOver(ctx, lock); err != nil {
		// Discard keeps a lock that an earlier holder left, with its note.
		return errors.Join(err, lock.Discard(ctx))
	}
	b.lock = lock
	return nil
}

func (b *binding) takeOver(ctx context.Context, lock *onceward.Claim) error {
	receipt, err := b.find(ctx, bindingScope, b.digest)
	if err != nil {
		return err
	}
	if receipt != nil {
		if err := b.checkHolder(ctx, receipt.Notes); err != nil {
			return err
		}
	}
	// The note is an earlier holder's if one left the lock behind.
	notes := lock.Notes()
	if notes[holderNote] == b.scope {
		return nil
	}
	if err := b.checkHolder(ctx, notes); err != nil {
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
	req := b.request(b.digest, rec.ExpiresAt.Sub(rec.UpdatedAt))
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

var (
	uuid = regexp.MustCompile(`(?i)[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}`)
	// nameBasedUUID matches versions 3 and 5, which two callers get from the same name.
	nameBasedUUID = regexp.MustCompile(`(?i)^.{14}[35].{4}[89ab]`)
	// keyToken matches a stretch of a key that is long enough to be unguessable.
	keyToken = regexp.MustCompile(`[A-Za-z0-9]{16,}`)
	// encodedBytes matches a token that is 128 bits or more in hexadecimal, or in
	// Base32 as crypto/rand.Text writes it.
	encodedBytes = regexp.MustCompile(`^((?i:[0-9a-f]{32,})|[A-Z2-7]{26})$`)
)

// isRandom reports whether two callers could not have chosen key each by themselves.
func isRandom(key string) bool {
	if id := uuid.FindString(key); id != "" {
		return !nameBasedUUID.MatchString(id)
	}
	for _, token := range keyToken.FindAllString(key, -1) {
		if encodedBytes.MatchString(token) || changesClassOften(token) || lacksVowels(token) {
			return true
		}
	}
	// Base64 and Nano IDs have punctuation among their random characters.
	return len(key) >= 20 && key != strings.ToLower(key) && key != strings.ToUpper(key) && changesClassOften(key)
}

// changesClassOften reports whether text moves between digits, small letters and
// capitals at one character in five, which words and dates do not. The step from a
// capital to a small letter does not count.
func changesClassOften(text string) bool {
	const digit, small, capital = 1, 2, 3
	changes, previous := 0, 0
	for _, c := range text {
		class := 0
		switch {
		case '0' <= c && c <= '9':
			class = digit
		case 'a' <= c && c <= 'z':
			class = small
		case 'A' <= c && c <= 'Z':
			class = capital
		}
		if class != 0 && previous != 0 && class != previous && (previous != capital || class != small) {
			changes++
		}
		previous = class
	}
	return changes >= 4 && 5*changes >= len(text)
}

// lacksVowels reports whether a long token has too few vowels to be words. Base32
// has so few digits that it may not change class often.
func lacksVowels(token string) bool {
	letters, vowels := 0, 0
	for _, c := range strings.ToLower(token) {
		if 'a' <= c && c <= 'z' {
			letters++
		}
		if strings.ContainsRune("aeiou", c) {
			vowels++
		}
	}
	return letters >= 16 && 10*vowels < 3*letters
}
