package pages

import (
	"iter"
	"math/bits"
)

// Set holds page numbers below a bound, at a bit each.
type Set []uint64

// NewSet returns an empty set for the pages before end.
func NewSet(end uint64) Set { return make(Set, end/64+1) }

// Has reports whether a page is in the set. It is false for a page past the set's bound.
func (s Set) Has(id uint64) bool { return id/64 < uint64(len(s)) && s[id/64]&(1<<(id%64)) != 0 }

// Add puts a page in the set.
func (s Set) Add(id uint64) { s[id/64] |= 1 << (id % 64) }

// Remove takes a page out of the set.
func (s Set) Remove(id uint64) { s[id/64] &^= 1 << (id % 64) }

// Len counts the pages.
func (s Set) Len() (n int64) {
	for _, word := range s {
		n += int64(bits.OnesCount64(word))
	}
	return n
}

// Runs yields the start and the length of each run of pages in a row, lowest first. The
// caller may remove pages that it has been given.
func (s Set) Runs() iter.Seq2[uint64, uint64] {
	const all = 1<<64 - 1
	return func(yield func(start, length uint64) bool) {
		for start := s.next(0, 0); start < uint64(len(s))*64; {
			end := s.next(start, all)
			if !yield(start, end-start) {
				return
			}
			start = s.next(end, 0)
		}
	}
}

// next returns the first page from id on whose bit differs from those of skip, or else the set's bound.
func (s Set) next(id, skip uint64) uint64 {
	for ; id/64 < uint64(len(s)); id += 64 - id%64 {
		if word := (s[id/64] ^ skip) >> (id % 64); word != 0 {
			return id + uint64(bits.TrailingZeros64(word))
		}
	}
	return id
}
