package torture

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/oncehttp"
)

const day = 24 * time.Hour

// otherLimits are those on time, and on how much is under way.
var otherLimits = []struct {
	row, figure string
	check       func(*testing.T, onceward.Options)
}{
	{"Data in the file", "64 GiB", quota},
	{"Attempts under way; waiting duplicates", "65,536", attemptsUnderWay},
	{"Attempts under way; waiting duplicates", "65,536", simulated(waitingDuplicates)},
	{"Work under `Do`, or a lease", "5 minutes", lasts(5*time.Minute, onceward.StateRunning, func(*onceward.Claim) error { return nil })},
	{"Retention", "24 hours", lasts(day, onceward.StateCompleted, func(c *onceward.Claim) error {
		return c.Complete(context.Background(), onceward.Response{})
	})},
	{"Retention of an `unknown` record", "Until its verdict", unknownStays},
	{"Waiting for the file's lock", "0.5 s", simulated(lockWait)},
	{"One reconciler call", "30 s", simulated(reconcilerCalls)},
	{"Reconciler calls in the background; resumers", "16", simulated(backgroundCalls)},
	{"Reconciler calls that have not returned", "1,024", simulated(reconcilerCalls)},
	{"One group commit", "32 MiB", largeGroup},
	{"Buffered bodies together", "256 MiB", simulated(bufferedBodies)},
}

func simulated(check func(*testing.T, onceward.Options)) func(*testing.T, onceward.Options) {
	return func(t *testing.T, opts onceward.Options) { synctest.Test(t, func(t *testing.T) { check(t, opts) }) }
}

func quota(t *testing.T, opts onceward.Options) {
	opts.MaxBytes = 1 << 20
	s := open(t, tempPath(t), opts)
	req, running := claimed(t, s)
	var err error
	stored := 0
	for ; err == nil; stored++ {
		require.LessOrEqual(t, stored, 9, "the quota is not kept")
		err = store(s, request(fmt.Sprint(stored)), 128<<10)
	}
	require.ErrorIs(t, err, onceward.ErrQuota)
	require.Greater(t, stored, 4)
	require.NoError(t, running.Complete(t.Context(), onceward.Response{}))
	require.NoError(t, errors.Join(store(s, req, 0), store(s, request("0"), 0)), "nothing is evicted")
}

func attemptsUnderWay(t *testing.T, opts onceward.Options) {
	most := 65_536
	if !long {
		most, opts.MaxRunning = 256, 256
	}
	s := open(t, tempPath(t), opts)
	spread(t, most, func(i int) error {
		_, _, err := s.Reserve(t.Context(), request(fmt.Sprint(i)))
		return err
	})
	require.ErrorIs(t, store(s, request("one more"), 0), onceward.ErrBusy)
}

func waitingDuplicates(t *testing.T, opts onceward.Options) {
	opts.MaxRunning = 256
	s := open(t, tempPath(t), opts)
	req, c := claimed(t, s)
	req.Wait = time.Minute
	results := make(chan error, opts.MaxRunning)
	for range opts.MaxRunning {
		go func() { results <- store(s, req, 0) }()
	}
	synctest.Wait()
	require.ErrorIs(t, store(s, req, 0), onceward.ErrBusy)
	require.NoError(t, c.Complete(t.Context(), onceward.Response{}))
	for range opts.MaxRunning {
		require.NoError(t, <-results)
	}
}

// lasts checks that a record stays in a state for exactly so long.
func lasts(d time.Duration, state onceward.State, settle func(*onceward.Claim) error) func(*testing.T, onceward.Options) {
	return func(t *testing.T, opts onceward.Options) {
		c := newClocks()
		s, err := openFile(tempPath(t), opts, c.read, nil)
		require.NoError(t, err)
		defer s.Close()
		req, claim := claimed(t, s)
		require.NoError(t, settle(claim))
		for _, step := range []time.Duration{d - 1, 1} {
			c.advance(step)
			rec, err := s.Get(t.Context(), req.Scope, req.Key)
			require.Equal(t, step != 1, taken(t, err, onceward.ErrNotFound) && rec.State == state)
		}
	}
}

