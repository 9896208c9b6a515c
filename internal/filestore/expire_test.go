package filestore

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

var byRange = Options{MinExpired: 1}

// briefID is a key whose row expires.
var briefID = driver.ID{Scope: "a", Key: "2-zoe@example.com"}

// putBrief writes rows that expire at due, and moves them into the file.
func putBrief(t *testing.T, s *Store, due driver.Time, ids ...driver.ID) (lastRevision uint64) {
	var swaps []*driver.Swap
	for _, id := range ids {
		swap := newSwap(id, driver.Completed, 0)
		swap.Row.Since, swap.Row.Due, swap.Row.Expires = s.Now(), due, true
		swaps = append(swaps, swap)
	}
	s.Swap(t.Context(), swaps...)
	for _, swap := range swaps {
		require.NoError(t, swap.Err)
	}
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	return swaps[len(swaps)-1].Row.Revision
}

// markExpired does the first commit of an expiry, which drops nothing.
func markExpired(t *testing.T, s *Store) {
	require.NoError(t, s.writeIf(t.Context(), func(w *writeTx) (bool, error) { return w.Expire(s.Now(), 1, nil) }))
}

func requireDropped(t *testing.T, s *Store, want int) {
	t.Helper()
	dropped, err := s.Expire(t.Context(), s.Now())
	require.NoError(t, err)
	require.Equal(t, want, dropped, "it would run again, or be counted wrongly")
}

// requireSound wants no damage, and so many completed rows.
func requireSound(t *testing.T, s *Store, completed int) {
	t.Helper()
	usage, err := s.Usage(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, completed, usage.Rows[driver.Completed], "the count is wrong")
	require.Empty(t, damageIn(t, s))
}

func needsReplace(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced")
	}
}

func TestARowThatIsReplacedAsItExpiresIsCountedOnce(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, byRange)
	put(t, s, briefID, driver.Completed, putBrief(t, s, 1, strangerID, briefID))
	requireDropped(t, s, 1)
	for _, s := range []*Store{open(t, crashCopy(t, s), journaled, byRange), s} {
		requireSound(t, s, 1)
		requireDropped(t, s, 0)
		requireKnown(t, s, briefID)
	}
}

func TestAKeyThatIsUsedAgainBeforeItsRowIsDroppedKeepsItsNewOne(t *testing.T) {
	t.Parallel()
	for name, place := range map[string]func(*testing.T, *Store){
		"in the overlay": func(*testing.T, *Store) {},
		"in its scope":   func(t *testing.T, s *Store) { require.NoError(t, s.journal.Checkpoint(t.Context())) },
		"pending":        moveToPending,
	} {
		t.Run(name, func(t *testing.T) {
			s := open(t, tempPath(t), journaled, byRange)
			old := putBrief(t, s, 1, briefID)
			markExpired(t, s)
			late := newSwap(briefID, driver.Absent, old)
			s.Swap(t.Context(), late)
			require.ErrorIs(t, late.Err, driver.ErrConflict)
			put(t, s, briefID, driver.Completed, 0)
			place(t, s)
			for range 2 {
				_, err := s.Expire(t.Context(), s.Now())
				require.NoError(t, errors.Join(err, s.journal.Checkpoint(t.Context())))
				requireKnown(t, s, briefID)
			}
			requireSound(t, s, 1)
		})
	}
}

func TestARowInTheOverlayDoesNotExpireByRange(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, byRange)
	putBrief(t, s, 1, strangerID)
	swap := newSwap(briefID, driver.Completed, 0)
	swap.Row.Due, swap.Row.Expires = 1, true
	s.Swap(t.Context(), swap)
	requireDropped(t, s, 1)
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	requireKnown(t, s, briefID)
	requireDropped(t, s, 1)
	requireSound(t, s, 0)
}

func TestDowntimeThatDoesNotCountYetExpiresNoRow(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		var monotonic, closed atomic.Int64
		opts := byRange
		opts.Clock = func() (time.Duration, time.Time) {
			start := time.Date(2040, time.March, 1, 0, 0, 0, 0, time.UTC)
			return time.Duration(monotonic.Load()), start.Add(time.Duration(monotonic.Load() + closed.Load()))
		}
		s := open(t, tempPath(t), config, opts)
		putBrief(t, s, s.Now().Add(time.Hour), briefID)
		require.NoError(t, s.Close())
		closed.Store(int64(1000 * time.Hour))

		s = open(t, s.Path(), config, opts)
		putBrief(t, s, s.Now().Add(time.Second), strangerID)
		monotonic.Add(int64(time.Minute))
		requireDropped(t, s, 0)
		requireKnown(t, s, briefID)

		// Once the sweeper has given the earlier row its later time, it holds up no other.
		row, err := s.Get(t.Context(), briefID)
		require.NoError(t, err)
		put(t, s, briefID, driver.Completed, row.Revision)
		require.NoError(t, s.journal.Checkpoint(t.Context()))
		requireDropped(t, s, 1)
		requireKnown(t, s, briefID)
	})
}

