package onceward

import (
	"bytes"
	"cmp"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/recent"
	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/tray"
)

// table reads and writes rows, laid out as bucket.go says, in one transaction.
// What it returns dies with that transaction.
type table struct {
	tx *bbolt.Tx
	// head is read by writeTable, and written back by save.
	head head
	// db is set in a write to the store's own file.
	db *boltfile.File
	// write is needed by swap alone.
	write recent.Write
	// roster is told of each key that is written.
	roster *roster
	// barred counts the keys that a checkpoint could not file.
	barred int
	// priority and largestRow describe the changes so far, for the room that they may use.
	priority   priority
	largestRow int64
	// admits, if set, may refuse a swap that starts work.
	admits func() error
	// kept has what look-ups use again and again. The scope is the last one asked for.
	kept struct {
		running, scope *chain.Chain
		name           string
		settled        *bbolt.Cursor
		tray           *tray.Tray
		noTray         bool
		key            []byte
	}
}

func writeTable(tx *bbolt.Tx) (*table, error) {
	t := &table{tx: tx}
	return t, getHeader(tx, headKey, &t.head)
}

func (t *table) save() error { return putHeader(t.tx, headKey, &t.head) }

func (t *table) chain(name []byte) chain.Chain { return chain.Open(t.tx.Bucket(name), name) }

func (t *table) running() chain.Chain {
	if t.kept.running == nil {
		t.kept.running = new(t.chain(runningBucket).Kept())
	}
	return *t.kept.running
}

// runningKey returns the key of a running row, until the next call of this or scopeKey.
func (t *table) runningKey(id storage.ID) []byte {
	t.kept.key = appendID(t.kept.key[:0], id)
	return t.kept.key
}

// scopeKey is runningKey for a scope's chain.
func (t *table) scopeKey(id storage.ID) []byte {
	t.kept.key = append(t.kept.key[:0], id.Key...)
	return t.kept.key
}

// seek returns a cursor on the row at a location, and that row's value or nil.
func (t *table) seek(at location) (*bbolt.Cursor, []byte) {
	cur := t.kept.settled
	if at.state == storage.Unknown {
		cur = t.byDue(at.state).Cursor()
	} else if cur == nil {
		cur = t.byDue(at.state).Cursor()
		t.kept.settled = cur
	}
	if slot, value := cur.Seek(at.slot); bytes.Equal(slot, at.slot) {
		return cur, value
	}
	return cur, nil
}

// byDue returns the bucket for rows in a state other than running.
func (t *table) byDue(state storage.State) *bbolt.Bucket {
	b := t.tx.Bucket(bucketOf(state))
	b.FillPercent = 1 // rows arrive in nearly the order of their slots
	return b
}

// scope returns a scope's chain. With a nil error, not found is certain.
func (t *table) scope(name string) (c chain.Chain, found bool, err error) {
	if t.kept.scope != nil && t.kept.name == name {
		return *t.kept.scope, true, nil
	}
	defer chain.Unreadable(&err)
	key := []byte(name)
	if b := t.tx.Bucket(scopesBucket).Bucket(key); b != nil {
		t.kept.scope, t.kept.name = new(chain.Open(b, key).Kept()), name
		return *t.kept.scope, true, nil
	}
	if _, listed, err := t.chain(namesBucket).Get(key); listed || err != nil {
		return chain.Chain{}, false, chain.ErrBroken
	}
	return chain.Chain{}, false, nil
}

// location is where a row is. Its state is Absent if there is none.
type location struct {
	state storage.State
	slot  []byte
	// value is set for a running row, which is found and read in one step.
	value []byte
}

func (l location) revision() uint64 {
	if l.state == storage.Absent {
		return 0
	}
	_, revision := parseSlot(l.slot)
	return revision
}

func runningAt(payload []byte) (location, error) {
	if len(payload) < slotSize {
		return location{}, chain.ErrBroken
	}
	return location{state: storage.Running, slot: payload[:slotSize], value: payload[slotSize:]}, nil
}

func pointedAt(pointer []byte) (location, error) {
	if len(pointer) != pointerSize || storage.State(pointer[0]) <= storage.Running || storage.State(pointer[0]) > storage.Unknown {
		return location{}, chain.ErrBroken
	}
	return location{state: storage.State(pointer[0]), slot: pointer[1:]}, nil
}

// locate finds a row without reading it. It is absent only if all three places where
// it could be prove so; damage in one does not hide a row in another.
func (t *table) locate(id storage.ID) (location, error) {
	payload, found, notRunning := t.running().Get(t.runningKey(id))
	if found {
		at, err := runningAt(payload)
		return at, damageOf(id, err)
	}
	scope, found, notFiled := t.scope(id.Scope)
	if found {
		payload, found, notFiled = scope.Get(t.scopeKey(id))
	}
	var notInTray error
	if !found {
		payload, found, notInTray = t.inTray(id)
	}
	if !found {
		return location{}, damageOf(id, cmp.Or(notFiled, notInTray, notRunning))
	}
	at, err := pointedAt(payload)
	return at, damageOf(id, err)
}

