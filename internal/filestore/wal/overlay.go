package wal

import (
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// changeOverhead is the memory that a change takes beside its ID and data, and
// rowOverhead about what a row takes in the file beside them.
const (
	changeOverhead = 256
	rowOverhead    = 128
	// editOverhead is the memory that an edit takes beside its size.
	editOverhead = 96
)

// generation holds the last change to each row in a run of frames. The Was of each
// is the row as it stood before them all. A Change is never modified once it is here.
type generation struct {
	seq     uint64      // the last frame
	head    layout.Head // as of that frame
	changes map[driver.ID]*layout.Change
	running map[driver.ID]*layout.Change
	// settled and unknown only grow, so a scan can read them without a lock. They
	// keep changes that were since replaced.
	settled, unknown []dated
	// edits is nil until a frame has some. It is replaced and never changed, so a reader may keep it.
	edits *layout.Edits

	memory, logged int64 // what it takes in the heap, and in the log
	stored         int64 // about what it adds to the file

	// recovered is the load by size that it had at Open. Writers are not held back for that.
	recovered float64

	// steps is made by the first checkpoint to try, and done counts those applied.
	steps []*layout.Step
	done  int
}

// dated lets a scan pass over a change without touching it.
type dated struct {
	due    driver.Time
	change *layout.Change
}

func newGeneration(seq uint64, rows int) *generation {
	return &generation{seq: seq, changes: make(map[driver.ID]*layout.Change, rows), running: map[driver.ID]*layout.Change{}}
}

func (g *generation) empty() bool { return len(g.changes) == 0 && g.edits == nil }

func memoryOf(c *layout.Change) int64 {
	return int64(changeOverhead + len(c.Scope) + len(c.Key) + cap(c.Data))
}

// StoredSize returns about how many bytes a row takes in the file.
func StoredSize(row *driver.Row) int64 {
	if row.State == driver.Absent {
		return 0
	}
	return int64(rowOverhead + len(row.Scope) + 2*len(row.Key) + len(row.Data))
}

func (g *generation) put(c *layout.Change) {
	if old := g.changes[c.ID]; old != nil {
		c.ID, c.Was = old.ID, old.Was
		g.stored -= StoredSize(&old.Row)
		if old.State <= driver.Running {
			g.memory -= memoryOf(old)
			delete(g.running, c.ID)
		}
	} else {
		c.ID = c.Clone()
	}
	g.changes[c.ID] = c
	g.memory += memoryOf(c)
	g.stored += StoredSize(&c.Row)
	switch c.State {
	case driver.Absent:
	case driver.Running:
		g.running[c.ID] = c
	case driver.Unknown:
		g.unknown = append(g.unknown, dated{c.Due, c})
	default:
		g.settled = append(g.settled, dated{c.Due, c})
	}
}

func (g *generation) putEdits(edits []*layout.Edit) {
	switch {
	case len(edits) == 0:
		return
	case g.edits == nil:
		g.edits = layout.NewEdits()
	default:
		g.edits = g.edits.Clone()
	}
	count := func(e *layout.Edit, sign int64) {
		g.memory += sign * int64(editOverhead+e.Size())
		if !e.Deleted {
			g.stored += sign * int64(e.Size())
		}
	}
	for _, e := range edits {
		count(e, 1)
		if old := layout.Merge(g.edits, e); old != nil {
			count(old, -1)
		}
	}
}

func (g *generation) editCount() int {
	if g.edits == nil {
		return 0
	}
	return g.edits.Len()
}

// overlay is what is in the log and perhaps not in the file. Frames go into active,
// and a checkpoint moves frozen, which is nil if none is under way.
type overlay struct{ frozen, active *generation }

func (o *overlay) add(f *frame, size int64) {
	for _, c := range f.changes {
		o.active.put(c)
	}
	o.active.putEdits(f.edits)
	o.active.seq, o.active.head = f.seq, f.head
	o.active.logged += size
}

func (o *overlay) freeze() {
	o.frozen, o.active = o.active, newGeneration(o.active.seq, len(o.active.changes))
}

// find returns the last change to a row, or nil.
func (o overlay) find(id driver.ID) *layout.Change {
	if c := o.active.changes[id]; c != nil || o.frozen == nil {
		return c
	}
	return o.frozen.changes[id]
}

func (o overlay) empty() bool { return o.frozen == nil && o.active.empty() }

// generations returns the older one first.
func (o overlay) generations() []*generation {
	if o.frozen == nil {
		return []*generation{o.active}
	}
	return []*generation{o.frozen, o.active}
}
