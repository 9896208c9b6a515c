package wal

import (
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// sink is a file that stays empty, and does a step when it is let. Package filestore
// tests the journal in front of a real one.
type sink struct {
	File
	let chan struct{}
}

func (sink) Failed() error             { return nil }
func (sink) Named() error              { return nil }
func (sink) Bind(layout.Binding) error { return nil }

func (s sink) Apply(*layout.Step) error {
	<-s.let
	return nil
}

func openOnSink(t *testing.T, limits Limits) (*Journal, sink) {
	base, recovery := sink{let: make(chan struct{})}, newRecovery(layout.Binding{}, layout.Head{})
	j := New(base, recovery, Options{
		Path: filepath.Join(t.TempDir(), "log"), Limits: limits, Logger: slog.New(slog.DiscardHandler),
		WrapDevice: func(d Device) Device {
			require.NoError(t, d.Close())
			return &volatile{}
		},
	})
	require.NoError(t, errors.Join(j.Resume(recovery), j.Start()))
	t.Cleanup(func() {
		close(base.let)
		j.Abandon()
	})
	return j, base
}

// put adds a row as the committer would.
func put(j *Journal, n uint64) error {
	j.Pace()
	if err := j.Failed(); err != nil {
		return err
	}
	c := &layout.Change{Row: driver.Row{ID: nthID(n), State: driver.Completed, Data: make([]byte, 700)}}
	return j.Append([]*layout.Change{c}, nil, layout.Head{})
}

func visible(t *testing.T, j *Journal, n uint64) bool {
	row, err := j.Get(t.Context(), nthID(n))
	require.NoError(t, err)
	return row.State != driver.Absent
}

// raced is a file whose reads are overtaken: each runs meanwhile, which says what it finds.
type raced struct {
	File
	meanwhile func() driver.Row
}

func (raced) Apply(*layout.Step) error { return nil }

func (r raced) Get(context.Context, driver.ID) (driver.Row, error) {
	row := r.meanwhile()
	return row, row.Damage
}

func (r raced) Scan(context.Context, driver.Query) (driver.Page, error) {
	return driver.Page{Rows: []driver.Row{r.meanwhile()}}, nil
}

func TestAReadThatIsOvertakenStillFindsItsRow(t *testing.T) {
	t.Parallel()
	sound, halfMoved := driver.Row{ID: nthID(1), State: driver.Completed}, driver.Row{ID: nthID(1), Damage: driver.ErrDamaged}
	for checkpoints, first := range []driver.Row{sound, halfMoved, halfMoved} {
		for _, scans := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				j, base := openOnSink(t, Limits{})
				synctest.Wait()
				overtake := true
				j.file = raced{base, func() driver.Row {
					if !overtake {
						return sound
					}
					overtake = false
					if checkpoints == 2 {
						require.NoError(t, errors.Join(put(j, 2), j.Checkpoint(t.Context())))
					}
					require.NoError(t, put(j, 1))
					if checkpoints > 0 {
						require.NoError(t, j.Checkpoint(t.Context()))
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

func TestWritersWaitForOneStepOfASlowCheckpoint(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const perGeneration = 100
		j, base := openOnSink(t, Limits{Memory: perGeneration * 1000, Logged: 1 << 30, StepBytes: 8000, StepKeys: 10})
		var (
			written atomic.Uint64
			stop    atomic.Bool
		)
		stopped := make(chan struct{})
		t.Cleanup(func() {
			stop.Store(true)
			for {
				select {
				case base.let <- struct{}{}:
				case <-stopped:
					return
				}
			}
		})
		go func() {
			defer close(stopped)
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
