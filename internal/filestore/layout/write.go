package layout

import (
	"errors"
	"runtime"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
)

// Version is enough of a row to find it. Its State is Absent if there is none.
type Version struct {
	State    driver.State
	Expires  bool
	Due      driver.Time
	Revision uint64
}

// Change puts Row, or nothing if its State is Absent, in place of Was.
type Change struct {
	driver.Row
	Was Version
}

// Version returns the version that the change makes.
func (c *Change) Version() Version { return Version{c.State, c.Expires, c.Due, c.Revision} }

// StartsWork reports whether the change adds a key or starts an attempt. Such a change is
// refused sooner than one that follows up on work which has begun.
func (c *Change) StartsWork() bool {
	return c.Was.State != c.State && (c.Was.State == driver.Absent || c.State == driver.Running)
}

// Indexed reports whether rows in a state lie in order of due time, with a pointer in the index.
func Indexed(state driver.State) bool { return state > driver.Running }

// Add gives a change its revision, and counts it.
func (h *Head) Add(c *Change) {
	if c.Was.State != driver.Absent {
		h.Rows[c.Was.State]--
	}
	if c.State != driver.Absent {
		h.Rows[c.State]++
		h.Revision++
		c.Revision = h.Revision
	}
}

// Step is one commit of a checkpoint. Each part must do no harm if it is done again.
//
// Rows lie in order of due time, and the index in order of key. Steps take each in its own
// order, so that a checkpoint writes every page about once.
type Step struct {
	// Drop and Put remove and add rows that are not running, and leave the index alone.
	Drop []Version
	Put  []*Change
	// Link brings the index and the running rows up to date.
	Link []*Change
	// MaxPending, if not zero, sends new keys to the pending index, which may hold so many.
	// Such a step is the exception: it is done only once.
	MaxPending int
	// Seq is the last frame of the checkpoint.
	Seq uint64
	// Head is set on the last step.
	Head *Head
}

// Rows counts the changes in the step.
func (s *Step) Rows() int { return len(s.Drop) + len(s.Put) + len(s.Link) }

// Write makes one change whole. The caller brings the head up to date.
func (t *Table) Write(c *Change) error {
	var s Step
	if Indexed(c.Was.State) {
		s.Drop = []Version{c.Was}
	}
	if Indexed(c.State) {
		s.Put = []*Change{c}
	}
	s.Link = []*Change{c}
	return damageOf(c.ID, t.writeRows(&s))
}

// Apply does a step of a checkpoint, and records how far that has come.
func (t *Table) Apply(s *Step) error {
	if err := t.writeRows(s); err != nil {
		return err
	}
	var stored bindingEntry
	if err := GetHeader(t.Tx, BindingKey, &stored); err != nil {
		return err
	}
	stored.Applying = s.Seq
	if s.Head != nil {
		stored.Applied, t.Head = s.Seq, *s.Head
	}
	return PutHeader(t.Tx, BindingKey, &stored)
}

// writeRows is the one writer of rows.
func (t *Table) writeRows(s *Step) error {
	for i, v := range s.Drop {
		yield(i)
		if err := t.byDue(v.State).Delete(AppendSlot(nil, v.Due, v.Revision)); err != nil {
			return err
		}
	}
	for i, c := range s.Put {
		yield(i)
		row := PackRow(&c.Row)
		if err := t.byDue(c.State).Put(row[:SlotSize], row[SlotSize:]); err != nil {
			return err
		}
	}
	for i, c := range s.Link {
		yield(i)
		if err := t.link(c); err != nil {
			return err
		}
	}
	return nil
}

// yield lets callers run every so many rows. With few cores they would otherwise wait
// out a checkpoint's time slice, which is as long as dozens of flushes.
func yield(row int) {
	if row%32 == 31 {
		runtime.Gosched()
	}
}

