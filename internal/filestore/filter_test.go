package filestore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
)

var (
	runningIDs = []driver.ID{{Scope: "a", Key: "r1"}, {Scope: "a", Key: "r2"}, {Scope: "c", Key: "r3"}}
	settledIDs = []driver.ID{{Scope: "a", Key: "1"}, {Scope: "a", Key: "2"}, {Scope: "a", Key: "3"}, {Scope: "b", Key: "1"}, {Scope: "d", Key: "1"}}
	strangerID = driver.ID{Scope: "a", Key: "stranger"}
)

// rosterStore has a journal and no roster, and the records above in its file.
func rosterStore(t *testing.T) *Store {
	s, err := Open(filepath.Join(t.TempDir(), "once.db"), Options{Journal: true, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	for _, id := range runningIDs {
		reserveID(t, s, id)
	}
	for _, id := range settledIDs {
		require.NoError(t, reserveID(t, s, id).Complete(t.Context(), Response{}))
	}
	require.NoError(t, s.update(t.Context(), func(*table) error { return nil }))
	s.file.roster.Store(nil)
	return s
}

func reserveID(t *testing.T, s *Store, id driver.ID) *Claim {
	claim, _, err := s.Reserve(t.Context(), Request{Scope: id.Scope, Key: id.Key, Fingerprint: NoFingerprint})
	require.NoError(t, err)
	return claim
}

// requireKnown reads past the cache of recent rows, which would hide a wrong roster.
func requireKnown(t *testing.T, s *Store, ids ...driver.ID) {
	for _, id := range ids {
		row, err := s.file.journal.Get(t.Context(), id)
		require.NoError(t, err)
		require.NotEqual(t, driver.Absent, row.State, "%v: it would run again", id)
	}
}

func TestARosterHasTheKeysThatWereThere(t *testing.T) {
	s := rosterStore(t)
	for page := 1; page <= len(runningIDs)+len(settledIDs); page++ {
		w, err := s.file.beginRoster(t.Context())
		for ; err == nil && !w.whole.Load(); err = w.next(page) {
			requireKnown(t, s, settledIDs...)
		}
		require.NoError(t, err)
		requireKnown(t, s, runningIDs...)
		requireKnown(t, s, settledIDs...)
		require.True(t, s.file.roster.Load().lacks(strangerID))
	}
}

func TestARosterHasTheKeysThatAreWrittenLater(t *testing.T) {
	ctx, s := t.Context(), rosterStore(t)
	require.NoError(t, s.file.makeRoster(ctx))
	logged, direct := driver.ID{Scope: "a", Key: "logged"}, driver.ID{Scope: "e", Key: "direct"}
	require.NoError(t, reserveID(t, s, logged).Complete(ctx, Response{}))
	_, _, err := DoTx(ctx, s, Request{Scope: direct.Scope, Key: direct.Key, Fingerprint: NoFingerprint},
		func(context.Context, *Tx) (int, error) { return 1, nil })
	require.NoError(t, err)
	requireKnown(t, s, logged, direct)
}

func TestABrokenIndexGivesNoRoster(t *testing.T) {
	stored := func(key []byte) []byte { return append([]byte{1}, key...) }
	for name, c := range map[string]struct {
		hidden driver.ID
		hide   func(*table) error
	}{
		"a running key": {runningIDs[1], func(t *table) error {
			return t.tx.Bucket(runningBucket).Delete(stored(appendID(nil, runningIDs[1])))
		}},
		"a scope's last key": {settledIDs[2], func(t *table) error {
			return t.tx.Bucket(scopesBucket).Bucket([]byte("a")).Delete(stored([]byte("3")))
		}},
		"a scope": {settledIDs[3], func(t *table) error { return t.tx.Bucket(scopesBucket).DeleteBucket([]byte("b")) }},
		"a scope and its name": {settledIDs[3], func(t *table) error {
			return errors.Join(t.tx.Bucket(scopesBucket).DeleteBucket([]byte("b")), t.tx.Bucket(namesBucket).Delete(stored([]byte("b"))))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := rosterStore(t)
			require.NoError(t, s.update(t.Context(), c.hide))
			err := s.file.makeRoster(t.Context())
			_, read := s.file.journal.Get(t.Context(), c.hidden)
			require.ErrorIs(t, read, ErrDamaged, "it would run again")
			require.ErrorIs(t, err, chain.ErrBroken)
		})
	}
}

// An old page of names is well linked, and lacks the scopes that were made since.
func TestAnOldListOfScopesGivesNoRoster(t *testing.T) {
	for _, scope := range []string{"a", "b", "d"} {
		s := rosterStore(t)
		require.NoError(t, s.update(t.Context(), func(t *table) error { return t.chain(namesBucket).Delete([]byte(scope)) }))
		err := s.file.makeRoster(t.Context())
		requireKnown(t, s, settledIDs...)
		require.ErrorIs(t, err, chain.ErrBroken)
	}
}

// A stale page can bring back a record that had been deleted, and Repair then indexes it.
func TestARepairedFileDoesNotKeepTheOldRoster(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced")
	}
	ctx, s := t.Context(), rosterStore(t)
	require.NoError(t, s.file.makeRoster(ctx))
	require.NoError(t, s.update(ctx, func(t *table) error {
		row, err := t.get(settledIDs[0])
		row.ID, row.Due = strangerID, row.Due+1
		packed := packRow(&row)
		return errors.Join(err, t.byDue(row.State).Put(packed[:slotSize], packed[slotSize:]))
	}))
	_, err := s.Repair(ctx, nil)
	require.NoError(t, err)
	requireKnown(t, s, strangerID)
}

func TestARosterIsMadeOnlyOnceItPays(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, asked := rosterStore(t), 0
		ask := func(keys int) *roster {
			for range keys {
				asked++
				_, err := s.Get(t.Context(), "a", fmt.Sprint("new-", asked))
				require.ErrorIs(t, err, ErrNotFound)
			}
			time.Sleep(2 * tick)
			synctest.Wait()
			return s.file.roster.Load()
		}
		require.Nil(t, ask(minMisses/2))
		r := ask(minMisses / 2)
		require.True(t, r.lacks(strangerID))
		require.Same(t, r, ask(4*minMisses))
		require.Zero(t, s.file.misses.Load(), "new keys were looked up")
	})
}
