package oncetest

import (
	"bytes"
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// ownScopes begins the scopes in which the store keeps rows of its own.
const ownScopes = "\x00onceward/"

// crashDriver is a driver that can be closed under its store, which then can write
// nothing more. Closing a driver settles no record, so the next Open finds what
// it would after a kill.
type crashDriver struct {
	*rig.File
	plan *plan
	// opened is set once Open has returned. What it writes before that is no work's doing.
	opened  atomic.Bool
	crashed atomic.Bool
	close   func() error

	mu sync.Mutex
	// unnamed has the keys of the store's own rows that no record names yet.
	unnamed []string
}

func newCrashDriver(f *rig.File, p *plan) *crashDriver {
	return &crashDriver{File: f, plan: p, close: sync.OnceValue(f.Close)}
}

func (d *crashDriver) Close() error {
	d.crashed.Store(true)
	return d.close()
}

// Swap may crash on either side of a write that work makes.
func (d *crashDriver) Swap(ctx context.Context, swaps ...*driver.Swap) {
	before, after := d.placesAround(ctx, swaps[0]) // work writes one record at a time
	if d.crashesAt(before) {
		driver.Fail(swaps, driver.ErrClosed)
		return
	}
	d.File.Swap(ctx, swaps...)
	if swaps[0].Err == nil && d.crashesAt(after) {
		driver.Fail(swaps, driver.ErrClosed)
	}
}

// placesAround returns the places just before and just after a write. Either may be the zero place.
func (d *crashDriver) placesAround(ctx context.Context, s *driver.Swap) (before, after place) {
	if !d.opened.Load() || d.crashed.Load() {
		return before, after
	}
	if d.archives(&s.Row) {
		return before, after
	}
	step := stepIn(ctx)
	stored, err := d.Get(context.Background(), s.Row.ID)
	if err != nil || stored.Revision != s.From {
		return before, after // the write will fail
	}
	wasRunning, isRunning := stored.State == driver.Running, s.Row.State == driver.Running
	switch {
	case isRunning && !wasRunning:
		return before, place{moment: beforeWork}
	case wasRunning && !isRunning:
		return place{moment: afterWork}, place{moment: afterOutcome}
	case !isRunning:
		return before, after
	case step == nil || step.id != s.Row.ID:
		return place{moment: beforeNote}, place{moment: afterNote}
	}
	write := int(step.writes.Add(1))
	return place{beforeWrite, step.name, write}, place{afterWrite, step.name, write}
}

// archives reports whether a write only moves finished steps out of their record: it is of a row
// that takes them, or is the first to name that row. Which of several concurrent steps makes these
// writes is left to chance, and they change nothing that the work can see, so they have no places.
func (d *crashDriver) archives(row *driver.Row) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if strings.HasPrefix(row.Scope, ownScopes) {
		if row.State == driver.Completed {
			d.unnamed = append(d.unnamed, row.Key)
		}
		return true
	}
	waiting := len(d.unnamed)
	d.unnamed = slices.DeleteFunc(d.unnamed, func(key string) bool { return bytes.Contains(row.Data, []byte(key)) })
	return len(d.unnamed) < waiting
}

// Update may crash before a transaction, after its function has run, or after its commit.
func (d *crashDriver) Update(ctx context.Context, id driver.ID, settles bool, fn func(*filestore.Tx) error) error {
	var name string
	if step := stepIn(ctx); step != nil && step.id == id {
		name = step.name
		step.transactional.Store(true)
	}
	if d.crashesAt(place{moment: beforeTx, step: name}) {
		return driver.ErrClosed
	}
	doomed := false
	err := d.File.Update(ctx, id, settles, func(tx *filestore.Tx) error {
		err := fn(tx)
		if doomed = !d.crashed.Load() && d.plan.pass(place{moment: inTx, step: name}); doomed {
			return driver.ErrClosed
		}
		return err
	})
	if doomed {
		_ = d.Close() // this waits for the transaction, so it cannot be called inside
		return driver.ErrClosed
	}
	if err == nil && d.crashesAt(place{moment: afterTx, step: name}) {
		return driver.ErrClosed
	}
	return err
}

// crashesAt crashes if the plan says so, and reports whether the store is dead.
func (d *crashDriver) crashesAt(p place) bool {
	if !d.crashed.Load() && p != (place{}) && d.plan.pass(p) {
		_ = d.Close() // a process that is killed reports nothing
	}
	return d.crashed.Load()
}
