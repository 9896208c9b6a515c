package main

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"
)

// warmUpShare is how much shorter a case's warm-up is than its measured part. A rehearsal is as short.
const warmUpShare = 8

// runCases brings the store to its size, and measures the cases in turn.
//
// A record's expiry time is fixed when it is written, so a case's rate has to be known beforehand. The first
// half of the records therefore outlast the run, and the cases are rehearsed on them. If the cases will write
// less than the other half, more lasting records make up the difference. The rest follow a timetable.
func (w *worker) runCases(ctx context.Context, chosen []benchCase) error {
	timetabled := slices.DeleteFunc(slices.Clone(chosen), func(c benchCase) bool { return c.operation == opReplay || c.event == massExpiry })
	if err := w.loadLasting(ctx, w.Records/2); err != nil {
		return err
	}
	periods, err := w.rehearse(ctx, timetabled)
	if err != nil {
		return err
	}
	if missing := w.Records - w.live(nil) - expiries(periods); missing > 0 {
		if err := w.load(ctx, missing, afterTheRun); err != nil {
			return err
		}
		if missing > w.Records/10 {
			if periods, err = w.rehearse(ctx, timetabled); err != nil {
				return err
			}
		}
	}
	if len(timetabled) > 0 {
		count := max(min(w.Records/2, expiries(periods)), w.Records-w.live(nil))
		t := newTimetable(w.startAfterLoading(count, 1.4), periods)
		if err := w.load(ctx, count, t.take); err != nil {
			return err
		}
		if err := w.runTimetable(ctx, t, timetabled); err != nil {
			return err
		}
	}
	for _, c := range chosen {
		switch {
		case c.operation == opReplay:
			err = w.runReplays(ctx, c)
		case c.event == massExpiry:
			err = w.runMassExpiry(ctx, c)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func isSteady(c benchCase) bool { return c.name == caseSteady }

func (w *worker) length(c benchCase) time.Duration { return c.length(w.contender, w.Duration) }
func (w *worker) warmUp(c benchCase) time.Duration { return w.length(c) / warmUpShare }
func (w *worker) slot(c benchCase) time.Duration   { return w.warmUp(c) + w.length(c) }

// live counts the records that have not expired. The timetable is the one in use, or nil.
func (w *worker) live(t *timetable) int { return int(w.sent.Load()) - w.fallenDue(t) }

func (w *worker) fallenDue(t *timetable) int {
	if t == nil {
		return w.expired
	}
	return w.expired + t.fallenDue()
}

func (w *worker) loadLasting(ctx context.Context, count int) error {
	w.lasting = count
	if err := w.load(ctx, count, afterTheRun); err != nil {
		return err
	}
	return w.store.settle(ctx)
}

// load adds records, and leaves neither garbage nor dirty pages for a case to pay for.
func (w *worker) load(ctx context.Context, count int, due func() time.Time) error {
	start := time.Now()
	percent := debug.SetGCPercent(400)
	err := w.store.load(context.WithoutCancel(ctx), func(yield func(request) bool) {
		for range count {
			if ctx.Err() != nil || !yield(w.newRequest(due())) {
				return
			}
		}
	})
	debug.SetGCPercent(percent)
	runtime.GC()
	err = errors.Join(err, ctx.Err(), flushFilesystem(w.Dir))
	if count > w.Records/10 { // a small load is mostly overhead
		w.loadRate = float64(count) / time.Since(start).Seconds()
	}
	return err
}

// rehearse runs each case briefly, with records that expire almost at once, to learn its rate.
func (w *worker) rehearse(ctx context.Context, chosen []benchCase) ([]period, error) {
	if err := recache(w.Dir); err != nil {
		return nil, err
	}
	var periods []period
	var end time.Duration
	for _, c := range chosen {
		end += w.slot(c)
		p := period{end: end, rate: w.Offered}
		switch {
		case !c.paced:
			length := max(w.warmUp(c), w.Duration/30)
			soon := func() time.Time { return time.Now().Add(length / 4) }
			t, err := measure(ctx, traffic{callers: c.callers, done: until(time.Now().Add(length))}, w.writer(c.operation, soon))
			if err != nil {
				return nil, err
			}
			p.rate = t.Rate
			w.expired += t.Ops
		case w.Offered == 0:
			p.rate = periods[slices.IndexFunc(chosen, isSteady)].rate / 2
		}
		periods = append(periods, p)
	}
	return periods, nil
}

// startAfterLoading is when a load that starts now should be over. It needs a margin, since loads slow down as a store grows.
func (w *worker) startAfterLoading(count int, margin float64) time.Time {
	loading := time.Duration(margin * float64(count) / w.loadRate * float64(time.Second))
	return time.Now().Add(loading + w.Duration/30)
}

// runMassExpiry adds records that fall due together, soon after the case's warm-up.
// If their load takes so long that it misses that moment, they are left to expire, and it tries once more.
func (w *worker) runMassExpiry(ctx context.Context, c benchCase) error {
	periods := []period{{end: w.slot(c), rate: w.Offered}}
	burst := w.Records / 2
	count := burst + min(w.Records/2, expiries(periods))
	for lastTry := false; ; lastTry = true {
		t := newTimetable(w.startAfterLoading(count, 1.5), periods)
		loaded := 0
		err := w.load(ctx, count, func() time.Time {
			loaded++
			if loaded <= burst {
				return t.takeAt(2 * w.warmUp(c))
			}
			return t.take()
		})
		if err != nil {
			return err
		}
		if time.Since(t.start) < w.warmUp(c) || lastTry {
			return w.runTimetable(ctx, t, []benchCase{c})
		}
		if err := sleepUntil(ctx, t.start.Add(w.slot(c))); err != nil {
			return err
		}
		w.expired += count
	}
}

func sleepUntil(ctx context.Context, end time.Time) error {
	select {
	case <-time.After(time.Until(end)):
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// runTimetable runs each case in its period.
func (w *worker) runTimetable(ctx context.Context, t *timetable, chosen []benchCase) error {
	if err := sleepUntil(ctx, t.start); err != nil {
		return err
	}
	for i, c := range chosen {
		s, err := w.runPeriod(ctx, t, chosen, i)
		if err != nil {
			return err
		}
		if w.Offered == 0 && isSteady(c) {
			w.Offered = s.Rate / 2
		}
		if err := w.report(c.name, s); err != nil {
			return err
		}
	}
	w.expired += t.fallenDue()
	return nil
}

// runPeriod warms up and measures the ith case of a timetable.
func (w *worker) runPeriod(ctx context.Context, t *timetable, chosen []benchCase, i int) (s sample, err error) {
	c := chosen[i]
	end := t.start.Add(t.periods[i].end)
	write := w.writer(c.operation, t.take)
	load := traffic{callers: c.callers, done: until(end.Add(-w.length(c)))}
	if c.paced {
		load.rate = w.Offered
	} else {
		stop := w.followRate(t, chosen, i)
		defer func() { err = errors.Join(err, stop()) }()
	}
	if _, err := measure(ctx, load, write); err != nil {
		return s, err
	}

	// A case that starts late still gets most of its time.
	timeIsUp := until(time.Now().Add(max(time.Until(end), w.length(c)*3/4)))
	load.done = timeIsUp
	if c.event == compaction {
		var compacted atomic.Bool
		outcome := make(chan error, 1)
		var compacting time.Duration
		go func() {
			start := time.Now()
			err := w.store.(*oncewardStore).Compact(ctx, nil)
			compacting = time.Since(start)
			compacted.Store(true)
			outcome <- err
		}()
		defer func() {
			err = errors.Join(err, <-outcome)
			s.Compacting = compacting
		}()
		load.done = func() bool { return compacted.Load() && timeIsUp() }
	}
	return w.observe(ctx, c, t, load, write)
}

// followRate keeps the ith period's rate at what the store is really doing, since a rehearsal is only an estimate.
func (w *worker) followRate(t *timetable, chosen []benchCase, i int) (stop func() error) {
	start, before := time.Now(), w.sent.Load()
	setsOffered := w.Offered == 0 && isSteady(chosen[i])
	return every(max(w.warmUp(chosen[i])/4, time.Millisecond), func() error {
		rate := float64(w.sent.Load()-before) / time.Since(start).Seconds()
		t.setRate(i, rate)
		for later, c := range chosen {
			if c.paced && setsOffered {
				t.setRate(later, rate/2)
			}
		}
		return nil
	})
}

// runReplays reads lasting records, each at most once. Some of them warm the store up, since a
// service that has been running has its files mapped and its caches filled.
func (w *worker) runReplays(ctx context.Context, c benchCase) error {
	if err := recache(w.Dir); err != nil {
		return err
	}
	// upTo makes at most so many calls, or one for each caller if that is more.
	upTo := func(calls int) traffic {
		var made atomic.Int64
		timeIsUp := until(time.Now().Add(w.length(c)))
		return traffic{callers: c.callers, done: func() bool { return int(made.Add(1)) > calls-c.callers || timeIsUp() }}
	}
	first, due := 0, afterTheRun()
	replay := func(n int) error {
		return readBack(context.Background(), w.store, w.request(scattered(first+n, w.lasting), due))
	}
	warmUp, err := measure(ctx, upTo(w.lasting/warmUpShare), replay)
	if err != nil {
		return err
	}
	first = warmUp.Ops
	s, err := w.observe(ctx, c, nil, upTo(w.lasting-first), replay)
	if err != nil {
		return err
	}
	return w.report(c.name, s)
}

// scattered maps the numbers below count onto themselves.
func scattered(n, count int) int { return int(uint64(n) * scatter % uint64(count)) }
