package onceward_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/ownerlock"
)

// reserveUnderLock leaves the key "k" running under a new lock.
func reserveUnderLock(t *testing.T, s *onceward.Store, path string) *ownerlock.Lock {
	lock, err := ownerlock.Acquire(path)
	require.NoError(t, err)
	t.Cleanup(lock.Release)
	claim, _, err := s.Reserve(t.Context(), onceward.Request{Scope: "cron", Key: "k", Fingerprint: onceward.NoFingerprint, OwnerLock: lock.Name})
	require.NoError(t, err)
	require.NotNil(t, claim)
	return lock
}

func stateUnderLock(t *testing.T, s *onceward.Store) onceward.State {
	rec, err := s.Get(t.Context(), "cron", "k")
	require.NoError(t, err)
	return rec.State
}

func TestAnAttemptUnderALockOutlastsItsStoreAndItsTimeLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		s := openAt(t, path, onceward.Options{WorkTimeout: time.Second})
		lock := reserveUnderLock(t, s, path)
		time.Sleep(3 * time.Second)
		require.NoError(t, s.Shutdown(t.Context()))

		s = openAt(t, path, onceward.Options{})
		assert.Equal(t, onceward.StateRunning, stateUnderLock(t, s))
		claim, err := s.Reclaim(t.Context(), "cron", "k", lock.Name)
		require.NoError(t, err)
		require.NoError(t, claim.Release(t.Context(), nil))
		_, err = s.Reclaim(t.Context(), "cron", "k", lock.Name)
		require.ErrorIs(t, err, onceward.ErrClaimLost)
		require.NoError(t, s.Close())
	})
}

func TestAnAttemptEndsWithItsLock(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := tempPath(t)
		s := openAt(t, path, onceward.Options{})
		first := reserveUnderLock(t, s, path)
		first.Release()
		time.Sleep(2 * time.Second)
		stats, err := s.Stats(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, 1, stats.Unknown, "it is written although nobody has asked")

		_, err = s.Resolve(t.Context(), onceward.Resolution{Scope: "cron", Key: "k", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "x"}})
		require.NoError(t, err)
		second := reserveUnderLock(t, s, path)
		_, err = s.Reclaim(t.Context(), "cron", "k", first.Name)
		require.ErrorIs(t, err, onceward.ErrClaimLost)

		// An owner whose lock file was deleted is late, and may still settle.
		second.Release()
		assert.Equal(t, onceward.StateUnknown, stateUnderLock(t, s))
		claim, err := s.Reclaim(t.Context(), "cron", "k", second.Name)
		require.NoError(t, err)
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
		require.NoError(t, s.Close())
	})
}

func TestARestoreWaitsForTheOwnersOfLocks(t *testing.T) {
	t.Parallel()
	path, backup := tempPath(t), tempPath(t)
	require.NoError(t, openAt(t, backup, onceward.Options{}).Close())
	s := openAt(t, path, onceward.Options{})
	lock := reserveUnderLock(t, s, path)
	require.NoError(t, s.Close())

	opts := onceward.RestoreOptions{Logger: quietly(onceward.Options{}).Logger}
	_, err := onceward.Restore(t.Context(), backup, path, opts)
	require.ErrorIs(t, err, onceward.ErrLocked)
	lock.Release()
	_, err = onceward.Restore(t.Context(), backup, path, opts)
	require.NoError(t, err)
}

func TestAnOwnerLockIsChecked(t *testing.T) {
	t.Parallel()
	s := openStore(t, onceward.Options{})
	req := onceward.Request{Scope: "cron", Key: "k", Fingerprint: onceward.NoFingerprint, OwnerLock: "../elsewhere"}
	_, _, err := s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrInvalid)
	_, err = s.Reclaim(t.Context(), "cron", "k", "")
	require.ErrorIs(t, err, onceward.ErrInvalid)
	req.OwnerLock = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
	_, err = s.Run(t.Context(), req, func(context.Context, *onceward.Claim) error { return nil })
	require.ErrorIs(t, err, onceward.ErrInvalid)
}