// link updates the running rows and the index. The change may have been acknowledged, so a
// broken chain cannot refuse it. Where the key would then read as absent, or as it was
// before, it is barred.
func (t *Table) link(c *Change) (err error) {
	switch {
	case c.State == driver.Running:
		err = t.running().Force(AppendID(nil, c.ID), PackRow(&c.Row))
	case c.Was.State == driver.Running:
		err = t.unlinkRunning(c.ID)
	}
	if err != nil {
		return err
	}
	switch {
	case Indexed(c.State):
		// A wrong key may mislead a search only until its page changes, and the chain
		// would then prove this key absent.
		err = t.index(&c.Row)
		if errors.Is(err, chain.ErrBroken) {
			return t.bar(c.ID)
		}
	case Indexed(c.Was.State):
		err = t.unindex(c.ID)
		if errors.Is(err, chain.ErrBroken) {
			return nil // the pointer has gone already, or it leads to no row, which a read reports
		}
	}
	return err
}

// unlinkRunning removes a running row, which would otherwise hide its outcome.
func (t *Table) unlinkRunning(id driver.ID) error {
	running, key := t.running(), AppendID(nil, id)
	if err := running.Delete(key); !errors.Is(err, chain.ErrBroken) {
		return err
	}
	if _, found, err := running.Get(key); found || err != nil {
		return t.bar(id)
	}
	return nil // the step was done before
}

// bar writes an empty running entry, which makes reads of the key fail until a repair finds its row.
func (t *Table) bar(id driver.ID) error {
	t.Barred++
	return t.running().Force(AppendID(nil, id), nil)
}

// DeleteRunningCopy removes a running row that the head does not count. A copy that a
// search cannot find hides nothing, and is left.
func (t *Table) DeleteRunningCopy(id driver.ID) error {
	err := t.running().Delete(t.runningKey(id))
	if errors.Is(err, chain.ErrBroken) {
		return nil
	}
	return err
}

// Probe rewrites the pages that a reservation and its outcome would, and leaves them as they were.
func (t *Table) Probe() error {
	// No record has an empty scope, or revision zero.
	key := AppendID(nil, driver.ID{})
	if err := t.running().Put(key, nil); err != nil {
		return damageOf(driver.ID{}, err)
	}
	if err := t.running().Delete(key); err != nil {
		return damageOf(driver.ID{}, err)
	}
	settled, slot := t.byDue(driver.Completed), AppendSlot(nil, driver.Never, 0)
	return errors.Join(settled.Put(slot, nil), settled.Delete(slot))
}

// index points row's key at it.
func (t *Table) index(row *driver.Row) error {
	if _, err := t.deletePending(row.ID); err != nil {
		return err
	}
	return t.point(row.ID, PackPointer(row))
}

// point puts a pointer in a scope's bucket, which it makes if need be.
func (t *Table) point(id driver.ID, pointer []byte) error {
	scope, found, err := t.scope(id.Scope)
	if err != nil {
		return err
	}
	if !found {
		name := []byte(id.Scope)
		b, err := t.Tx.Bucket(ScopesBucket).CreateBucket(name)
		if err != nil {
			return err
		}
		if scope, err = chain.Create(b, name); err != nil {
			return err
		}
		if err := t.chain(NamesBucket).Put(name, nil); err != nil {
			return err
		}
	}
	return scope.Put(t.scopeKey(id), pointer)
}

// unindex removes a key, and its scope's bucket with the last one.
func (t *Table) unindex(id driver.ID) error {
	if found, err := t.deletePending(id); found {
		return err
	}
	scope, found, err := t.scope(id.Scope)
	if !found {
		return err
	}
	if err := scope.Delete(t.scopeKey(id)); err != nil || !scope.Empty() {
		return err
	}
	t.cached.scope = nil
	if err := t.file.DeleteEmptied(t.Tx.Bucket(ScopesBucket), []byte(id.Scope)); err != nil {
		return err
	}
	return t.chain(NamesBucket).Delete([]byte(id.Scope))
}
