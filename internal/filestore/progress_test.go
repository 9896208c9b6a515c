package filestore

import (
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/wal"
)

func readLog(t *testing.T, path string) []byte {
	log, err := os.ReadFile(path + wal.Suffix)
	require.NoError(t, err)
	return log
}

// tryOpen is open for a store that may be refused.
func tryOpen(t *testing.T, path string, config driver.Config) (*Store, error) {
	config.Records, config.MaxBytes, config.Logger = opaqueRecords{}, 1<<30, slog.New(slog.DiscardHandler)
	s, err := Open(path, config, Options{})
	if err == nil {
		t.Cleanup(func() { require.NoError(t, s.Close()) })
	}
	return s, err
}

func numbered(n int) driver.ID { return driver.ID{Scope: "s", Key: fmt.Sprint(n)} }

func lastCommit(t *testing.T, s *Store) (id int) {
	require.NoError(t, s.db.View(func(tx *bbolt.Tx) error {
		id = tx.ID()
		return nil
	}))
	return id
}

func TestALogThatLostWritesOfASecondAgoIsRefused(t *testing.T) {
	t.Parallel()
	const block = 4096
	for name, harm := range map[string]func(log, older []byte) []byte{
		"its second half zeroed": func(log, _ []byte) []byte {
			clear(log[len(log)/2:])
			return log
		},
		"truncated":                   func(log, _ []byte) []byte { return log[:len(log)/2] },
		"truncated to its old length": func(log, older []byte) []byte { return slices.Concat(older[:2*block], log[2*block:len(older)]) },
		"its end as it once was": func(log, older []byte) []byte {
			return slices.Concat(log[:2*block], older[2*block:], make([]byte, len(log)-len(older)))
		},
		"an older copy": func(_, older []byte) []byte { return older },
		"its last frame spoilt": func(log, _ []byte) []byte {
			end := len(log) - 1
			for log[end] == 0 {
				end--
			}
			log[end] ^= 1
			return log
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				s := open(t, tempPath(t), driver.Config{}, Options{})
				put(t, s, numbered(0), driver.Completed, 0)
				older := readLog(t, s.Path())
				for n := 1; n < 40; n++ {
					put(t, s, numbered(n), driver.Completed, 0)
				}
				time.Sleep(time.Second) // the store is idle, and its checkpoint is yet to come
				synctest.Wait()
				require.Positive(t, s.journal.Pending())

				path := crashCopy(t, s)
				require.NoError(t, os.WriteFile(path+wal.Suffix, harm(readLog(t, path), older), 0o600))
				for _, config := range []driver.Config{{}, {ReadOnly: true}, {SingleFile: true}} {
					_, err := tryOpen(t, path, config)
					require.ErrorIs(t, err, driver.ErrDamaged, "acknowledged keys were lost in silence")
				}
			})
		})
	}
}

func TestABusyStoreRecordsItsProgressEverySecondAndAnIdleOneWritesNothing(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const perSecond, seconds = 5, 4
		s := open(t, tempPath(t), driver.Config{}, Options{})
		first := lastCommit(t, s)
		var before [][]byte // the log as it was before each write
		for n := range perSecond * seconds {
			before = append(before, readLog(t, s.Path()))
			put(t, s, numbered(n), driver.Completed, 0)
			time.Sleep(time.Second / perSecond)
			synctest.Wait()
			if secondAgo := n + 1 - perSecond; secondAgo >= 0 {
				path := crashCopy(t, s)
				require.NoError(t, os.WriteFile(path+wal.Suffix, before[secondAgo], 0o600))
				_, err := tryOpen(t, path, driver.Config{ReadOnly: true})
				require.ErrorIs(t, err, driver.ErrDamaged, "write %d was lost in silence", secondAgo)
			}
		}
		require.LessOrEqual(t, lastCommit(t, s)-first, int(seconds*time.Second/progressEvery))

		time.Sleep(time.Minute) // past the last checkpoint
		idle, log := lastCommit(t, s), readLog(t, s.Path())
		time.Sleep(10 * time.Minute)
		require.Equal(t, idle, lastCommit(t, s))
		require.Equal(t, log, readLog(t, s.Path()))
	})
}

// slowLog takes some seconds for each flush while slow is set.
type slowLog struct {
	wal.Device
	slow *atomic.Bool
}

func (d slowLog) Flush() error {
	if d.slow.Load() {
		time.Sleep(10 * time.Second)
	}
	return d.Device.Flush()
}

func TestAPowerCutDuringASlowFlushIsNotTakenForDamage(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		var slow atomic.Bool
		s := open(t, tempPath(t), driver.Config{}, Options{WrapLog: func(d wal.Device) wal.Device { return slowLog{d, &slow} }})
		put(t, s, numbered(0), driver.Completed, 0)
		flushed := readLog(t, s.Path())
		slow.Store(true)
		go s.Swap(t.Context(), newSwap(numbered(1), driver.Completed, 0))
		time.Sleep(5 * time.Second)

		path := crashCopy(t, s)
		slow.Store(false)
		time.Sleep(10 * time.Second)
		require.NoError(t, os.WriteFile(path+wal.Suffix, flushed, 0o600))
		crashed, err := tryOpen(t, path, driver.Config{})
		require.NoError(t, err, "a false alarm")
		requireKnown(t, crashed, numbered(0))
	})
}

func TestTheProgressOfOneLogIsNotAskedOfTheNext(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s := open(t, tempPath(t), driver.Config{}, Options{})
		put(t, s, numbered(0), driver.Completed, 0)
		time.Sleep(time.Second)
		require.NoError(t, s.Close())

		s = open(t, s.Path(), driver.Config{}, Options{})
		crashed, err := tryOpen(t, crashCopy(t, s), driver.Config{})
		require.NoError(t, err, "a false alarm")
		requireKnown(t, crashed, numbered(0))
	})
}
