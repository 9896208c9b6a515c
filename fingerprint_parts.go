package onceward

import (
	"encoding/binary"

	"github.com/onceward/onceward/internal/canon"
)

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
	all, tags, names := make([]byte, 0, 512), make([]byte, 0, 256), make([]byte, 0, 128)
	for i, p := range parts {
		if p.Fingerprint.isZero() {
			return Fingerprint{}
		}
		start := len(all)
		all = append(canon.AppendField(all, p.Name), p.Fingerprint.sum[:]...)
		if i < maxTaggedParts {
			tag := canon.Sum(canon.KindTag, all[start:])
			tags, names = append(tags, tag[:partTagSize]...), canon.AppendField(names, p.Name)
		}
	}
	both := string(append(tags, names...))
	return Fingerprint{sum: canon.Sum(canon.KindParts, all), tags: both[:len(tags)], names: both[len(tags):]}
}

// mismatch reports whether f differs from stored, and the name of the first of
// f's parts that does, or "" if that cannot be told.
func (f Fingerprint) mismatch(stored Fingerprint) (part string, differs bool) {
	if f.Equal(stored) {
		return "", false
	}
	if stored.tags == "" {
		return "", true
	}
	names := []byte(f.names)
	for i := 0; len(names) > 0; i += partTagSize {
		size, n := binary.Uvarint(names)
		name := names[n:][:size]
		if i >= len(stored.tags) || f.tags[i:i+partTagSize] != stored.tags[i:i+partTagSize] {
			return string(name), true
		}
		names = names[n+len(name):]
	}
	return "", true
}

// appendStored appends the sum and the tags. NoFingerprint takes no bytes.
func (f Fingerprint) appendStored(dst []byte) []byte {
	if f.sum == noFingerprintSum {
		return dst
	}
	return append(append(dst, f.sum[:]...), f.tags...)
}

// parseStoredFingerprint reverses appendStored. The result does not refer to b.
func parseStoredFingerprint(b []byte) (Fingerprint, bool) {
	if len(b) == 0 {
		return Fingerprint{sum: noFingerprintSum}, true
	}
	var f Fingerprint
	tags := b[copy(f.sum[:], b):]
	if len(b) < len(f.sum) || len(tags)%partTagSize != 0 || len(tags) > maxTaggedParts*partTagSize {
		return Fingerprint{}, false
	}
	f.tags = string(tags)
	return f, true
}
