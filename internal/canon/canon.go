// Package canon reduces JSON, forms and multipart bodies to digests that do not
// depend on how the content was spelled.
//
// Digests are stored in users' files, so every byte that is hashed, and every
// limit that decides whether input parses, is part of the file format. The
// canonical forms are written here and never by a library's encoder.
package canon

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"slices"
)

// Digest is a SHA-256 sum.
type Digest = [sha256.Size]byte

// Digests holds an input's digest by the current rules, and by those of file
// format 1. For most inputs the two are the same.
type Digests struct{ Current, Former Digest }

// Kind is the first byte hashed. It keeps the canonical form of one input from
// colliding with another input that happens to consist of those very bytes.
type Kind byte

// The kinds of input.
const (
	KindBytes        Kind = 'b'
	KindNone         Kind = 'n'
	KindParts        Kind = 'p'
	KindTag          Kind = 't'
	kindJSON         Kind = 'j'
	kindObject       Kind = 'o'
	kindForm         Kind = 'f'
	kindMultipart    Kind = 'm'
	kindRawMultipart Kind = 'r'

	// These are for fields whose order counts across names.
	kindOrderedForm      Kind = 'F'
	kindOrderedMultipart Kind = 'M'
)

// Sum hashes kind and then the chunks, with nothing between them.
func Sum(kind Kind, chunks ...[]byte) (d Digest) {
	h := sha256.New() // not newHash, whose result is on the heap
	h.Write([]byte{byte(kind)})
	for _, c := range chunks {
		h.Write(c)
	}
	h.Sum(d[:0])
	return d
}

func newHash(kind Kind) hash.Hash {
	h := sha256.New()
	h.Write([]byte{byte(kind)})
	return h
}

// AppendField appends s after its length, so that neighbours cannot run together.
func AppendField[S ~string | ~[]byte](dst []byte, s S) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(s))), s...)
}

// An entry locates a named item in a buffer: it is buf[start:end], and begins
// with its name as a field, whose text is buf[name:value].
type entry struct{ start, name, value, end int }

// beginEntry appends name to buf. The caller appends the value and sets end.
func beginEntry[S ~string | ~[]byte](buf []byte, name S) ([]byte, entry) {
	start := len(buf)
	buf = AppendField(buf, name)
	return buf, entry{start: start, name: len(buf) - len(name), value: len(buf)}
}

// sortEntries orders by name; entries of one name keep their order.
func sortEntries(buf []byte, entries []entry) {
	slices.SortFunc(entries, func(a, b entry) int {
		if c := bytes.Compare(buf[a.name:a.value], buf[b.name:b.value]); c != 0 {
			return c
		}
		return a.start - b.start
	})
}

// appendSorted appends to dst the entries of buf, ordered by name.
func appendSorted(dst, buf []byte, entries []entry) []byte {
	sortEntries(buf, entries)
	return appendEntries(dst, buf, entries)
}

// appendEntries appends to dst the entries of buf, in the order given.
func appendEntries(dst, buf []byte, entries []entry) []byte {
	dst = slices.Grow(dst, len(buf))
	for _, e := range entries {
		dst = append(dst, buf[e.start:e.end]...)
	}
	return dst
}
