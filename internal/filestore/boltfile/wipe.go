package boltfile

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

// wipeStep is how many pages one commit of Wipe goes through.
const wipeStep = 2048

var (
	errPagesHeld     = errors.New("a reader may still need the pages")
	errPagesReleased = errors.New("no reader needs the pages")
)

// Wipe writes zeros over what was deleted before the call. It is for systems where Compact cannot
// replace the file. It waits for the readers that began before the call.
// room returns the bytes that its commits must leave for later ones.
//
// It writes only during a commit, and only to pages that the commit could allocate. So a crash
// leaves what a crash in any other commit would.
func (f *File) Wipe(ctx context.Context, room func() int64) error {
	commit := func(fn func(*bbolt.Tx) error) error {
		return f.Update(ctx, func(tx *bbolt.Tx) error {
			if err := fn(tx); err != nil {
				return err
			}
			return f.Reserve(tx, Leave{Bytes: room()})
		}, func() {})
	}
	if err := f.checkPages(ctx); err != nil {
		return err
	}
	v := f.current.Load()
	last := uint64(v.durable.Load())
	// Readers that begin after this commit hold back none of the pages.
	if err := commit(func(*bbolt.Tx) error { return nil }); err != nil {
		return err
	}
	if err := f.awaitRelease(ctx, last); err != nil {
		return err
	}
	// A commit that was cut short may have left pages past the last one in use.
	size, err := f.Size()
	for from, end := uint64(0), uint64(size/v.opened.PageSize); from < end && err == nil; from += wipeStep {
		err = commit(func(tx *bbolt.Tx) error { return v.wipe(tx, from, min(from+wipeStep, end)) })
	}
	return err
}

// checkPages reads the whole file, and returns an error if a page that is in use could be taken for free.
func (f *File) checkPages(ctx context.Context) error {
	pin, err := f.Pin()
	if err != nil {
		return err
	}
	defer pin.Release()
	return pin.Walk(pages.Visitor{
		Fault:    func(fault pages.Fault) error { return damagedPages(fault.What) },
		Progress: func(int64) error { return ctx.Err() },
	})
}

// awaitRelease waits until the pages that were freed up to a commit can be reused. bbolt releases
// pages as a write transaction begins, so this begins one and rolls it back.
func (f *File) awaitRelease(ctx context.Context, commit uint64) error {
	for {
		err := f.Update(ctx, func(*bbolt.Tx) error {
			if f.current.Load().free.holdsBack(commit) {
				return errPagesHeld
			}
			return errPagesReleased
		}, func() {})
		if errors.Is(err, errPagesReleased) {
			return nil
		}
		if !errors.Is(err, errPagesHeld) {
			return err
		}
		select {
		case <-time.After(10 * readerLife):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// wipe writes zeros over the pages from start to end that tx could allocate.
func (v *volume) wipe(tx *bbolt.Tx, start, end uint64) error {
	pageSize := v.opened.PageSize // bbolt's own tools may have chosen another than PageSize
	listed, extent := v.free.pages(), uint64(tx.Size()/pageSize)
	for id := start; id < end; id++ {
		_, isListed := slices.BinarySearch(listed, id)
		if !isListed && !v.parked.Has(id) && id < extent {
			continue
		}
		if err := writeZeros(v.handle, int64(id)*pageSize, pageSize); err != nil {
			return err
		}
	}
	return nil
}
