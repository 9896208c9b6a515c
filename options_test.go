package onceward_test

import (
	"bytes"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

func TestBadOptionsAreRefusedBeforeAFileIsMade(t *testing.T) {
	for name, opts := range map[string]onceward.Options{
		"TTL": {TTL: -1}, "UnknownTTL": {UnknownTTL: -1}, "WorkTimeout": {WorkTimeout: -1}, "LockWait": {LockWait: -1},
		"MaxBytes": {MaxBytes: -1}, "MaxRunning": {MaxRunning: -1}, "MaxResponseBytes": {MaxResponseBytes: 256<<20 + 1},
		"QuietPeriod": {QuietPeriod: -1}, "ReconcileTimeout": {ReconcileTimeout: -1}, "ReconcileConcurrency": {ReconcileConcurrency: -1},
		`kind "charge"`: {Reconcilers: map[string]onceward.Reconciler{"charge": nil}},
	} {
		path := tempPath(t)
		_, err := onceward.Open(path, opts)
		require.ErrorIs(t, err, onceward.ErrInvalid)
		require.ErrorContains(t, err, name)
		require.NoFileExists(t, path)
	}
	_, err := onceward.Open("", onceward.Options{})
	require.ErrorIs(t, err, onceward.ErrInvalid)
}

func TestTheQuotaRefusesOnlyNewKeysAndEvictsNothing(t *testing.T) {
	h := oncetest.New(t, onceward.Options{MaxBytes: 1 << 20})
	s, ctx := h.Store(), t.Context()
	large := onceward.Response{Body: bytes.Repeat([]byte("x"), 64<<10)}
	running, _, err := s.Reserve(ctx, benchRequest("running"))
	require.NoError(t, err)
	released, _, err := s.Reserve(ctx, benchRequest("released"))
	require.NoError(t, err)
	require.NoError(t, released.Release(ctx, nil))

	stored := 0
	for ; stored < 100; stored++ {
		var claim *onceward.Claim
		if claim, _, err = s.Reserve(ctx, benchRequest(fmt.Sprint(stored))); err != nil {
			break
		}
		require.NoError(t, claim.Complete(ctx, large))
	}
	require.ErrorIs(t, err, onceward.ErrQuota)
	require.ErrorIs(t, err, onceward.ErrUnavailable)
	require.ErrorIs(t, s.Health(ctx), onceward.ErrQuota)
	require.InDelta(t, 14, stored, 4)

	require.NoError(t, running.Complete(ctx, large))
	require.NoError(t, pair(s, "released"))
	for i := range stored {
		_, rec, err := s.Reserve(ctx, benchRequest(fmt.Sprint(i)))
		require.NoError(t, err)
		require.Equal(t, large, rec.Response)
	}

	h.Advance(24 * time.Hour)
	require.Eventually(t, func() bool { return s.Health(ctx) == nil }, time.Minute, time.Millisecond)
	require.NoError(t, pair(s, "new"))
}
