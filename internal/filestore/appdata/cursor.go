package appdata

import (
	"bytes"

	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// Cursor is bbolt's. It remembers a key and searches from there at each move, so the bucket may
// change meanwhile. A move returns a nil key at either end, and a nil value for a bucket.
type Cursor struct {
	bucket *Bucket
	// at is nil before the first move, and after a Seek past the last key, which sets pastEnd.
	at      []byte
	pastEnd bool
}

// Cursor returns one that is nowhere yet.
func (b *Bucket) Cursor() *Cursor { return &Cursor{bucket: b} }

// First moves to the first key.
func (c *Cursor) First() (key, value []byte, err error) { return c.Seek(nil) }

// Seek moves to the first key at or after seek.
func (c *Cursor) Seek(seek []byte) (key, value []byte, err error) {
	if len(seek) == 0 {
		seek = []byte{0} // the empty key has the sequence
	}
	c.at, c.pastEnd = nil, true
	return c.move(c.bucket.next(seek, true))
}

// Last moves to the last key.
func (c *Cursor) Last() (key, value []byte, err error) {
	c.at, c.pastEnd = nil, true
	return c.Prev()
}

// Next moves to the key after the current one.
func (c *Cursor) Next() (key, value []byte, err error) {
	if c.at == nil {
		return nil, nil, nil
	}
	return c.move(c.bucket.next(c.at, false))
}

// Prev moves to the key before the current one.
func (c *Cursor) Prev() (key, value []byte, err error) {
	if c.at == nil && !c.pastEnd {
		return nil, nil, nil
	}
	return c.move(c.bucket.previous(c.at))
}

// Delete deletes the current key, and stays there.
func (c *Cursor) Delete() error { return c.bucket.Delete(c.at) }

func (c *Cursor) move(e entry, err error) (key, value []byte, _ error) {
	if err != nil || e.kind == kindAbsent {
		return nil, nil, err
	}
	c.at, c.pastEnd = append(c.at[:0], e.key...), false
	if e.kind == kindBucket {
		return e.key, nil, nil
	}
	return e.key, e.value, nil
}

// next returns the first entry after key, or at it if that is included.
func (b *Bucket) next(key []byte, included bool) (e entry, err error) {
	if b.id != 0 {
		from := storedKey(b.id, key)
		if !included {
			from = append(from, 0)
		}
		e, err = b.listed(b.view.Ceiling(layout.SpaceValues, uvarint(b.id), from))
	}
	if err != nil || b.old == nil {
		return e, err
	}
	cursor := b.old.Cursor()
	at, value := cursor.Seek(key)
	if !included && bytes.Equal(at, key) {
		at, value = cursor.Next()
	}
	if at != nil && (e.kind == kindAbsent || bytes.Compare(at, e.key) < 0) {
		return oldEntry(at, value), nil
	}
	return e, nil
}

// previous returns the last entry before key, or the last of all if key is nil.
func (b *Bucket) previous(key []byte) (e entry, err error) {
	if b.id != 0 {
		end := storedKey(b.id, key)
		if key == nil {
			end[len(end)-1]++ // a uvarint ends below 0x80
		}
		e, err = b.listed(b.view.Below(layout.SpaceValues, uvarint(b.id), end))
	}
	if err != nil || b.old == nil {
		return e, err
	}
	cursor := b.old.Cursor()
	at, value := cursor.Last()
	if key != nil && bytes.Compare(at, key) >= 0 {
		cursor.Seek(key)
		at, value = cursor.Prev()
	}
	if bytes.Compare(at, e.key) > 0 {
		return oldEntry(at, value), nil
	}
	return e, nil
}

// listed parses what a search has found. A bucket's sequence is none of its keys.
func (d *data) listed(stored chain.Entry, err error) (entry, error) {
	if stored.Key == nil {
		return entry{}, damage(err)
	}
	e, err := d.read(stored.Key, stored.Payload)
	if err != nil || e.kind == kindSequence {
		return entry{}, damage(err)
	}
	return e, nil
}

func oldEntry(key, value []byte) entry {
	if value == nil {
		return entry{kind: kindBucket, key: key}
	}
	return entry{kindValue, key, value}
}
