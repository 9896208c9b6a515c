package proxy

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/onceward/onceward"
)

// A ScopeSource is where a proxy gets its scopes from, named by the flag that chooses it.
type ScopeSource string

// The sources of scopes.
const (
	FromAuthURL    ScopeSource = "--auth-url"
	FromHeader     ScopeSource = "--scope-header"
	FromCredential ScopeSource = "--scope-credential"
	FromNothing    ScopeSource = "--shared-scope"
)

const formerFlag = "--former-scope-credential"

// maxSampledRecords bounds the look at a store that has no declaration.
const maxSampledRecords = 10_000

// Keying is every setting that leads from a request to its record.
type Keying struct {
	Source ScopeSource
	// Header is the canonical name of the header that Source reads, if it reads one.
	Header string
	// FormerCredential is the header that FromCredential read before Source took its
	// place, for as long as the records of that time are looked for too.
	FormerCredential string
	// Flags are the other settings, as they would be typed. They are stored, so the same
	// settings must always be spelled the same.
	Flags string

	Kind string
	// SharedStore means that other services may keep their records in the store.
	SharedStore bool
	// Replace accepts that retries of live records run again.
	Replace bool
}

// Declare records k in store. It fails with [onceward.ErrKeyingChanged] if live records
// were stored in another way.
func (k Keying) Declare(ctx context.Context, store *onceward.Store) error {
	declaration := onceward.Keying{Description: k.String(), Replace: k.Replace}
	if k.SharedStore {
		declaration.Kind = k.Kind
	}
	declared, err := store.DeclaredKeying(ctx, declaration.Kind)
	if err == nil && declared == "" {
		declared, err = store.DeclaredKeying(ctx, "")
	}
	if err != nil {
		return err
	}
	if !k.Replace {
		if declaration.Replace, err = k.findsRecordsOf(ctx, store, declared); err != nil {
			return err
		}
	}
	return store.DeclareKeying(ctx, declaration)
}

// findsRecordsOf reports whether k finds every live record that was stored under another
// description. For a store with none, it returns the refusal itself.
func (k Keying) findsRecordsOf(ctx context.Context, store *onceward.Store, declared string) (bool, error) {
	if declared == "" {
		return false, k.checkScopes(ctx, store)
	}
	kindless := k // records that have no kind are adopted by the first one that is given
	kindless.Kind = ""
	for _, same := range []Keying{k, kindless} {
		if declared == same.String() {
			return true, nil
		}
		before := same
		before.Source, before.Header, before.FormerCredential = FromCredential, k.FormerCredential, ""
		if k.FormerCredential != "" && declared == before.String() {
			return true, nil
		}
		_, rest, moving := strings.Cut(declared, formerFlag+" ")
		same.FormerCredential, _, _ = strings.Cut(rest, " ")
		if moving && declared == same.String() {
			live, err := k.hasCredentialRecord(ctx, store)
			return !live, err
		}
	}
	return false, nil
}

// hasCredentialRecord reports whether a record from before a move is still live. It takes
// a damaged record for one.
func (k Keying) hasCredentialRecord(ctx context.Context, store *onceward.Store) (bool, error) {
	for rec, err := range store.List(ctx, onceward.Filter{}) {
		switch {
		case errors.Is(err, onceward.ErrDamaged):
			return true, nil
		case err != nil:
			return false, err
		case k.mayOwn(rec) && sourceOf(rec.Scope) == FromCredential:
			return true, nil
		}
	}
	return false, nil
}

func (k Keying) mayOwn(rec *onceward.Record) bool { return rec.Kind == "" || rec.Kind == k.Kind }

// String is the description that is stored. In a store of the proxy's own the kind is
// part of it, since retries under another kind would be refused as other requests.
func (k Keying) String() string {
	words := []string{string(k.Source)}
	if k.Header != "" {
		words = append(words, k.Header)
	}
	if k.FormerCredential != "" {
		words = append(words, formerFlag, k.FormerCredential)
	}
	words = append(words, k.Flags)
	if k.Kind != "" && !k.SharedStore {
		words = append(words, "--kind", k.Kind)
	}
	return strings.Join(words, " ")
}

// checkScopes judges a store from before declarations by its live records. It refuses
// if there are some, and k's source could have made none of their scopes.
func (k Keying) checkScopes(ctx context.Context, store *onceward.Store) error {
	var other ScopeSource
	sampled := 0
	for rec, err := range store.List(ctx, onceward.Filter{}) {
		sampled++
		if sampled > maxSampledRecords {
			break
		}
		switch {
		case errors.Is(err, onceward.ErrDamaged):
		case err != nil:
			return err
		case !k.mayOwn(rec):
		case sourceOf(rec.Scope) == k.Source, sourceOf(rec.Scope) == FromCredential && k.FormerCredential != "":
			return nil
		default:
			other = sourceOf(rec.Scope)
		}
	}
	if other == "" {
		return nil
	}
	return fmt.Errorf("%w: their scopes show that they were stored by %s, and their retries would run again under %s",
		onceward.ErrKeyingChanged, other, k.Source)
}

var credentialDigest = regexp.MustCompile(`^(sha256|keyed):[0-9a-f]{64}$`)

// sourceOf tells which source made a scope in a store with no declaration. That is never
// FromAuthURL, which no proxy has used without one.
func sourceOf(scope string) ScopeSource {
	caller, _, _ := strings.Cut(scope, "/") // a profile may add parts
	switch {
	case caller == "shared":
		return FromNothing
	case credentialDigest.MatchString(caller):
		return FromCredential
	default:
		return FromHeader
	}
}
