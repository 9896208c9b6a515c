package onceward

import (
	"encoding/hex"
	"fmt"
	"mime"
	"strings"

	"github.com/onceward/onceward/internal/canon"
	"github.com/onceward/onceward/internal/value"
)

// A Fingerprint is a SHA-256 digest of what a request asks for. It tells a retry
// from another request under the same key, without the request being stored.
// The algorithm is part of the file format and does not change between releases.
//
// The zero Fingerprint is refused; see [NoFingerprint].
type Fingerprint struct {
	sum   canon.Digest
	tags  string // partTagSize bytes for each Part
	names string // each Part's name as a canon field; never stored
}

// NoFingerprint is for requests that the key alone identifies. It matches only itself.
var NoFingerprint = Fingerprint{sum: noFingerprintSum}

var noFingerprintSum = canon.Sum(canon.KindNone)

// String returns the digest in hexadecimal.
func (f Fingerprint) String() string { return hex.EncodeToString(f.sum[:]) }

// Equal reports whether f and g identify the same request. Unlike ==, it also
// holds between a result of [FingerprintParts] and its copy in a [Record], which
// lacks the names of the parts.
func (f Fingerprint) Equal(g Fingerprint) bool { return f.sum == g.sum }

func (f Fingerprint) isZero() bool { return f.sum == canon.Digest{} }

// FingerprintBytes returns a fingerprint in which every byte counts.
func FingerprintBytes(b []byte) Fingerprint {
	return Fingerprint{sum: canon.Sum(canon.KindBytes, b)}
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
	return Fingerprint{sum: sum}
}

// FingerprintValue returns the fingerprint of v as JSON. If that would leave out
// part of v, such as an unexported field, the error names the part and matches
// [ErrInvalid]. An interface inside v may hold plain JSON values only.
func FingerprintValue[T any](v T, rules JSONRules) (Fingerprint, error) {
	var sum canon.Digest
	text, err := value.Describe(v)
	if err == nil {
		sum, err = canon.JSON(text, rules.root)
	}
	if err != nil {
		return Fingerprint{}, fmt.Errorf("%w: fingerprint: %w", ErrInvalid, err)
	}
	return Fingerprint{sum: sum}, nil
}

// FingerprintForm returns a fingerprint of a URL query (without the "?") or a
// urlencoded form. Escapes and the order of names do not count; the order of one
// name's values does. Input that does not parse without loss counts byte for byte.
func FingerprintForm(encoded string) Fingerprint {
	sum, ok := canon.Form(encoded)
	if !ok {
		return FingerprintBytes([]byte(encoded))
	}
	return Fingerprint{sum: sum}
}

// FingerprintBody returns a fingerprint of a body as JSON (application/json and
// any +json type), a form, multipart or bytes, according to its Content-Type. In
// a multipart body each part's headers and content count, and the boundary does
// not. The content type only selects the method: make it a [Part] for it to count.
func FingerprintBody(contentType string, body []byte, rules JSONRules) Fingerprint {
	mediaType, _, _ := strings.Cut(contentType, ";")
	switch mediaType = strings.ToLower(strings.TrimSpace(mediaType)); {
	case mediaType == "application/json", strings.HasSuffix(mediaType, "+json"):
		return FingerprintJSON(body, rules)
	case mediaType == "application/x-www-form-urlencoded":
		return FingerprintForm(string(body))
	case strings.HasPrefix(mediaType, "multipart/"):
		if _, params, err := mime.ParseMediaType(contentType); err == nil {
			return Fingerprint{sum: canon.Multipart(body, params["boundary"], mediaType == "multipart/form-data")}
		}
	}
	return FingerprintBytes(body)
}
