package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime/metrics"
	"runtime/pprof"
	"time"
)

// A sample is what one case on one store yields.
type sample struct {
	timing
	Used counters // during the measured part
	// LiveBefore and LiveAfter count the records that have not expired.
	LiveBefore, LiveAfter int
	Heap                  int64 // the largest Go heap seen, garbage included
	Disk, Resident        int64 // at the end
	Tables                int64 // the part of Disk that is a vacuumedStore's tables and indexes
	Compacting            time.Duration
}

// counters only ever grow.
type counters struct {
	FellDue, Removed, Rewrites int
	CPU                        time.Duration // of the callers, the store and any server
	// DeviceBytes were written to the disk by anybody, and OwnBytes by the store's own processes.
	DeviceBytes, OwnBytes int64
}

func (c counters) since(before counters) counters {
	return counters{
		FellDue: c.FellDue - before.FellDue, Removed: c.Removed - before.Removed, Rewrites: c.Rewrites - before.Rewrites,
		CPU: c.CPU - before.CPU, DeviceBytes: c.DeviceBytes - before.DeviceBytes, OwnBytes: c.OwnBytes - before.OwnBytes,
	}
}

// each divides a total among the sample's operations.
func (s sample) each(total int64) float64 { return float64(total) / float64(s.Ops) }

func (w *worker) counters(ctx context.Context, t *timetable) (c counters, err error) {
	c = counters{FellDue: w.fallenDue(t), Removed: int(w.swept.Load()), DeviceBytes: deviceWritten(w.Dir)}
	c.CPU, c.OwnBytes = processCosts(os.Getpid())
	if s, ok := w.store.(expiringStore); ok {
		if c.Removed, err = s.removed(ctx); err != nil {
			return c, err
		}
	}
	if s, ok := w.store.(rewritingStore); ok {
		c.Rewrites, err = s.rewrites(ctx)
	}
	return c, err
}

// observe measures a case, and what it costs. The timetable is the one in use, or nil.
func (w *worker) observe(ctx context.Context, c benchCase, t *timetable, load traffic, op func(n int) error) (s sample, err error) {
	if w.Profiles != "" {
		file, createErr := os.Create(filepath.Join(w.Profiles, w.Store+"-"+c.name+".pprof"))
		if createErr != nil {
			return s, createErr
		}
		defer func() { err = errors.Join(err, file.Close()) }()
		if err := pprof.StartCPUProfile(file); err != nil {
			return s, err
		}
		defer pprof.StopCPUProfile()
	}
	before, err := w.counters(ctx, t)
	if err != nil {
		return s, err
	}
	s.LiveBefore = w.live(t)
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	stopWatching := every(20*time.Millisecond, func() error {
		metrics.Read(heap)
		s.Heap = max(s.Heap, int64(heap[0].Value.Uint64()))
		return nil
	})
	s.timing, err = measure(ctx, load, op)
	if err := errors.Join(err, stopWatching()); err != nil {
		return s, err
	}
	s.LiveAfter = w.live(t)
	after, err := w.counters(ctx, t)
	if err != nil {
		return s, err
	}
	s.Used = after.since(before)
	s.Resident = residentBytes(os.Getpid(), w.contender.server)
	if store, ok := w.store.(vacuumedStore); ok {
		if s.Tables, err = store.tableBytes(ctx); err != nil {
			return s, err
		}
	}
	s.Disk, err = diskBytes(w.Dir)
	return s, err
}
