package layout

import (
	"bytes"
	"cmp"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// Table reads and writes rows in one transaction. What it returns dies with that transaction.
type Table struct {
	Tx *bbolt.Tx
	// Head is read by OpenForWrite, and written back by Save.
	Head Head
	// Barred counts the keys that were written where the index is broken. Reads of them
	// fail until a repair.
	Barred int
	// InPlace is as in package packed.
	InPlace bool

	// bundleBytes is as in package packed. removed counts the stale pointers that are gone.
	bundleBytes, removed int
	// file is nil in a draft, and in a snapshot that is known to be durable.
	file *boltfile.File
	// cached has what look-ups use again and again. The scope is the last one asked for.
	cached struct {
		running   *chain.Chain
		scope     *packed.Map
		expiry    *Expiry
		expiryErr error
		name      string
		settled   *bbolt.Cursor
		pending   *packed.Map
		noPending bool
		key       []byte
	}
}

// Open returns a table for reading, or for a writer that keeps the head itself.
func Open(tx *bbolt.Tx) *Table { return &Table{Tx: tx} }

// Peek returns a table for reading in a transaction that may not be durable yet.
func Peek(tx *bbolt.Tx, file *boltfile.File) *Table { return &Table{Tx: tx, file: file} }

// OpenForWrite returns a table with its head. file is nil if tx is a draft's.
func OpenForWrite(tx *bbolt.Tx, file *boltfile.File) (*Table, error) {
	t := &Table{Tx: tx, file: file}
	return t, GetHeader(tx, HeadKey, &t.Head)
}

// Save writes the head.
func (t *Table) Save() error {
	if t.removed > 0 {
		e := t.Expiry()
		e.Stale = max(e.Stale-int64(t.removed), 0)
		if err := t.SetExpiry(e); err != nil {
			return err
		}
	}
	return PutHeader(t.Tx, HeadKey, &t.Head)
}

func (t *Table) chain(name []byte) chain.Chain { return chain.Open(t.Tx.Bucket(name), name) }

func (t *Table) running() chain.Chain {
	if t.cached.running == nil {
		t.cached.running = new(t.chain(RunningBucket).Kept())
	}
	return *t.cached.running
}

// runningKey returns the key of a running row. It and the next two share one buffer.
func (t *Table) runningKey(id driver.ID) []byte {
	t.cached.key = AppendID(t.cached.key[:0], id)
	return t.cached.key
}

// scopeKey returns a row's key in its scope's map.
func (t *Table) scopeKey(id driver.ID) []byte {
	t.cached.key = append(t.cached.key[:0], id.Key...)
	return t.cached.key
}

// pendingKey returns a row's key in the pending index.
func (t *Table) pendingKey(id driver.ID) []byte {
	t.cached.key = appendPendingKey(t.cached.key[:0], id)
	return t.cached.key
}

// seek returns a cursor on the row at a location, and that row's value or nil.
func (t *Table) seek(at location) (*bbolt.Cursor, []byte) {
	cur := t.cached.settled
	if at.state == driver.Unknown {
		cur = t.byDue(at.state).Cursor()
	} else if cur == nil {
		cur = t.byDue(at.state).Cursor()
		t.cached.settled = cur
	}
	if slot, value := cur.Seek(at.slot); bytes.Equal(slot, at.slot) {
		return cur, value
	}
	return cur, nil
}

// byDue returns the bucket for rows in a state other than running.
func (t *Table) byDue(state driver.State) *bbolt.Bucket {
	b := t.Tx.Bucket(BucketOf(state))
	b.FillPercent = 1 // rows arrive in nearly the order of their slots
	return b
}

// openIndex returns a part of the index, which leaves out the pointers to expired rows.
func (t *Table) openIndex(b *bbolt.Bucket, name []byte) *packed.Map {
	m := packed.Open(b, name)
	m.Stale = t.stale
	return m
}

// scope returns a scope's part of the index, or nil. With a nil error, that is certain.
func (t *Table) scope(name string) (_ *packed.Map, err error) {
	if t.cached.scope != nil && t.cached.name == name {
		return t.cached.scope, nil
	}
	defer chain.Unreadable(&err)
	key, scopes := []byte(name), t.Tx.Bucket(ScopesBucket)
	// To open a bucket, bbolt may copy as many bytes as its entry claims.
	if boltfile.Mapped(t.Tx).OverlongBucket(uint64(scopes.Root()), key) {
		return nil, chain.ErrBroken
	}
	if b := scopes.Bucket(key); b != nil {
		t.cached.scope, t.cached.name = t.openIndex(b, key), name
		return t.cached.scope, nil
	}
	if _, listed, err := t.chain(NamesBucket).Get(key); listed || err != nil {
		return nil, chain.ErrBroken
	}
	return nil, nil
}

// location is where a row is. Its state is Absent if there is none.
type location struct {
	state   driver.State
	expires bool
	slot    []byte
	// value is set for a running row, which is found and read in one step.
	value []byte
}

func (l location) version() Version {
	if l.state == driver.Absent {
		return Version{}
	}
	due, revision := ParseSlot(l.slot)
	return Version{State: l.state, Expires: l.expires, Due: due, Revision: revision}
}

func runningAt(payload []byte) (location, error) {
	if len(payload) < SlotSize {
		return location{}, chain.ErrBroken
	}
	return location{state: driver.Running, slot: payload[:SlotSize], value: payload[SlotSize:]}, nil
}

func pointedAt(pointer []byte) (location, error) {
	if len(pointer) != PointerSize {
		return location{}, chain.ErrBroken
	}
	state, expires := UnpackState(pointer[0])
	if !Indexed(state) || state > driver.Unknown {
		return location{}, chain.ErrBroken
	}
	return location{state: state, expires: expires, slot: pointer[1:]}, nil
}

// locate finds a row without reading it. It is absent only if all three places where
// it could be prove so; damage in one does not hide a row in another.
func (t *Table) locate(id driver.ID) (location, error) {
	payload, found, notRunning := t.running().Get(t.runningKey(id))
	if found {
		at, err := runningAt(payload)
		return at, damageOf(id, err)
	}
	at, notIndexed := t.locateIndexed(id)
	if at.state == driver.Absent {
		return at, damageOf(id, cmp.Or(notIndexed, notRunning))
	}
	return at, nil
}

// locateIndexed is locate for a row that is not running.
func (t *Table) locateIndexed(id driver.ID) (location, error) {
	scope, notInScope := t.scope(id.Scope)
	if scope != nil {
		var at location
		if at, notInScope = t.find(scope, t.scopeKey(id)); at.state != driver.Absent {
			return at, nil
		}
	}
	pending, notPending := t.pending()
	if pending != nil {
		var at location
		if at, notPending = t.find(pending, t.pendingKey(id)); at.state != driver.Absent {
			return at, nil
		}
	}
	return location{}, cmp.Or(notInScope, notPending)
}

// find looks a key up in one part of the index. A row that has expired is absent.
func (t *Table) find(index *packed.Map, key []byte) (location, error) {
	pointer, found, err := index.Get(key)
	switch {
	case !found:
		return location{}, err
	case !t.stale(pointer):
		if t.cached.expiryErr != nil { // it may be stale, and hide the live one
			return location{}, t.cached.expiryErr
		}
		return pointedAt(pointer)
	case t.file != nil && !t.Tx.Writable():
		// A write that takes the row for absent must not outlive the commit that says so.
		return location{}, t.file.AwaitDurable(t.Tx)
	}
	return location{}, nil
}

// Version returns enough of a row to check a swap against it, without reading the row.
func (t *Table) Version(id driver.ID) (Version, error) {
	at, err := t.locate(id)
	return at.version(), err
}

// Superseding returns the row in the index that is later than a running row of the same key,
// or an absent one. Only a dropped write leaves such a pair.
func (t *Table) Superseding(running *driver.Row) driver.Row {
	at, _ := t.locateIndexed(running.ID)
	if at.version().Revision <= running.Revision {
		return driver.Row{}
	}
	row, err := t.read(running.ID, at)
	if err != nil {
		return driver.Row{ID: running.ID, State: at.state, Damage: err}
	}
	row.Data = bytes.Clone(row.Data)
	return row
}

// damageOf puts a broken chain down to a record.
func damageOf(id driver.ID, err error) error {
	if errors.Is(err, chain.ErrBroken) {
		return driver.Damaged(id, err.Error())
	}
	return err
}

// read returns the row at a location, after checking that it is id's.
func (t *Table) read(id driver.ID, at location) (driver.Row, error) {
	if at.state == driver.Absent {
		return driver.Row{ID: id}, nil
	}
	if at.state != driver.Running {
		_, at.value = t.seek(at)
		if at.value == nil {
			return driver.Row{}, driver.Damaged(id, "the index leads to no record")
		}
	}
	row, ok := UnpackRow(at.slot, at.value)
	if !ok || row.ID != id || row.State != at.state {
		return driver.Row{}, driver.Damaged(id, "the record fails its checksum")
	}
	return row, nil
}

// Get returns a row, which may be absent.
func (t *Table) Get(id driver.ID) (driver.Row, error) {
	at, err := t.locate(id)
	if err != nil {
		return driver.Row{}, err
	}
	return t.read(id, at)
}

// SetHolder gives the constraint under a key to holder, or frees it if that is empty.
func (t *Table) SetHolder(key []byte, holder string) error {
	if holder == "" {
		return t.chain(UniqueBucket).Delete(key)
	}
	return t.chain(UniqueBucket).Put(key, sealed(key, []byte(holder)))
}
