// Package packed is a sorted map in a bbolt bucket, for small entries that change in large
// batches. It packs them in bundles, so that a batch costs a few operations of bbolt for each
// bundle and none for each entry, and so that dropping an entry on the way costs nothing.
//
// The bundles form a chain and have checksums, so a key is absent only if the one bundle that
// could hold it proves so. Damage gives chain.ErrBroken. A damaged bundle is never rewritten,
// and never comes to answer for more keys than it did. In a sound map a bundle's bound is its
// last key, so nothing is left of a key that was removed.
package packed

import (
	"bytes"
	"cmp"
	"errors"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/chain"
)

// defaultBundleBytes lets four bundles fill a page. bbolt never splits a node with fewer entries.
const defaultBundleBytes = 940

// Entry has a key that is not empty.
type Entry struct{ Key, Value []byte }

func compareKeys(a, b Entry) int { return bytes.Compare(a.Key, b.Key) }

// Map is valid as long as its bucket's transaction, and entries that it returns until its next call.
type Map struct {
	// BundleBytes is where a bundle is split, or zero for the default. A look-up checks and
	// searches a whole one. Tests make it small, so that a few keys make many bundles.
	BundleBytes int
	// Stale, if set, picks the entries that no longer count. Only Get returns them, and each
	// write of a bundle leaves them out. Removed counts those that were left out.
	Stale   func(value []byte) bool
	Removed int
	// InPlace keeps Edit from splitting and joining bundles, so that damage can only refuse an
	// edit. Otherwise a bound that is out of order can mislead it halfway, and it fails.
	InPlace bool

	bucket *bbolt.Bucket
	chain  chain.Chain
	// These are memory that is used again.
	keys, packed []byte
	held, merged []Entry
}

// Open returns the map in b.
func Open(b *bbolt.Bucket, name []byte) *Map {
	return &Map{bucket: b, chain: chain.Open(b, name).Kept()}
}

// Create starts a map in an empty bucket.
func Create(b *bbolt.Bucket, name []byte) (*Map, error) {
	_, err := chain.Create(b, name)
	return Open(b, name), err
}

// Len has no checksum, so it is good for deciding when to Take and for nothing else.
func (m *Map) Len() uint64 { return m.bucket.Sequence() }

// Empty reports whether the map is certain to hold no bundle.
func (m *Map) Empty() bool {
	var unreadable error
	defer chain.Unreadable(&unreadable)
	return m.chain.Empty()
}

// Get returns the value under key, even a stale one. With a nil error, not found is certain.
func (m *Map) Get(key []byte) (value []byte, found bool, err error) {
	defer chain.Unreadable(&err)
	at := m.chain.Ceiling(key)
	if at.Key != nil {
		for e, err := range Entries(at.Key, at.Payload) {
			if err != nil {
				return nil, false, err
			}
			order := bytes.Compare(e.Key, key)
			// Behind a broken link, a stale entry may be an old copy of a live one that is hidden.
			if order == 0 && (!at.Gap || !m.stale(e.Value)) {
				return e.Value, true, nil
			}
			if order >= 0 {
				break
			}
		}
	}
	if at.Gap {
		return nil, false, chain.ErrBroken
	}
	return nil, false, nil
}

func (m *Map) stale(value []byte) bool { return m.Stale != nil && m.Stale(value) }

// bundle is one that has been read.
type bundle struct {
	// bound is nil past the last bundle.
	bound []byte
	// entries leaves out the stale ones, of which there are so many.
	entries []Entry
	stale   int
	size    int
	// unlinked means that the bundle is sound and the link to it is not, so others may be missing before it.
	unlinked bool
}

// tidy reports whether the bundle has no trace of a key that is gone.
func (b *bundle) tidy() bool {
	if len(b.entries) == 0 {
		return b.bound == nil
	}
	return b.stale == 0 && bytes.Equal(b.entries[len(b.entries)-1].Key, b.bound)
}

// reset lets the memory of earlier reads be used again.
func (m *Map) reset() { m.keys, m.held = m.keys[:0], m.held[:0] }