// A power cut could undo the expiry, and keep a logged write that took the row for absent.
func TestNoRowIsAbsentBeforeItsExpiryIsDurable(t *testing.T) {
	t.Parallel()
	for name, filtered := range map[string]bool{"a look-up": false, "a filter": true} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				s := open(t, tempPath(t), journaled, byRange)
				putBrief(t, s, 1, briefID)
				var answered atomic.Bool
				ask := func() {
					if filtered {
						assert.NoError(t, s.buildFilter(t.Context()))
					}
					assert.Equal(t, driver.Absent, stateOf(t, s, briefID))
					answered.Store(true)
				}
				require.NoError(t, s.writeIf(t.Context(), func(w *writeTx) (bool, error) {
					w.Tx.OnCommit(func() { // others see the commit, and it is not yet known to be durable
						go ask()
						synctest.Wait()
						assert.False(t, answered.Load(), "it would run again")
					})
					return w.Expire(s.Now(), 1, nil)
				}))
				synctest.Wait()
				require.True(t, answered.Load())
			})
		})
	}
}

func TestCopiesOfAFileWithRowsThatAreNotYetDroppedAreSound(t *testing.T) {
	needsReplace(t)
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s := t.Context(), filledStore(t, config)
		putBrief(t, s, 1, briefID, strangerID)
		markExpired(t, s)
		put(t, s, strangerID, driver.Completed, 0)
		backup, repaired := tempPath(t), open(t, crashCopy(t, s), config, byRange)
		edit(t, repaired, func(w *writeTx) error { return w.Tx.Bucket(layout.ScopesBucket).DeleteBucket([]byte("b")) })
		lost, err := repaired.Repair(ctx, nil)
		require.NoError(t, err)
		require.Empty(t, lost)

		reader := open(t, crashCopy(t, s), driver.Config{ReadOnly: true}, byRange)
		require.NoError(t, reader.Backup(ctx, backup, nil))
		require.Equal(t, driver.Absent, stateOf(t, reader, briefID))
		requireSound(t, reader, len(settledIDs)+3)
		for _, s := range []*Store{repaired, open(t, backup, config, byRange), s} {
			require.Equal(t, driver.Absent, stateOf(t, s, briefID))
			requireSound(t, s, len(settledIDs)+3)
			requireDropped(t, s, 2)
			requireSound(t, s, len(settledIDs)+1)
			requireKnown(t, s, append(slices.Clone(settledIDs), strangerID)...)
		}
	})
}

func TestACompactionLeavesNoTraceOfAnExpiredKey(t *testing.T) {
	needsReplace(t)
	inBothModes(t, func(t *testing.T, config driver.Config) {
		for _, dropped := range []bool{false, true} {
			s := filledStore(t, config)
			putBrief(t, s, 1, briefID, driver.ID{Scope: "zoe@example.com", Key: "1"})
			markExpired(t, s)
			if dropped {
				requireDropped(t, s, 2)
			}
			require.NoError(t, s.Compact(t.Context(), nil))
			content, err := os.ReadFile(s.Path())
			require.NoError(t, err)
			require.False(t, bytes.Contains(content, []byte("zoe@")), "the key is still in the file")
			requireSound(t, s, len(settledIDs))
		}
	})
}

func TestABackupHasNoTraceOfAnExpiredKey(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s, backup := filledStore(t, config), tempPath(t)
		putBrief(t, s, 1, briefID, driver.ID{Scope: "zoe@example.com", Key: "1"})
		markExpired(t, s)
		requireDropped(t, s, 2)
		require.NoError(t, s.Backup(t.Context(), backup, nil))
		content, err := os.ReadFile(backup)
		require.NoError(t, err)
		require.False(t, bytes.Contains(content, []byte("zoe@")), "the key is in the backup")
	})
}

func TestAnIndexThatNoNewKeyRewritesIsCleaned(t *testing.T) {
	t.Parallel()
	for name, idOf := range map[string]func(n int) driver.ID{
		"scopes that are used once": func(n int) driver.ID { return driver.ID{Scope: fmt.Sprint("tenant-", n), Key: "1"} },
		"keys in order":             func(n int) driver.ID { return driver.ID{Scope: "a", Key: fmt.Sprintf("%08d", n)} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ids := make([]driver.ID, cleanBundles) // more scopes than one commit takes
			if os.Getenv("ONCEWARD_LONG") != "" {
				ids = make([]driver.ID, 100_000)
			}
			for n := range ids {
				ids[n] = idOf(n)
			}
			s := open(t, tempPath(t), journaled, Options{})
			putBrief(t, s, 1, ids...)
			requireDropped(t, s, len(ids))
			requireSound(t, s, 0)
			require.False(t, hasFeature(t, s, layout.FeaturePending))
			require.NoError(t, s.db.View(func(tx *bbolt.Tx) error {
				left, _ := tx.Bucket(layout.ScopesBucket).Cursor().First()
				require.Nil(t, left)
				return nil
			}))
		})
	}
}

