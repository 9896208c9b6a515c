package torture

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// The store runs as it does in service, with its own sweeper and reconciler, but in
// simulated time. The test measures the whole process, so it runs beside no other.
func TestFileHeapAndGoroutinesLevelOff(t *testing.T) {
	const window = 4 * time.Second
	windows, perSecond := scale(12, 60), scale(120, 500)
	useLimits(t, wal.DefaultLimits())
	if !long { // whose generations would outlast the quick run
		useLimits(t, wal.Limits{Memory: 256 << 10, Logged: 512 << 10, StepBytes: 256 << 10, StepKeys: 256, BusyAt: 0.1, PendingGenerations: 4})
	}
	for _, m := range modes {
		t.Run(string(m), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				opts := m.options()
				opts.TTL, opts.UnknownTTL, opts.AuditTTL, opts.QuietPeriod = window, window, window, time.Second
				opts.Reconcilers = map[string]onceward.Reconciler{reconciledKind: didNotHappen}
				path := tempPath(t)
				s := open(t, path, opts)

				var file, heap, goroutines, records []int64
				var log int64
				for n := 0; len(file) < windows; {
					for range window / time.Second {
						var wg sync.WaitGroup
						for range perSecond {
							n++
							wg.Go(soakRequest(t, s, n))
						}
						wg.Wait()
						time.Sleep(time.Second)
					}
					synctest.Wait()
					stats, err := s.Stats(t.Context())
					require.NoError(t, err)
					require.Zero(t, stats.Unfinished)
					records = append(records, stats.Running+stats.Completed+stats.Failed+stats.Retryable+stats.Unknown)
					if info, err := os.Stat(path + wal.Suffix); err == nil {
						log = info.Size()
					}
					file, heap = append(file, folderBytes(t, filepath.Dir(path))-log), append(heap, liveHeap())
					goroutines = append(goroutines, int64(runtime.NumGoroutine()))
				}
				require.NoError(t, check(s))

				// The log doubles whenever a checkpoint happens to be late, so it is held to a
				// bound, and counts at its last size throughout.
				assert.LessOrEqual(t, log, 4*limits.Logged)
				for i := range file {
					file[i] += log
				}
				// The first third warms up. A leak would make the last third half as high again as the second.
				for name, series := range map[string][]int64{"records": records, "file bytes": file, "heap bytes": heap, "goroutines": goroutines} {
					middle, last := slices.Max(series[windows/3:2*windows/3]), slices.Max(series[2*windows/3:])
					assert.LessOrEqual(t, last, middle+middle/3, "%s: %v", name, series)
					m.count("soak: most "+name+" in the second third", int(middle))
					m.count("soak: most "+name+" in the last third", int(last))
				}
				m.count("soak: retention windows", windows)
			})
		})
	}
}

// didNotHappen lets its record expire. One that Rerun has released is kept until it is retried.
func didNotHappen(context.Context, *onceward.Record) (onceward.Verdict, error) {
	return onceward.Verdict{State: onceward.StateRetryable, Certain: true}, nil
}

// soakRequest returns a request and its duplicate. Among them they end in every way,
// and half have a scope that is never used again.
func soakRequest(t *testing.T, s *onceward.Store, n int) func() {
	req := request(fmt.Sprintf("%x", hash(fmt.Sprint(n))))
	req.Wait, req.Timeout = time.Second, time.Second
	if n%2 == 0 {
		req.Scope = req.Key
	}
	if n%3 == 0 {
		req.Kind = reconciledKind
	}
	ending := []error{nil, nil, nil, nil, nil, nil, nil, errUnclear, onceward.Retryable(errUnclear), onceward.Final(errUnclear), nil}[n%11]
	return func() {
		if n%13 == 0 { // its owner forgets it
			_, _, err := s.Reserve(t.Context(), req)
			assert.NoError(t, err)
			return
		}
		for range 2 {
			_, _, err := onceward.Do(t.Context(), s, req, func(context.Context, *onceward.Claim) ([]byte, error) { return make([]byte, 400), ending })
			assert.Equal(t, ending == nil, err == nil, "%v", err)
			assert.NotErrorIs(t, err, onceward.ErrUnavailable)
		}
	}
}

func folderBytes(t testing.TB, dir string) (total int64) {
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	for _, e := range entries {
		info, err := e.Info()
		require.NoError(t, err)
		total += info.Size()
	}
	return total
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // the second empties sync.Pools
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
