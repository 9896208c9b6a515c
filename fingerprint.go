package onceward

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"mime"
	"strings"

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
//
// A rule for a new member keeps the fingerprints of earlier requests. A rule for a member that
// clients already send changes theirs, so retries across that deployment mismatch. Neither null nor
// {} counts as absent; to let a whole object be left out, give it the default {} too. A pointer
// passes through an array by index, and there are no wildcards.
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
//
// Array order counts, and strings are not Unicode-normalized. The bodies that count byte for byte,
// and to which no rules apply, are those with duplicate members, invalid UTF-8, a lone surrogate, a
// byte order mark or trailing data. Parsing takes up to four times the body's size in memory.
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
//
// [Do] stores its value in the same encoding. Both refuse channels, functions, complex numbers,
// big.Float, two fields with one JSON name, an embedded marshaler such as time.Time beside further
// fields, the tag options inline, embed, unknown and format, and the option string on anything but
// a number. Do also refuses interfaces, and a marshaler that has no unmarshaler. A type's own
// marshaler is trusted. Some values of a good type are errors: invalid UTF-8, NaN, infinities, a
// cycle, and a pointer to a nil slice, map or pointer.
//
// Nil and empty slices and maps stay distinct, and integers are exact. A time.Time keeps its
// instant and its offset, so convert it to UTC if the offset should not count. When Do decodes a
// value it refuses unknown members, so that a renamed field never replays as zero.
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
//
// Order counts wherever Rack or PHP would build another value from it: in "a[]=x&a[0]=y",
// "a=1&a[b]=2" and "a.b=1&a_b=2", but not between "i[0][sku]" and "i[1][sku]". The fields of
// multipart/form-data follow the same rule, and in other multipart types order always counts.
func FingerprintForm(encoded string) Fingerprint {
	sums, ok := canon.Form(encoded)
	if !ok {
		return FingerprintBytes([]byte(encoded))
	}
	return fingerprintOfSums(sums)
}

// MaxParsedBytes is how much of a body [FingerprintReader] takes into memory.
const MaxParsedBytes = 10 << 20

// FingerprintBody returns a fingerprint of a body as JSON (application/json and
// any +json type), a form, multipart or bytes, according to its Content-Type. In
// a multipart body each part's headers and content count, and the boundary does
// not. The content type only selects the method: make it a [Part] for it to count.
func FingerprintBody(contentType string, body []byte, rules JSONRules) Fingerprint {
	return fingerprintSource(contentType, canon.InMemory(body), rules)
}

// FingerprintReader is [FingerprintBody] for the first size bytes of a body that is
// not in memory, such as a file. The result is the same, except that a body counts
// byte for byte if it is JSON or a form of more than [MaxParsedBytes], or multipart
// with more than that outside the contents of its parts.
func FingerprintReader(contentType string, body io.ReaderAt, size int64, rules JSONRules) (Fingerprint, error) {
	if size < 0 {
		return Fingerprint{}, fmt.Errorf("%w: fingerprint: the body's size is %d; give its real length", ErrInvalid, size)
	}
	source := canon.FromReader(body, size, MaxParsedBytes)
	f := fingerprintSource(contentType, source, rules)
	if err := source.Err(); err != nil {
		return Fingerprint{}, fmt.Errorf("onceward: reading a body for its fingerprint: %w", err)
	}
	return f, nil
}

func fingerprintSource(contentType string, body *canon.Source, rules JSONRules) Fingerprint {
	mediaType, _, _ := strings.Cut(contentType, ";")
	mediaType = strings.ToLower(strings.TrimSpace(mediaType))
	switch {
	case mediaType == "application/json", strings.HasSuffix(mediaType, "+json"):
		if text, ok := body.LoadAll(); ok {
			return FingerprintJSON(text, rules)
		}
	case mediaType == "application/x-www-form-urlencoded":
		if text, ok := body.LoadAll(); ok {
			return FingerprintForm(string(text))
		}
	case strings.HasPrefix(mediaType, "multipart/"):
		if _, params, err := mime.ParseMediaType(contentType); err == nil {
			return fingerprintOfSums(canon.Multipart(body, params["boundary"], mediaType == "multipart/form-data"))
		}
	}
	return fingerprintOf(body.SumBytes())
}