// read returns the bundle that key belongs in. It fails if that bundle is not sound.
func (m *Map) read(key []byte) (b bundle, err error) {
	defer chain.Unreadable(&err)
	at := m.chain.Ceiling(key)
	b.unlinked = at.Gap
	if at.Key == nil || bytes.Compare(at.Key, key) < 0 {
		return b, nil
	}
	b.bound, b.size = m.keep(at.Key), len(at.Payload)
	first := len(m.held)
	for e, err := range Entries(at.Key, at.Payload) {
		switch {
		case err != nil:
			return bundle{bound: b.bound}, err
		case m.stale(e.Value):
			b.stale++
		default:
			m.held = append(m.held, Entry{m.keep(e.Key), e.Value})
		}
	}
	b.entries = slices.Clip(m.held[first:])
	return b, nil
}

// readLinked is read that also fails at a broken link.
func (m *Map) readLinked(key []byte) (bundle, error) {
	b, err := m.read(key)
	if err == nil && b.unlinked {
		err = chain.ErrBroken
	}
	return b, err
}

func (m *Map) keep(key []byte) []byte {
	m.keys = append(m.keys, key...)
	return slices.Clip(m.keys[len(m.keys)-len(key):])
}

// after returns the first key of the bundle after the one with this bound.
func after(bound []byte) []byte {
	if bound == nil {
		return nil
	}
	return append(slices.Clip(bound), 0)
}

// From returns the next few entries from key on, perhaps none, and the key to go on from,
// which is nil at the end. With an error, some may be missing before that key.
func (m *Map) From(key []byte) (entries []Entry, next []byte, err error) {
	m.reset()
	b, err := m.readLinked(key)
	first, _ := slices.BinarySearchFunc(b.entries, Entry{Key: key}, compareKeys)
	return b.entries[first:], after(b.bound), err
}

// Take is From that removes a whole bundle, and so may return entries before key too.
func (m *Map) Take(key []byte) (entries []Entry, next []byte, err error) {
	m.reset()
	b, err := m.readLinked(key)
	if err != nil || b.bound == nil {
		return nil, nil, err
	}
	// The next bundle will answer for this one's keys. A damaged one would refuse them all.
	next = after(b.bound)
	if _, err := m.readLinked(next); err != nil {
		return nil, nil, err
	}
	return b.entries, next, m.replace([]bundle{b}, nil, nil)
}

// Clean removes the traces of keys that are gone from the bundle that key belongs in, and returns
// the key to go on from, which is nil at the end. It passes over damage.
func (m *Map) Clean(key []byte) (next []byte, changed bool, err error) {
	m.reset()
	b, unsound := m.readLinked(key)
	next, changed = after(b.bound), unsound == nil && !b.tidy()
	if changed {
		_, err = m.rewrite(b, nil)
	}
	return next, changed, err
}

// Edit sets the entries' values, and removes the keys of those whose Value is nil. They are in
// order, and their keys all differ. Where damage keeps it from making an edit, it calls refused
// with that edit's index, and goes on unless that fails. After any other error the transaction
// must be rolled back.
func (m *Map) Edit(edits []Entry, refused func(i int) error) error {
	if !slices.IsSortedFunc(edits, compareKeys) { // they would go where no search finds them
		return errors.New("the edits to an index are out of order")
	}
	for i := 0; i < len(edits); {
		m.reset()
		b, err := m.read(edits[i].Key)
		done := 1
		_, held := slices.BinarySearchFunc(b.entries, edits[i], compareKeys)
		switch {
		case err != nil, b.unlinked && !held:
			err = refused(i)
		case b.unlinked, m.InPlace:
			if err = m.editInPlace(b, edits[i]); errors.Is(err, chain.ErrBroken) {
				err = refused(i)
			}
		default:
			done, err = m.rewrite(b, edits[i:])
		}
		if err != nil {
			return err
		}
		i += done
	}
	return nil
}

// editInPlace leaves the bundle's bound as it is. It changes nothing if it returns chain.ErrBroken.
func (m *Map) editInPlace(b bundle, edit Entry) error {
	return m.replace([]bundle{b}, merge(m.merged[:0], b.entries, []Entry{edit}), b.bound)
}

