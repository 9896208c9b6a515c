// Package recent keeps the rows that were read last, absent ones too. That serves a
// storm of retries from memory, and spares a writer the look-up that its caller has
// just made. What it holds is never out of date:
//
//   - A writer marks both of a row's slots before its change can be seen, and the mark holds
//     until that change is undone, or is durable and what every read finds. The next
//     writer marks nothing before then.
//   - A reader looks at a slot before it reads the row, and keeps the row there only
//     if the slot had no mark that held, and has not changed since.
package recent

import (
	"context"
	"hash/maphash"
	"math/rand/v2"
	"sync/atomic"

	"github.com/onceward/onceward/internal/storage"
)

// These bound a cache at about 16 MiB.
const (
	slots       = 1 << 13
	maxRowBytes = 2 << 10
)

// Cache is safe for concurrent use.
type Cache struct {
	seed  maphash.Seed
	pairs [slots / 2]pair
}

// A row may be in either slot of its pair. With one slot, a ninth of a thousand rows
// would keep putting each other out.
type pair [2]atomic.Pointer[entry]

// An entry is a row or a mark. A mark's row has no ID, and so matches none.
type entry struct {
	row   storage.Row
	holds atomic.Bool
}

func (e *entry) is(id storage.ID) bool { return e != nil && e.row.ID == id }

func (e *entry) vacant() bool { return e == nil || e.row.Key == "" }

// New returns an empty cache.
func New() *Cache { return &Cache{seed: maphash.MakeSeed()} }

func (c *Cache) pair(id storage.ID) *pair {
	return &c.pairs[maphash.Comparable(c.seed, id)%(slots/2)]
}

// find returns the slot that has the row, or else one that could take it, and what is in it.
func (p *pair) find(id storage.ID) (*atomic.Pointer[entry], *entry) {
	first := p[0].Load()
	if first.is(id) {
		return &p[0], first
	}
	if second := p[1].Load(); second.is(id) || !first.vacant() && (second.vacant() || rand.IntN(2) == 0) {
		return &p[1], second
	}
	return &p[0], first
}

// Find returns a row that must not be modified, or nil if it is not kept.
func (c *Cache) Find(id storage.ID) *storage.Row {
	if _, e := c.pair(id).find(id); e.is(id) {
		return &e.row
	}
	return nil
}

// Before returns b with its reads going through the cache. Every change to b's rows must be part of a Write.
func (c *Cache) Before(b storage.Backend) storage.Backend { return front{b, c} }

type front struct {
	storage.Backend
	cache *Cache
}

func (f front) Get(ctx context.Context, id storage.ID) (storage.Row, error) {
	slot, e := f.cache.pair(id).find(id)
	if e.is(id) {
		return e.row, nil
	}
	marked := e != nil && e.holds.Load()
	row, err := f.Backend.Get(ctx, id)
	if err == nil && !marked && len(id.Scope)+len(id.Key)+len(row.Data) <= maxRowBytes {
		kept := &entry{row: row}
		kept.row.ID = id.Clone()
		slot.CompareAndSwap(e, kept)
	}
	return row, err
}

// Write is one commit. Rows that it touches are not kept again until it ends.
type Write struct {
	cache *Cache
	mark  *entry
}

// Begin starts a write.
func (c *Cache) Begin() Write {
	w := Write{c, &entry{}}
	w.mark.holds.Store(true)
	return w
}

// Touch comes before a row is changed. It reports whether the row is known to be absent until then.
func (w Write) Touch(id storage.ID) (absent bool) {
	p := w.cache.pair(id)
	for i := range p {
		if was := p[i].Swap(w.mark); was.is(id) && was.row.State == storage.Absent {
			absent = true
		}
	}
	return absent
}

// TouchAll comes before any row may change.
func (w Write) TouchAll() {
	for i := range w.cache.pairs {
		w.cache.pairs[i][0].Store(w.mark)
		w.cache.pairs[i][1].Store(w.mark)
	}
}

// End comes once the changes are undone, or are durable and what every read finds.
// It never comes if nobody knows which.
func (w Write) End() { w.mark.holds.Store(false) }
