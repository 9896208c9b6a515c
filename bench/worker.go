package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"runtime"
	"runtime/debug"
	"time"
)

// workerVariable makes this program a worker: a child process that holds one store, so that heaps are
// apart and an idle store can be paused. It answers each order on stdin with a sample on stdout.
const workerVariable = "ONCEWARD_BENCH_WORKER"

const (
	expiriesASecond = 1000
	sweepInterval   = 250 * time.Millisecond
	// scatter is a prime above any size, so that multiples of it visit every record once, in no useful order.
	scatter = 2654435761
)

type task string

const (
	taskOpen   task = "open"
	taskFirst  task = "first reads"
	taskWarm   task = "warm replays"
	taskPairs  task = "pairs"
	taskExpiry task = "expiring records" // the preparation for taskPairs
)

type order struct {
	Task       task
	Store, Dir string // for taskOpen
	Records    int    // how many to preload, or at most to read
	Callers    int
	Duration   time.Duration
}

type worker struct {
	store     store
	disk      *disk
	preloaded int
	unread    int // preloaded records from here on, in scattered order, have never been read
	fresh     int // requests from here on have never been sent
}

func serve(in io.Reader, out io.Writer) (err error) {
	var w worker
	defer func() {
		if w.store != nil {
			err = errors.Join(err, w.store.close())
		}
	}()
	orders, samples := json.NewDecoder(in), json.NewEncoder(out)
	for orders.More() {
		var o order
		if err := orders.Decode(&o); err != nil {
			return err
		}
		// A context that can end would cost the SQL and Redis clients a goroutine or a slower path.
		s, err := w.do(context.Background(), o)
		if err != nil {
			return err
		}
		if err := samples.Encode(s); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) do(ctx context.Context, o order) (sample, error) {
	switch o.Task {
	case taskOpen:
		var s sample
		err := w.open(ctx, o)
		if v, ok := w.store.(versioned); ok && err == nil {
			s.Version, err = v.version(ctx)
		}
		return s, err
	case taskFirst, taskWarm:
		return w.reads(ctx, o)
	case taskExpiry:
		return sample{}, w.loadExpiring(ctx, o.Duration)
	case taskPairs:
		return w.pairs(ctx, o)
	}
	return sample{}, fmt.Errorf("unknown task %q", o.Task)
}

func (w *worker) open(ctx context.Context, o order) error {
	c, err := findContender(o.Store)
	if err != nil {
		return err
	}
	if c.open == nil {
		w.disk, err = openDisk(o.Dir)
		return err
	}
	s, err := c.open(ctx, o.Dir, o.Callers)
	if err != nil {
		return err
	}
	w.store, w.preloaded, w.fresh, w.unread = s, o.Records, o.Records, hotRecords(o.Records)
	// The loader's garbage is not the store's: it is collected lazily, and is gone before memory is measured.
	defer debug.FreeOSMemory()
	defer runtime.GC() // twice in all, to empty sync.Pools
	defer debug.SetGCPercent(debug.SetGCPercent(400))
	if err := s.load(ctx, requests(0, o.Records, retention, retention)); err != nil {
		return err
	}
	return s.settle(ctx)
}

// hotRecords is how many records warm replays go round. The rest are for first reads.
func hotRecords(size int) int { return min(1000, size/2) }

func (w *worker) reads(ctx context.Context, o order) (sample, error) {
	hot := hotRecords(w.preloaded)
	readHot := func(n int) error { return readBack(ctx, w.store, w.old(n%hot)) }
	// First reads need this too: it prepares the statements of each connection.
	if _, err := measure(o.Callers, time.Minute, hot, readHot); err != nil {
		return sample{}, err
	}
	if o.Task == taskWarm {
		return measure(o.Callers, o.Duration, math.MaxInt, readHot)
	}
	s, err := measure(o.Callers, o.Duration, o.Records, func(n int) error { return readBack(ctx, w.store, w.old(w.unread+n)) })
	w.unread += s.Ops
	return s, err
}

func (w *worker) old(n int) request {
	return nthRequest(int(uint64(n) * scatter % uint64(w.preloaded)))
}

// loadExpiring adds records that fall due during the next run. They cannot come with the preload,
// since each store's runs happen at other times.
func (w *worker) loadExpiring(ctx context.Context, duration time.Duration) error {
	if w.store == nil {
		return nil
	}
	count := max(1, int(duration.Seconds()*expiriesASecond))
	w.fresh += count
	return w.store.load(ctx, requests(w.fresh-count, count, duration/4, duration*3/4))
}

func (w *worker) pairs(ctx context.Context, o order) (sample, error) {
	if w.disk != nil {
		return measure(1, o.Duration, math.MaxInt, func(n int) error { return w.disk.writePair(nthRequest(n)) })
	}
	swept := 0
	stopSweeping := every(sweepInterval, func() error {
		n, err := w.store.sweep(ctx)
		swept += n
		return err
	})
	s, err := measure(o.Callers, o.Duration, math.MaxInt, func(n int) error { return writePair(ctx, w.store, nthRequest(w.fresh+n)) })
	err = errors.Join(err, stopSweeping())
	w.fresh += s.Ops
	s.Swept = swept
	return s, err
}
