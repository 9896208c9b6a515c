package journal

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/onceward/onceward/internal/storage"
)

// These bound the memory of recent at about 16 MiB.
const (
	recentRows     = 1 << 13
	maxRecentBytes = 2 << 10
)

// recent keeps what the base last said of a few rows that were not in the overlay.
// Nearly every write follows a read of its row, and so spares the sequencer a second
// look. An entry holds for its epoch alone, and the overlay comes before it.
type recent struct {
	seed  maphash.Seed
	slots [recentRows]atomic.Pointer[sighting]
}

type sighting struct {
	row   storage.Row
	epoch epoch
}

// epoch rises before and after anything changes rows in the base.
type epoch struct {
	n uint64
	// direct means that a write is going past the overlay, and may show at any moment.
	direct bool
}

func (r *recent) slot(id storage.ID) *atomic.Pointer[sighting] {
	return &r.slots[maphash.Comparable(r.seed, id)%recentRows]
}

func (r *recent) find(id storage.ID, now epoch) *storage.Row {
	if s := r.slot(id).Load(); s != nil && s.epoch == now && s.row.ID == id {
		return &s.row
	}
	return nil
}

// keep takes a row that was read after the overlay was seen to lack it, at the same time as the epoch.
func (r *recent) keep(row storage.Row, seen epoch) {
	if !seen.direct && len(row.Scope)+len(row.Key)+len(row.Data) <= maxRecentBytes {
		row.ID = own(row.ID)
		r.slot(row.ID).Store(&sighting{row, seen})
	}
}

// own copies an ID, because a caller's strings may be parts of something large.
func own(id storage.ID) storage.ID {
	both := id.Scope + id.Key
	return storage.ID{Scope: both[:len(id.Scope)], Key: both[len(id.Scope):]}
}
