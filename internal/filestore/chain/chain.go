// Package chain is a bbolt bucket that can prove a key absent.
//
// A checksum on a value does not help when damage hides the value: one flipped
// bit in a key, a branch page or a page's count makes a lookup miss, and a miss
// would run the work again. So each entry starts with a link, the checksum of
// its own key and the next one, and a miss counts only between two entries that
// are linked. A head entry, which sorts first, links to the first real one.
//
// Payloads are the caller's to protect, so that a damaged payload costs one key
// and not the keys around it.
package chain

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"iter"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// ErrBroken means that an entry may be missing at the place that was asked for.
var ErrBroken = errors.New("the index is broken here, so a record may be hidden")

const (
	linkSize = 4
	// entryPrefix goes before each key, so that any key sorts after the head.
	entryPrefix = 1
	// maxEmptyPages bounds a step back over pages emptied in this transaction.
	maxEmptyPages = 1 << 20
)

var (
	head       = []byte{0}
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// Chain is valid as long as its bucket's transaction, as is all that it returns.
type Chain struct {
	// opened is the bucket as of Open. Use the method bucket.
	opened *bbolt.Bucket
	name   []byte
	seed   uint32
	// kept is shared by searches, unless it is nil.
	kept *search
}

// search is the memory that one search needs.
type search struct {
	*bbolt.Cursor
	key []byte
}

// Kept returns c with memory of its own, which saves a user of many keys some for each.
func (c Chain) Kept() Chain {
	c.kept = &search{Cursor: c.bucket().Cursor()}
	return c
}

// bucket returns the chain's bucket, which Force may have replaced.
func (c Chain) bucket() *bbolt.Bucket {
	if c.kept != nil {
		return c.kept.Bucket()
	}
	return c.opened
}

// search returns a cursor and the key as it is stored, both until the next search.
func (c Chain) search(key []byte) (*bbolt.Cursor, []byte) {
	s := c.kept
	if s == nil {
		return c.bucket().Cursor(), stored(nil, key)
	}
	s.key = stored(s.key, key)
	return s.Cursor, s.key
}

// Open returns the chain in b. Links depend on the name, so that one chain's
// pages never pass for another's.
func Open(b *bbolt.Bucket, name []byte) Chain {
	return Chain{opened: b, name: name, seed: crc32.Checksum(name, castagnoli)}
}

// Create starts a chain in an empty bucket.
func Create(b *bbolt.Bucket, name []byte) (Chain, error) {
	c := Open(b, name)
	return c, c.store(head, c.link(head, nil), nil)
}

// Stored returns a key as the chain's bucket has it.
func Stored(key []byte) []byte { return stored(nil, key) }

// stored writes over buf.
func stored(buf, key []byte) []byte {
	return append(append(slices.Grow(buf[:0], 1+len(key)), entryPrefix), key...)
}

func (c Chain) link(key, next []byte) uint32 {
	return crc32.Update(crc32.Update(c.seed, castagnoli, key)+uint32(len(key)), castagnoli, next)
}

func (c Chain) linked(key, value, next []byte) bool {
	return len(value) >= linkSize && binary.BigEndian.Uint32(value) == c.link(key, next)
}

func (c Chain) store(key []byte, link uint32, payload []byte) error {
	value := binary.BigEndian.AppendUint32(make([]byte, 0, linkSize+len(payload)), link)
	return c.bucket().Put(key, append(value, payload...))
}

// before moves the cursor from at, which is nil past the end, to the entry before.
func before(cur *bbolt.Cursor, at []byte) (key, value []byte) {
	if at == nil {
		return cur.Last()
	}
	// Prev gives nil on each page that this transaction has emptied.
	for range maxEmptyPages {
		key, value = cur.Prev()
		if key != nil || bytes.Equal(at, head) {
			break
		}
		if !cur.Bucket().Writable() {
			break
		}
	}
	return key, value
}

// place is where a key is, or would be.
type place struct {
	found bool
	value []byte
	// These are set if the key was not found.
	prev, prevValue, next []byte
}

// Unreadable is deferred by a search that changes nothing. It turns bbolt's panic at a
// broken page into ErrBroken, so that the transaction can go on with other keys.
func Unreadable(err *error) {
	if p := recover(); p != nil {
		*err = fmt.Errorf("%w: a page cannot be read (%v)", ErrBroken, p)
	}
}

// misled reports whether a search for key has ended between two entries that are not around it.
func misled(prev, key, next []byte) bool {
	return bytes.Compare(prev, key) >= 0 || next != nil && bytes.Compare(key, next) > 0
}

func (c Chain) find(cur *bbolt.Cursor, key []byte) (_ place, err error) {
	defer Unreadable(&err)
	next, value := cur.Seek(key)
	if bytes.Equal(next, key) {
		if len(value) < linkSize {
			return place{}, ErrBroken
		}
		return place{found: true, value: value}, nil
	}
	prev, prevValue := before(cur, next)
	if !c.linked(prev, prevValue, next) || misled(prev, key, next) {
		return place{}, ErrBroken
	}
	return place{prev: prev, prevValue: prevValue, next: next}, nil
}

// Get returns the payload under key. With a nil error, not found is certain.
func (c Chain) Get(key []byte) (payload []byte, found bool, err error) {
	p, err := c.find(c.search(key))
	if !p.found {
		return nil, false, err
	}
	return p.value[linkSize:], true, nil
}

// Ceiling returns the first entry at or after key, or else the end of the chain. With a
// Gap, it is whatever the search came upon. It panics at a page that cannot be read.
func (c Chain) Ceiling(key []byte) Entry {
	cur, key := c.search(key)
	at, value := cur.Seek(key)
	prev, prevValue := before(cur, at)
	e := c.step(prev, prevValue, at, value)
	e.Gap = e.Gap || misled(prev, key, at)
	return e
}

// Below is Ceiling for the last entry before key. Its key is empty if there is none.
func (c Chain) Below(key []byte) Entry {
	cur, key := c.search(key)
	at, _ := cur.Seek(key)
	prev, prevValue := before(cur, at)
	e, _ := Parse(prev, prevValue)
	e.Gap = !c.linked(prev, prevValue, at) || misled(prev, key, at)
	return e
}

// Put sets the payload under key. It changes nothing if it returns ErrBroken.
func (c Chain) Put(key, payload []byte) error {
	cur, key := c.search(key)
	p, err := c.find(cur, key)
	if err != nil {
		return err
	}
	if p.found {
		return c.store(key, binary.BigEndian.Uint32(p.value), payload)
	}
	if err := c.store(key, c.link(key, p.next), payload); err != nil {
		return err
	}
	return c.relink(cur, p.prev, c.link(p.prev, key), p.prevValue)
}

// relink changes the link of an entry that a cursor has stepped back to. Where a damaged key
// hides that entry from a search, bbolt would add a copy of it, which could outlive it. The old
// link is left then, and is a broken one.
func (c Chain) relink(cur *bbolt.Cursor, key []byte, link uint32, value []byte) error {
	if at, _ := cur.Seek(key); !bytes.Equal(at, key) {
		return nil
	}
	if len(value) > pages.MaxUnproven {
		// This Put copies nothing, and makes the page one of those that Vet checks.
		if err := c.bucket().Put(key, value); err != nil {
			return err
		}
		if err := boltfile.Vet(c.bucket().Tx()); err != nil {
			return err
		}
	}
	return c.store(key, link, value[linkSize:])
}

// Force is Put that also stores the key where the chain is broken. It stays broken there.
//
// It is for a small chain at the top of the file, because it may have to make the bucket
// anew. Afterwards only a chain from Kept may be used again, and any other is opened again.
func (c Chain) Force(key, payload []byte) error {
	if err := c.Put(key, payload); !errors.Is(err, ErrBroken) {
		return err
	}
	key = stored(nil, key)
	// If a damaged key misleads the search for this one, bbolt would store it in the wrong place.
	// An old copy would then outlive the new, or the link at the right place would prove it absent.
	if c.mayMislead(key) {
		sorted, err := c.sorted()
		if err != nil {
			return err
		}
		c.opened = sorted
		if c.kept != nil {
			c.kept.Cursor = sorted.Cursor()
		}
	}
	return c.store(key, c.link(key, key), payload) // no entry follows itself
}

// mayMislead reports whether the pages that can be read have keys that are out of order, or have
// this stored key, which a search has missed.
func (c Chain) mayMislead(key []byte) bool {
	var unreadable error
	defer Unreadable(&unreadable)
	var prev []byte
	cur := c.bucket().Cursor()
	for at, _ := cur.First(); at != nil; at, _ = cur.Next() {
		if bytes.Equal(at, key) || bytes.Compare(prev, at) >= 0 {
			return true
		}
		prev = at
	}
	return false
}

// sorted replaces the bucket by one with the same entries in order, where a search finds
// each. Links are copied as they are, so the chain stays broken around a damaged key.
func (c Chain) sorted() (*bbolt.Bucket, error) {
	var keys, values [][]byte
	tx, cur := c.bucket().Tx(), c.bucket().Cursor()
	for key, value := cur.First(); key != nil; key, value = cur.Next() {
		long := int64(len(key))+int64(len(value)) > pages.MaxUnproven
		if long && !boltfile.Mapped(tx).TreeSafeToCopy(uint64(c.bucket().Root())) {
			return nil, ErrBroken
		}
		keys = append(keys, bytes.Clone(key))
		values = append(values, append([]byte{}, value...))
	}
	if err := tx.DeleteBucket(c.name); err != nil {
		return nil, err
	}
	b, err := tx.CreateBucket(c.name)
	if err != nil {
		return nil, err
	}
	for i, key := range keys {
		// Damage may have given an entry another's key. A repair can still use its payload.
		for len(key) == 0 || b.Get(key) != nil {
			key = append(key, 0)
		}
		if err := b.Put(key, values[i]); err != nil {
			return nil, err
		}
	}
	return b, nil
}

// Delete removes a key that is there. A broken link beside it stays broken.
func (c Chain) Delete(key []byte) error {
	_, err := c.DeleteRun([][]byte{key})
	return err
}

// DeleteRun is Delete for the first of keys, and for as many more as follow it in the chain with
// no other between. It returns their number. One by one, each would have to step back over all the
// pages that the others have emptied, and to copy the entry before the run.
func (c Chain) DeleteRun(keys [][]byte) (deleted int, err error) {
	cur, key := c.search(keys[0])
	at, value := cur.Seek(key)
	if !bytes.Equal(at, key) {
		return 0, ErrBroken
	}
	prev, prevValue := before(cur, at)
	if len(prevValue) < linkSize {
		return 0, ErrBroken
	}
	cur.Next()
	var next []byte
	sound := c.linked(prev, prevValue, key)
	for {
		next, _ = cur.Next()
		sound = sound && c.linked(key, value, next)
		if err := c.bucket().Delete(key); err != nil {
			return 0, err
		}
		deleted++
		if deleted == len(keys) {
			break
		}
		cur, key = c.search(keys[deleted])
		at, value = cur.Seek(key)
		if !bytes.Equal(at, key) || !bytes.Equal(next, key) {
			break
		}
	}
	link := c.link(prev, next)
	if !sound {
		link = ^link
	}
	return deleted, c.relink(cur, prev, link, prevValue)
}

// Empty reports whether the chain is certain to hold no entry.
func (c Chain) Empty() bool {
	return c.linked(head, c.bucket().Get(head), nil)
}

// Entry is a step of a walk.
type Entry struct {
	// Key is nil on the last step, which stands for the end of the chain.
	Key, Payload []byte
	// Gap means that the link to here is broken: this key is not to be trusted,
	// or the one before it, or entries between them are missing.
	Gap bool
}

// Reader follows the links of a chain whose bucket is read some other way.
type Reader struct {
	chain Chain
	prev  []byte
	link  []byte
}

// NewReader starts before the head of the chain called name.
func NewReader(name []byte) *Reader { return &Reader{chain: Open(nil, name)} }

// Next takes the bucket's keys and values in order, and last a nil key. ok is false
// for the head, which is no entry.
func (r *Reader) Next(key, value []byte) (e Entry, ok bool) {
	_, ok = Parse(key, value)
	if ok || r.prev != nil {
		e = r.chain.step(r.prev, r.link, key, value)
	}
	r.prev, r.link = append(r.prev[:0], key...), append(r.link[:0], value[:min(linkSize, len(value))]...)
	return e, ok
}

// Parse reads one key and value of a chain's bucket, and checks no link. ok is false
// for the head.
func Parse(key, value []byte) (e Entry, ok bool) {
	return Entry{Key: key[min(1, len(key)):], Payload: value[min(linkSize, len(value)):]}, !bytes.Equal(key, head)
}

func (c Chain) step(prev, prevValue, key, value []byte) Entry {
	e, _ := Parse(key, value)
	e.Gap = !c.linked(prev, prevValue, key)
	return e
}

// From walks the entries from key on, in order, and then the end of the chain.
// The chain must not change meanwhile.
func (c Chain) From(key []byte) iter.Seq[Entry] {
	return func(yield func(Entry) bool) {
		start := stored(nil, key)
		cur := c.bucket().Cursor()
		at, _ := cur.Seek(start)
		prev, prevValue := before(cur, at)
		for at, value := cur.Seek(start); at != nil; at, value = cur.Next() {
			if !yield(c.step(prev, prevValue, at, value)) {
				return
			}
			prev, prevValue = at, value
		}
		yield(c.step(prev, prevValue, nil, nil))
	}
}

// Keys is From for a caller that must miss no key. It ends with ErrBroken if it might.
func (c Chain) Keys(from []byte) iter.Seq2[[]byte, error] {
	return func(yield func([]byte, error) bool) {
		// Links alone would not show that a damaged page had led the search past the start.
		if _, _, err := c.Get(from); err != nil {
			yield(nil, err)
			return
		}
		for e := range c.From(from) {
			if e.Gap {
				yield(nil, ErrBroken)
			}
			if e.Gap || e.Key == nil || !yield(e.Key, nil) {
				return
			}
		}
	}
}
