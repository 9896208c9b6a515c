//go:build linux

package main

import (
	"context"
	"errors"
	"iter"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

func openStore(t *testing.T, c contender) store {
	t.Helper()
	dir, err := os.MkdirTemp("", "onceward-bench-") // PostgreSQL's user could not reach t.TempDir
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o711))
	s, err := c.open(t.Context(), dir, 8)
	if errors.Is(err, pgtest.ErrNotInstalled) || errors.Is(err, exec.ErrNotFound) {
		pgtest.Unavailable(t, err)
	}
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.close()) })
	return s
}

func requests(first, count int, ttl time.Duration) iter.Seq[request] {
	return func(yield func(request) bool) {
		for n := range count {
			if !yield(nthRequest(first+n, time.Now().Add(ttl))) {
				return
			}
		}
	}
}

func TestEveryStoreObeysTheProtocol(t *testing.T) {
	t.Parallel()
	for _, c := range contenders {
		if c.open == nil {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			s := openStore(t, c)
			t.Run("replays the first answer to the same request only", func(t *testing.T) { testReplay(t, s) })
			t.Run("gives a contested key to one caller", func(t *testing.T) { testContest(t, s) })
			t.Run("forgets expired records and no others", func(t *testing.T) { testExpiry(t, s) })
			checkFlushSetting(t, s)
		})
	}
}

func testReplay(t *testing.T, s store) {
	ctx, req := t.Context(), nthRequest(0, afterTheRun())
	other := req
	other.payload = []byte("another request")
	refusal := func(req request) error {
		_, _, err := s.reserve(ctx, req)
		return err
	}

	complete, _, err := s.reserve(ctx, req)
	require.NoError(t, err)
	require.NotNil(t, complete)
	require.ErrorIs(t, refusal(req), errInProgress)
	require.ErrorIs(t, refusal(other), errMismatch)

	require.NoError(t, complete(ctx, req.body))
	require.ErrorIs(t, refusal(other), errMismatch)
	require.NoError(t, readBack(ctx, s, req))

	// The checks made during a measurement notice a store that cheats.
	require.ErrorContains(t, writePair(ctx, s, req), "was replayed")
	req.body = req.body[1:]
	require.ErrorContains(t, readBack(ctx, s, req), "did not replay")
}

func testContest(t *testing.T, s store) {
	for req := range requests(100, 10, retention) {
		var claims atomic.Int32
		var wg sync.WaitGroup
		for range 8 {
			wg.Go(func() {
				complete, _, err := s.reserve(t.Context(), req)
				if complete != nil {
					claims.Add(1)
				} else {
					assert.ErrorIs(t, err, errInProgress)
				}
			})
		}
		wg.Wait()
		require.EqualValues(t, 1, claims.Load())
	}
}

func testExpiry(t *testing.T, s store) {
	const kept, expiring, count = 200, 300, 20
	ctx, cancel := context.WithTimeout(t.Context(), 30*time.Second)
	defer cancel()
	require.NoError(t, s.load(ctx, requests(kept, count, retention)))
	require.NoError(t, s.settle(ctx))
	require.NoError(t, s.load(ctx, requests(expiring, count, time.Millisecond)))

	// An expired key is free before any sweep, and the sweep then spares its new record.
	reused := nthRequest(expiring, afterTheRun())
	require.NoError(t, poll(ctx, func() (bool, error) {
		complete, _, err := s.reserve(ctx, reused)
		if complete == nil {
			return false, err
		}
		return true, complete(ctx, reused.body)
	}))
	removed := 0
	require.NoError(t, poll(ctx, func() (bool, error) {
		var err error
		if swept, ok := s.(sweptStore); ok {
			var n int
			n, err = swept.sweep(ctx)
			removed += n
		} else {
			removed, err = s.(expiringStore).removed(ctx)
		}
		return removed >= count-1, err
	}))
	require.LessOrEqual(t, removed, count)
	require.NoError(t, readBack(ctx, s, reused))
	for req := range requests(kept, count, retention) {
		require.NoError(t, readBack(ctx, s, req))
	}
}

// checkFlushSetting sees that a load has not left a peer less durable than its label says.
func checkFlushSetting(t *testing.T, s store) {
	ctx := t.Context()
	switch s := s.(type) {
	case *boltStore:
		require.False(t, s.db.NoSync)
	case *sqliteStore:
		var mode string
		var synchronous int
		require.NoError(t, s.writer.QueryRow("SELECT * FROM pragma_journal_mode, pragma_synchronous").Scan(&mode, &synchronous))
		require.Equal(t, "wal", mode)
		require.Equal(t, 2, synchronous, "FULL")
	case postgresStore:
		var settings string
		require.NoError(t, s.pool.QueryRow(ctx, "SELECT current_setting('fsync') || ' ' || current_setting('synchronous_commit')").Scan(&settings))
		require.Equal(t, "on on", settings)
	case *redisStore:
		settings, err := s.client.Do(ctx, s.client.B().ConfigGet().Parameter("append*").Build()).AsStrMap()
		require.NoError(t, err)
		require.Equal(t, "yes", settings["appendonly"])
		require.Equal(t, "always", settings["appendfsync"])
		settings, err = s.client.Do(ctx, s.client.B().ConfigGet().Parameter("auto-aof-rewrite-percentage").Build()).AsStrMap()
		require.NoError(t, err)
		require.Equal(t, "100", settings["auto-aof-rewrite-percentage"])
	}
}
