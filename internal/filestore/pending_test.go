package filestore

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/packed"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// applyStep does a step that is part of no checkpoint.
func applyStep(w *writeTx, step layout.Step) error {
	binding, err := layout.ReadBinding(w.Tx)
	step.Seq = binding.Applying
	return errors.Join(err, w.ApplyWithPending(&step, new([]byte), 1))
}

// moveToPending leaves every key as a busy checkpoint would have, one to a bundle.
func moveToPending(t *testing.T, s *Store) {
	edit(t, s, func(w *writeTx) error {
		var unlink, relink []*layout.Change
		for _, row := range w.Scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows {
			c := &layout.Change{Row: row}
			unlink, relink = append(unlink, &layout.Change{Row: driver.Row{ID: row.ID}, Was: c.Version()}), append(relink, c)
		}
		return errors.Join(applyStep(w, layout.Step{Link: unlink}), applyStep(w, layout.Step{Link: relink, MaxPending: math.MaxInt}))
	})
	require.True(t, hasFeature(t, s, layout.FeaturePending))
}

// mergePending moves every pending key to its scope, as the checkpoints of a calm store would.
func mergePending(t *testing.T, s *Store) error {
	links := slices.Repeat([]*layout.Change{{}}, 1000) // they change nothing, and each pays for two keys
	return s.write(t.Context(), func(w *writeTx) error { return applyStep(w, layout.Step{Link: links}) })
}

// pendingStore is filledStore with its settled rows in the pending index.
func pendingStore(t *testing.T) *Store {
	s := filledStore(t, journaled)
	moveToPending(t, s)
	return s
}

// pendingKey is for an ID without zero bytes.
func pendingKey(id driver.ID) []byte { return []byte(id.Scope + "\x00\x00" + id.Key) }

// generation is how many rows fill one of a busyFile's.
const generation = 100

type busyFile struct {
	*testing.T
	*Store
	log     bytes.Buffer
	written []driver.ID
}

func newBusyFile(t *testing.T) *busyFile {
	b, limits := &busyFile{T: t}, wal.DefaultLimits()
	limits.Memory, limits.StepKeys = generation*300, 32
	config := driver.Config{Journal: true, Logger: slog.New(slog.NewTextHandler(&b.log, nil))}
	b.Store = open(t, tempPath(t), config, Options{Limits: limits, BundleBytes: 64})
	return b
}

func scatteredID(n int) driver.ID { return driver.ID{Scope: "a", Key: fmt.Sprint(n * 7919 % 10007)} }

// checkpoint writes so many new keys, moves them into the file, and returns how many are then pending.
func (b *busyFile) checkpoint(keys int) (held uint64) {
	swaps := make([]*driver.Swap, keys)
	for i := range swaps {
		id := scatteredID(len(b.written))
		b.written, swaps[i] = append(b.written, id), &driver.Swap{Row: driver.Row{ID: id, State: driver.Completed, Due: 1}}
	}
	b.Swap(b.Context(), swaps...)
	require.NoError(b, b.journal.Checkpoint(b.Context()))
	require.NoError(b, b.db.View(func(tx *bbolt.Tx) error {
		if bucket := tx.Bucket(layout.PendingBucket); bucket != nil {
			held = packed.Open(bucket, layout.PendingBucket).Len()
		}
		return nil
	}))
	return held
}

func TestThePendingIndexStaysSmallAndGoesWhenTheLoadDoes(t *testing.T) {
	t.Parallel()
	b := newBusyFile(t)
	for busy := 1; busy <= 8; busy++ {
		require.InDelta(t, min(busy, wal.DefaultLimits().PendingGenerations)*generation, b.checkpoint(generation), 4)
	}
	for range 8 {
		b.checkpoint(generation / 3)
	}
	require.False(t, hasFeature(t, b.Store, layout.FeaturePending))
}

func TestAFilterHasTheKeysThatBecomePending(t *testing.T) {
	t.Parallel()
	b := newBusyFile(t)
	require.NoError(t, b.buildFilter(t.Context()))
	require.NotZero(t, b.checkpoint(generation))
	requireKnown(t, b.Store, b.written...)
}

