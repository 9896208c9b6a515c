package filestore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// gatedBase does each step of a checkpoint when it is sent nil, or fails it.
type gatedBase struct {
	journalBase
	gate chan error
}

func (b gatedBase) Apply(s *wal.Step) error {
	if err := <-b.gate; err != nil {
		return err
	}
	return b.journalBase.Apply(s)
}

// HalfApply leaves a crashed file as a checkpoint does that has moved its rows, and so many of their keys.
func HalfApply(t *testing.T, path string, keys int) {
	s, err := Open(path, Options{ReadOnly: true, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	var half wal.Step
	require.NoError(t, errors.Join(s.viewAll(t.Context(), func(_ *bbolt.Tx, left []*wal.Step) error {
		half = *left[0]
		return nil
	}), s.Close()))
	half.Link, half.Head = half.Link[:keys], nil

	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(db.Update(func(tx *bbolt.Tx) error { return (&table{tx: tx}).apply(&half) }), db.Close()))
}

// journalModel holds a journal on a real file to a map, between any two commits.
type journalModel struct {
	*testing.T
	rand     *rand.Rand
	path     string
	store    *Store
	gate     chan error
	openGate func()
	rows     map[driver.ID]driver.Row
	revision uint64
	walk     *rollCall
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
	seeds := uint64(2)
	if os.Getenv("ONCEWARD_LONG") != "" {
		seeds = 40
	} else if testing.Short() {
		seeds = 1
	}
	for seed := first; seed < first+seeds; seed++ {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				m := newJournalModel(t, seed)
				hadTray := false
				for range 200 {
					m.act()
					hadTray = hadTray || featuresOf(t, m.store.file)&featureTray != 0
					m.callRoll()
					m.check(m.store.file.journal)
					m.check(m.store.file.front()) // with the cache of recent rows
					if m.rand.IntN(12) == 0 {
						m.checkCrash()
					}
				}
				require.True(t, hadTray, "no checkpoint postponed a key")
			})
		})
	}
}

func TestAReplayDoesNotPostponeKeysThatAreFiledAlready(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newJournalModel(t, 0)
		var swaps []*driver.Swap
		for _, id := range modelIDs {
			swaps = append(swaps, &driver.Swap{Row: driver.Row{ID: id, State: driver.Completed, Due: 1, Data: []byte("x")}})
		}
		m.store.file.journal.Swap(t.Context(), swaps...)
		for _, s := range swaps {
			m.acknowledge(s)
		}
		synctest.Wait()
		for range 8 {
			if featuresOf(t, m.store.file)&featureTray != 0 {
				m.store.file.emptyTray()
				m.checkCrash()
				return
			}
			m.step(nil)
		}
		t.Fatal("no checkpoint postponed a key")
	})
}

