package filestore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// gatedFile does each step of a checkpoint when it is sent nil, or fails it.
type gatedFile struct {
	journalFile
	gate chan error
}

func (b gatedFile) Apply(s *layout.Step) error {
	if err := <-b.gate; err != nil {
		return err
	}
	return b.journalFile.Apply(s)
}

// journalModel holds a journal on a real file to a map, between any two commits.
type journalModel struct {
	*testing.T
	rand     *rand.Rand
	store    *Store
	gate     chan error
	openGate func()
	rows     map[driver.ID]driver.Row
	// expired holds the rows that have expired, and that the file may have yet to drop.
	expired  []driver.Row
	revision uint64
	build    *filterBuild
}

var modelIDs = func() (ids []driver.ID) {
	for _, scope := range []string{"a", "a\x00", "ab"} {
		for key := range 12 {
			ids = append(ids, driver.ID{Scope: scope, Key: strconv.Itoa(key)})
		}
	}
	return ids
}()

func TestAJournalAndItsReplayAlwaysShowWhatWasAcknowledged(t *testing.T) {
	first, _ := strconv.ParseUint(os.Getenv("ONCEWARD_SEED"), 10, 64)
	seeds, least := uint64(2), 200
	if os.Getenv("ONCEWARD_LONG") != "" {
		seeds = 40
	} else if testing.Short() {
		seeds, least = 1, 100
	}
	for seed := first; seed < first+seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				m := newJournalModel(t, seed)
				// A rare seed needs more actions before it has reached both.
				var hadPending, dropped bool
				for actions := 0; actions < least || actions < 2000 && (!hadPending || !dropped); actions++ {
					m.act()
					hadPending = hadPending || hasFeature(t, m.store, layout.FeaturePending)
					m.buildFilter()
					m.check(m.store)
					if m.rand.IntN(12) == 0 {
						m.checkCrash()
					}
					expiry, _ := m.store.expiry()
					dropped = expiry.Dropped != layout.Expiry{}.Dropped
				}
				require.True(t, hadPending, "no checkpoint used the pending index")
				require.True(t, dropped, "no row was dropped by range")
			})
		})
	}
}

func TestAReplayDoesNotMakeMergedKeysPendingAgain(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		m := newJournalModel(t, 0)
		var swaps []*driver.Swap
		for _, id := range modelIDs {
			swaps = append(swaps, &driver.Swap{Row: driver.Row{ID: id, State: driver.Completed, Due: 1, Data: []byte("x")}})
		}
		m.store.Swap(t.Context(), swaps...)
		for _, s := range swaps {
			m.acknowledge(s)
		}
		synctest.Wait()
		for range 8 {
			if hasFeature(t, m.store, layout.FeaturePending) {
				require.NoError(t, mergePending(t, m.store))
				m.checkCrash()
				return
			}
			m.step(nil)
		}
		t.Fatal("no checkpoint used the pending index")
	})
}

func TestReadersNeverMissARowThatACheckpointIsMoving(t *testing.T) {
	t.Parallel()
	m := newJournalModel(t, 0)
	m.openGate()
	ctx := t.Context()
	acknowledged := make([]atomic.Uint64, len(modelIDs))
	var writers, readers errgroup.Group
	var done atomic.Bool
	writes := 40
	if testing.Short() {
		writes = 20
	}
	for i, id := range modelIDs {
		writers.Go(func() error {
			for n := range writes {
				s := &driver.Swap{From: acknowledged[i].Load(), Row: driver.Row{ID: id, State: driver.State(1 + (i+n)%5), Due: driver.Time(n + 1)}}
				if i > 0 {
					m.store.Swap(ctx, s)
				} else if err := m.store.Update(ctx, s.Row.ID, true, func(tx *Tx) error { return tx.Swap(s) }); err != nil {
					return err
				}
				if s.Err != nil {
					return s.Err
				}
				acknowledged[i].Store(s.Row.Revision)
			}
			return nil
		})
	}
	readers.Go(func() error {
		for i := 0; !done.Load(); i = (i + 1) % len(modelIDs) {
			least := acknowledged[i].Load()
			if row, err := m.store.Get(ctx, modelIDs[i]); err != nil || row.Revision < least {
				return errors.Join(err, fmt.Errorf("read revision %d after %d was acknowledged", row.Revision, least))
			}
			runtime.Gosched()
		}
		return nil
	})
	readers.Go(func() error {
		for !done.Load() {
			for row, err := range driver.Rows(ctx, m.store, driver.Query{Set: driver.RestByKey, Limit: 7}) {
				if err := cmp.Or(err, row.Damage); err != nil {
					return err
				}
			}
			runtime.Gosched()
		}
		return nil
	})
	readers.Go(func() (err error) {
		for ; err == nil && !done.Load(); runtime.Gosched() {
			err = m.store.buildFilter(ctx)
		}
		return err
	})
	err := writers.Wait()
	done.Store(true)
	require.NoError(t, errors.Join(err, readers.Wait()))
}