// A record keeps a short tag for each part, which is enough to say which part
// differs. Whether a request differs is decided by the whole sum alone.
const (
	partTagSize    = 2
	maxTaggedParts = 64
)

// A Part is one named piece of a request, such as its path or its body.
type Part struct {
	Name        string
	Fingerprint Fingerprint
}

// FingerprintParts combines parts, whose names and order count. A
// [MismatchError] names the first part that differs, if it is among the first 64.
// If a part has the zero Fingerprint, so has the result, and the store refuses it.
func FingerprintParts(parts ...Part) Fingerprint {
	rulesAgree := true
	for i := range parts {
		if parts[i].Fingerprint.isZero() {
			return Fingerprint{}
		}
		rulesAgree = rulesAgree && parts[i].Fingerprint.former.isZero()
	}
	f := Fingerprint{digest: combineParts(parts)}
	if !rulesAgree {
		formerParts := make([]Part, len(parts))
		for i, p := range parts {
			formerParts[i] = Part{p.Name, p.Fingerprint.Former()}
		}
		f.former = combineParts(formerParts)
	}
	return f
}

func combineParts(parts []Part) digest {
	all, tags, names := make([]byte, 0, 512), make([]byte, 0, 256), make([]byte, 0, 128)
	for i := range parts {
		p, start := &parts[i], len(all)
		all = append(canon.AppendField(all, p.Name), p.Fingerprint.sum[:]...)
		if i < maxTaggedParts {
			tag := canon.Sum(canon.KindTag, all[start:])
			tags, names = append(tags, tag[:partTagSize]...), canon.AppendField(names, p.Name)
		}
	}
	both := string(append(tags, names...))
	return digest{sum: canon.Sum(canon.KindParts, all), tags: both[:len(tags)], names: both[len(tags):]}
}

// mismatch reports whether f differs from stored, and the name of the first of
// f's parts that does, or "" if that cannot be told.
func (f Fingerprint) mismatch(stored Fingerprint) (part string, differs bool) {
	if f.Equal(stored) {
		return "", false
	}
	return f.digestFor(stored).firstDifferingPart(stored.tags), true
}

func (d digest) firstDifferingPart(storedTags string) string {
	if storedTags == "" {
		return ""
	}
	names := []byte(d.names)
	for i := 0; len(names) > 0; i += partTagSize {
		size, n := binary.Uvarint(names)
		name := names[n:][:size]
		if i >= len(storedTags) || d.tags[i:i+partTagSize] != storedTags[i:i+partTagSize] {
			return string(name)
		}
		names = names[n+len(name):]
	}
	return ""
}

// Former returns the fingerprint that the rules of file format 1 give for the same
// input. Its String is the one that releases with that format returned.
func (f Fingerprint) Former() Fingerprint {
	if f.former.isZero() {
		return Fingerprint{digest: f.digest, format1: true}
	}
	return Fingerprint{digest: f.former, format1: true}
}

// WithFormer returns f for a caller that combined other parts when it stored records
// in file format 1. Such a record is compared with former, and any other with f.
// If either is the zero Fingerprint, so is the result, and the store refuses it.
func (f Fingerprint) WithFormer(former Fingerprint) Fingerprint {
	if f.isZero() || former.isZero() {
		return Fingerprint{}
	}
	result := Fingerprint{digest: f.digest}
	if d := former.Former().digest; d.sum != f.sum {
		result.former = d
	}
	return result
}

// digestFor returns the digest of f that is to be compared with other.
func (f Fingerprint) digestFor(other Fingerprint) digest {
	if other.format1 && !f.former.isZero() {
		return f.former
	}
	return f.digest
}

// sameRules reports whether two stored fingerprints were made by the same rules.
// If they were not, they may stand for one request although they are not Equal.
func (f Fingerprint) sameRules(g Fingerprint) bool { return f.format1 == g.format1 }

