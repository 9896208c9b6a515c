package main

import (
	"cmp"
	"context"
	"errors"
	"math"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// A sample is what one run of one store yields.
type sample struct {
	Ops             int
	Rate            float64 // operations a second
	P50, P99, Worst time.Duration
	Heap            int64  // the largest Go heap seen, garbage included
	Swept           int    // expired records that the store removed
	Version         string // only in the answer to taskOpen, from a versioned store
}

// measure calls op with 0, 1, 2, ... from several callers, each starting again as soon as it has
// finished, until the time is up or limit calls have been made.
func measure(callers int, duration time.Duration, limit int, op func(n int) error) (sample, error) {
	var s sample
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	stopWatching := every(20*time.Millisecond, func() error {
		metrics.Read(heap)
		s.Heap = max(s.Heap, int64(heap[0].Value.Uint64()))
		return nil
	})

	var next atomic.Int64
	var wg sync.WaitGroup
	latencies, errs := make([][]time.Duration, callers), make([]error, callers)
	start := time.Now()
	for caller := range callers {
		wg.Go(func() {
			var mine []time.Duration
			for began := time.Since(start); ; {
				n := next.Add(1) - 1
				if n >= int64(limit) {
					break
				}
				errs[caller] = op(int(n))
				if errs[caller] != nil {
					break
				}
				ended := time.Since(start)
				mine = append(mine, ended-began)
				began = ended
				if ended >= duration {
					break
				}
			}
			latencies[caller] = mine
		})
	}
	wg.Wait()
	elapsed := time.Since(start)
	firstErr := cmp.Or(errs...)
	if err := errors.Join(firstErr, stopWatching()); err != nil {
		return sample{}, err
	}

	all := slices.Concat(latencies...)
	slices.Sort(all)
	s.Ops, s.Rate = len(all), float64(len(all))/elapsed.Seconds()
	s.P50, s.P99, s.Worst = quantile(all, 0.5), quantile(all, 0.99), quantile(all, 1)
	return s, nil
}

// quantile is the nearest-rank quantile of a sorted slice that is not empty.
func quantile(sorted []time.Duration, q float64) time.Duration {
	return sorted[int(math.Ceil(q*float64(len(sorted))))-1]
}

// every calls f at each interval until it fails, and once more when stopped.
func every(interval time.Duration, f func() error) (stop func() error) {
	ctx, cancel := context.WithCancel(context.Background())
	result := make(chan error, 1)
	go func() {
		ticker := time.NewTicker(interval)
		defer ticker.Stop()
		var err error
		for last := false; err == nil && !last; err = f() {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				last = true
			}
		}
		result <- err
	}()
	return func() error {
		cancel()
		return <-result
	}
}
