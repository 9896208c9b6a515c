package onceward_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// A second process that got the lock would take live work for dead.
func TestTheLockIsKeptWhileUsersCodeRuns(t *testing.T) {
	for _, code := range []string{"work", "a reconciler"} {
		t.Run(code, func(t *testing.T) {
			path, started := tempPath(t), make(chan struct{})
			finished, finish := context.WithCancel(t.Context())
			defer finish()
			linger := func() {
				close(started)
				<-finished.Done()
			}
			s := openAt(t, path, onceward.Options{Reconcilers: map[string]onceward.Reconciler{
				"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
					linger()
					return onceward.Verdict{State: onceward.StateCompleted}, nil
				},
			}})
			if code == "a reconciler" {
				claim, _, err := s.Reserve(t.Context(), benchRequest("k"))
				require.NoError(t, err)
				require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, nil))
			}
			go func() {
				_, _ = s.Run(t.Context(), benchRequest("k"), func(context.Context, *onceward.Claim) error {
					linger()
					return nil
				})
			}()
			<-started

			require.NoError(t, s.Close())
			_, err := onceward.Open(path, onceward.Options{LockWait: time.Millisecond})
			require.ErrorIs(t, err, onceward.ErrLocked)

			finish()
			rec, err := openAt(t, path, onceward.Options{LockWait: time.Minute}).Get(t.Context(), "acme", "k")
			require.NoError(t, err)
			assert.Equal(t, onceward.StateCompleted, rec.State)
		})
	}
}

func TestAClosedStoreGivesErrorsAndNoPanic(t *testing.T) {
	s, ctx := openAt(t, tempPath(t), onceward.Options{}), t.Context()
	require.NoError(t, pair(s, "k"))
	require.NoError(t, s.Close())

	_, _, reserve := s.Reserve(ctx, benchRequest("new"))
	_, get := s.Get(ctx, "acme", "k")
	_, stats := s.Stats(ctx)
	_, sweep := s.Sweep(ctx)
	_, reconcile := s.Reconcile(ctx)
	_, purge := s.Purge(ctx, onceward.Filter{Scope: "acme"})
	for _, err := range []error{reserve, get, stats, sweep, reconcile, purge, s.Health(ctx)} {
		require.ErrorIs(t, err, onceward.ErrClosed)
	}
}
