package onceward

import (
	"encoding/hex"
	"fmt"

	"github.com/onceward/onceward/internal/canon"
	"github.com/onceward/onceward/internal/value"
)

// A Fingerprint is a SHA-256 digest of what a request asks for. It tells a retry
// from another request under the same key, without the request being stored.
//
// The rules that make it are part of the file format. A stored fingerprint is
// compared by the rules under which it was made, so an upgrade does not turn a
// retry into a mismatch.
//
// The zero Fingerprint is refused; see [NoFingerprint].
type Fingerprint struct {
	digest
	// former is what the rules of format 1 give for the same input. It is zero if
	// that is the digest itself, and it is never stored.
	former digest
	// format1 says that the digest itself was made by the rules of format 1.
	format1 bool
}

// A digest is the result of one format's rules.
type digest struct {
	sum   canon.Digest
	tags  string // partTagSize bytes for each Part
	names string // each Part's name as a canon field; never stored
}

func (d digest) isZero() bool { return d.sum == canon.Digest{} }

// fingerprintOf returns a fingerprint that is the same in both formats.
func fingerprintOf(sum canon.Digest) Fingerprint { return Fingerprint{digest: digest{sum: sum}} }

func fingerprintOfSums(sums canon.Digests) Fingerprint {
	return fingerprintOf(sums.Current).WithFormer(fingerprintOf(sums.Former))
}

// NoFingerprint is for requests that the key alone identifies. It matches only itself.
var NoFingerprint = fingerprintOf(noFingerprintSum)

var noFingerprintSum = canon.Sum(canon.KindNone)

// String returns the digest in hexadecimal.
func (f Fingerprint) String() string { return hex.EncodeToString(f.sum[:]) }

// Equal reports whether f and g identify the same request. Unlike ==, it also
// holds between a fingerprint and its copy in a [Record], which lacks the names
// of the parts and may have been made by the rules of file format 1.
func (f Fingerprint) Equal(g Fingerprint) bool {
	return f.digestFor(g).sum == g.digestFor(f).sum
}

// FingerprintBytes returns a fingerprint in which every byte counts.
func FingerprintBytes(b []byte) Fingerprint {
	return fingerprintOf(canon.Sum(canon.KindBytes, b))
}

// JSONRules names what does not count in a JSON request. The zero value has no
// rules. It is safe for concurrent use.
type JSONRules struct{ root *canon.Rules }

// NewJSONRules builds rules from JSON Pointers (RFC 6901) such as "/meta/sent_at".
// The members in ignore do not count. A member in defaults that has the value
// given there, as a JSON text, counts as absent. The error matches [ErrInvalid].
func NewJSONRules(ignore []string, defaults map[string]string) (JSONRules, error) {
	root, err := canon.NewRules(ignore, defaults)
	if err != nil {
		return JSONRules{}, fmt.Errorf("%w: JSON rules: %w", ErrInvalid, err)
	}
	return JSONRules{root}, nil
}

// FingerprintJSON returns a fingerprint of a JSON value. Member order, white
// space and escapes do not count, and numbers compare as exact decimals. A body
// that does not parse without loss counts byte for byte.
func FingerprintJSON(body []byte, rules JSONRules) Fingerprint {
	sum, err := canon.JSON(body, rules.root)
	if err != nil {
		return FingerprintBytes(body)
	}
	return fingerprintOf(sum)
}

// FingerprintValue returns the fingerprint of v as JSON. If that would leave out
// part of v, such as an unexported field, the error names the part and matches
// [ErrInvalid]. An interface inside v may hold plain JSON values only.
//
// A field tagged `json:"-"` counts too, unless it is also tagged `onceward:"-"` or is
// a function, channel, context or lock.
func FingerprintValue[T any](v T, rules JSONRules) (Fingerprint, error) {
	sums, err := valueDigests(v, rules)
	if err != nil {
		return Fingerprint{}, fmt.Errorf("%w: fingerprint: %w", ErrInvalid, err)
	}
	return fingerprintOfSums(sums), nil
}

func valueDigests(v any, rules JSONRules) (sums canon.Digests, err error) {
	text, formerText, err := value.Describe(v)
	if err != nil {
		return sums, err
	}
	sums.Current, err = canon.JSON(text, rules.root)
	sums.Former = sums.Current
	if err == nil && formerText != nil {
		sums.Former, err = canon.JSON(formerText, rules.root)
	}
	return sums, err
}

// FingerprintForm returns a fingerprint of a URL query (without the "?") or a
// urlencoded form. Escapes and the order of names do not count. The order of one
// name's values does, and so does that of names which fill one list, such as
// "items[][sku]" and "items[][qty]". Input that does not parse without loss counts
// byte for byte.
func FingerprintForm(encoded string) Fingerprint {
	sums, ok := canon.Form(encoded)
	if !ok {
		return FingerprintBytes([]byte(encoded))
	}
	return fingerprintOfSums(sums)
}