func TestReadersNeverMissARowThatACheckpointIsMoving(t *testing.T) {
	m := newJournalModel(t, 0)
	m.openGate()
	j, ctx := m.store.file.journal, t.Context()
	acknowledged := make([]atomic.Uint64, len(modelIDs))
	var writers, readers errgroup.Group
	var done atomic.Bool
	for i, id := range modelIDs {
		writers.Go(func() error {
			for n := range 40 {
				s := &driver.Swap{From: acknowledged[i].Load(), Row: driver.Row{ID: id, State: driver.State(1 + (i+n)%5), Due: driver.Time(n + 1)}}
				if i > 0 {
					j.Swap(ctx, s)
				} else if err := m.store.update(ctx, func(t *table) error { return t.swap(s) }); err != nil {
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
			if row, err := m.store.file.front().Get(ctx, modelIDs[i]); err != nil || row.Revision < least {
				return errors.Join(err, fmt.Errorf("read revision %d after %d was acknowledged", row.Revision, least))
			}
			runtime.Gosched()
		}
		return nil
	})
	readers.Go(func() error {
		for !done.Load() {
			for row, err := range driver.Rows(ctx, j, driver.Query{Set: driver.RestByKey, Limit: 7}) {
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
			err = m.store.file.makeRoster(ctx)
		}
		return err
	})
	err := writers.Wait()
	done.Store(true)
	require.NoError(t, errors.Join(err, readers.Wait()))
}

func (m *journalModel) open(path string, opts Options) *file {
	opts.Logger = slog.New(slog.DiscardHandler)
	f, err := openFile(path, opts, clock.System())
	require.NoError(m, err)
	return f
}

func newJournalModel(t *testing.T, seed uint64) *journalModel {
	if journalEverywhere {
		t.Skip("this test brings its own journal, and runs without the tag")
	}
	m := &journalModel{
		T: t, rand: rand.New(rand.NewPCG(seed, 0)), path: filepath.Join(t.TempDir(), "once.db"),
		gate: make(chan error), rows: map[driver.ID]driver.Row{},
	}
	useSmallBundles(t)
	f := m.open(m.path, Options{})
	replay, err := wal.Read(m.path+wal.Suffix, wal.Binding{}, wal.Head{})
	require.NoError(t, err)
	f.journal, err = wal.Open(gatedBase{journalBase{f}, m.gate}, replay, wal.Options{
		Path: m.path + wal.Suffix, Log: true, Logger: slog.New(slog.DiscardHandler),
		Limits: wal.Limits{Memory: 8 << 10, Logged: 64 << 10, StepBytes: 1 << 10, StepKeys: 4, BusyAt: 0.5, Postpone: 1},
	})
	require.NoError(t, err)
	m.store, m.openGate = &Store{file: f}, sync.OnceFunc(func() { close(m.gate) })
	t.Cleanup(func() {
		m.openGate()
		require.NoError(t, f.journal.Close())
	})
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
	switch n := m.rand.IntN(100); {
	case n < 60:
		swaps := []*driver.Swap{m.randomSwap(), m.randomSwap(), m.randomSwap()}
		m.await(func() { m.store.file.journal.Swap(ctx, swaps...) })
		for _, s := range swaps {
			m.acknowledge(s)
		}
	case n < 88:
		m.step(nil)
	case n < 94:
		m.step(boltfile.ErrFull)
	case n < 96:
		s := m.randomSwap()
		m.await(func() { err = m.store.update(ctx, func(t *table) error { return t.swap(s) }) })
		m.acknowledge(s)
	case n < 98:
		s := m.randomSwap()
		m.await(func() { err = m.store.update(ctx, func(t *table) error { return errors.Join(t.swap(s), errNothing) }) })
		require.ErrorIs(m, err, errNothing)
		return
	default:
		m.await(func() { err = m.store.rebuild(ctx, func() error { return nil }) })
	}
	require.NoError(m, err)
}

// callRoll goes a few keys further with the roster, or now and then starts another.
func (m *journalModel) callRoll() {
	var err error
	switch {
	case m.walk != nil && !m.walk.whole.Load():
		err = m.walk.next(1 + m.rand.IntN(6))
	case m.rand.IntN(4) == 0:
		m.walk, err = m.store.file.beginRoster(context.Background())
	}
	require.NoError(m, err)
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
	got, err := b.Usage(ctx)
	require.NoError(m, err)
	require.Equal(m, want, driver.Usage{Rows: got.Rows, Backlog: got.Backlog})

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
			slices.SortFunc(got, byKey) // its order is the backend's own
		}
		require.Equal(m, append([]driver.Row{}, want...), got, "%+v", c.Query)
	}
}

func (m *journalModel) copyOf(suffixes ...string) string {
	path := filepath.Join(m.TempDir(), "once.db")
	for _, suffix := range suffixes {
		if data, err := os.ReadFile(m.path + suffix); !errors.Is(err, os.ErrNotExist) {
			require.NoError(m, errors.Join(err, os.WriteFile(path+suffix, data, 0o600)))
		}
	}
	return path
}

// checkCrash opens what a crash would leave: to read, to back up, and to go on.
func (m *journalModel) checkCrash() {
	crashed, backup := m.copyOf("", wal.Suffix), m.copyOf("")
	checked := func(path string, opts Options) *file {
		f := m.open(path, opts)
		m.check(f.front())
		require.Equal(m, m.revision, f.revision())
		return f
	}

	f := checked(crashed, Options{ReadOnly: true})
	require.NoError(m, (&Store{file: f}).viewAll(context.Background(), func(_ *bbolt.Tx, left []*wal.Step) error {
		db, err := bbolt.Open(backup, 0o600, &bbolt.Options{NoSync: true})
		require.NoError(m, err)
		return errors.Join(db.Update(func(tx *bbolt.Tx) error { return detach(tx, left) }), db.Close())
	}))
	require.NoError(m, f.front().Close())
	require.NoError(m, checked(backup, Options{ReadOnly: true}).front().Close())

	f = checked(crashed, Options{Journal: m.rand.IntN(2) == 0})
	m.checkIndex(f)
	require.NoError(m, f.front().Close())
	require.NoFileExists(m, crashed+wal.Suffix)
	f = checked(crashed, Options{ReadOnly: true})
	require.Zero(m, featuresOf(m.T, f), "an earlier release would refuse the closed file")
	require.NoError(m, f.front().Close())
}

// checkIndex wants each pointer to lead to its row, and to be the only one.
func (m *journalModel) checkIndex(f *file) {
	pointers := map[driver.ID]bool{}
	require.NoError(m, f.db.View(func(tx *bbolt.Tx) error {
		for _, row := range (&table{tx: tx}).scan(driver.Query{Set: driver.RestByKey, Limit: math.MaxInt}).Rows {
			require.NoError(m, row.Damage)
			require.False(m, pointers[row.ID], "%v is indexed twice", row.ID)
			pointers[row.ID] = true
		}
		return nil
	}))
}
