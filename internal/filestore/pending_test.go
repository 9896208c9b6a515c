package filestore

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"pgregory.net/rapid"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
	"github.com/onceward/onceward/internal/filestore/wal"
)

func useSmallBundles(tb testing.TB) {
	usual := packed.BundleBytes
	packed.BundleBytes = 64
	tb.Cleanup(func() { packed.BundleBytes = usual })
}

// MoveToTray leaves every nth key as a busy checkpoint would have.
func MoveToTray(tb testing.TB, s *Store, n int) {
	require.NoError(tb, s.update(tb.Context(), func(t *table) error {
		var moved []*wal.Change
		for rows := range slices.Chunk(t.scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows, n) {
			moved = append(moved, &wal.Change{Row: rows[0]})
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
	packed.BundleBytes = 1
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
		a := driver.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		b := driver.ID{Scope: part.Draw(t, "scope"), Key: part.Draw(t, "key")}
		require.Equal(t, a, parseName(appendName(nil, a)))
		require.Equal(t, compareIDs(a, b), bytes.Compare(appendName(nil, a), appendName(nil, b)))
	})
}

// generation is how many rows fill one of a busyFile's.
const generation = 100

type busyFile struct {
	*testing.T
	*file
	log     bytes.Buffer
	written []driver.ID
}

func newBusyFile(t *testing.T) *busyFile {
	useSmallBundles(t)
	usual := wal.Default
	wal.Default.Memory, wal.Default.StepKeys = generation*300, 32
	t.Cleanup(func() { wal.Default = usual })
	b := &busyFile{T: t}
	var err error
	b.file, err = openFile(filepath.Join(t.TempDir(), "once.db"), Options{Journal: true, Logger: slog.New(slog.NewTextHandler(&b.log, nil))}, clock.System())
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.front().Close()) })
	return b
}

func scatteredID(n int) driver.ID { return driver.ID{Scope: "a", Key: fmt.Sprint(n * 7919 % 10007)} }

// checkpoint writes so many new keys, moves them into the file, and returns how many the tray then holds.
func (b *busyFile) checkpoint(keys int) (held uint64) {
	swaps := make([]*driver.Swap, keys)
	for i := range swaps {
		id := scatteredID(len(b.written))
		b.written, swaps[i] = append(b.written, id), &driver.Swap{Row: driver.Row{ID: id, State: driver.Completed, Due: 1}}
	}
	b.journal.Swap(b.Context(), swaps...)
	left, resume, err := b.journal.Settle(b.Context())
	require.NoError(b, err)
	resume()
	require.Empty(b, left, "the checkpoint has failed")
	require.NoError(b, b.db.View(func(tx *bbolt.Tx) error {
		if tr, _ := (&table{tx: tx}).tray(); tr != nil {
			held = tr.Len()
		}
		return nil
	}))
	return held
}

func TestTheTrayStaysSmallAndGoesWhenTheLoadDoes(t *testing.T) {
	b := newBusyFile(t)
	for busy := 1; busy <= 8; busy++ {
		require.InDelta(t, min(busy, wal.Default.Postpone)*generation, b.checkpoint(generation), 4)
	}
	for range 8 {
		b.checkpoint(generation / 3)
	}
	require.Zero(t, featuresOf(t, b.file)&featureTray)
}

func TestARosterHasTheKeysThatArePostponed(t *testing.T) {
	b := newBusyFile(t)
	require.NoError(t, b.makeRoster(t.Context()))
	require.NotZero(t, b.checkpoint(generation))
	requireKnown(t, &Store{file: b.file}, b.written...)
}

func TestDamageToTheTrayCostsOnlyItsOwnKeys(t *testing.T) {
	for name, spoil := range map[string]func(page []byte, at int){
		"a flipped bit": func(page []byte, at int) { page[at] ^= 1 },
		"a blank page":  func(page []byte, _ int) { clear(page) },
	} {
		for load, keys := range map[string]int{"calm": generation / 2, "busy": generation} {
			t.Run(name+"/"+load, func(t *testing.T) {
				b := newBusyFile(t)
				for range wal.Default.Postpone {
					b.checkpoint(generation)
				}
				b.spoilBundle("7", spoil)
				refused := func() map[int]bool {
					keys := map[int]bool{}
					for n := range 2000 {
						row, err := b.Get(t.Context(), scatteredID(n))
						if err != nil {
							keys[n] = true
						}
						require.False(t, err == nil && row.State == driver.Absent && n < 4*generation, "it would run again")
					}
					return keys
				}
				before := refused()
				require.NotEmpty(t, before)
				for range 10 {
					require.LessOrEqual(t, b.checkpoint(keys), uint64(5*generation))
				}
				b.emptyTray()
				for n := range refused() {
					require.True(t, before[n], "the damage has spread to %v", scatteredID(n))
				}
				require.NoError(t, b.journal.Health(t.Context()))
				require.Equal(t, 1, strings.Count(b.log.String(), "until a repair"))
				require.Contains(t, b.log.String(), "keeps its tray")
			})
		}
	}
}

// spoilBundle changes, on the disk, each copy of the bundle that a key belongs in.
func (b *busyFile) spoilBundle(key string, spoil func(page []byte, at int)) {
	var bundle []byte
	require.NoError(b, b.db.View(func(tx *bbolt.Tx) error {
		bundle = bytes.Clone((&table{tx: tx}).chain(trayBucket).Ceiling(appendName(nil, driver.ID{Scope: "a", Key: key})).Payload)
		return nil
	}))
	content, err := os.ReadFile(b.db.Path())
	require.NoError(b, err)
	out, err := os.OpenFile(b.db.Path(), os.O_WRONLY, 0)
	require.NoError(b, err)
	defer out.Close()
	for at := 0; at < len(content); at += boltfile.PageSize {
		if page := content[at:][:boltfile.PageSize]; bytes.Contains(page, bundle) {
			spoil(page, bytes.Index(page, bundle))
			_, err := out.WriteAt(page, int64(at))
			require.NoError(b, err)
		}
	}
}

func TestACopyHasNoTrayAndNoTraceOfWhatWasPurgedFromIt(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced")
	}
	ctx, s, erased := t.Context(), rosterStore(t), driver.ID{Scope: "zoe@example.com", Key: "1"}
	require.NoError(t, reserveID(t, s, erased).Complete(ctx, Response{}))
	MoveToTray(t, s, 1)
	require.NoError(t, s.update(ctx, func(t *table) error {
		at, err := t.locate(erased)
		return errors.Join(err, t.replace(at, &driver.Row{ID: erased}))
	}))
	backup := filepath.Join(t.TempDir(), "backup.db")
	require.NoError(t, errors.Join(s.Backup(ctx, backup, nil), s.Compact(ctx, nil)))
	restored, err := Open(backup, Options{Journal: true, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer restored.Close()
	for _, s := range []*Store{s, restored} {
		content, err := os.ReadFile(s.file.db.Path())
		require.NoError(t, err)
		require.False(t, bytes.Contains(content, []byte(erased.Scope)))
		require.Zero(t, featuresOf(t, s.file)&featureTray)
		requireKnown(t, s, settledIDs...)
		require.Empty(t, damageIn(t, s))
	}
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
			return b.Put(bound, bytes.Replace(b.Get(bound), bound[1:], appendName(nil, driver.ID{Scope: "a", Key: "0"}), 1))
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
			page, err := s.file.Scan(ctx, driver.Query{Set: driver.RestByKey, Limit: 100})
			require.NoError(t, err)
			require.True(t, slices.ContainsFunc(page.Rows, func(row driver.Row) bool { return errors.Is(row.Damage, ErrDamaged) }))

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
