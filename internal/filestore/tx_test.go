package filestore

import (
	"context"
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

// count adds one to the data's sequence.
func count(tx *Tx) error {
	_, err := tx.Data().NextSequence()
	return err
}

func counted(t *testing.T, s *Store) (n uint64) {
	require.NoError(t, s.View(t.Context(), func(tx *Tx) (err error) {
		n, err = tx.Data().Sequence()
		return err
	}))
	return n
}

// begin starts a transaction, and returns when it can get no further.
func begin(s *Store, id driver.ID, fn func(*Tx) error) <-chan error {
	result := make(chan error, 1)
	go func() { result <- s.Update(context.Background(), id, false, fn) }()
	synctest.Wait()
	return result
}

// withHeldFlush opens a store whose log flushes only when the channel has a result for it, or is closed.
func withHeldFlush(t *testing.T) (*Store, *faultyLog, chan error) {
	s, log := openWithFaultyLog(t)
	require.NoError(t, add(s, -1)) // so that the file holds room
	flush := make(chan error)
	log.flushes, log.flushing = 0, func() error { return <-flush }
	return s, log, flush
}

func TestTransactionsShareAFlushAndShowNothingBeforeIt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, log, flush := withHeldFlush(t)
		var results []<-chan error
		for n := range 10 {
			results = append(results, begin(s, nthID(n), func(tx *Tx) error {
				next, err := tx.Data().NextSequence()
				assert.EqualValues(t, n/2+n%2+1, next, "it sees those before it, but not the failed ones")
				if err != nil || n%2 == 1 {
					return assert.AnError
				}
				return tx.Swap(newSwap(nthID(n), driver.Completed, 0))
			}))
		}
		results = append(results, begin(s, driver.ID{}, func(*Tx) error { return nil }))
		for _, result := range results {
			assert.Empty(t, result, "reported before it was durable")
		}
		assert.Zero(t, counted(t, s), "reported before it was durable")

		close(flush)
		for n, result := range results {
			assert.Equal(t, n%2 == 1, <-result != nil)
		}
		assert.EqualValues(t, 5, counted(t, s))
		assert.Equal(t, 2, log.flushes)
	})
}

func TestATransactionFailsWithOneWhoseWritesItHasSeen(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, _, flush := withHeldFlush(t)
		first := begin(s, driver.ID{}, count)
		refused := begin(s, nthID(1), func(tx *Tx) error {
			swap := newSwap(nthID(1), driver.Completed, 0)
			require.NoError(t, tx.Swap(swap))
			swap.From = 99 // as if a repair had changed the row
			return count(tx)
		})
		later := begin(s, driver.ID{}, count)
		rolledBack := begin(s, driver.ID{}, func(*Tx) error { return assert.AnError })
		close(flush)

		require.NoError(t, <-first)
		require.ErrorIs(t, <-refused, errRowMoved)
		require.ErrorIs(t, <-later, errRowMoved, "it rests on writes that were refused")
		require.ErrorIs(t, <-rolledBack, errRowMoved, "it rests on writes that were refused")
		require.NoError(t, <-begin(s, driver.ID{}, count))
		assert.EqualValues(t, 2, counted(t, s))
	})
}

func TestOnlyTheTransactionsOfAFailedFlushAreInDoubt(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, _, flush := withHeldFlush(t)
		first, later := begin(s, driver.ID{}, count), begin(s, driver.ID{}, count)
		flush <- syscall.EIO
		require.ErrorIs(t, <-first, driver.ErrInDoubt)
		err := <-later
		require.ErrorIs(t, err, boltfile.ErrFailed)
		require.NotErrorIs(t, err, driver.ErrInDoubt)
		assert.Zero(t, counted(t, s))
		require.ErrorContains(t, s.Close(), "must stay with its file")
	})
}

func TestASlowFunctionHoldsUpOnlyTheSwapsOfItsRow(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		synctest.Test(t, func(t *testing.T) {
			s, release := open(t, tempPath(t), config, Options{}), make(chan struct{})
			if s.db.RemapsOften() {
				t.Skip("a commit may wait for every reader")
			}
			slow := begin(s, nthID(1), func(tx *Tx) error {
				<-release
				return tx.Swap(newSwap(nthID(1), driver.Completed, 0))
			})
			require.NoError(t, add(s, 2))
			rival := make(chan error, 1)
			go func() { rival <- add(s, 1) }()
			synctest.Wait()
			close(release)
			assert.NoError(t, <-slow, "its function ran beside a rival")
			require.ErrorIs(t, <-rival, driver.ErrConflict)
		})
	})
}