// format2Marker begins a stored fingerprint of format 2. Format 1 wrote the sum and
// the tags alone, which take an even number of bytes, so the length tells the two apart.
const format2Marker = 2

// appendStored appends the marker, the sum and the tags. NoFingerprint has no sum.
// A fingerprint that was read from format 1 is written back as it was.
func (f Fingerprint) appendStored(dst []byte) []byte {
	if !f.format1 {
		dst = append(dst, format2Marker)
	}
	if f.sum == noFingerprintSum {
		return dst
	}
	return append(append(dst, f.sum[:]...), f.tags...)
}

// parseStoredFingerprint reverses appendStored. The result does not refer to b.
func parseStoredFingerprint(b []byte) (Fingerprint, bool) {
	f := Fingerprint{format1: len(b)%2 == 0}
	if !f.format1 {
		if b[0] != format2Marker {
			return Fingerprint{}, false
		}
		b = b[1:]
	}
	if len(b) == 0 {
		f.sum = noFingerprintSum
		return f, true
	}
	tags := b[copy(f.sum[:], b):]
	if len(b) < len(f.sum) || len(tags) > maxTaggedParts*partTagSize {
		return Fingerprint{}, false
	}
	f.tags = string(tags)
	return f, true
}

const format1TextPrefix = "1:"

// MarshalText returns the digest in hexadecimal, after "1:" if the rules of file
// format 1 made it. The fingerprint of a [Record] that is read back from this text
// is Equal to the same fingerprints as before.
func (f Fingerprint) MarshalText() ([]byte, error) {
	if f.format1 {
		return []byte(format1TextPrefix + f.String()), nil
	}
	return []byte(f.String()), nil
}

// UnmarshalText reverses [Fingerprint.MarshalText]. The error matches [ErrInvalid].
func (f *Fingerprint) UnmarshalText(text []byte) error {
	digits, format1 := strings.CutPrefix(string(text), format1TextPrefix)
	sum, err := hex.DecodeString(digits)
	if err != nil || len(sum) != len(canon.Digest{}) {
		return fmt.Errorf("%w: %.80q is not a fingerprint, which has 64 hexadecimal digits", ErrInvalid, text)
	}
	*f = Fingerprint{digest: digest{sum: canon.Digest(sum)}, format1: format1}
	return nil
}

// A DigestKey makes digests that nobody can compute without the store's keys. Scopes and keys stay
// readable in an encrypted store. So pass one that is a digest of something guessable, such as a
// request or a password, through [DigestKey.Digest]. The zero DigestKey changes nothing.
type DigestKey struct {
	// digest holds the secret in a closure, where no printer that uses reflection can reach it.
	digest func(text string) string
}

// Keyed is false for the zero DigestKey.
func (k DigestKey) Keyed() bool { return k.digest != nil }

// Digest returns the HMAC-SHA256 of text in hexadecimal. The zero DigestKey returns text itself.
func (k DigestKey) Digest(text string) string {
	if !k.Keyed() {
		return text
	}
	return k.digest(text)
}

// DigestKeys returns the key for new records, and then those under which others may have been
// stored: the keys of stores that [Copy] took records from, and last the zero DigestKey, for records
// from before the encryption. A plain store has only that one. [Store.Rekey] changes none of them.
//
// Look for a record under each of the others before you reserve under the first. The list grows
// when another replica begins the encryption, so call DigestKeys again once you have reserved.
// If it has grown, discard the claim and start again. Package oncehttp does all this.
func (s *Store) DigestKeys(ctx context.Context) ([]DigestKey, error) {
	secrets, err := s.digestSecrets(ctx)
	if err != nil {
		return nil, err
	}
	keys := make([]DigestKey, len(secrets)+1)
	for i, secret := range secrets {
		keys[i].digest = func(text string) string {
			mac := hmac.New(sha256.New, secret)
			// The prefix keeps these apart from the store's own digests under the same secret.
			mac.Write([]byte("onceward digest\x00" + text))
			return hex.EncodeToString(mac.Sum(nil))
		}
	}
	return keys, nil
}
