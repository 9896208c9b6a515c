package layout

// Most rows end by expiring, and that is never logged. One entry of the header says which rows
// have expired, and so makes them all absent at once. They lie together at the start of settled/,
// and are dropped from there. Their pointers are stale: reads pass over them, and each goes when
// its bundle is next written. The invariants:
//
//   - A row's own bytes and its pointer each tell whether it has expired, under a checksum.
//   - The set of expired rows only grows, and only by rows that are wholly in the file.
//   - The head goes on counting a row that is dropped so, because frames that were logged
//     earlier do. Expiry.Dropped is the difference.

import (
	"bytes"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// Expiry says which rows have expired. It is zero in a file in which none has.
type Expiry struct {
	// A row that Expires has done so if it is due by Due, and was written by Revision.
	Due      driver.Time
	Revision uint64
	// Dropped counts, by state, the expired rows that were removed.
	Dropped [driver.Unknown + 1]int64
	// Stale is about how many pointers to such rows are left.
	Stale int64
}

// Covers reports whether a row has expired.
func (e *Expiry) Covers(row *driver.Row) bool {
	return row.Expires && row.Due <= e.Due && row.Revision <= e.Revision
}

// CoversPointer is Covers for the row that a pointer leads to.
func (e *Expiry) CoversPointer(pointer []byte) bool {
	return len(pointer) == PointerSize && pointer[0]&expiresBit != 0 && e.CoversSlot(pointer[1:])
}

// CoversSlot is Covers for the row in a slot, if that row Expires.
func (e *Expiry) CoversSlot(slot []byte) bool {
	if len(slot) != SlotSize {
		return false
	}
	due, revision := ParseSlot(slot)
	return due <= e.Due && revision <= e.Revision
}

// Live returns h with only the rows that the file still has in its counts.
func (e *Expiry) Live(h *Head) *Head {
	live := *h
	for state, n := range e.Dropped {
		live.Rows[state] -= n
	}
	return &live
}

// ReadExpiry returns the zero Expiry with an error.
func ReadExpiry(tx *bbolt.Tx) (e Expiry, err error) {
	if tx.Bucket(HeaderBucket).Get(ExpiryKey) == nil {
		var f Format
		if err := GetHeader(tx, FormatKey, &f); err != nil || f.Features&FeatureExpiry == 0 {
			return Expiry{}, err
		}
	}
	err = GetHeader(tx, ExpiryKey, &e)
	return e, err
}

// Expiry returns the zero Expiry if the entry is damaged. No pointer is believed then.
func (t *Table) Expiry() Expiry { return *t.expiry() }

func (t *Table) expiry() *Expiry {
	if t.cached.expiry == nil {
		e, err := ReadExpiry(t.Tx)
		t.cached.expiry, t.cached.expiryErr = &e, err
	}
	return t.cached.expiry
}

// SetExpiry refuses to replace an entry that is damaged.
func (t *Table) SetExpiry(e Expiry) error {
	old := t.Expiry()
	if t.cached.expiryErr != nil || e == old {
		return t.cached.expiryErr
	}
	t.cached.expiry = &e
	return errors.Join(SetFeature(t.Tx, FeatureExpiry, true), PutHeader(t.Tx, ExpiryKey, &e))
}

func (t *Table) stale(pointer []byte) bool { return t.expiry().CoversPointer(pointer) }

// Expire makes the rows that are due by now absent, if there are at least so many, and reports
// whether it did. delayed, unless it is nil, picks the rows whose retention downtime has
// lengthened. The first of those, and all that are due after it, stay.
func (t *Table) Expire(now driver.Time, least int, delayed func(since driver.Time) bool) (bool, error) {
	old := t.Expiry()
	next := old
	next.Due, next.Revision = now, t.Head.Revision
	found := 0
	cur, end := t.byDue(driver.Completed).Cursor(), AppendSlot(nil, now.Add(1), 0)
	for slot, value := cur.First(); slot != nil && bytes.Compare(slot, end) < 0 && (found < least || delayed != nil); slot, value = cur.Next() {
		row, sound := UnpackRow(slot, value)
		switch {
		case delayed != nil && !sound:
			return false, nil
		case !next.Covers(&row) || old.Covers(&row):
		case delayed != nil && delayed(row.Since):
			next.Due, end = row.Due-1, slot
		default:
			found++
		}
	}
	if found < least || next.Due < old.Due {
		return false, nil
	}
	return true, t.SetExpiry(next)
}

// DropExpired removes up to limit rows that expired covers, from the slot from on, but for those
// that kept picks. It returns how many, and the slot to go on from, which is nil after the last.
func (t *Table) DropExpired(expired *Expiry, from []byte, limit int, kept func(driver.ID) bool) (dropped int, next []byte, err error) {
	e, rows := t.Expiry(), t.byDue(driver.Completed)
	var slots [][]byte
	cur, end := rows.Cursor(), AppendSlot(nil, expired.Due.Add(1), 0)
	for slot, value := cur.Seek(from); slot != nil && bytes.Compare(slot, end) < 0; slot, value = cur.Next() {
		row, sound := UnpackRow(slot, value)
		if !sound || !expired.Covers(&row) || kept(row.ID) {
			continue
		}
		if len(slots) == limit {
			next = bytes.Clone(slot)
			break
		}
		yield(len(slots))
		slots = append(slots, slot)
		e.Dropped[row.State]++
	}
	for i, slot := range slots {
		yield(i)
		// A search that damage misleads would leave a row that is counted as dropped.
		if at, _ := cur.Seek(slot); !bytes.Equal(at, slot) {
			return 0, nil, damageOf(driver.ID{}, chain.ErrBroken)
		}
		if err := cur.Delete(); err != nil {
			return 0, nil, err
		}
	}
	if len(slots) == 0 {
		return 0, nil, nil
	}
	e.Stale += int64(len(slots))
	return len(slots), next, t.SetExpiry(e)
}

// Cleaner removes the stale pointers from bundles that nothing else writes, such as those of
// keys that arrive in order, or of a scope that is no longer used. It passes over damage.
type Cleaner struct {
	pendingDone bool
	changed     bool
	scope, key  []byte // where the next call goes on
	// Done is set once the whole index has been cleaned.
	Done bool
}

// Next cleans about so many bundles, and reports whether that changed anything.
func (c *Cleaner) Next(t *Table, bundles int) (changed bool, err error) {
	before := t.Expiry()
	c.changed = false
	err = c.next(t, bundles)
	return c.changed || t.Expiry() != before, damageOf(driver.ID{}, err)
}

func (c *Cleaner) next(t *Table, bundles int) error {
	if !c.pendingDone {
		if pending, _ := t.pending(); pending != nil {
			if err := errors.Join(c.clean(t, pending, &bundles), t.dropPendingIfEmpty(pending)); err != nil || c.key != nil {
				return err
			}
		}
		c.pendingDone, c.key = true, nil
	}
	for bundles > 0 {
		name, _ := t.Tx.Bucket(ScopesBucket).Cursor().Seek(c.scope)
		name = name[:min(len(name), bbolt.MaxKeySize)] // a wrong length must not be copied
		if name == nil || bytes.Compare(name, c.scope) < 0 {
			e := t.Expiry()
			e.Stale, c.Done = 0, true
			return t.SetExpiry(e)
		}
		if !bytes.Equal(name, c.scope) {
			c.scope, c.key = bytes.Clone(name), nil
		}
		bundles--
		if scope, _ := t.scope(string(c.scope)); scope != nil {
			if err := errors.Join(c.clean(t, scope, &bundles), t.dropIfEmpty(string(c.scope), scope)); err != nil || c.key != nil {
				return err
			}
		}
		c.scope, c.key = successor(c.scope), nil
	}
	return nil
}

// clean leaves c.key nil if it reaches the end of the map.
func (c *Cleaner) clean(t *Table, index *packed.Map, bundles *int) (err error) {
	defer t.countRemoved(index)
	for {
		var changed bool
		c.key, changed, err = index.Clean(c.key)
		c.changed = c.changed || changed
		*bundles--
		yield(*bundles)
		if err != nil || c.key == nil || *bundles <= 0 {
			return err
		}
	}
}
