package main

import (
	"context"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
)

// A timing is what callers see of a store.
type timing struct {
	Ops             int
	Elapsed         time.Duration
	Rate            float64 // operations a second
	P50, P99, Worst time.Duration
}

// traffic is a pattern of calls.
type traffic struct {
	callers int
	// rate is the calls to offer each second. At zero, each caller starts again as soon as it has finished.
	rate float64
	// done is asked after each call.
	done func() bool
}

func until(end time.Time) func() bool { return func() bool { return !time.Now().Before(end) } }

// measure calls op with 0, 1, 2, ... At an offered rate a call's latency counts from when it was due,
// so that a stall is charged to every call that it holds up.
func measure(ctx context.Context, load traffic, op func(n int) error) (timing, error) {
	var next atomic.Int64
	var latencies histogram
	group, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for range load.callers {
		group.Go(func() error {
			for ctx.Err() == nil {
				n, began := next.Add(1)-1, time.Now()
				if load.rate > 0 {
					began = start.Add(time.Duration(float64(n) * float64(time.Second) / load.rate))
					time.Sleep(time.Until(began))
				}
				if err := op(int(n)); err != nil {
					return err
				}
				latencies.add(time.Since(began))
				if load.done() {
					return nil
				}
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return timing{}, err
	}
	elapsed := time.Since(start)
	return timing{
		Ops: latencies.count, Elapsed: elapsed, Rate: float64(latencies.count) / elapsed.Seconds(),
		P50: latencies.quantile(0.5), P99: latencies.quantile(0.99), Worst: latencies.worst,
	}, nil
}

// A histogram holds latencies to within 1%. Its size is fixed, so a long run adds nothing to the heap that it measures.
type histogram struct {
	mu      sync.Mutex
	buckets [44 * bucketsPerE]int // e to the 44th is past the longest Duration
	count   int
	worst   time.Duration
}

const bucketsPerE = 100

func (h *histogram) add(d time.Duration) {
	bucket := int(math.Ceil(math.Log(float64(max(d, 1))) * bucketsPerE))
	h.mu.Lock()
	defer h.mu.Unlock()
	h.buckets[bucket]++
	h.count++
	h.worst = max(h.worst, d)
}

// quantile is the nearest-rank quantile, rounded up.
func (h *histogram) quantile(q float64) time.Duration {
	rank := int(math.Ceil(q * float64(h.count)))
	for bucket, n := range &h.buckets {
		rank -= n
		if rank <= 0 {
			return min(time.Duration(math.Exp(float64(bucket)/bucketsPerE)), h.worst)
		}
	}
	return h.worst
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
