package onceward_test

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// outraced is a replica that never gets a lock for a background look-up, because another replica has
// just taken it. It tells asked of each such try, and learns that it has lost when answer is closed.
type outraced struct {
	*rig.File
	driver.Shared
	asked, answer chan struct{}
}

func (outraced) Lease() (driver.Lease, error) { return driver.Lease{Held: context.Background()}, nil }

func (outraced) UnknownDigest(context.Context) (int64, error) { return 0, nil }

func (o outraced) TryLock(ctx context.Context, id driver.ID, unlessSince driver.Time) (*driver.Lock, error) {
	if id.Scope == "" || unlessSince == driver.Never {
		return &driver.Lock{Lease: driver.Lease{Held: ctx}, Unlock: func() {}}, nil
	}
	select {
	case o.asked <- struct{}{}:
		<-o.answer
	case <-ctx.Done():
	}
	return nil, nil
}

func TestARetryGetsAVerdictThoughTheLookupThatItJoinedWasLeftToAnotherReplica(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		replica := outraced{asked: make(chan struct{}), answer: make(chan struct{})}
		opts := quietly(onceward.Options{Reconcilers: map[string]onceward.Reconciler{"charge": onceward.Rerun}})
		s, _, err := rig.Open(tempPath(t), opts, filestore.Options{}, func(f *rig.File) driver.Driver {
			replica.File = f
			return replica
		})
		require.NoError(t, err)
		defer s.Close()
		req := benchRequest("k")
		req.Kind = "charge"
		_, err = s.Run(t.Context(), req, func(context.Context, *onceward.Claim) error { return errors.New("timed out") })
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)

		go replica.Tick()
		<-replica.asked
		retried := make(chan error)
		go func() {
			_, err := s.Run(t.Context(), req, func(context.Context, *onceward.Claim) error { return nil })
			retried <- err
		}()
		synctest.Wait() // the retry has joined the background look-up
		close(replica.answer)
		assert.NoError(t, <-retried, "no reconciler was asked for the retry")
	})
}