// rewrite writes a linked bundle anew with those of the edits that belong in it, and returns how
// many that is. A bundle that has grown small is joined to the next.
func (m *Map) rewrite(b bundle, edits []Entry) (done int, err error) {
	limit := cmp.Or(m.BundleBytes, defaultBundleBytes)
	done = within(edits, b.bound)
	if b.tidy() && changesNothing(b.entries, edits[:done]) {
		return done, nil
	}
	atEnd := b.bound == nil
	if atEnd {
		b = m.lastWithRoom(limit)
	}
	old := append(make([]bundle, 0, 4), b)
	m.merged = merge(m.merged[:0], b.entries, edits[:done])
	for !atEnd {
		small := sizeOf(m.merged) < limit/3
		if !small && len(m.merged) > 0 && bytes.Equal(m.merged[len(m.merged)-1].Key, b.bound) {
			break
		}
		// A lower bound would hand keys to the next bundle, so that must be sound.
		next, err := m.readLinked(after(b.bound))
		if err != nil {
			return done, m.replace(old, m.merged, b.bound)
		}
		if !small || next.bound == nil {
			break
		}
		more := within(edits[done:], next.bound)
		m.merged = merge(m.merged, next.entries, edits[done:done+more])
		b, old, done = next, append(old, next), done+more
	}
	return done, m.replace(old, m.merged, nil)
}

// lastWithRoom returns the last bundle if it is sound and not full, and otherwise none.
func (m *Map) lastWithRoom(limit int) bundle {
	stored, value := m.bucket.Cursor().Last()
	last, isEntry := chain.Parse(stored, value)
	if !isEntry || len(last.Payload) > limit*3/4 {
		return bundle{}
	}
	b, err := m.readLinked(last.Key)
	if err != nil {
		return bundle{}
	}
	return b
}

// within counts the edits up to a bound, or all of them if that is nil.
func within(edits []Entry, bound []byte) (n int) {
	for n < len(edits) && (bound == nil || bytes.Compare(edits[n].Key, bound) <= 0) {
		n++
	}
	return n
}

func changesNothing(entries, edits []Entry) bool {
	return !slices.ContainsFunc(edits, func(e Entry) bool {
		if e.Value != nil {
			return true
		}
		_, held := slices.BinarySearchFunc(entries, e, compareKeys)
		return held
	})
}

// merge appends entries to dst, as edits leave them.
func merge(dst, entries, edits []Entry) []Entry {
	for _, e := range edits {
		i, same := slices.BinarySearchFunc(entries, e, compareKeys)
		dst, entries = append(dst, entries[:i]...), entries[i:]
		if same {
			entries = entries[1:]
		}
		if e.Value != nil {
			dst = append(dst, e)
		}
	}
	return append(dst, entries...)
}

// sizeOf is at least what entries take in a bundle.
func sizeOf(entries []Entry) (size int) {
	for _, e := range entries {
		size += len(e.Key) + len(e.Value) + 3
	}
	return size
}

// replace puts entries in place of the old bundles. With a bound they go in one bundle that has
// it, and otherwise in as many as they need, each with its last key as its bound.
func (m *Map) replace(old []bundle, entries []Entry, bound []byte) error {
	count := m.Len() + uint64(len(entries))
	for _, b := range old {
		count -= min(count, uint64(len(b.entries)+b.stale))
		m.Removed += b.stale
	}
	var bounds [][]byte
	put := func(bound []byte) error {
		bounds = append(bounds, bound)
		return m.chain.Put(bound, m.packed)
	}
	var err error
	if bound != nil {
		m.packed = pack(m.packed, bound, entries)
		err = put(bound)
	} else if len(entries) > 0 {
		err = m.split(entries, put)
	}
	for _, b := range old {
		reused := slices.ContainsFunc(bounds, func(bound []byte) bool { return bytes.Equal(bound, b.bound) })
		if err == nil && b.bound != nil && !reused {
			err = m.chain.Delete(b.bound)
		}
	}
	return errors.Join(err, m.bucket.SetSequence(count))
}

// split packs entries in bundles of about equal size, and calls put with the bound of each.
func (m *Map) split(entries []Entry, put func(bound []byte) error) error {
	bound := entries[len(entries)-1].Key
	m.packed = pack(m.packed, bound, entries)
	parts := len(m.packed)/cmp.Or(m.BundleBytes, defaultBundleBytes) + 1
	if parts == 1 {
		return put(bound)
	}
	for part := range slices.Chunk(entries, max(len(entries)/parts+min(len(entries)%parts, 1), 1)) {
		bound = part[len(part)-1].Key
		m.packed = pack(m.packed, bound, part)
		if err := put(bound); err != nil {
			return err
		}
	}
	return nil
}
