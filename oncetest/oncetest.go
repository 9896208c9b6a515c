// Package oncetest gives your tests a real store whose clock they move, and which
// they can crash before or after the work has its effect.
package oncetest

import (
	"context"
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
	armed   atomic.Int32 // a crashPoint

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
	h.Store()
	tb.Cleanup(func() {
		h.shutDown()
		if crashPoint(h.armed.Load()) != noCrash {
			tb.Error("oncetest: a crash was asked for, and no work reached it")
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
		h.file = newCrashDriver(f, &h.armed)
		return h.file
	})
	if err != nil {
		h.tb.Fatalf("oncetest: %v", err)
	}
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
// it ends leases and time limits, sweeps, and asks reconcilers. Request.Wait and a
// reconciler's deadline stay in real time.
func (h *Harness) Advance(d time.Duration) {
	h.tb.Helper()
	if d < 0 || d > maxElapsed-time.Duration(h.elapsed.Load()) {
		h.tb.Fatalf("oncetest: the clock only moves forward, by 100 years in all, and Advance was given %v", d)
	}
	store := h.Store()
	h.elapsed.Add(int64(d))
	store.Driver().(*crashDriver).Tick()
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
func (h *Harness) CrashBeforeWork() { h.armed.Store(int32(beforeWork)) }

// CrashAfterWork makes the store crash when the next work has ended, before its
// outcome is written. Ignore what its caller gets: a real one would be dead. Work
// that commits in a transaction has no such moment.
func (h *Harness) CrashAfterWork() { h.armed.Store(int32(afterWork)) }