func newJournalModel(t *testing.T, seed uint64) *journalModel {
	m := &journalModel{T: t, rand: rand.New(rand.NewPCG(seed, 0)), gate: make(chan error), rows: map[driver.ID]driver.Row{}}
	m.openGate = sync.OnceFunc(func() { close(m.gate) })

	// The store is opened without a log, and then given a journal whose checkpoints wait at the gate.
	s := open(t, tempPath(t), driver.Config{SingleFile: true}, Options{BundleBytes: 64, MinExpired: 1})
	t.Cleanup(m.openGate)
	s.journal.Abandon()
	s.config.Journal = true
	s.initCommitter()
	recovery, err := wal.Recover(s.Path()+wal.Suffix, layout.Binding{}, layout.Head{})
	require.NoError(t, err)
	s.journal = wal.New(gatedFile{journalFile{s}, m.gate}, recovery, wal.Options{
		Path: s.Path() + wal.Suffix, Logger: s.config.Logger,
		Limits: wal.Limits{Memory: 8 << 10, Logged: 64 << 10, StepBytes: 1 << 10, StepKeys: 4, BusyAt: 0.5, PendingGenerations: 1},
	})
	require.NoError(t, errors.Join(s.journal.Resume(recovery), s.renewLog()))
	m.store = s
	return m
}

// step lets a checkpoint go on, if one is waiting.
func (m *journalModel) step(result error) {
	select {
	case m.gate <- result:
	default:
	}
	synctest.Wait()
}

// await runs op, with as few steps as it needs.
func (m *journalModel) await(op func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		op()
	}()
	for synctest.Wait(); ; m.step(nil) {
		select {
		case <-done:
			return
		default:
		}
	}
}

func (m *journalModel) randomSwap() *driver.Swap {
	s := &driver.Swap{Row: driver.Row{ID: modelIDs[m.rand.IntN(len(modelIDs))]}}
	if s.From = m.rows[s.Row.ID].Revision; m.rand.IntN(10) == 0 {
		s.From /= 2
	}
	if s.Row.State = driver.State(m.rand.IntN(int(driver.Unknown) + 1)); s.Row.State != driver.Absent {
		s.Row.Since, s.Row.Data = driver.Time(m.rand.Int64()), fmt.Append(nil, m.rand.Uint64())
		s.Row.Due = driver.Time(m.rand.IntN(3))<<60 + 1 // a third are due, and many tie
		s.Row.Expires = s.Row.State != driver.Running && s.Row.State != driver.Unknown && m.rand.IntN(4) > 0
	}
	return s
}

func (m *journalModel) acknowledge(s *driver.Swap) {
	if s.From != m.rows[s.Row.ID].Revision {
		require.ErrorIs(m, s.Err, driver.ErrConflict)
		return
	}
	require.NoError(m, s.Err)
	if delete(m.rows, s.Row.ID); s.Row.State != driver.Absent {
		require.Greater(m, s.Row.Revision, m.revision)
		m.rows[s.Row.ID], m.revision = s.Row, s.Row.Revision
	}
}

func (m *journalModel) act() {
	ctx := context.Background()
	var err error
	switch n := m.rand.IntN(112); {
	case n >= 104:
		markExpired(m.T, m.store) // perhaps in the middle of a checkpoint
		m.noteExpiry()
	case n >= 100:
		m.await(func() { _, err = m.store.Expire(ctx, 1) })
		m.noteExpiry()
	case n < 60:
		swaps := []*driver.Swap{m.randomSwap(), m.randomSwap(), m.randomSwap()}
		m.await(func() { m.store.Swap(ctx, swaps...) })
		for _, s := range swaps {
			m.acknowledge(s)
		}
	case n < 88:
		m.step(nil)
	case n < 94:
		m.step(driver.ErrFull)
	case n < 96:
		s := m.randomSwap()
		m.await(func() { s.Err = m.store.Update(ctx, s.Row.ID, true, func(tx *Tx) error { return tx.Swap(s) }) })
		m.acknowledge(s)
	case n < 98:
		s := m.randomSwap()
		m.await(func() {
			err = m.store.Update(ctx, s.Row.ID, true, func(tx *Tx) error { return errors.Join(tx.Swap(s), assert.AnError) })
		})
		require.ErrorIs(m, err, assert.AnError)
		return
	default:
		m.await(func() { err = m.store.exclusively(ctx, m.store.renewLog) })
	}
	require.NoError(m, err)
}

// noteExpiry takes the rows that have expired out of the model.
func (m *journalModel) noteExpiry() {
	expiry, _ := m.store.expiry()
	for id, row := range m.rows {
		if row.Expires && row.Due == 1 && row.Revision <= expiry.Revision {
			m.expired = append(m.expired, row)
			delete(m.rows, id)
		}
	}
}

// undropped returns the expired rows that the file still has, which it counts.
func (m *journalModel) undropped() []driver.Row {
	require.NoError(m, m.store.db.View(func(tx *bbolt.Tx) error {
		m.expired = slices.DeleteFunc(m.expired, func(row driver.Row) bool {
			return tx.Bucket(layout.SettledBucket).Get(layout.AppendSlot(nil, row.Due, row.Revision)) == nil
		})
		return nil
	}))
	return m.expired
}

