// Package oncetest gives your tests a real store whose clock they move, and which
// they can crash before or after the work has its effect, or at each point of it in turn.
//
// Under testing/synctest, open and close a store inside the bubble.
package oncetest

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

// shutdownLimit is how long the end of a test waits for work that ignores its context.
const shutdownLimit = time.Minute

// maxElapsed keeps the clock far from overflowing, which would set it back.
const maxElapsed = 100 * 366 * 24 * time.Hour

// Harness runs a store in a temporary file. Its clock stands still, and no record
// changes in the background, except in [Harness.Advance]. It is safe for concurrent use.
type Harness struct {
	tb      testing.TB
	path    string
	opts    onceward.Options
	start   time.Time
	elapsed atomic.Int64
	plan    plan

	mu     sync.Mutex
	store  *onceward.Store
	file   *crashDriver
	opened []*onceward.Store // those that crashed too, whose work may still be running
}

// New opens a store that is closed when the test ends. It logs to the test's
// output, unless opts has a logger.
func New(tb testing.TB, opts onceward.Options) *Harness {
	tb.Helper()
	if opts.Logger == nil {
		opts.Logger = slog.New(slog.NewTextHandler(tb.Output(), nil))
	}
	h := &Harness{tb: tb, path: filepath.Join(tb.TempDir(), "once.db"), opts: opts, start: time.Now()}
	h.opts.Observer = stepTracer{&h.plan, opts.Observer}
	h.Store()
	tb.Cleanup(func() {
		h.shutDown()
		if where := h.plan.unreached(); where != "" {
			tb.Error("oncetest: a crash was asked for, and no work reached it:", where)
		}
	})
	return h
}

// Store returns the store. After a crash it first opens the file again, as a
// restart would, so build your service anew from the store that it then returns.
func (h *Harness) Store() *onceward.Store {
	h.tb.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.store != nil {
		if !h.file.crashed.Load() {
			return h.store
		}
		_ = h.file.Close()  // waits for the lock to be free
		_ = h.store.Close() // cancels the work of the process that died
	}
	store, _, err := rig.Open(h.path, h.opts, filestore.Options{Clock: h.now}, func(f *rig.File) driver.Driver {
		h.file = newCrashDriver(f, &h.plan)
		return h.file
	})
	if err != nil {
		h.tb.Fatalf("oncetest: %v", err)
	}
	h.file.opened.Store(true)
	h.store, h.opened = store, append(h.opened, store)
	return store
}

func (h *Harness) shutDown() {
	h.mu.Lock()
	opened := h.opened
	h.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), shutdownLimit)
	defer cancel()
	for _, store := range opened {
		_ = store.Close() // Shutdown returns the same error, once the work has ended
		if err := store.Shutdown(ctx); err != nil {
			h.tb.Errorf("oncetest: closing the store: %v", err)
		}
	}
}

func (h *Harness) now() (time.Duration, time.Time) {
	elapsed := time.Duration(h.elapsed.Load())
	return elapsed, h.start.Add(elapsed).Round(0)
}

// Advance moves the clock forward, and then does the background work that is due:
// it ends leases and time limits, sweeps, asks reconcilers, and runs resumers and waits
// for them. Request.Wait and a reconciler's deadline stay in real time.
func (h *Harness) Advance(d time.Duration) {
	h.tb.Helper()
	if d < 0 || d > maxElapsed-time.Duration(h.elapsed.Load()) {
		h.tb.Fatalf("oncetest: the clock only moves forward, by 100 years in all, and Advance was given %v", d)
	}
	store := h.Store()
	h.elapsed.Add(int64(d))
	store.Driver().(*crashDriver).Tick()
}

// Recover restarts the store if it has crashed, and advances the clock until no record is unknown
// and the resumers have finished what they can. If a day beyond the quiet period is not enough, that
// work would need an operator, and the test fails. Work with no resumer still needs its client's retry.
func (h *Harness) Recover() {
	h.tb.Helper()
	opts := h.Store().Options()
	limit := 24*time.Hour + min(max(opts.QuietPeriod, opts.WorkTimeout), maxElapsed/2)
	for waited := time.Duration(0); ; {
		waiting := h.waiting()
		if waiting == "" {
			return
		}
		if waited > limit {
			h.tb.Fatalf("oncetest: after %v, %s", waited, waiting)
		}
		pause := max(time.Second, waited/4)
		h.Advance(pause)
		waited += pause
	}
}

// waiting describes a record that waits for a verdict or a resumer, or is empty.
func (h *Harness) waiting() string {
	h.tb.Helper()
	for _, filter := range []onceward.Filter{{State: onceward.StateUnknown}, {Unfinished: true}} {
		for rec, err := range h.Store().List(context.Background(), filter) {
			if err != nil {
				h.tb.Fatalf("oncetest: %v", err)
			}
			if why := h.whyWaiting(rec); why != "" {
				return fmt.Sprintf("%q in the scope %q %s (its error is %q)", rec.Key, rec.Scope, why, rec.Error)
			}
		}
	}
	return ""
}

func (h *Harness) whyWaiting(rec *onceward.Record) string {
	for _, step := range rec.Steps {
		if step.State == onceward.StateUnknown {
			return fmt.Sprintf("has an unknown step, and no verdict from a reconciler for %q", rec.Kind+"/"+step.Name)
		}
	}
	switch {
	case rec.State == onceward.StateUnknown:
		return fmt.Sprintf("is unknown, and has no verdict from a reconciler for %q", rec.Kind)
	case len(rec.Input) > 0 && h.opts.Resumers[rec.Kind] != nil:
		return fmt.Sprintf("has had %d attempts, and its resumer has not finished it", rec.Attempt)
	}
	return ""
}

// Crash stops the store as a kill -9 would: nothing more is written, and whatever
// was running is left so. It may be called from inside work, or from a fake that
// the work calls. Your own code goes on, and gets errors from the dead store.
//
// It waits for a transaction, so do not call it inside one. There, return an error:
// that leaves what a crash would, which is nothing.
func (h *Harness) Crash() {
	h.mu.Lock()
	file := h.file
	h.mu.Unlock()
	_ = file.Close() // a process that is killed reports nothing
}

// CrashBeforeWork makes the store crash once the next reservation is durable. The
// work does not start, and its caller gets onceward.ErrUnavailable.
func (h *Harness) CrashBeforeWork() { h.plan.setNext(beforeWork) }

// CrashAfterWork makes the store crash when the next work has ended, before its
// outcome is written. Ignore what its caller gets: a real one would be dead. Work
// that commits in a transaction has no such moment.
func (h *Harness) CrashAfterWork() { h.plan.setNext(afterWork) }

// CrashAt makes the store crash when work, a resumer's included, reaches a point that [EachCrash] has
// given. Ignore what the work's caller then gets. Work that ran before this call does not count.
func (h *Harness) CrashAt(point CrashPoint) { h.plan.setPoint(point) }
