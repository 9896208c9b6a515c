package onceward_test

import (
	"context"
	"errors"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// storeWithOutcome returns a store that has completed req with a body of that size.
func storeWithOutcome(t *testing.T, opts onceward.Options, req onceward.Request, size int) *onceward.Store {
	t.Helper()
	s, err := onceward.Open(filepath.Join(t.TempDir(), "keys.db"), opts)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.Close()) })
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: make([]byte, size)}))
	return s
}

func TestOnlyALargeRecordWaitsForMemory(t *testing.T) {
	t.Parallel()
	for _, journal := range []bool{false, true} {
		for size, wantCalls := range map[int]int{1000: 0, 100_000: 1} {
			req := onceward.Request{Scope: "s", Key: "k", Fingerprint: onceward.NoFingerprint}
			s := storeWithOutcome(t, onceward.Options{SingleFile: !journal}, req, size)
			calls := 0
			req.AwaitMemory = func(_ context.Context, recordSize int) error {
				calls++
				assert.InDelta(t, size, recordSize, 200)
				return nil
			}
			_, rec, err := s.Reserve(t.Context(), req)
			require.NoError(t, err)
			assert.Len(t, rec.Response.Body, size)
			assert.Equal(t, wantCalls, calls)

			noRoom := errors.New("no room")
			req.AwaitMemory = func(context.Context, int) error { return noRoom }
			claim, _, err := s.Reserve(t.Context(), req)
			assert.Nil(t, claim)
			assert.Equal(t, wantCalls == 1, errors.Is(err, noRoom))
		}
	}
}

func TestARequestReplacesOnlyTheSettledRevisionThatItNames(t *testing.T) {
	t.Parallel()
	req := onceward.Request{Scope: "s", Key: "k", Fingerprint: onceward.FingerprintBytes([]byte("first"))}
	s := storeWithOutcome(t, onceward.Options{}, req, 1)
	first, err := s.Get(t.Context(), "s", "k")
	require.NoError(t, err)

	req.Fingerprint, req.Replaces = onceward.FingerprintBytes([]byte("second")), first.Revision+1
	_, _, err = s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrMismatch)

	req.Replaces = first.Revision
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NotNil(t, claim)

	running, err := s.Get(t.Context(), "s", "k")
	require.NoError(t, err)
	req.Replaces = running.Revision
	_, _, err = s.Reserve(t.Context(), req)
	require.ErrorIs(t, err, onceward.ErrInProgress)
	require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
}
