package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"sync/atomic"
	"time"
)

// workerVariable makes this program a worker: a child process that holds one store, so that heaps are apart.
// It reads a job from stdin and writes its results to stdout. It gives up if stdin is closed.
const workerVariable = "ONCEWARD_BENCH_WORKER"

const (
	sweepInterval = 250 * time.Millisecond
	// scatter is a prime above any size, so that multiples of it visit every record once, in no useful order.
	scatter = 2654435761
)

// A job is all that one store does in one setting.
type job struct {
	Store, Dir      string
	Cases           []string
	Records, Scopes int
	Duration        time.Duration
	// Offered is the rate of paced cases. Zero means half of this store's own top rate.
	Offered float64
	// Profiles, if set, is the folder for a CPU profile of each case.
	Profiles string
	// Crash has the worker killed in the middle of writing, after its last case.
	// Reopen is the job that follows, which only opens the store.
	Crash, Reopen bool
	// Vacuumed is for a vacuumedStore in the setting of that name.
	Vacuumed bool
}

// A result is one line of a worker's output.
type result struct {
	Case    string
	Sample  sample
	Version string
}

// caseReopen is the result of a job with Reopen. Its sample has only Elapsed.
const caseReopen = "reopen"

type worker struct {
	job
	contender contender
	store     store
	out       *json.Encoder
	version   string

	sent  atomic.Int64 // requests from here on have never been sent
	swept atomic.Int64 // records that the worker's sweeper has removed
	// expired counts the records that fell due in rehearsals and in timetables that have ended.
	expired int
	// lasting counts the records that were loaded first, and outlast the run.
	lasting int
	// loadRate is the records a second of the last load.
	loadRate float64
}

func serve(in io.Reader, out io.Writer) (err error) {
	w := worker{out: json.NewEncoder(out)}
	if err := json.NewDecoder(in).Decode(&w.job); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	defer func() {
		if errors.Is(err, context.Canceled) && ctx.Err() != nil {
			err = nil // the parent says why it gave up
		}
	}()
	go func() {
		_, _ = io.Copy(io.Discard, in) // however it ends, the parent has gone or given up
		cancel()
	}()
	if w.contender, err = findContender(w.Store); err != nil {
		return err
	}
	chosen := slices.DeleteFunc(slices.Clone(cases), func(c benchCase) bool { return !slices.Contains(w.Cases, c.name) })
	if w.contender.baseline != nil {
		return w.runBaseline(ctx, chosen)
	}

	start := time.Now()
	if w.store, err = w.contender.open(ctx, w.Dir, manyCallers); err != nil {
		return err
	}
	opening := time.Since(start)
	defer func() { err = errors.Join(err, w.store.close()) }()
	if w.Reopen {
		if err := readBack(ctx, w.store, w.request(0, afterTheRun())); err != nil {
			return err
		}
		return w.report(caseReopen, sample{timing: timing{Elapsed: opening}})
	}
	if v, ok := w.store.(versioned); ok {
		if w.version, err = v.version(ctx); err != nil {
			return err
		}
	}
	if w.Vacuumed {
		if err := w.store.(vacuumedStore).vacuumPromptly(ctx); err != nil {
			return err
		}
	}
	if s, ok := w.store.(sweptStore); ok {
		stop := every(sweepInterval, func() error { return w.sweep(s) })
		defer func() { err = errors.Join(err, stop()) }()
	}
	if err := w.runCases(ctx, chosen); err != nil || !w.Crash {
		return err
	}
	return w.crash(ctx)
}

func (w *worker) report(name string, s sample) error {
	return w.out.Encode(result{Case: name, Sample: s, Version: w.version})
}

func (w *worker) request(n int, due time.Time) request {
	req := nthRequest(n, due)
	if w.Scopes > 1 {
		req.scope = "tenant-" + strconv.Itoa(n%w.Scopes)
	}
	return req
}

func (w *worker) newRequest(due time.Time) request { return w.request(int(w.sent.Add(1)-1), due) }

// writer returns an operation on new keys, whose records expire when due says.
func (w *worker) writer(op operation, due func() time.Time) func(n int) error {
	// A context that can end would cost the SQL and Redis clients a goroutine or a slower path.
	ctx := context.Background()
	return func(n int) error {
		req := w.newRequest(due())
		switch {
		case op == opPair:
			return writePair(ctx, w.store, req)
		case op == opDoTx, op == opMixed && n%10 == 0:
			return w.store.(*oncewardStore).doTx(ctx, req)
		}
		return w.store.(*oncewardStore).do(ctx, req)
	}
}

func (w *worker) sweep(s sweptStore) error {
	for {
		n, err := s.sweep(context.Background())
		w.swept.Add(int64(n))
		if err != nil || n < sweepBatch {
			return err
		}
	}
}

func (w *worker) runBaseline(ctx context.Context, chosen []benchCase) (err error) {
	b, err := w.contender.baseline(w.Dir)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, b.close()) }()
	for _, c := range chosen {
		load := traffic{callers: c.callers, done: until(time.Now().Add(c.length(w.contender, w.Duration)))}
		s, err := w.observe(ctx, c, nil, load, func(int) error { return b.write(w.newRequest(time.Time{})) })
		if err != nil {
			return err
		}
		if err := w.report(c.name, s); err != nil {
			return err
		}
	}
	return nil
}

// crash kills this process while its callers are writing.
func (w *worker) crash(ctx context.Context) error {
	self, err := os.FindProcess(os.Getpid())
	if err != nil {
		return err
	}
	write := w.writer(opPair, afterTheRun)
	_, err = measure(ctx, traffic{callers: manyCallers, done: func() bool { return false }}, func(n int) error {
		if n == 10*manyCallers {
			return self.Kill()
		}
		return write(n)
	})
	return err
}
