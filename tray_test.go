package onceward

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"pgregory.net/rapid"

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/tray"
)

func useSmallBundles(tb testing.TB) {
	usual := tray.BundleBytes
	tray.BundleBytes = 64
	tb.Cleanup(func() { tray.BundleBytes = usual })
}

// MoveToTray leaves every nth key as a busy checkpoint would have.
func MoveToTray(tb testing.TB, s *Store, n int) {
	require.NoError(tb, s.update(tb.Context(), func(t *table) error {
		var moved []*journal.Change
		for rows := range slices.Chunk(t.scan(storage.Query{Set: storage.RestByKey, Limit: math.MaxInt}).Rows, n) {
			moved = append(moved, &journal.Change{Row: rows[0]})
			require.NoError(tb, t.unindex(rows[0].ID))
		}
		return t.postpone(moved)
	}))
}

func featuresOf(t *testing.T, f *file) uint64 {
	var got format
	require.NoError(t, f.db.View(func(tx *bbolt.Tx) error { return getHeader(tx, formatKey, &got) }))
	return got.Features
}

// trayStore is rosterStore with its settled records in the tray, one to a bundle.
func trayStore(t *testing.T) *Store {
	useSmallBundles(t)
	tray.BundleBytes = 1
	s := rosterStore(t)
	MoveToTray(t, s, 1)
	return s
}

func damageIn(t *testing.T, s *Store) (found []Damage) {
	for d, err := range s.Check(t.Context(), nil) {
		require.NoError(t, err)
		found = append(found, d)
	}
	return found
}

func TestNamesInTheTrayKeepTheOrderOfIDs(t *testing.T) {
	part := rapid.StringOfN(rapid.SampledFrom([]rune{0, 1, 2, 'a'}), 1, 4, -1)
	rapid.Check(t, func(t *rapid.T) {
		a := storage.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		b := storage.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		require.Equal(t, a, parseName(appendName(nil, a)))
		require.Equal(t, compareIDs(a, b), bytes.Compare(appendName(nil, a), appendName(nil, b)))
	})
}

func TestTheTrayStaysSmallAndGoesWhenTheLoadDoes(t *testing.T) {
	const generation = 40
	useSmallBundles(t)
	usual := journal.Default
	journal.Default.Memory, journal.Default.StepKeys = generation*300, 8
	t.Cleanup(func() { journal.Default = usual })
	f, err := openFile(filepath.Join(t.TempDir(), "once.db"), Options{Journal: true, Logger: slog.New(slog.DiscardHandler)}, clock.System())
	require.NoError(t, err)
	defer f.front().Close()

	written := 0
	write := func(keys int) (held uint64) {
		swaps := make([]*storage.Swap, keys)
		for i := range swaps {
			written++
			id := storage.ID{Scope: "a", Key: fmt.Sprint(written * 7919 % 10007)}
			swaps[i] = &storage.Swap{Row: storage.Row{ID: id, State: storage.Completed, Due: 1}}
		}
		f.journal.Swap(t.Context(), swaps...)
		_, resume, err := f.journal.Settle(t.Context())
		require.NoError(t, err)
		resume()
		require.NoError(t, f.db.View(func(tx *bbolt.Tx) error {
			if tr, _ := (&table{tx: tx}).tray(); tr != nil {
				held = tr.Len()
			}
			return nil
		}))
		return held
	}
	for busy := 1; busy <= 8; busy++ {
		require.InDelta(t, min(busy, usual.Postpone)*generation, write(generation), 4)
	}
	for range 8 {
		write(generation / 4)
	}
	require.Zero(t, featuresOf(t, f)&featureTray)
}

func TestARosterHasTheKeysInTheTrayWhileTheyAreFiled(t *testing.T) {
	for pages := range len(runningIDs) + len(settledIDs) + 2 {
		s := trayStore(t)
		w, err := s.file.beginRoster(t.Context())
		for i := 0; err == nil && !w.whole.Load(); i++ {
			if i == pages {
				s.file.emptyTray()
			}
			err = w.next(1)
		}
		require.NoError(t, err)
		requireKnown(t, s, settledIDs...)
	}
}

func TestDamageToTheTrayHidesNoKeyAndARepairLosesNone(t *testing.T) {
	hidden := settledIDs[1]
	bound := append([]byte{1}, appendName(nil, hidden)...)
	for name, spoil := range map[string]func(*bbolt.Tx) error{
		"the bucket is gone": func(tx *bbolt.Tx) error { return tx.DeleteBucket(trayBucket) },
		"a bundle is gone":   func(tx *bbolt.Tx) error { return tx.Bucket(trayBucket).Delete(bound) },
		"a key has changed": func(tx *bbolt.Tx) error {
			b := tx.Bucket(trayBucket)
			return b.Put(bound, bytes.Replace(b.Get(bound), bound[1:], appendName(nil, storage.ID{Scope: "a", Key: "0"}), 1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, s := t.Context(), trayStore(t)
			require.Empty(t, damageIn(t, s))
			require.NoError(t, s.update(ctx, func(t *table) error { return spoil(t.tx) }))
			requireRefused := func() {
				_, err := s.file.journal.Get(ctx, hidden)
				require.ErrorIs(t, err, ErrDamaged, "it would run again")
			}
			err := s.file.makeRoster(ctx)
			requireRefused()
			require.ErrorIs(t, err, chain.ErrBroken)
			page, err := s.file.Scan(ctx, storage.Query{Set: storage.RestByKey, Limit: 100})
			require.NoError(t, err)
			require.True(t, slices.ContainsFunc(page.Rows, func(row storage.Row) bool { return errors.Is(row.Damage, ErrDamaged) }))

			// Neither a checkpoint that postpones a neighbour nor filing may paper over it.
			neighbour := storage.Row{ID: storage.ID{Scope: "a", Key: "11"}, State: storage.Completed, Due: 1, Revision: 1}
			require.NoError(t, s.update(ctx, func(t *table) error {
				return errors.Join(t.postpone([]*journal.Change{{Row: neighbour}}), t.unindex(neighbour.ID))
			}))
			requireRefused()
			s.file.emptyTray()
			requireRefused()

			require.Contains(t, damageIn(t, s), hiddenRecord(hidden))
			if runtime.GOOS == "windows" {
				return
			}
			lost, err := s.Repair(ctx, nil)
			require.NoError(t, err)
			require.Empty(t, lost)
			require.Empty(t, damageIn(t, s))
			requireKnown(t, s, settledIDs...)
		})
	}
}
