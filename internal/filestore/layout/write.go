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
	// Edits are what transactions have written beside rows.
	Edits []*Edit
	// Drop and Put remove and add rows that are not running, and leave the index alone.
	Drop []Version
	Put  []*Change
	// Link brings the index and the running rows up to date. It is in the order of IDs.
	Link []*Change
	// MaxPending, if not zero, sends new keys to the pending index, which may hold so many, or
	// more in a large store. Such a step is the exception: it is done only once.
	MaxPending int
	// Links counts the links in all the checkpoint's steps.
	Links int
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
	return damageOf(c.ID, t.writeRows(&s, false))
}

// Apply does a step of a checkpoint, and records how far that has come.
func (t *Table) Apply(s *Step) error { return t.apply(s, false) }

func (t *Table) apply(s *Step, toPending bool) error {
	if err := t.ApplyEdits(s.Edits); err != nil {
		return err
	}
	if err := t.writeRows(s, toPending); err != nil {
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
func (t *Table) writeRows(s *Step, toPending bool) error {
	for i, v := range s.Drop {
		yield(i)
		if err := t.byDue(v.State).Delete(AppendSlot(nil, v.Due, v.Revision)); err != nil {
			return err
		}
	}
	for i, c := range s.Put {
		yield(i)
		row := t.pack(&c.Row)
		if err := t.byDue(c.State).Put(row[:SlotSize], row[SlotSize:]); err != nil {
			return err
		}
	}
	for i, c := range s.Link {
		yield(i)
		if err := t.linkRunning(c); err != nil {
			return err
		}
	}
	return t.index(s.Link, toPending)
}

// pack is PackRow for a row that is about to be written.
func (t *Table) pack(row *driver.Row) []byte {
	if t.file != nil {
		t.file.Resident.Touched(t.Tx, len(row.Data))
	}
	return PackRow(row)
}

// yield lets callers run every so many rows. With few cores they would otherwise wait
// out a checkpoint's time slice, which is as long as dozens of flushes.
func yield(row int) {
	if row%32 == 31 {
		runtime.Gosched()
	}
}

// linkRunning brings the running rows up to date. The change may have been acknowledged, so a
// broken chain cannot refuse it.
func (t *Table) linkRunning(c *Change) error {
	switch {
	case c.State == driver.Running:
		return t.running().Force(AppendID(nil, c.ID), t.pack(&c.Row))
	case c.Was.State == driver.Running:
		return t.unlinkRunning(c.ID)
	}
	return nil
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