func TestDamageToThePendingIndexCostsOnlyItsOwnKeys(t *testing.T) {
	for name, spoil := range map[string]func(page []byte, at int){
		"a flipped bit": func(page []byte, at int) { page[at] ^= 1 },
		"a blank page":  func(page []byte, _ int) { clear(page) },
	} {
		for load, keys := range map[string]int{"calm": generation / 2, "busy": generation} {
			t.Run(name+"/"+load, func(t *testing.T) {
				t.Parallel()
				b := newBusyFile(t)
				for range wal.DefaultLimits().PendingGenerations {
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
				_ = mergePending(t, b.Store) // it may meet the damage
				for n := range refused() {
					require.True(t, before[n], "the damage has spread to %v", scatteredID(n))
				}
				require.NoError(t, b.Health(t.Context()))
				require.Equal(t, 1, strings.Count(b.log.String(), "until a repair"))
			})
		}
	}
}

// spoilBundle changes, on the disk, each copy of the bundle that a key belongs in.
func (b *busyFile) spoilBundle(key string, spoil func(page []byte, at int)) {
	var bundle []byte
	require.NoError(b, b.db.View(func(tx *bbolt.Tx) error {
		bundles := chain.Open(tx.Bucket(layout.PendingBucket), layout.PendingBucket)
		bundle = bytes.Clone(bundles.Ceiling(pendingKey(driver.ID{Scope: "a", Key: key})).Payload)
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

func TestACopyHasNoTraceOfWhatWasPurgedFromThePendingIndex(t *testing.T) {
	t.Parallel()
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced")
	}
	ctx, s, erased := t.Context(), filledStore(t, journaled), driver.ID{Scope: "zoe@example.com", Key: "1"}
	revision := put(t, s, erased, driver.Completed, 0)
	moveToPending(t, s)
	put(t, s, erased, driver.Absent, revision)
	backup := tempPath(t)
	require.NoError(t, errors.Join(s.Backup(ctx, backup, nil), s.Compact(ctx, nil)))
	restored := open(t, backup, journaled, Options{})
	for _, s := range []*Store{s, restored} {
		content, err := os.ReadFile(s.db.Path())
		require.NoError(t, err)
		require.False(t, bytes.Contains(content, []byte(erased.Scope)))
		requireKnown(t, s, settledIDs...)
		require.Empty(t, damageIn(t, s))
	}
	require.False(t, hasFeature(t, restored, layout.FeaturePending))
}

func TestAFilterHasThePendingKeysWhileTheyAreMerged(t *testing.T) {
	t.Parallel()
	for pages := range len(runningIDs) + len(settledIDs) + 2 {
		s := pendingStore(t)
		b := beginBuild(t, s)
		for i := 0; !b.Done(); i++ {
			if i == pages {
				require.NoError(t, mergePending(t, s))
			}
			b.next(t, 1)
		}
		requireKnown(t, s, settledIDs...)
	}
}

func TestDamageToThePendingIndexHidesNoKeyAndARepairLosesNone(t *testing.T) {
	t.Parallel()
	hidden := settledIDs[1]
	bound := chainKey(pendingKey(hidden))
	for name, spoil := range map[string]func(*bbolt.Tx) error{
		"the bucket is gone": func(tx *bbolt.Tx) error { return tx.DeleteBucket(layout.PendingBucket) },
		"a bundle is gone":   func(tx *bbolt.Tx) error { return tx.Bucket(layout.PendingBucket).Delete(bound) },
		"a key has changed": func(tx *bbolt.Tx) error {
			b := tx.Bucket(layout.PendingBucket)
			return b.Put(bound, bytes.Replace(b.Get(bound), bound[1:], pendingKey(driver.ID{Scope: "a", Key: "0"}), 1))
		},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, s := t.Context(), pendingStore(t)
			require.Empty(t, damageIn(t, s))
			edit(t, s, func(w *writeTx) error { return spoil(w.Tx) })
			requireRefused := func() {
				_, err := s.Get(ctx, hidden)
				require.ErrorIs(t, err, driver.ErrDamaged, "it would run again")
			}
			err := s.buildFilter(ctx)
			requireRefused()
			require.ErrorIs(t, err, chain.ErrBroken)
			page, err := s.Scan(ctx, driver.Query{Set: driver.RestByKey, Limit: 100})
			require.NoError(t, err)
			require.True(t, slices.ContainsFunc(page.Rows, func(row driver.Row) bool { return errors.Is(row.Damage, driver.ErrDamaged) }))

			_ = mergePending(t, s) // it may meet the damage
			requireRefused()

			require.Contains(t, damageIn(t, s), driver.Damage{Scope: hidden.Scope, Key: hidden.Key, What: "the record is whole, but the way to it is broken"})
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
