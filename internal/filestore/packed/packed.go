// Package packed is a sorted map in a bbolt bucket, for small entries that come in large
// batches. It packs them in bundles, so that a batch costs a few operations of bbolt for
// each bundle, and none for each entry.
//
// The bundles form a chain and have checksums, so a key is absent only if the one bundle
// that could hold it proves so. Damage gives chain.ErrBroken, and a damaged bundle is
// never rewritten.
package packed

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/chain"
)

const defaultBundleBytes = 4 << 10

// Entry has a key that is not empty.
type Entry struct{ Key, Value []byte }

func compareKeys(a, b Entry) int { return bytes.Compare(a.Key, b.Key) }

// Map is valid as long as its bucket's transaction, and entries that it returns until its next call.
type Map struct {
	// BundleBytes is where a bundle is split, or zero for the default. A look-up checks and
	// searches a whole one. Tests make it small, so that a few keys make many bundles.
	BundleBytes int

	bucket *bbolt.Bucket
	chain  chain.Chain
	// These are memory that is used again.
	keys, packed []byte
	held, merged []Entry
}

// Open returns the map in b.
func Open(b *bbolt.Bucket, name []byte) *Map {
	b.FillPercent = 1 // a batch rewrites nearly every page, so room to spare would only be written again
	return &Map{bucket: b, chain: chain.Open(b, name).Kept()}
}

// Create starts a map in an empty bucket.
func Create(b *bbolt.Bucket, name []byte) (*Map, error) {
	_, err := chain.Create(b, name)
	return Open(b, name), err
}

// Len has no checksum, so it is good for deciding when to Take and for nothing else.
func (t *Map) Len() uint64 { return t.bucket.Sequence() }

// Empty reports whether the map is certain to hold no bundle.
func (t *Map) Empty() bool {
	bound, _, err := t.read(nil)
	return bound == nil && err == nil
}

// Get returns the value under key. With a nil error, not found is certain.
func (t *Map) Get(key []byte) (value []byte, found bool, err error) {
	defer chain.Unreadable(&err)
	at := t.chain.Ceiling(key)
	if at.Key != nil {
		for e, err := range Entries(at.Key, at.Payload) {
			if err != nil {
				return nil, false, err
			}
			if order := bytes.Compare(e.Key, key); order == 0 {
				return e.Value, true, nil
			} else if order > 0 {
				break
			}
		}
	}
	if at.Gap {
		return nil, false, chain.ErrBroken
	}
	return nil, false, nil
}

// read returns the bundle that key belongs in. Its bound is nil past the last one. With
// an error, entries may be missing.
func (t *Map) read(key []byte) (bound []byte, entries []Entry, err error) {
	defer chain.Unreadable(&err)
	at := t.chain.Ceiling(key)
	t.keys, t.held = t.keys[:0], t.held[:0]
	if at.Key != nil && bytes.Compare(at.Key, key) >= 0 {
		bound = bytes.Clone(at.Key)
		for e, err := range Entries(bound, at.Payload) {
			if err != nil {
				return bound, nil, err
			}
			t.keys = append(t.keys, e.Key...)
			t.held = append(t.held, Entry{t.keys[len(t.keys)-len(e.Key):], e.Value})
		}
	}
	if at.Gap {
		err = chain.ErrBroken
	}
	return bound, t.held, err
}

func after(bound []byte) []byte {
	if bound == nil {
		return nil
	}
	return append(slices.Clip(bound), 0)
}

// From returns the next few entries from key on, perhaps none, and the key to go on from,
// which is nil at the end. With an error, some may be missing before that key.
func (t *Map) From(key []byte) (entries []Entry, next []byte, err error) {
	bound, entries, err := t.read(key)
	first, _ := slices.BinarySearchFunc(entries, Entry{Key: key}, compareKeys)
	return entries[first:], after(bound), err
}

// Take is From that removes a whole bundle, and so may return entries before key too.
func (t *Map) Take(key []byte) (entries []Entry, next []byte, err error) {
	bound, _, err := t.read(key)
	if err != nil || bound == nil {
		return nil, nil, err
	}
	// The next bundle will answer for this one's keys. A damaged one would refuse them all.
	if _, _, err := t.read(after(bound)); err != nil {
		return nil, nil, err
	}
	if _, entries, err = t.read(bound); err != nil {
		return nil, nil, err
	}
	return entries, after(bound), errors.Join(t.chain.Delete(bound), t.count(len(entries), 0))
}

// Delete leaves a bundle even if that is empty, and so touches no other.
func (t *Map) Delete(key []byte) (found bool, err error) {
	_, found, err = t.Get(key)
	if !found {
		return false, err
	}
	// The key was found, so the bundle is sound even if the link to it is not.
	bound, entries, _ := t.read(key)
	left := slices.DeleteFunc(entries, func(e Entry) bool { return bytes.Equal(e.Key, key) })
	return true, t.write(bound, len(entries), left)
}

// Put adds or replaces entries, which it sorts, and whose keys all differ. After an
// error, it may have put some.
func (t *Map) Put(entries []Entry) error {
	slices.SortFunc(entries, compareKeys)
	for len(entries) > 0 {
		bound, held, err := t.read(entries[0].Key)
		if err != nil {
			return err
		}
		if bound == nil {
			bound = entries[len(entries)-1].Key
		}
		had, merged := len(held), t.merged[:0]
		for ; len(entries) > 0 && bytes.Compare(entries[0].Key, bound) <= 0; entries = entries[1:] {
			i, same := slices.BinarySearchFunc(held, entries[0], compareKeys)
			merged, held = append(append(merged, held[:i]...), entries[0]), held[i:]
			if same {
				held = held[1:]
			}
		}
		t.merged = append(merged, held...)
		if err := t.write(bound, had, t.merged); err != nil {
			return err
		}
	}
	return nil
}

func (t *Map) count(removed, added int) error {
	return t.bucket.SetSequence(max(t.Len(), uint64(removed)) - uint64(removed) + uint64(added))
}

// write puts entries, in as many bundles as they need, in place of one that had so many.
func (t *Map) write(bound []byte, had int, entries []Entry) error {
	if err := t.count(had, len(entries)); err != nil {
		return err
	}
	limit := cmp.Or(t.BundleBytes, defaultBundleBytes)
	t.packed = pack(t.packed, bound, entries)
	if len(entries) <= had || len(t.packed) <= limit {
		return t.chain.Put(bound, t.packed)
	}
	return t.split(bound, entries, len(t.packed)/limit+1)
}

func (t *Map) split(bound []byte, entries []Entry, parts int) error {
	for part := range slices.Chunk(entries, (len(entries)+parts-1)/parts) {
		last := part[len(part)-1].Key
		entries = entries[len(part):]
		if len(entries) == 0 {
			last = bound
		}
		t.packed = pack(t.packed, last, part)
		if err := t.chain.Put(last, t.packed); err != nil {
			return err
		}
	}
	return nil
}
