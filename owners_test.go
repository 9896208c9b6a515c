package onceward_test

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// awaited returns a claim once n duplicates are waiting for it. Each must get a replay.
func awaited(t *testing.T, s *onceward.Store, req onceward.Request, n int) *onceward.Claim {
	claim, _, err := s.Reserve(t.Context(), req)
	require.NoError(t, err)
	var duplicates sync.WaitGroup
	t.Cleanup(duplicates.Wait)
	for range n {
		duplicates.Go(func() {
			_, rec, err := s.Reserve(context.Background(), req)
			if assert.NoError(t, err) {
				assert.Equal(t, onceward.StateCompleted, rec.State)
			}
		})
	}
	time.Sleep(time.Second)
	return claim
}

func TestDuplicatesPastMaxRunningAreRefusedWithoutWaiting(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, req := openStore(t, onceward.Options{MaxRunning: 3}), benchRequest("k")
		req.Wait = time.Minute
		claim := awaited(t, s, req, 3)

		_, _, err := s.Reserve(t.Context(), req)
		assert.ErrorIs(t, err, onceward.ErrBusy)
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
	})
}

// slowReads gives a store that is free to close the time to do so before each read.
type slowReads struct{ *rig.File }

func (b slowReads) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	time.Sleep(time.Millisecond)
	return b.File.Get(ctx, id)
}

func TestDuplicatesGetTheOutcomeOfTheLastWorkBeforeAShutdown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, _, err := rig.Open(tempPath(t), onceward.Options{}, filestore.Options{},
			func(b *rig.File) driver.Driver { return slowReads{b} })
		require.NoError(t, err)
		req := benchRequest("k")
		req.Wait = time.Minute
		claim := awaited(t, s, req, 3)

		closed := make(chan error)
		go func() { closed <- s.Shutdown(t.Context()) }()
		synctest.Wait()
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
		require.NoError(t, <-closed)
	})
}