func TestATransactionWaitsForAWriteOfItsRowThatIsUnderWay(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, _, flush := withHeldFlush(t)
		go func() { assert.NoError(t, add(s, 1)) }()
		synctest.Wait()
		result := begin(s, nthID(1), func(tx *Tx) error {
			assert.Equal(t, driver.Completed, tx.Row().State, "its function ran beside a rival")
			return nil
		})
		close(flush)
		require.NoError(t, <-result)
	})
}

func TestAViewShowsWholeTransactionsWhileCheckpointsMoveThem(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s := t.Context(), open(t, tempPath(t), config, Options{})
		key := func(n uint64) []byte { return fmt.Appendf(nil, "%04d", n) }
		// Each transaction moves the one key on.
		holdsOneKey := func(tx *Tx) error {
			n, err := tx.Data().Sequence()
			first, _, _ := tx.Data().Cursor().First()
			last, _, _ := tx.Data().Cursor().Last()
			if n > 0 {
				assert.Equal(t, [][]byte{key(n), key(n)}, [][]byte{first, last}, "half a transaction")
			}
			return err
		}
		var callers sync.WaitGroup
		for range 8 {
			callers.Go(func() {
				for i := range 40 {
					assert.NoError(t, s.Update(ctx, driver.ID{}, false, func(tx *Tx) error {
						assert.NoError(t, holdsOneKey(tx))
						n, _ := tx.Data().NextSequence()
						assert.NoError(t, tx.Data().Delete(key(n-1)))
						return tx.Data().Put(key(n), nil)
					}))
					if i%8 == 0 {
						s.journal.WantCheckpoint()
					}
					assert.NoError(t, s.View(ctx, holdsOneKey))
				}
			})
		}
		callers.Wait()
		assert.EqualValues(t, 320, counted(t, s))
		assert.EqualValues(t, 320, counted(t, open(t, crashCopy(t, s), config, Options{})))
		assert.Empty(t, damageIn(t, s))
	})
}

func TestOldEditsAreKnownOnceACheckpointHasMovedLaterOnes(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, Options{})
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, count))
	_, moved := s.journal.Edits()
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, count))
	assert.False(t, moved())
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	assert.True(t, moved(), "half a transaction")
}

func TestABackupOfAReadOnlyStoreHasTheEditsInItsJournal(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, Options{})
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, func(tx *Tx) error {
		_, err := tx.Enqueue("topic", "key", "", nil)
		require.NoError(t, err)
		return count(tx)
	}))
	crashed, backup := open(t, crashCopy(t, s), driver.Config{ReadOnly: true}, Options{}), tempPath(t)
	assert.Empty(t, damageIn(t, crashed))
	require.NoError(t, crashed.Backup(t.Context(), backup, nil))

	restored := open(t, backup, journaled, Options{})
	assert.EqualValues(t, 1, counted(t, restored))
	messages, _, err := restored.Messages(t.Context(), 0)
	require.NoError(t, err)
	assert.Len(t, messages, 1)
	assert.Empty(t, damageIn(t, restored))
}

func TestASearchThatPassesManyDeletedKeysHasThemRemoved(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		ctx, s := t.Context(), open(t, tempPath(t), journaled, Options{})
		each := func(fn func(b *Bucket, key []byte) error) {
			require.NoError(t, s.Update(ctx, driver.ID{}, false, func(tx *Tx) (err error) {
				for n := 0; n <= maxSkipped && err == nil; n++ {
					err = fn(tx.Data(), fmt.Append(nil, n))
				}
				return err
			}))
		}
		each(func(b *Bucket, key []byte) error { return b.Put(key, key) })
		require.NoError(t, s.journal.Checkpoint(ctx))
		each((*Bucket).Delete)
		for _, want := range []int{maxSkipped + 1, 0} {
			require.NoError(t, s.View(ctx, func(tx *Tx) error {
				_, err := tx.view.Ceiling(layout.SpaceValues, nil, nil)
				assert.Equal(t, want, tx.view.Skipped)
				return err
			}))
			synctest.Wait()
		}
	})
}

func TestAFileThatLacksATransactionWhichWentPastTheLogIsRefused(t *testing.T) {
	t.Parallel()
	s, log := openWithFaultyLog(t)
	older := crashCopy(t, s)
	log.refusal = syscall.ENOSPC
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, count))
	log.refusal = nil
	require.NoError(t, s.Update(t.Context(), driver.ID{}, false, count))
	require.NoError(t, os.Rename(crashCopy(t, s)+wal.Suffix, older+wal.Suffix))

	_, err := Open(older, s.config, Options{})
	require.ErrorIs(t, err, driver.ErrDamaged, "the first transaction is lost unnoticed")
}
