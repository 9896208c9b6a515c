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
