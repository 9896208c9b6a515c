package wal

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/recent"
)

// sink is a base that stays empty, and does a step when it is let. The root package
// tests the journal in front of a real one.
type sink struct {
	Base
	let chan struct{}
}

func (sink) Read() clock.Reading               { return clock.Reading{} }
func (sink) Failed() error                     { return nil }
func (sink) Recent() *recent.Cache             { return recent.New() }
func (sink) Admits() error                     { return nil }
func (sink) Hold(_, _, _ int64) error          { return nil }
func (sink) Named() error                      { return nil }
func (sink) Locate(driver.ID) (Version, error) { return Version{}, nil }
func (sink) Bind(Binding) error                { return nil }
func (sink) Close() error                      { return nil }

func (sink) Get(_ context.Context, id driver.ID) (driver.Row, error) {
	return driver.Row{ID: id}, nil
}

func (s sink) Apply(*Step) error {
	<-s.let
	return nil
}

func openOnSink(t *testing.T, limits Limits) (*Journal, *volatile, sink) {
	base, path := sink{let: make(chan struct{})}, filepath.Join(t.TempDir(), "log")
	j, err := Open(base, newReplay(Binding{}, Head{}), Options{Path: path, Log: true, Limits: limits, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	l, disk := j.log.Load(), &volatile{}
	require.NoError(t, l.device.Close())
	l.device = disk
	t.Cleanup(func() {
		close(base.let)
		_ = j.Close() // some tests have broken it
	})
	return j, disk, base
}

func put(j *Journal, n uint64) error {
	s := &driver.Swap{Row: driver.Row{ID: nthID(n), State: driver.Completed, Data: make([]byte, 700)}}
	j.Swap(context.Background(), s)
	return s.Err
}

func visible(t *testing.T, j *Journal, n uint64) bool {
	row, err := j.Get(t.Context(), nthID(n))
	require.NoError(t, err)
	return row.State != driver.Absent
}

func TestWritersShareAFlushAndNothingShowsBeforeIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, disk, _ := openOnSink(t, Limits{})
		flush := make(chan error)
		disk.flushing = func() error { return <-flush }
		var writers sync.WaitGroup
		for n := range uint64(10) {
			writers.Go(func() { assert.NoError(t, put(j, n)) })
			synctest.Wait()
		}
		assert.False(t, visible(t, j, 0))
		assert.Zero(t, j.Revision())
		close(flush)
		writers.Wait()
		assert.True(t, visible(t, j, 0))
		assert.Equal(t, 2, disk.flushes)
	})
}

func TestAGroupAndTheLogKeepToTheirLimits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j, _, _ := openOnSink(t, Limits{})
		var swaps []*driver.Swap
		for n := range uint64(4) {
			swaps = append(swaps, &driver.Swap{Row: driver.Row{ID: nthID(n), State: driver.Completed, Data: make([]byte, 500<<10)}})
		}
		j.Swap(t.Context(), swaps...)
		assert.EqualValues(t, 2, j.lastFrame())

		_, err := j.log.Load().place(256<<20, 0)
		require.ErrorIs(t, err, errNoPlace)
	})
}

// raced is a base whose reads are overtaken: each runs meanwhile, which says what it finds.
type raced struct {
	Base
	meanwhile func() driver.Row
}

func (raced) Apply(*Step) error { return nil }

func (raced) Order(driver.Set) func(a, b *driver.Row) int {
	return func(a, b *driver.Row) int { return compareIDs(a.ID, b.ID) }
}

func (r raced) Get(context.Context, driver.ID) (driver.Row, error) {
	row := r.meanwhile()
	return row, row.Damage
}

func (r raced) Scan(context.Context, driver.Query) (driver.Page, error) {
	return driver.Page{Rows: []driver.Row{r.meanwhile()}}, nil
}

func TestAReadThatIsOvertakenStillFindsItsRow(t *testing.T) {
	sound, halfMoved := driver.Row{ID: nthID(1), State: driver.Completed}, driver.Row{ID: nthID(1), Damage: driver.ErrDamaged}
	for checkpoints, first := range []driver.Row{sound, halfMoved, halfMoved} {
		for _, scans := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				j, _, base := openOnSink(t, Limits{})
				synctest.Wait()
				overtake := true
				j.base = raced{base, func() driver.Row {
					if !overtake {
						return sound
					}
					overtake = false
					if checkpoints == 2 {
						require.NoError(t, errors.Join(put(j, 2), j.checkpoint(t.Context())))
					}
					require.NoError(t, put(j, 1))
					if checkpoints > 0 {
						require.NoError(t, j.checkpoint(t.Context()))
					}
					return first
				}}
				if !scans {
					assert.True(t, visible(t, j, 1))
					return
				}
				page, err := j.Scan(t.Context(), driver.Query{Set: driver.RestByKey, Limit: 10})
				require.NoError(t, err)
				require.Len(t, page.Rows, 1)
				assert.Equal(t, driver.Completed, page.Rows[0].State)
			})
		}
	}
}

func TestAFailedFlushRefusesEveryLaterWrite(t *testing.T) {
	for _, errno := range []error{syscall.EIO, syscall.ENOSPC} {
		synctest.Test(t, func(t *testing.T) {
			j, disk, _ := openOnSink(t, Limits{})
			require.NoError(t, put(j, 1))
			disk.flushing = func() error { return errno }
			require.ErrorIs(t, put(j, 2), boltfile.ErrFailed)
			disk.flushing = nil

			require.ErrorIs(t, put(j, 3), boltfile.ErrFailed)
			require.ErrorIs(t, j.Direct(t.Context(), nil), boltfile.ErrFailed)
			require.ErrorIs(t, j.Health(t.Context()), boltfile.ErrFailed)
			assert.True(t, visible(t, j, 1))
			assert.False(t, visible(t, j, 2))
			require.ErrorContains(t, j.Close(), "must stay with its file")
			assert.FileExists(t, j.opts.Path)
		})
	}
}

func TestWritersWaitForOneStepOfASlowCheckpoint(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const perGeneration = 100
		j, _, base := openOnSink(t, Limits{Memory: perGeneration * 1000, Logged: 1 << 30, StepBytes: 8000, StepKeys: 10})
		var (
			written atomic.Uint64
			stop    atomic.Bool
		)
		t.Cleanup(func() { stop.Store(true) })
		go func() {
			for !stop.Load() && put(j, written.Load()) == nil {
				written.Add(1)
			}
		}()
		synctest.Wait()
		for range 50 {
			before := written.Load()
			base.let <- struct{}{}
			synctest.Wait()
			require.Greater(t, written.Load(), before, "a step made no room")
			require.Less(t, j.Pending(), int64(2*perGeneration*1000))
			j.mu.RLock()
			load := 0.0
			for _, g := range j.generations() {
				load += j.limits.load(g)
			}
			j.mu.RUnlock()
			require.Less(t, load, bothLoads+2.0/perGeneration, "each generation may be one write over")
		}
	})
}
