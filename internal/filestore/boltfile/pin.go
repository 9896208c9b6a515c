package boltfile

import (
	"sync"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

// Pin is a durable commit whose pages are not reused until Release. They are read without the
// mapping, so unlike a read transaction it never holds up a write.
type Pin struct {
	pages.Snapshot
	// Release may be called more than once.
	Release func()
	// written is the count of pages written, up to this commit or the next.
	written int64
}

// Pin returns the last durable commit. Replace and Compact must not switch files while it is read.
func (f *File) Pin() (pin Pin, err error) {
	err = f.View(func(tx *bbolt.Tx) error {
		pin = Pin{Snapshot: f.Pages(tx), Release: func() {}}
		if v := f.current.Load(); v.free != nil { // otherwise nobody writes
			unpin := v.free.pin(pin.Commit)
			v.pins.Add(1)
			pin.written = v.pagesWritten()
			pin.Release = sync.OnceFunc(func() {
				v.pins.Add(-1)
				unpin()
			})
		}
		return nil
	})
	return pin, err
}