// flipIn flips bits in the first value of a bucket that has text, so far from its start.
func flipIn(b *bbolt.Bucket, text []byte, offset int, bits byte) error {
	cur := b.Cursor()
	for key, value := cur.First(); key != nil; key, value = cur.Next() {
		if at := bytes.Index(value, text); at >= 0 {
			value = bytes.Clone(value)
			value[at+offset] ^= bits
			return b.Put(key, value)
		}
	}
	return errors.New("no value has the text")
}

func TestDamageDoesNotMakeALivePointerStale(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, byRange)
	const later = 1<<62 + 1
	revision := putBrief(t, s, later, briefID)
	putBrief(t, s, 1, strangerID)
	markExpired(t, s)
	edit(t, s, func(w *writeTx) error {
		return flipIn(w.Tx.Bucket(layout.ScopesBucket).Bucket([]byte("a")), layout.AppendSlot(nil, later, revision), 0, 1<<6)
	})
	_, err := s.Get(t.Context(), briefID)
	require.ErrorIs(t, err, driver.ErrDamaged, "it would run again")
}

// Without the entry, a stale pointer would lead to the old row and hide the new one.
func TestAFileThatHasLostItsExpiryEntryGivesNoOldRow(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(header *bbolt.Bucket) error{
		"missing": func(header *bbolt.Bucket) error { return header.Delete(layout.ExpiryKey) },
		"damaged": func(header *bbolt.Bucket) error { return header.Put(layout.ExpiryKey, []byte("junk")) },
	} {
		t.Run(name, func(t *testing.T) {
			s := open(t, tempPath(t), journaled, byRange)
			putBrief(t, s, 1, briefID)
			markExpired(t, s)
			edit(t, s, func(w *writeTx) error { return spoil(w.Tx.Bucket(layout.HeaderBucket)) })
			_, err := s.Get(t.Context(), briefID)
			require.ErrorIs(t, err, driver.ErrDamaged, "it would run again")
			require.True(t, damageIn(t, s)[0].Irreparable)
			_, err = Open(crashCopy(t, s), s.config, byRange)
			require.ErrorIs(t, err, driver.ErrDamaged)
		})
	}
}

func TestADamagedRowThatHasExpiredIsNoLoss(t *testing.T) {
	t.Parallel()
	needsReplace(t)
	s := open(t, tempPath(t), journaled, byRange)
	putBrief(t, s, 1, briefID, strangerID)
	edit(t, s, func(w *writeTx) error { return flipIn(w.Tx.Bucket(layout.SettledBucket), []byte(briefID.Key), 0, 1) })
	requireDropped(t, s, 1)
	require.Len(t, damageIn(t, s), 1)
	lost, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.Empty(t, lost)
	require.Zero(t, s.Gap())
	requireSound(t, s, 0)
}

func TestABoundThatIsOutOfOrderStopsNoCheckpoint(t *testing.T) {
	t.Parallel()
	id := func(n int) driver.ID {
		return driver.ID{Scope: "a", Key: fmt.Sprintf("%-100s", fmt.Sprintf("%03d", n))}
	}
	for bundle := range 4 {
		s := open(t, tempPath(t), journaled, Options{})
		var old, added []*driver.Swap
		for n := 0; n < 192; n += 8 {
			old = append(old, newSwap(id(n), driver.Completed, 0))
			for i := 1; i < 8; i++ {
				added = append(added, newSwap(id(n+i), driver.Completed, 0))
			}
		}
		s.Swap(t.Context(), old...)
		require.NoError(t, s.journal.Checkpoint(t.Context()))
		var bound []byte
		require.NoError(t, s.db.View(func(tx *bbolt.Tx) error {
			e := slices.Collect(chain.Open(tx.Bucket(layout.ScopesBucket).Bucket([]byte("a")), []byte("a")).From(nil))[bundle]
			bound = slices.Concat(e.Key, tx.Bucket(layout.ScopesBucket).Bucket([]byte("a")).Get(chainKey(e.Key)))
			return nil
		}))
		s.Swap(t.Context(), added...)
		crashed := crashCopy(t, s)
		content, err := os.ReadFile(crashed)
		require.NoError(t, err)
		content = bytes.ReplaceAll(content, bound, append([]byte{'/'}, bound[1:]...))
		require.NoError(t, os.WriteFile(crashed, content, 0o600))

		s = open(t, crashed, journaled, Options{})
		require.NoError(t, s.journal.Checkpoint(t.Context()), "an acknowledged write was refused")
		for n := range 192 {
			row, err := s.Get(t.Context(), id(n))
			require.False(t, err == nil && row.State == driver.Absent, "it would run again")
		}
	}
}
