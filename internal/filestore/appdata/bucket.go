package appdata

import (
	"bytes"

	"go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// maxValue leaves room for the rest of an entry within bbolt's limit on a value.
const maxValue = bbolt.MaxValueSize - 1024

// data is what the buckets of one transaction share.
type data struct {
	view   *layout.View
	cipher driver.Cipher
	// parents has the bucket around each that was opened, and deleted the buckets that are gone.
	parents map[uint64]uint64
	deleted map[uint64]bool
}

// Bucket has the methods of bbolt's, and refuses what that does with the same errors. Any
// other error matches driver.ErrDamaged or driver.ErrKeyNeeded, and a page that cannot be read may cause a panic.
type Bucket struct {
	*data
	// id is zero for a bucket that only format 1's place has.
	id uint64
	// old is the part that Migrate has yet to move, or nil. Nothing may be written while there is one.
	old *bbolt.Bucket
}

// Root returns the outermost bucket. unmigrated means that Migrate may have more to move.
func Root(view *layout.View, c driver.Cipher, unmigrated bool) *Bucket {
	b := &Bucket{data: &data{view: view, cipher: c, parents: map[uint64]uint64{}}, id: rootID}
	if unmigrated {
		b.old = view.Tx.Bucket(layout.DataBucket)
	}
	return b
}

func (d *data) find(id uint64, key []byte) (entry, error) {
	stored := storedKey(id, key)
	payload, found, err := d.view.Get(layout.SpaceValues, stored)
	if !found {
		return entry{}, damage(err)
	}
	e, err := d.read(stored, payload)
	return e, damage(err)
}

func (b *Bucket) find(key []byte) (entry, error) {
	if b.id == 0 || len(key) == 0 {
		return entry{}, nil
	}
	return b.data.find(b.id, key)
}

// Get returns nil if the key is absent or names a bucket.
func (b *Bucket) Get(key []byte) ([]byte, error) {
	e, err := b.find(key)
	switch {
	case e.kind == kindValue:
		return e.value, nil
	case err == nil && b.old != nil:
		return b.old.Get(key), nil
	}
	return nil, err
}

// replaceable reports whether a key has a value, and fails if it names a bucket. The value need not be
// sound, since to replace or delete it is how an application mends it.
func (b *Bucket) replaceable(key []byte) (found bool, err error) {
	if b.deleted[b.id] {
		return false, bolterrors.ErrBucketNotFound
	}
	stored := storedKey(b.id, key)
	payload, found, err := b.view.Get(layout.SpaceValues, stored)
	if !found || claimsValue(payload) {
		return found, damage(err)
	}
	if _, _, err := parse(stored, payload); err != nil {
		return false, damage(err)
	}
	return false, bolterrors.ErrIncompatibleValue
}

// Put copies the key and the value.
func (b *Bucket) Put(key, value []byte) error {
	switch {
	case len(key) == 0:
		return bolterrors.ErrKeyRequired
	case len(key) > bbolt.MaxKeySize:
		return bolterrors.ErrKeyTooLarge
	case len(value) > maxValue:
		return bolterrors.ErrValueTooLarge
	}
	found, err := b.replaceable(key)
	if err == nil {
		b.write(b.id, entry{kindValue, key, value}, !found)
	}
	return err
}

// Delete does nothing if the key is absent.
func (b *Bucket) Delete(key []byte) error {
	if len(key) == 0 {
		return nil
	}
	found, err := b.replaceable(key)
	if found {
		b.remove(storedKey(b.id, key))
	}
	return err
}

func (d *data) remove(stored []byte) {
	d.view.Write(&layout.Edit{Space: layout.SpaceValues, Key: string(stored), Deleted: true})
}

func (b *Bucket) child(id uint64) *Bucket {
	b.parents[id] = b.id
	return &Bucket{data: b.data, id: id}
}

// Bucket returns nil if the name is absent or has a value.
func (b *Bucket) Bucket(name []byte) (*Bucket, error) {
	e, err := b.find(name)
	if err != nil {
		return nil, err
	}
	var old *bbolt.Bucket
	if b.old != nil {
		old = b.old.Bucket(name)
	}
	switch {
	case e.kind == kindBucket:
		child := b.child(e.number())
		child.old = old
		return child, nil
	case old != nil:
		return &Bucket{data: b.data, old: old}, nil
	}
	return nil, nil
}

// CreateBucket makes a bucket within b. If there is one, it returns that only if mayExist is set.
func (b *Bucket) CreateBucket(name []byte, mayExist bool) (*Bucket, error) {
	e, err := b.find(name)
	switch {
	case err != nil:
		return nil, err
	case len(name) == 0:
		return nil, bolterrors.ErrBucketNameRequired
	case b.deleted[b.id]:
		return nil, bolterrors.ErrBucketNotFound
	case e.kind == kindValue:
		return nil, bolterrors.ErrIncompatibleValue
	case e.kind == kindBucket && mayExist:
		return b.child(e.number()), nil
	case e.kind == kindBucket:
		return nil, bolterrors.ErrBucketExists
	}
	made, err := b.nextSequence(counterID)
	if err != nil {
		return nil, err
	}
	b.write(b.id, entry{kindBucket, name, uvarint(rootID + made)}, true)
	return b.child(rootID + made), nil
}

// findBucket returns the entry of a bucket that must be there.
func (b *Bucket) findBucket(name []byte) (entry, error) {
	e, err := b.find(name)
	switch {
	case err != nil || e.kind == kindBucket:
		return e, err
	case e.kind == kindAbsent:
		return e, bolterrors.ErrBucketNotFound
	}
	return e, bolterrors.ErrIncompatibleValue
}

// DeleteBucket deletes a bucket and all within it.
func (b *Bucket) DeleteBucket(name []byte) error {
	e, err := b.findBucket(name)
	if err != nil {
		return err
	}
	b.remove(storedKey(b.id, name))
	if b.deleted == nil {
		b.deleted = map[uint64]bool{}
	}
	for left := []uint64{e.number()}; len(left) > 0; left = left[1:] {
		within, err := b.empty(left[0])
		if err != nil {
			return err
		}
		left = append(left, within...)
	}
	return nil
}

// empty removes the entries of one bucket, and returns the buckets that were among them.
func (d *data) empty(id uint64) (within []uint64, err error) {
	d.deleted[id] = true
	prefix := uvarint(id)
	for from := prefix; ; {
		stored, err := d.view.Ceiling(layout.SpaceValues, prefix, from)
		if stored.Key == nil {
			return within, damage(err)
		}
		if !claimsValue(stored.Payload) {
			e, err := d.read(stored.Key, stored.Payload)
			if err != nil {
				return nil, damage(err)
			}
			if e.kind == kindBucket {
				within = append(within, e.number())
			}
		}
		d.remove(stored.Key)
		from = append(bytes.Clone(stored.Key), 0)
	}
}

// MoveBucket moves a bucket from b into another.
func (b *Bucket) MoveBucket(name []byte, to *Bucket) error {
	if to.data != b.data {
		return bolterrors.ErrDifferentDB
	}
	moved, err := b.findBucket(name)
	if err != nil {
		return err
	}
	there, err := to.find(name)
	switch {
	case err != nil:
		return err
	case to.id == b.id, to.isWithin(moved.number()):
		return bolterrors.ErrSameBuckets
	case b.deleted[to.id]:
		return bolterrors.ErrBucketNotFound
	case there.kind == kindBucket:
		return bolterrors.ErrBucketExists
	case there.kind == kindValue:
		return bolterrors.ErrIncompatibleValue
	}
	b.remove(storedKey(b.id, name))
	b.write(to.id, moved, true)
	b.parents[moved.number()] = to.id
	return nil
}

// isWithin reports whether b is the bucket with an ID, or lies inside it.
func (b *Bucket) isWithin(id uint64) bool {
	at := b.id
	for at != id && at > rootID {
		at = b.parents[at]
	}
	return at == id
}

// Sequence returns the bucket's counter.
func (b *Bucket) Sequence() (uint64, error) {
	if b.old != nil && (b.id == 0 || b.old.Sequence() != 0) {
		return b.old.Sequence(), nil
	}
	e, err := b.data.find(b.id, nil)
	return e.number(), err
}

// SetSequence sets the bucket's counter.
func (b *Bucket) SetSequence(n uint64) error {
	if b.deleted[b.id] {
		return bolterrors.ErrBucketNotFound
	}
	_, found, err := b.view.Get(layout.SpaceValues, uvarint(b.id))
	if err == nil {
		b.write(b.id, entry{kind: kindSequence, value: uvarint(n)}, !found)
	}
	return damage(err)
}

// NextSequence adds one to the bucket's counter, and returns that.
func (b *Bucket) NextSequence() (uint64, error) {
	if b.deleted[b.id] {
		return 0, bolterrors.ErrBucketNotFound
	}
	return b.nextSequence(b.id)
}

func (d *data) nextSequence(id uint64) (uint64, error) {
	e, err := d.find(id, nil)
	if err != nil {
		return 0, err
	}
	next := e.number() + 1
	d.write(id, entry{kind: kindSequence, value: uvarint(next)}, e.kind == kindAbsent)
	return next, nil
}
