package onceward

import (
	"encoding/hex"
	"fmt"
	"strings"

	"github.com/onceward/onceward/internal/canon"
)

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