// buildFilter goes a few keys further with the key filter, or now and then starts another,
// which empties the overlay.
func (m *journalModel) buildFilter() {
	switch {
	case m.build != nil && !m.build.Done():
		m.build.next(m.T, 1+m.rand.IntN(6))
	case m.rand.IntN(20) == 0:
		m.await(func() { m.build = beginBuild(m.T, m.store) })
	}
}

func (m *journalModel) check(b driver.Driver) {
	ctx := context.Background()
	for _, id := range modelIDs {
		want := m.rows[id]
		want.ID = id
		got, err := b.Get(ctx, id)
		require.NoError(m, err)
		require.Equal(m, want, got)
	}

	var want driver.Usage
	for _, row := range m.rows {
		if want.Rows[row.State]++; row.State != driver.Running && row.Due == 1 {
			want.Backlog++
		}
	}
	undropped := m.undropped()
	for _, row := range undropped {
		want.Rows[row.State]++
	}
	got, err := b.Usage(ctx)
	require.NoError(m, err)
	require.Equal(m, want.Rows, got.Rows, "the count is wrong")
	require.GreaterOrEqual(m, got.Backlog, want.Backlog)
	require.LessOrEqual(m, got.Backlog, want.Backlog+int64(len(undropped)))

	byKey := func(a, b driver.Row) int { return cmp.Or(cmp.Compare(a.Scope, b.Scope), cmp.Compare(a.Key, b.Key)) }
	byDue := func(a, b driver.Row) int {
		return cmp.Or(cmp.Compare(a.Due, b.Due), cmp.Compare(a.Revision, b.Revision))
	}
	inScope := func(scope string) func(driver.Row) bool {
		return func(r driver.Row) bool { return r.State != driver.Running && r.Scope == scope }
	}
	settled := func(r driver.Row) bool { return r.State != driver.Running && r.State != driver.Unknown }
	for _, c := range []struct {
		driver.Query
		has   func(driver.Row) bool
		order func(a, b driver.Row) int
	}{
		{driver.Query{Set: driver.AllRunning}, func(r driver.Row) bool { return r.State == driver.Running }, byKey},
		{driver.Query{Set: driver.UnknownByDue}, func(r driver.Row) bool { return r.State == driver.Unknown }, byDue},
		{driver.Query{Set: driver.SettledByDue}, settled, byDue},
		{driver.Query{Set: driver.SettledByDue, DueBy: 1}, func(r driver.Row) bool { return settled(r) && r.Due == 1 }, byDue},
		{driver.Query{Set: driver.RestByKey}, func(r driver.Row) bool { return r.State != driver.Running }, byKey},
		{driver.Query{Set: driver.RestByKey, Scope: "a"}, inScope("a"), byKey},
		{driver.Query{Set: driver.RestByKey, Scope: "a\x00"}, inScope("a\x00"), byKey},
	} {
		want := slices.DeleteFunc(slices.SortedFunc(maps.Values(m.rows), c.order), func(r driver.Row) bool { return !c.has(r) })
		got := []driver.Row{}
		c.Limit = 1 + m.rand.IntN(8)
		for row, err := range driver.Rows(ctx, b, c.Query) {
			require.NoError(m, err)
			got = append(got, row)
		}
		if c.Set == driver.AllRunning {
			slices.SortFunc(got, byKey) // its order is the driver's own
		}
		require.Equal(m, append([]driver.Row{}, want...), got, "%+v", c.Query)
	}
}

// checkCrash opens what a crash would leave: to read, to back up, and to go on.
func (m *journalModel) checkCrash() {
	crashed, backup := crashCopy(m.T, m.store), tempPath(m.T)
	checked := func(path string, config driver.Config) *Store {
		s := open(m.T, path, config, Options{BundleBytes: 64})
		m.check(s)
		require.Empty(m, damageIn(m.T, s))
		require.Equal(m, m.revision, s.Revision())
		return s
	}
	readOnly := driver.Config{ReadOnly: true}

	s := checked(crashed, readOnly)
	require.NoError(m, errors.Join(s.Backup(context.Background(), backup, nil), s.Close()))
	require.NoError(m, checked(backup, readOnly).Close())

	s = checked(crashed, driver.Config{SingleFile: m.rand.IntN(2) != 0})
	m.checkIndex(s)
	require.NoError(m, s.Close())
	require.NoFileExists(m, crashed+wal.Suffix)
	s = checked(crashed, readOnly)
	require.False(m, hasFeature(m.T, s, layout.FeatureJournal), "the closed file needs its log")
	require.NoError(m, s.Close())
}

// checkIndex wants each pointer to lead to its row, and to be the only one.
func (m *journalModel) checkIndex(s *Store) {
	pointers := map[driver.ID]bool{}
	require.NoError(m, s.db.View(func(tx *bbolt.Tx) error {
		for _, row := range layout.Open(tx).Scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows {
			require.NoError(m, row.Damage)
			require.False(m, pointers[row.ID], "%v is indexed twice", row.ID)
			pointers[row.ID] = true
		}
		return nil
	}))
}
