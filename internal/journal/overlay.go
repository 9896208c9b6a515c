package journal

import "github.com/onceward/onceward/internal/storage"

// changeOverhead is the memory that a change takes beside its ID and data, and
// rowOverhead about what a row takes in the base beside them.
const (
	changeOverhead = 256
	rowOverhead    = 128
)

// generation holds the last change to each row in a run of frames. The Was of each
// is the row as it stood before them all. A Change is never modified once it is here.
type generation struct {
	seq     uint64 // the last frame
	head    Head   // as of that frame
	changes map[storage.ID]*Change
	running map[storage.ID]*Change
	// settled and unknown only grow, so a scan can read them without a lock. They
	// keep changes that were since replaced.
	settled, unknown []dated

	memory, logged int64 // what it takes in the heap, and in the log
	stored         int64 // about what it adds to the base

	// steps is made by the first checkpoint to try, and done counts those applied.
	steps []*Step
	done  int
}

// dated lets a scan pass over a change without touching it.
type dated struct {
	due    storage.Time
	change *Change
}

func newGeneration(seq uint64, rows int) *generation {
	return &generation{seq: seq, changes: make(map[storage.ID]*Change, rows), running: map[storage.ID]*Change{}}
}

func (g *generation) empty() bool { return len(g.changes) == 0 }

func memoryOf(c *Change) int64 {
	return int64(changeOverhead + len(c.Scope) + len(c.Key) + cap(c.Data))
}

func storedOf(c *Change) int64 {
	if c.State == storage.Absent {
		return 0
	}
	return int64(rowOverhead + len(c.Scope) + 2*len(c.Key) + len(c.Data))
}

func (g *generation) put(c *Change) {
	if old := g.changes[c.ID]; old != nil {
		c.ID, c.Was = old.ID, old.Was
		if g.stored -= storedOf(old); old.State <= storage.Running {
			g.memory -= memoryOf(old)
			delete(g.running, c.ID)
		}
	} else {
		c.ID = c.Clone()
	}
	g.changes[c.ID] = c
	g.memory += memoryOf(c)
	g.stored += storedOf(c)
	switch c.State {
	case storage.Absent:
	case storage.Running:
		g.running[c.ID] = c
	case storage.Unknown:
		g.unknown = append(g.unknown, dated{c.Due, c})
	default:
		g.settled = append(g.settled, dated{c.Due, c})
	}
}

// overlay is what is in the log and perhaps not in the base. Frames go into active,
// and a checkpoint moves frozen, which is nil if none is under way.
type overlay struct{ frozen, active *generation }

func (o *overlay) add(f *frame, size int64) {
	for _, c := range f.changes {
		o.active.put(c)
	}
	o.active.seq, o.active.head = f.seq, f.head
	o.active.logged += size
}

func (o *overlay) freeze() {
	o.frozen, o.active = o.active, newGeneration(o.active.seq, len(o.active.changes))
}

// find returns the last change to a row, or nil.
func (o overlay) find(id storage.ID) *Change {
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
