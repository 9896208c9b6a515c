package filestore

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// faultyLog is a real log with faults that a test can set.
type faultyLog struct {
	wal.Device
	// refusal fails every write. flushing is called before each flush, and may fail it.
	refusal  error
	flushing func() error
	flushes  int
}

func (l *faultyLog) WriteAt(b []byte, at int64) (int, error) {
	if l.refusal != nil {
		return 0, l.refusal
	}
	return l.Device.WriteAt(b, at)
}

func (l *faultyLog) Flush() error {
	if l.flushing != nil {
		if err := l.flushing(); err != nil {
			return err
		}
	}
	l.flushes++
	return l.Device.Flush()
}

func openWithFaultyLog(t *testing.T) (*Store, *faultyLog) {
	log := &faultyLog{}
	return open(t, tempPath(t), journaled, Options{WrapLog: func(d wal.Device) wal.Device {
		log.Device = d
		return log
	}}), log
}

func nthID(n int) driver.ID { return driver.ID{Scope: "s", Key: fmt.Sprint(n)} }

func add(s *Store, n int) error {
	swap := newSwap(nthID(n), driver.Completed, 0)
	s.Swap(context.Background(), swap)
	return swap.Err
}

func stateOf(t *testing.T, s *Store, id driver.ID) driver.State {
	row, err := s.Get(t.Context(), id)
	require.NoError(t, err)
	return row.State
}

func TestAStaleSwapIsRefusedWhereverItsRowIs(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s, id := t.Context(), open(t, tempPath(t), config, Options{EagerFilter: true}), nthID(1)
		first, sameGroup := newSwap(id, driver.Running, 0), newSwap(id, driver.Running, 0)
		s.Swap(ctx, first, sameGroup)
		require.NoError(t, first.Err)
		require.ErrorIs(t, sameGroup.Err, driver.ErrConflict, "it would run again")

		put(t, s, id, driver.Completed, first.Row.Revision)
		for range 2 { // in the overlay, if there is one, and then in the file
			for _, from := range []uint64{0, first.Row.Revision} {
				stale := newSwap(id, driver.Running, from)
				s.Swap(ctx, stale)
				require.ErrorIs(t, stale.Err, driver.ErrConflict, "it would run again")
			}
			err := s.Update(ctx, id, true, func(tx *Tx) error { return tx.Swap(newSwap(id, driver.Running, 0)) })
			require.ErrorIs(t, err, driver.ErrConflict, "it would run again")
			require.NoError(t, s.journal.Checkpoint(ctx))
		}
		require.Equal(t, driver.Completed, stateOf(t, s, id))
	})
}

func TestAWriteThatGoesPastTheLogIsNotUndoneByIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { // so that no checkpoint comes of itself
		s, log := openWithFaultyLog(t)
		id := nthID(1)
		reserved := put(t, s, id, driver.Running, 0)
		log.refusal = syscall.ENOSPC
		put(t, s, id, driver.Completed, reserved)
		require.Equal(t, driver.Completed, stateOf(t, s, id), "lost outcome")

		log.refusal = nil
		require.NoError(t, add(s, 2))
		crashed := open(t, crashCopy(t, s), journaled, Options{})
		require.Equal(t, driver.Completed, stateOf(t, crashed, id), "lost outcome")
		requireKnown(t, crashed, nthID(2))
		require.Empty(t, damageIn(t, crashed))
	})
}

func TestWritersShareAFlushAndNothingShowsBeforeIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, log := openWithFaultyLog(t)
		flush := make(chan error)
		log.flushing = func() error { return <-flush }
		var writers sync.WaitGroup
		for n := range 10 {
			writers.Go(func() { assert.NoError(t, add(s, n)) })
			synctest.Wait()
		}
		assert.Equal(t, driver.Absent, stateOf(t, s, nthID(0)))
		assert.Zero(t, s.Revision())
		close(flush)
		writers.Wait()
		requireKnown(t, s, nthID(0))
		assert.Equal(t, 2, log.flushes)
	})
}

func TestAGroupKeepsToTheLimitOfAFrame(t *testing.T) {
	t.Parallel()
	s, _ := openWithFaultyLog(t)
	var swaps []*driver.Swap
	for n := range 4 {
		swaps = append(swaps, &driver.Swap{Row: driver.Row{ID: nthID(n), State: driver.Completed, Data: make([]byte, 500<<10)}})
	}
	s.Swap(t.Context(), swaps...)
	edit(t, s, func(w *writeTx) error {
		binding, err := layout.ReadBinding(w.Tx)
		assert.EqualValues(t, 2, binding.Applied, "frames")
		return err
	})
}

func TestAFailedFlushRefusesEveryLaterWrite(t *testing.T) {
	t.Parallel()
	for _, errno := range []error{syscall.EIO, syscall.ENOSPC} {
		synctest.Test(t, func(t *testing.T) {
			s, log := openWithFaultyLog(t)
			require.NoError(t, add(s, 1))
			log.flushing = func() error { return errno }
			require.ErrorIs(t, add(s, 2), boltfile.ErrFailed)
			log.flushing = nil

			require.ErrorIs(t, add(s, 3), boltfile.ErrFailed)
			require.ErrorIs(t, s.Update(t.Context(), driver.ID{}, true, nil), boltfile.ErrFailed)
			require.ErrorIs(t, s.Health(t.Context()), boltfile.ErrFailed)
			requireKnown(t, s, nthID(1))
			assert.Equal(t, driver.Absent, stateOf(t, s, nthID(2)))
			require.ErrorContains(t, s.Close(), "must stay with its file")
			assert.FileExists(t, s.Path()+wal.Suffix)
		})
	}
}

func TestAScopeThatIsPurgedFreesNoPagesOnADamagedLeafsWord(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s := open(t, tempPath(t), config, Options{})
		var deletions []*driver.Swap
		for n := range 8 { // too much to lie within the page of scopes
			id := driver.ID{Scope: "a", Key: fmt.Sprintf("%-200d", n)}
			deletions = append(deletions, newSwap(id, driver.Absent, put(t, s, id, driver.Completed, 0)))
		}
		require.NoError(t, s.journal.Checkpoint(t.Context()))
		var leaf int64
		edit(t, s, func(w *writeTx) error {
			leaf = int64(w.Tx.Bucket(layout.ScopesBucket).Bucket([]byte("a")).Root())
			return nil
		})
		file, err := os.OpenFile(s.Path(), os.O_WRONLY, 0)
		require.NoError(t, err)
		_, err = file.WriteAt(binary.NativeEndian.AppendUint32(nil, 1), leaf*boltfile.PageSize+12) // its overflow
		require.NoError(t, errors.Join(err, file.Close()))

		err = s.writeRows(t.Context(), func(w *writeTx) error {
			s.batch.reset(w.Head)
			for _, swap := range deletions {
				require.NoError(t, s.batch.check(swap, w.Version, nil))
			}
			return w.writeBatch(&s.batch)
		})
		require.ErrorIs(t, err, driver.ErrDamaged)
		require.ErrorContains(t, err, "do not add up")
	})
}
