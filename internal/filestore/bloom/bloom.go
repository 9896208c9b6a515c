// Package bloom is a Bloom filter of row IDs, in which each ID sets five bits of one
// word, so that a question costs one miss of the processor's cache.
package bloom

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
)

const (
	// At four IDs a word, about one stranger in 200 passes; at eight, one in 30.
	idsAWord = 4
	// These are 128 KiB and 32 MiB. Past 16 million IDs, a filter only lets more strangers pass.
	minWords, maxWords = 1 << 14, 1 << 22
)

// Filter is safe for concurrent use.
type Filter struct {
	scopeSeed, keySeed maphash.Seed
	words              []atomic.Uint64
}

// New returns an empty filter for about so many IDs.
func New(ids int64) *Filter {
	return &Filter{maphash.MakeSeed(), maphash.MakeSeed(), make([]atomic.Uint64, min(max(ids/idsAWord, minWords), maxWords))}
}

func (f *Filter) place(scope string, key uint64) (word *atomic.Uint64, bits uint64) {
	h := maphash.String(f.scopeSeed, scope) + key
	for i := range 5 {
		bits |= 1 << (h >> (6 * i) & 63)
	}
	return &f.words[(h>>32)*uint64(len(f.words))>>32], bits
}

// Add puts an ID in the filter for good.
func (f *Filter) Add(id driver.ID) {
	word, bits := f.place(id.Scope, maphash.String(f.keySeed, id.Key))
	word.Or(bits)
}

// AddKey is Add for a key that is at hand as bytes.
func (f *Filter) AddKey(scope string, key []byte) {
	word, bits := f.place(scope, maphash.Bytes(f.keySeed, key))
	word.Or(bits)
}

// Lacks is true only of an ID that was never added.
func (f *Filter) Lacks(id driver.ID) bool {
	word, bits := f.place(id.Scope, maphash.String(f.keySeed, id.Key))
	return word.Load()&bits != bits
}