// damageOf puts a broken chain down to a record.
func damageOf(id storage.ID, err error) error {
	if errors.Is(err, chain.ErrBroken) {
		return storage.Damaged(id, err.Error())
	}
	return err
}

// read returns the row at a location, after checking that it is id's.
func (t *table) read(id storage.ID, at location) (storage.Row, error) {
	if at.state == storage.Absent {
		return storage.Row{ID: id}, nil
	}
	if at.state != storage.Running {
		if _, at.value = t.seek(at); at.value == nil {
			return storage.Row{}, storage.Damaged(id, "the index leads to no record")
		}
	}
	row, ok := unpackRow(at.slot, at.value)
	if !ok || row.ID != id || row.State != at.state {
		return storage.Row{}, storage.Damaged(id, "the record fails its checksum")
	}
	return row, nil
}

func (t *table) get(id storage.ID) (storage.Row, error) {
	at, err := t.locate(id)
	if err != nil {
		return storage.Row{}, err
	}
	return t.read(id, at)
}

// swap applies one swap, or sets its Err and changes nothing. An error returned
// means that the transaction is half changed and must be rolled back.
func (t *table) swap(s *storage.Swap) error {
	var at location
	if s.Err = nil; !t.write.Touch(s.Row.ID) {
		if at, s.Err = t.locate(s.Row.ID); s.Err != nil {
			return nil //nolint:nilerr // the swap carries it, and the transaction is sound
		}
	}
	if at.revision() != s.From {
		s.Err = storage.ErrConflict
		return nil
	}
	if t.admits != nil && journal.Starts(at.state, s.Row.State) {
		if s.Err = t.admits(); s.Err != nil {
			return nil //nolint:nilerr // as above
		}
	}
	if s.Row.Revision = 0; s.Row.State != storage.Absent {
		t.head.Revision++
		s.Row.Revision = t.head.Revision
	}
	t.weigh(at, &s.Row)
	return damageOf(s.Row.ID, t.replace(at, &s.Row))
}

// replace puts row, which has its revision, in place of the one at old.
func (t *table) replace(old location, row *storage.Row) error {
	t.roster.add(row.ID)
	indexed := func(s storage.State) bool { return s > storage.Running }
	if old.state != storage.Absent {
		t.head.Rows[old.state]--
	}
	if row.State != storage.Absent {
		t.head.Rows[row.State]++
	}

	var err error
	switch {
	case row.State == storage.Running:
		err = t.running().Put(t.runningKey(row.ID), packRow(row))
	case old.state == storage.Running:
		err = t.running().Delete(t.runningKey(row.ID))
	}
	if err == nil && indexed(old.state) {
		err = t.deleteRow(old)
	}
	switch {
	case err != nil:
		return err
	case indexed(row.State):
		packed := packRow(row)
		if err := t.byDue(row.State).Put(packed[:slotSize], packed[slotSize:]); err != nil {
			return err
		}
		return t.index(row)
	case indexed(old.state):
		return t.unindex(row.ID)
	}
	return nil
}

func (t *table) deleteRow(at location) error {
	cur, value := t.seek(at)
	if value == nil {
		return chain.ErrBroken
	}
	return cur.Delete()
}

// index points row's key at it.
func (t *table) index(row *storage.Row) error {
	if _, err := t.untray(row.ID); err != nil {
		return err
	}
	return t.point(row.ID, packPointer(row))
}

// point puts a pointer in a scope's bucket, which it makes if need be.
func (t *table) point(id storage.ID, pointer []byte) error {
	scope, found, err := t.scope(id.Scope)
	if err != nil {
		return err
	}
	if !found {
		name := []byte(id.Scope)
		b, err := t.tx.Bucket(scopesBucket).CreateBucket(name)
		if err != nil {
			return err
		}
		if scope, err = chain.Create(b, name); err != nil {
			return err
		}
		if err := t.chain(namesBucket).Put(name, nil); err != nil {
			return err
		}
	}
	return scope.Put(t.scopeKey(id), pointer)
}

// unindex removes a key, and its scope's bucket with the last one.
func (t *table) unindex(id storage.ID) error {
	if found, err := t.untray(id); found {
		return err
	}
	scope, found, err := t.scope(id.Scope)
	if !found {
		return err
	}
	if err := scope.Delete(t.scopeKey(id)); err != nil || !scope.Empty() {
		return err
	}
	t.kept.scope = nil
	if err := t.db.DeleteEmptied(t.tx.Bucket(scopesBucket), []byte(id.Scope)); err != nil {
		return err
	}
	return t.chain(namesBucket).Delete([]byte(id.Scope))
}
