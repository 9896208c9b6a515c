package filestore

import (
	"errors"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/bloom"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// filterBuild is buildFilter, a page at a time.
type filterBuild struct {
	store  *Store
	filter *bloom.Filter
	layout.KeyWalk
}

func beginBuild(t *testing.T, s *Store) *filterBuild {
	filter, err := s.beginFilter(t.Context())
	require.NoError(t, err)
	return &filterBuild{s, filter, layout.KeyWalk{Visit: filter.AddKey}}
}

func (b *filterBuild) next(t *testing.T, keys int) {
	require.NoError(t, b.store.db.Peek(func(tx *bbolt.Tx) error { return b.Next(layout.Open(tx), keys) }))
	if b.Done() {
		b.store.filter.finish(b.filter, true)
	}
}

func TestAFilterHasTheKeysThatWereThere(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s := filledStore(t, config)
		for page := 1; page <= len(runningIDs)+len(settledIDs); page++ {
			for b := beginBuild(t, s); !b.Done(); b.next(t, page) {
				requireKnown(t, s, settledIDs...)
			}
			requireKnown(t, s, runningIDs...)
			requireKnown(t, s, settledIDs...)
			require.True(t, s.filter.definitelyAbsent(strangerID))
		}
	})
}

func TestAFilterHasTheKeysThatWereOnlyInTheJournal(t *testing.T) {
	t.Parallel()
	s := filledStore(t, journaled)
	put(t, s, strangerID, driver.Completed, 0)
	require.NoError(t, s.buildFilter(t.Context()))
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	requireKnown(t, s, strangerID)
}

func TestAFilterHasTheKeysThatAreWrittenLater(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s := t.Context(), filledStore(t, config)
		require.NoError(t, s.buildFilter(ctx))
		swapped, transacted := driver.ID{Scope: "a", Key: "swapped"}, driver.ID{Scope: "e", Key: "transacted"}
		put(t, s, swapped, driver.Completed, 0)
		require.NoError(t, s.Update(ctx, transacted, true, func(tx *Tx) error { return tx.Swap(newSwap(transacted, driver.Completed, 0)) }))
		requireKnown(t, s, swapped, transacted)
	})
}

// chainKey returns what bbolt holds a chain's key under.
func chainKey(key []byte) []byte { return append([]byte{1}, key...) }

func TestABrokenIndexGivesNoFilter(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		hidden driver.ID
		hide   func(*bbolt.Tx) error
	}{
		"a running key": {runningIDs[1], func(tx *bbolt.Tx) error {
			return tx.Bucket(layout.RunningBucket).Delete(chainKey(layout.AppendID(nil, runningIDs[1])))
		}},
		"a scope's last key": {settledIDs[2], func(tx *bbolt.Tx) error {
			return tx.Bucket(layout.ScopesBucket).Bucket([]byte("a")).Delete(chainKey([]byte("3")))
		}},
		"a scope": {settledIDs[3], func(tx *bbolt.Tx) error { return tx.Bucket(layout.ScopesBucket).DeleteBucket([]byte("b")) }},
		"a scope and its name": {settledIDs[3], func(tx *bbolt.Tx) error {
			return errors.Join(tx.Bucket(layout.ScopesBucket).DeleteBucket([]byte("b")), tx.Bucket(layout.NamesBucket).Delete(chainKey([]byte("b"))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := filledStore(t, journaled)
			edit(t, s, func(w *writeTx) error { return c.hide(w.Tx) })
			err := s.buildFilter(t.Context())
			_, read := s.Get(t.Context(), c.hidden)
			require.ErrorIs(t, read, driver.ErrDamaged, "it would run again")
			require.ErrorIs(t, err, chain.ErrBroken)
		})
	}
}

// An old page of names is well linked, and lacks the scopes that were made since.
func TestAnOldListOfScopesGivesNoFilter(t *testing.T) {
	t.Parallel()
	for _, scope := range []string{"a", "b", "d"} {
		s := filledStore(t, journaled)
		edit(t, s, func(w *writeTx) error {
			return chain.Open(w.Tx.Bucket(layout.NamesBucket), layout.NamesBucket).Delete([]byte(scope))
		})
		err := s.buildFilter(t.Context())
		requireKnown(t, s, settledIDs...)
		require.ErrorIs(t, err, chain.ErrBroken)
	}
}

// A stale page can bring back a record that had been deleted, and Repair then indexes it.
func TestARepairedFileDoesNotKeepTheOldFilter(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced")
	}
	inBothModes(t, func(t *testing.T, config driver.Config) {
		ctx, s := t.Context(), filledStore(t, config)
		require.NoError(t, s.buildFilter(ctx))
		edit(t, s, func(w *writeTx) error {
			row, err := w.Get(settledIDs[0])
			row.ID, row.Due = strangerID, row.Due-1
			stored := layout.PackRow(&row)
			return errors.Join(err, w.Tx.Bucket(layout.SettledBucket).Put(stored[:layout.SlotSize], stored[layout.SlotSize:]))
		})
		_, err := s.Repair(ctx, nil)
		require.NoError(t, err)
		requireKnown(t, s, strangerID)
	})
}

func TestAFilterIsBuiltOnlyOnceItPays(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s, asked := filledStore(t, config), 0
		ask := func(keys int) *bloom.Filter {
			for range keys {
				asked++
				row, err := s.Get(t.Context(), driver.ID{Scope: "a", Key: fmt.Sprint("new-", asked)})
				require.NoError(t, err)
				require.Equal(t, driver.Absent, row.State)
			}
			for _, task := range s.Tasks() {
				task(t.Context())
			}
			return s.filter.current.Load()
		}
		require.Nil(t, ask(minMisses/2))
		filter := ask(minMisses / 2)
		require.True(t, s.filter.definitelyAbsent(strangerID))
		require.Same(t, filter, ask(4*minMisses))
		require.Zero(t, s.filter.misses.Load(), "new keys were looked up")
	})
}
