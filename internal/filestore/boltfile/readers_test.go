package boltfile

import (
	"errors"
	"runtime"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

func readersOf(f *File) *Readers[*bbolt.Tx] {
	return &Readers[*bbolt.Tx]{File: f, Prepare: func(tx *bbolt.Tx) *bbolt.Tx { return tx }}
}

// lent returns the transaction of one look-up, and how many things that saw.
func lent(t *testing.T, p *Readers[*bbolt.Tx]) (tx *bbolt.Tx, n int) {
	assert.NoError(t, p.Peek(func(given *bbolt.Tx) error {
		tx, n = given, given.Bucket(things).Stats().KeyN
		return nil
	}))
	return tx, n
}

func openReaders(f *File) int { return f.current.Load().db.Stats().OpenTxN }

func TestAReaderIsLentAgainUntilACommitOrItsTimeIsUp(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		growMapping(t, f)
		p := readersOf(f)
		first, _ := lent(t, p)
		second, _ := lent(t, p)
		assert.Same(t, first, second)

		require.NoError(t, put(f, "a", 3))
		_, n := lent(t, p)
		assert.Equal(t, 3, n)
		assert.Equal(t, 1, openReaders(f))
		time.Sleep(2 * readerLife)
		assert.Zero(t, openReaders(f))

		require.NoError(t, p.Peek(func(*bbolt.Tx) error {
			time.Sleep(2 * readerLife)
			assert.Equal(t, 1, openReaders(f), "a reader was ended under its borrower")
			return nil
		}))
		assert.Zero(t, openReaders(f))
	})
}

func TestReadersThatFailedOrAreTooManyAreNotKept(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		p := readersOf(f)
		require.ErrorIs(t, p.Peek(func(*bbolt.Tx) error { panic("a bad page") }), driver.ErrDamaged)
		assert.Zero(t, openReaders(f))

		var nest func(depth int) error
		nest = func(depth int) error {
			if depth == 0 {
				return nil
			}
			return p.Peek(func(*bbolt.Tx) error { return nest(depth - 1) })
		}
		require.NoError(t, nest(2*maxIdleReaders))
		assert.Equal(t, maxIdleReaders, openReaders(f))
		p.Release()
		assert.Zero(t, openReaders(f))
	})
}

func TestNoReaderIsKeptDuringAPause(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		p := readersOf(f)
		lent(t, p)
		p.Pause()
		p.Pause()
		assert.Zero(t, openReaders(f))
		p.Resume()
		lent(t, p)
		assert.Zero(t, openReaders(f))
		p.Resume()
		lent(t, p)
		assert.Equal(t, 1, openReaders(f))
		p.Release()
	})
}

// A deletion shows before its flush ends, and must not seem undone to the next look-up.
func TestLookUpsDoNotGoBackDuringAFlush(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		growMapping(t, f)
		p := readersOf(f)
		require.NoError(t, p.Peek(func(*bbolt.Tx) error {
			require.NoError(t, put(f, "a", 3))
			f.current.Load().durable.Add(-1)
			_, n := lent(t, p)
			assert.Equal(t, 3, n)
			return nil
		}))
		_, n := lent(t, p)
		assert.Equal(t, 3, n)
		p.Release()
	})
}

func TestIdleReadersHoldUpNoRemapAndNoClose(t *testing.T) {
	t.Parallel()
	f, err := Open(tempPath(t), testOptions)
	require.NoError(t, err)
	// Without a large first mapping, each doubling of the file is a remap.
	v := f.current.Load()
	require.NoError(t, v.db.Close())
	v.db, err = bbolt.Open(f.path, 0o600, &bbolt.Options{OpenFile: v.openExisting})
	require.NoError(t, err)

	p := readersOf(f)
	var readers sync.WaitGroup
	for range 8 {
		readers.Go(func() {
			for {
				err := p.Peek(func(*bbolt.Tx) error {
					runtime.Gosched()
					return nil
				})
				if errors.Is(err, driver.ErrClosed) || !assert.NoError(t, err) {
					return
				}
			}
		})
	}
	for round := range 8 {
		assert.NoError(t, put(f, string(rune('a'+round)), 10<<round))
	}
	assert.NoError(t, f.Close())
	readers.Wait()
}

func TestAReaderOfAReplacedFileIsNotLent(t *testing.T) {
	t.Parallel()
	needsReplace(t)
	f := mustOpen(t, tempPath(t))
	require.NoError(t, put(f, "a", 3))
	p := readersOf(f)
	require.NoError(t, f.Replace(t.Context(), func(_ pages.Snapshot, to *Draft) error {
		r, err := p.take()
		require.NoError(t, err)
		r.timer.Stop() // or a slow flush would end it first
		p.keep(r)
		return testOptions.Init(to.Tx())
	}, func() {
		_, n := lent(t, p)
		assert.Zero(t, n)
	}))
}