func unknownStays(t *testing.T, opts onceward.Options) {
	c := newClocks()
	s, err := openFile(tempPath(t), opts, c.read, nil)
	require.NoError(t, err)
	defer s.Close()
	req, claim := claimed(t, s)
	require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, nil))
	c.advance(100 * 365 * day)
	rec, err := s.Get(t.Context(), req.Scope, req.Key)
	require.NoError(t, err)
	require.Equal(t, onceward.StateUnknown, rec.State)
}

func lockWait(t *testing.T, opts onceward.Options) {
	path := tempPath(t)
	open(t, path, opts)
	start := time.Now()
	_, err := onceward.Open(path, opts)
	require.ErrorIs(t, err, onceward.ErrLocked)
	require.InDelta(t, 0.45, time.Since(start).Seconds(), 0.06)
}

// stuck opens a store with n unknown records, and a reconciler that ignores its deadline.
func stuck(t *testing.T, opts onceward.Options, n int, wrap func(*filestore.Store) driver.Driver) (s *onceward.Store, calls *atomic.Int64) {
	calls = new(atomic.Int64)
	opts.Reconcilers = map[string]onceward.Reconciler{"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
		calls.Add(1)
		<-t.Context().Done()
		return onceward.Verdict{}, nil
	}}
	s, err := openFile(tempPath(t), opts, nil, wrap)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Shutdown(context.Background())) })
	spread(t, n, func(i int) error {
		c, _, err := s.Reserve(t.Context(), request(fmt.Sprint(i)))
		return errors.Join(err, c.Abandon(t.Context(), onceward.Response{}, nil))
	})
	return s, calls
}

func reconcilerCalls(t *testing.T, opts onceward.Options) {
	const most = 1024
	s, calls := stuck(t, opts, most+1, func(file *filestore.Store) driver.Driver { return &rig.File{Store: file} }) // no background work
	retry := func(i int) time.Duration {
		start := time.Now()
		assert.ErrorIs(t, store(s, request(fmt.Sprint(i)), 0), onceward.ErrOutcomeUnknown)
		return time.Since(start)
	}
	waits := make(chan time.Duration, most)
	for i := range most {
		go func() { waits <- retry(i) }()
	}
	for range most {
		require.Equal(t, 30*time.Second, <-waits)
	}
	require.Zero(t, retry(most))
	require.EqualValues(t, most, calls.Load())
}

func backgroundCalls(t *testing.T, opts onceward.Options) {
	_, calls := stuck(t, opts, 17, nil)
	time.Sleep(10 * time.Second)
	require.EqualValues(t, 16, calls.Load())
}

func largeGroup(t *testing.T, opts onceward.Options) {
	s := open(t, diskPath(t), opts)
	spread(t, 34, func(i int) error { return store(s, request(fmt.Sprint(i)), 1<<20) })
	stats, err := s.Stats(t.Context())
	require.NoError(t, err)
	require.EqualValues(t, 34, stats.Completed)
}

func bufferedBodies(t *testing.T, opts onceward.Options) {
	const most = 1 << 20
	guard, err := oncehttp.Middleware(open(t, tempPath(t), opts), oncehttp.Options{Scope: oncehttp.SharedScope, MaxBufferedBytes: most})
	require.NoError(t, err)
	var handler http.Handler
	send := func(key string, n int) int {
		r, w := httptest.NewRequest(http.MethodPost, "/", strings.NewReader(text(n))), httptest.NewRecorder()
		r.Header.Set("Idempotency-Key", key)
		handler.ServeHTTP(w, r)
		return w.Code
	}
	// Each handler sends the next request, so that all their bodies are held at once. A
	// body this small stays in memory.
	const size = 100 << 10
	held, refusal := 0, 0
	handler = guard(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		held++
		if held*size > most {
			return
		}
		if status := send(text(held), size); status != http.StatusOK {
			refusal = status
		}
	}))
	require.Equal(t, http.StatusOK, send("first", size))
	require.Equal(t, http.StatusServiceUnavailable, refusal)
	assert.LessOrEqual(t, held*size, most)
	assert.Greater(t, held*size, most/4)
}
