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

// maxSampledRecords bounds the look at a store that has no declaration.
const maxSampledRecords = 10_000

// Keying is every setting that leads from a request to its record.
type Keying struct {
	Source ScopeSource
	// Header is the canonical name of the header that Source reads, if it reads one.
	Header string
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
	if declared == "" && !k.Replace {
		if err := k.checkScopes(ctx, store); err != nil {
			return err
		}
	}
	// Records that have no kind are adopted by the first one that is given.
	kindless := k
	kindless.Kind = ""
	if declared == kindless.String() {
		declaration.Replace = true
	}
	return store.DeclareKeying(ctx, declaration)
}

// String is the description that is stored. In a store of the proxy's own the kind is
// part of it, since retries under another kind would be refused as other requests.
func (k Keying) String() string {
	words := []string{string(k.Source)}
	if k.Header != "" {
		words = append(words, k.Header)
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
		case rec.Kind != "" && rec.Kind != k.Kind:
		case sourceOf(rec.Scope) == k.Source:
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

var credentialDigest = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)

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
