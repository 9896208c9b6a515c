package pages

// bbolt writes its whole list of free pages in every commit. So package boltfile takes the
// pages that are not needed soon off that list, and parks them in a bucket at the top of the file:
//
//	parked/ number of a group, 8 bytes -> crc of the key and of the rest, a bit for each page of the group
//
// Numbers are big-endian, and a group with no parked page has no entry. The bucket is about
// the pages of one file, so no Visitor is shown it, and no copy has it.

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"iter"
)

// ParkedBucket is the name of the bucket of parked pages.
var ParkedBucket = []byte("parked")

const (
	// groupWords makes a group of 4,096 pages.
	groupWords     = 64
	groupValueSize = crc32.Size + 8*groupWords
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

func isParked(path Path) bool { return len(path) > 0 && bytes.Equal(path[0], ParkedBucket) }

func groupChecksum(key, bits []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, bits)
}

// group returns the bits of a group, which are zero past the end of the set.
func (s Set) group(n int) (words [groupWords]uint64) {
	copy(words[:], s[min(n*groupWords, len(s)):])
	return words
}

// ParkedChanges yields the entries of ParkedBucket that differ between two sets of parked
// pages. A nil value means that the entry is to be deleted.
func ParkedChanges(before, after Set) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		for n := 0; n*groupWords < max(len(before), len(after)); n++ {
			words := after.group(n)
			if words == before.group(n) {
				continue
			}
			key := binary.BigEndian.AppendUint64(nil, uint64(n))
			if !yield(key, groupValue(key, words)) {
				return
			}
		}
	}
}

func groupValue(key []byte, words [groupWords]uint64) []byte {
	if words == [groupWords]uint64{} {
		return nil
	}
	value := make([]byte, crc32.Size, groupValueSize)
	for _, word := range words {
		value = binary.BigEndian.AppendUint64(value, word)
	}
	binary.BigEndian.PutUint32(value, groupChecksum(key, value[crc32.Size:]))
	return value
}

// Parked returns the snapshot's parked pages. It reads only them, the list of buckets and the
// list of free pages, so it takes a Walk or a Skim to show that no parked page is in use.
func (s Snapshot) Parked() (Set, error) {
	w := s.walker(Visitor{})
	w.skimming = true
	w.root()
	if w.parkedFault != "" {
		return nil, errors.New(w.parkedFault)
	}
	return w.parked, nil
}

func (w *walker) faultInParked(what string) {
	if w.parkedFault == "" {
		w.parkedFault = "the list of parked free pages " + what
		w.fault(Fault{What: w.parkedFault, Unsafe: true})
	}
}

// parkedEntry adds a group to w.parked.
func (w *walker) parkedEntry(key, value []byte) {
	if len(key) != 8 || len(value) != groupValueSize || binary.BigEndian.Uint32(value) != groupChecksum(key, value[crc32.Size:]) {
		w.faultInParked("fails its checksum")
		return
	}
	if w.parked == nil {
		w.parked = NewSet(w.End)
	}
	group := make(Set, groupWords)
	for i := range group {
		group[i] = binary.BigEndian.Uint64(value[crc32.Size+8*i:])
	}
	n := min(binary.BigEndian.Uint64(key), w.End)
	for start, length := range group.Runs() {
		start += n * groupWords * 64
		if !w.within(start) || !w.within(start+length-1) {
			w.faultInParked("names a page that is outside the file")
			return
		}
	}
	copy(w.parked[min(int(n)*groupWords, len(w.parked)):], group)
}

// claimParked claims the parked pages, unless their list is unsound. It comes after the trees,
// so that a wrong list hides no entry.
func (w *walker) claimParked() {
	for i, word := range w.parked {
		if word&w.claimed[i] != 0 {
			w.faultInParked("names a page that is in use or free")
		}
	}
	if w.parkedFault != "" {
		return
	}
	for i, word := range w.parked {
		w.known[i] |= word
	}
	w.pass(w.parked.Len())
}
