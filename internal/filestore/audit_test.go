package filestore

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// addAudited adds row n, with an entry that has its key.
func addAudited(t *testing.T, s *Store, n int) error {
	swap := newSwap(nthID(n), driver.Completed, 0)
	swap.Audit = driver.NewAuditEntry(t.Context(), driver.AuditVerdict, s.Epoch(), s.Now())
	swap.Audit.Key, swap.Audit.Reason = swap.Row.Key, strings.Repeat("why ", 50)
	s.Swap(t.Context(), swap)
	return swap.Err
}

func trailOf(t *testing.T, s *Store, q driver.AuditQuery) (entries []driver.AuditEntry) {
	for e, err := range driver.AuditEntries(t.Context(), s, q) {
		require.NoError(t, err)
		entries = append(entries, e)
	}
	return entries
}

// requireEntriesMatchRows holds the first so many rows against the trail, and returns how many are there.
func requireEntriesMatchRows(t *testing.T, s *Store, rows int) int {
	var effects, entries []string
	for n := range rows {
		if stateOf(t, s, nthID(n)) != driver.Absent {
			effects = append(effects, nthID(n).Key)
		}
	}
	for _, e := range trailOf(t, s, driver.AuditQuery{}) {
		entries = append(entries, e.Key)
	}
	require.Equal(t, effects, entries)
	require.Empty(t, damageIn(t, s))
	return len(effects)
}

func TestAFailedCommitLeavesBothAnEffectAndItsEntryOrNeither(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		s, log := openWithFaultyLog(t)
		var crashes []string
		log.flushing = func() error {
			crashes = append(crashes, crashCopy(t, s))
			return nil
		}
		require.NoError(t, addAudited(t, s, 0))
		require.ErrorIs(t, addAudited(t, s, 0), driver.ErrConflict)
		log.refusal = syscall.ENOSPC // so that it goes to the file
		require.NoError(t, addAudited(t, s, 1))
		log.refusal = nil
		require.NoError(t, addAudited(t, s, 2))
		require.NotEmpty(t, crashes)
		for _, path := range crashes {
			requireEntriesMatchRows(t, open(t, path, journaled, Options{}), 3)
		}

		s, log = openWithFaultyLog(t)
		require.NoError(t, addAudited(t, s, 0))
		log.flushing = func() error { return syscall.EIO }
		require.ErrorIs(t, addAudited(t, s, 1), boltfile.ErrFailed)
		require.Len(t, trailOf(t, s, driver.AuditQuery{}), 1)
		requireEntriesMatchRows(t, open(t, crashCopy(t, s), journaled, Options{}), 2)
		require.Error(t, s.Close())
	})
}

func TestSwapsThatShareAnEntryAreCountedAcrossCommits(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s := open(t, tempPath(t), config, Options{})
		require.NoError(t, add(s, 0))
		entry := driver.NewAuditEntry(t.Context(), driver.AuditPurge, s.Epoch(), s.Now())
		for commit := range 2 {
			var swaps []*driver.Swap
			for n := range 3 {
				swaps = append(swaps, newSwap(nthID(3*commit+n), driver.Completed, 0))
				swaps[n].Audit = entry
			}
			s.Swap(t.Context(), swaps...)
		}
		entries := trailOf(t, s, driver.AuditQuery{})
		require.Len(t, entries, 1)
		require.EqualValues(t, 5, entries[0].Count, "one of six met a conflict")
	})
}

func TestTheTrailReadsAlikeInBothOrdersWhereverItsEntriesAre(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) { // so that no checkpoint comes of itself
		s := open(t, tempPath(t), journaled, Options{})
		for n := range 40 {
			require.NoError(t, addAudited(t, s, n))
			if n == 30 {
				require.NoError(t, s.journal.Checkpoint(t.Context()))
			}
		}
		want := trailOf(t, s, driver.AuditQuery{})
		require.Len(t, want, 40)
		for _, n := range []int{39, 35, 30, 7, 0} {
			require.NoError(t, s.DropAudit(t.Context(), []driver.AuditID{want[n].ID}, nil))
			want = slices.Delete(want, n, n+1)
		}
		for range 2 {
			require.Equal(t, want, trailOf(t, s, driver.AuditQuery{}))
			backward := trailOf(t, s, driver.AuditQuery{NewestFirst: true})
			slices.Reverse(backward)
			require.Equal(t, want, backward)
			require.NoError(t, s.journal.Checkpoint(t.Context()))
		}
	})
}

func TestADamagedPageOfTheTrailRefusesAuditedWritesAlone(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, Options{})
	for n := range 8 { // too much to lie within the page of buckets
		require.NoError(t, addAudited(t, s, n))
	}
	var leaf int64
	edit(t, s, func(w *writeTx) error {
		leaf = int64(w.Tx.Bucket(layout.AuditBucket).Root())
		return nil
	})
	require.NotZero(t, leaf)
	file, err := os.OpenFile(s.Path(), os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = file.WriteAt(binary.NativeEndian.AppendUint32(nil, 1), leaf*boltfile.PageSize+12) // its overflow
	require.NoError(t, errors.Join(err, file.Close()))

	require.ErrorIs(t, addAudited(t, s, 8), driver.ErrDamaged)
	require.Equal(t, driver.Absent, stateOf(t, s, nthID(8)), "an effect without its entry")
	require.NoError(t, add(s, 9))
	require.NoError(t, s.journal.Checkpoint(t.Context()), "the page stops every write")
}
