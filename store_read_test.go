package onceward_test

// These tests are about what a store keeps from one read to the next: rows, and bbolt's transactions.

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func requireAbsent(t *testing.T, s *onceward.Store, key string) {
	t.Helper()
	_, err := s.Get(t.Context(), "acme", key)
	require.ErrorIs(t, err, onceward.ErrNotFound)
}

func payInTx(ctx context.Context, s *onceward.Store, key string, meanwhile func()) (replayed bool, err error) {
	_, replayed, err = onceward.DoTx(ctx, s, benchRequest(key), func(context.Context, *onceward.Tx) (int, error) {
		meanwhile()
		return 1, nil
	})
	return replayed, err
}

func TestAKeyThatWasReadAsAbsentRunsOnce(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		synctest.Test(t, func(t *testing.T) {
			ctx, s := t.Context(), openStore(t, opts)
			requireAbsent(t, s, "claimed")
			claim, _, err := s.Reserve(ctx, benchRequest("claimed"))
			require.NoError(t, err)
			// Get comes first, because Reserve would retry for ever against a stale row.
			_, err = s.Get(ctx, "acme", "claimed")
			require.NoError(t, err, "it would run again")
			_, _, err = s.Reserve(ctx, benchRequest("claimed"))
			require.ErrorIs(t, err, onceward.ErrInProgress)
			require.NoError(t, claim.Complete(ctx, onceward.Response{}))
			requireState(t, s, "claimed", onceward.StateCompleted)

			// The read in the work leaves a transaction idle that is older than the commit.
			for _, want := range []bool{false, true} {
				replayed, err := payInTx(ctx, s, "paid", func() { requireAbsent(t, s, "other") })
				require.NoError(t, err)
				require.Equal(t, want, replayed, "it would run again")
				requireState(t, s, "paid", onceward.StateCompleted)
			}
		})
	})
}

// A transaction's commit is durable a moment before the journal lets go of the rows that it replaced.
func TestAReadBesideATransactionDoesNotKeepWhatTheJournalHad(t *testing.T) {
	ctx, s := t.Context(), openStore(t, onceward.Options{Journal: true})
	for n := range 40 {
		key := fmt.Sprint(n)
		claim, _, err := s.Reserve(ctx, benchRequest(key))
		require.NoError(t, err)
		require.NoError(t, claim.Discard(ctx))

		var (
			reader sync.WaitGroup
			paid   atomic.Bool
		)
		_, err = payInTx(ctx, s, key, func() {
			reader.Go(func() {
				for !paid.Load() {
					_, _ = s.Get(ctx, "acme", key)
				}
			})
		})
		paid.Store(true)
		reader.Wait()
		require.NoError(t, err)
		claim, _, _ = s.Reserve(ctx, benchRequest(key))
		require.True(t, claim == nil, "key %s would run again", key)
	}
}

func TestRepairForgetsARecordThatWasReadBeforeItsDamage(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path := tempPath(t)
		s := openAt(t, path, opts)
		claim, _, err := s.Reserve(t.Context(), benchRequest("lost"))
		require.NoError(t, err)
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: []byte("the receipt")}))
		require.Empty(t, findDamage(t, s))
		requireState(t, s, "lost", onceward.StateCompleted)
		spoil(t, path, "the receipt", 0)

		removed, err := s.Repair(t.Context(), nil)
		require.NoError(t, err)
		require.Len(t, removed, 1)
		requireState(t, s, "lost", onceward.StateUnknown)
	})
}

func TestAClosedStoreAnswersNothingFromMemory(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		s := openStore(t, opts)
		require.NoError(t, pair(s, "done"))
		requireState(t, s, "done", onceward.StateCompleted)
		require.NoError(t, s.Close())
		_, err := s.Get(t.Context(), "acme", "done")
		require.ErrorIs(t, err, onceward.ErrClosed)
	})
}

// Under synctest no timer fires while a goroutine waits for one of bbolt's locks.
func TestCompactAndCloseWaitForNoTimer(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		synctest.Test(t, func(t *testing.T) {
			s := openStore(t, opts)
			require.NoError(t, s.Compact(t.Context(), onFirstProgress(func() { requireAbsent(t, s, "any") })))

			var readers, started sync.WaitGroup
			for range 4 {
				started.Add(1)
				readers.Go(func() {
					for n := 0; ; n++ {
						_, err := s.Get(t.Context(), "acme", fmt.Sprint(n))
						if n == 0 {
							started.Done()
						}
						if !errors.Is(err, onceward.ErrNotFound) {
							return
						}
					}
				})
			}
			started.Wait()
			require.NoError(t, s.Close())
			readers.Wait()
		})
	})
}
