package boltfile

import (
	"context"
	"slices"
	"time"

	"go.etcd.io/bbolt"
)

// wipeStep is how many pages one commit of Wipe goes through.
const wipeStep = 2048

// Wipe writes zeros over what was deleted before the call. It is for systems where Compact cannot
// replace the file. It waits for the readers that began before the call.
//
// It writes only during a commit, and only to pages that the commit could allocate. So a crash
// leaves what a crash in any other commit would.
func (f *File) Wipe(ctx context.Context) error {
	if err := f.awaitRelease(ctx); err != nil {
		return err
	}
	// A commit that was cut short may have left pages past the last one in use.
	size, err := f.Size()
	for from, end := uint64(0), uint64(size/PageSize); from < end && err == nil; from += wipeStep {
		err = f.commitAfter(ctx, func(v *volume, tx *bbolt.Tx) error {
			return v.wipe(tx, from, min(from+wipeStep, end))
		})
	}
	return err
}

// awaitRelease waits until no reader needs a page that is free now. It commits, so that new readers need none.
func (f *File) awaitRelease(ctx context.Context) error {
	last := uint64(f.current.Load().durable.Load())
	for {
		held := false
		err := f.commitAfter(ctx, func(v *volume, _ *bbolt.Tx) error {
			held = v.free.holdsBack(last)
			return nil
		})
		if err != nil || !held {
			return err
		}
		select {
		case <-time.After(10 * readerLife):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// commitAfter runs fn as the writer, and flushes what it wrote with a commit that changes no entry.
func (f *File) commitAfter(ctx context.Context, fn func(*volume, *bbolt.Tx) error) error {
	return f.Update(ctx, func(tx *bbolt.Tx) error {
		if err := fn(f.current.Load(), tx); err != nil {
			return err
		}
		return f.Reserve(tx, Leave{})
	}, func() {})
}

// wipe writes zeros over the pages from start to end that tx could allocate.
func (v *volume) wipe(tx *bbolt.Tx, start, end uint64) error {
	listed, extent := v.free.pages(), uint64(tx.Size()/PageSize)
	for id := start; id < end; id++ {
		_, isListed := slices.BinarySearch(listed, id)
		if !isListed && !v.parked.Has(id) && id < extent {
			continue
		}
		if err := writeZeros(v.handle, int64(id)*PageSize, PageSize); err != nil {
			return err
		}
	}
	return nil
}
