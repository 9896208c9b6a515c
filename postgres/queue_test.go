package postgres_test

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncequeue"
	"github.com/onceward/onceward/postgres"
)

func TestReplicasRunAQueuesMessageOnceAndResumeEachOthers(t *testing.T) {
	t.Parallel()
	var runs atomic.Int32
	handle := func(_ context.Context, claim *onceward.Claim, m *oncequeue.Message) error {
		runs.Add(1)
		assert.Equal(t, "\x00\xff", string(m.Body))
		if claim.Attempt() == 1 {
			return errors.New("timed out")
		}
		return nil
	}
	dead := func(_ context.Context, letter oncequeue.Letter) error {
		t.Errorf("a dead letter: %s", letter.Reason)
		return nil
	}
	url := pgtest.Database(t)
	replica := func() (*onceward.Store, *oncequeue.Guard) {
		pool, err := pgxpool.New(t.Context(), url)
		require.NoError(t, err)
		t.Cleanup(pool.Close)
		store, err := postgres.Open(t.Context(), pool, postgres.Options{Store: onceward.Options{
			Logger: slog.New(slog.DiscardHandler), Resumers: map[string]onceward.Resumer{"charge": oncequeue.Resumer(handle, dead)},
		}})
		require.NoError(t, err)
		t.Cleanup(func() { _ = store.Close() })
		guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "charge", DeadLetter: dead, KeepHeld: true})
		require.NoError(t, err)
		return store, guard
	}
	firstStore, first := replica()
	secondStore, second := replica()

	// PostgreSQL's text can hold neither of those bytes.
	d := oncequeue.Delivery{Message: oncequeue.Message{ID: "order\x00\xff", Subject: "orders\x00\xff", Body: []byte("\x00\xff")}}
	var wg sync.WaitGroup
	for _, guard := range []*oncequeue.Guard{first, second, first, second} {
		wg.Go(func() {
			out := guard.Handle(t.Context(), d, handle)
			assert.Contains(t, []onceward.Action{onceward.Acknowledge, onceward.Redeliver}, out.Action, "%v", out.Err)
		})
	}
	wg.Wait()
	require.EqualValues(t, 1, runs.Load())

	require.NoError(t, firstStore.Close())
	verdict := onceward.Verdict{State: onceward.StateRetryable, Reason: "looked"}
	_, err := secondStore.Resolve(t.Context(), onceward.Resolution{Scope: "shop/charge", Key: d.ID, Verdict: verdict})
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		rec, err := secondStore.Get(t.Context(), "shop/charge", d.ID)
		return err == nil && rec.State == onceward.StateCompleted
	}, time.Minute, 20*time.Millisecond)
	assert.Equal(t, onceward.Acknowledge, second.Handle(t.Context(), d, handle).Action)
	assert.EqualValues(t, 2, runs.Load())
}
