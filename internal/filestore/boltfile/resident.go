package boltfile

import (
	"sync/atomic"

	"go.etcd.io/bbolt"
)

const (
	largeValueBytes = 64 << 10
	// trimInterval is how many bytes of large values pass between two trims. A write also
	// reads the values beside its own, so a few times as much can be resident.
	trimInterval = 64 << 20
)

// A ResidentSet keeps large values that pass through a file from adding up in the
// process's resident memory, where every mapped page that was once read counts.
// The zero value is ready for use.
type ResidentSet struct{ untrimmed atomic.Int64 }

// Touched notes that tx has read or written a value of this size. Now and then it
// unmaps the file's pages. They stay in the page cache, and pointers to them stay valid.
func (r *ResidentSet) Touched(tx *bbolt.Tx, size int) {
	if size > largeValueBytes && r.untrimmed.Add(int64(size)) >= trimInterval {
		r.untrimmed.Store(0)
		unmapPages(tx)
	}
}
