package onceward_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

const cliffCallers = 64

var cliffModes = map[string]onceward.Options{"journal": {Journal: true}, "single file": {SingleFile: true}}

// scatteredPair reserves and completes the nth of a series of keys that are in no order.
func scatteredPair(s *onceward.Store, n int64, body []byte) error {
	ctx := context.Background()
	claim, _, err := s.Reserve(ctx, benchRequest(fmt.Sprintf("%016x", uint64(n)*0x9E3779B97F4A7C15)))
	if err != nil {
		return err
	}
	return claim.Complete(ctx, onceward.Response{Body: body})
}

func fillScattered(b *testing.B, s *onceward.Store, records int64, callers int, body []byte) {
	var (
		last    atomic.Int64
		writers sync.WaitGroup
	)
	for range callers {
		writers.Go(func() {
			for n := last.Add(1); n <= records; n = last.Add(1) {
				assert.NoError(b, scatteredPair(s, n, body))
			}
		})
	}
	writers.Wait()
}

// offer starts pairs at a fixed rate for as long as during runs, from the key after *last on.
// It returns how long each took, in order.
func offer(b *testing.B, s *onceward.Store, last *atomic.Int64, perSecond int64, during func()) (took []time.Duration) {
	var (
		mu      sync.Mutex
		writers sync.WaitGroup
		over    atomic.Bool
	)
	first, start, body := last.Load(), time.Now(), make([]byte, 512)
	for range cliffCallers {
		writers.Go(func() {
			for !over.Load() {
				n := last.Add(1)
				time.Sleep(time.Until(start.Add(time.Duration((n - first) * int64(time.Second) / perSecond))))
				began := time.Now()
				assert.NoError(b, scatteredPair(s, n, body))
				elapsed := time.Since(began)
				mu.Lock()
				took = append(took, elapsed)
				mu.Unlock()
			}
		})
	}
	during()
	over.Store(true)
	writers.Wait()
	slices.Sort(took)
	return took
}

// BenchmarkPairsDuringCompaction reports the slowest pairs while a million records are compacted,
// and those under the same load just before. With -short there are a fifth as many records.
func BenchmarkPairsDuringCompaction(b *testing.B) {
	records := int64(1_000_000)
	if testing.Short() {
		records /= 5
	}
	for name, perSecond := range map[string]int64{"journal": 15_000, "single file": 3000} {
		b.Run(name, func(b *testing.B) {
			path := tempPath(b)
			s := openAt(b, path, cliffModes["journal"])
			fillScattered(b, s, records, 8*cliffCallers, make([]byte, 512))
			require.NoError(b, s.Close())
			s = openAt(b, path, cliffModes[name])
			var last atomic.Int64
			last.Store(records)
			metrics := map[string]float64{}
			measure := func(when string, during func()) {
				start := time.Now()
				took := offer(b, s, &last, perSecond, during)
				metrics[when+"-pairs/s"] = float64(len(took)) / time.Since(start).Seconds()
				metrics[when+"-p99-ms"] = took[len(took)*99/100].Seconds() * 1000
				metrics[when+"-worst-ms"] = took[len(took)-1].Seconds() * 1000
			}
			measure("before", func() { time.Sleep(5 * time.Second) })
			measure("during", func() {
				for b.Loop() {
					require.NoError(b, s.Compact(b.Context(), nil))
				}
			})
			for unit, value := range metrics {
				b.ReportMetric(value, unit)
			}
		})
	}
}

// bytesWritten returns what the process has handed to write calls.
func bytesWritten(b *testing.B) (n int64) {
	counts, err := os.ReadFile("/proc/self/io")
	if err != nil {
		b.Skip(err)
	}
	_, rest, _ := strings.Cut(string(counts), "wchar:")
	_, err = fmt.Sscan(rest, &n)
	require.NoError(b, err)
	return n
}

// BenchmarkPairAfterMuchIsFreed reports what one caller's pair writes, with and without 512 MiB of free pages.
func BenchmarkPairAfterMuchIsFreed(b *testing.B) {
	for name, opts := range cliffModes {
		for _, freedMiB := range []int64{0, 512} {
			b.Run(fmt.Sprintf("%s/%d MiB", name, freedMiB), func(b *testing.B) {
				path := tempPath(b)
				s := openAt(b, path, opts)
				fillScattered(b, s, freedMiB, 4, make([]byte, 1<<20))
				_, err := s.Purge(b.Context(), onceward.Filter{Scope: benchRequest("").Scope})
				require.NoError(b, err)
				require.NoError(b, s.Close())
				s = openAt(b, path, opts)
				n, before := freedMiB, bytesWritten(b)
				for b.Loop() {
					n++
					require.NoError(b, scatteredPair(s, n, []byte("small")))
				}
				b.ReportMetric(float64(bytesWritten(b)-before)/float64(b.N)/1024, "KiB/pair")
			})
		}
	}
}
