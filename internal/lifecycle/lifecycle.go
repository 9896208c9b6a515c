// Package lifecycle keeps a store's driver, and so the file's lock, open for as long as
// anything that the lock speaks for is running.
package lifecycle

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
)

// Tick is how often background work looks for something to do.
const Tick = time.Second

// Life is the life of one store. Call Init before anything else.
type Life struct {
	// Work ends at Close. Work and reconcilers run under it.
	Work       context.Context
	CancelWork context.CancelCauseFunc
	// Background ends when the last hold is let go. Background loops run under it.
	Background       context.Context
	cancelBackground context.CancelFunc
	loops            sync.WaitGroup

	mu      sync.Mutex
	stopped bool
	// holds counts claims, look-ups and waiters. Of those, userCode counts the ones
	// that run users' code, which may ignore Close for as long as it likes.
	holds, userCode int

	closed   chan struct{}
	closeErr error // written before closed is closed
}

// Init begins the life.
func (l *Life) Init() {
	l.Work, l.CancelWork = context.WithCancelCause(context.Background())
	l.Background, l.cancelBackground = context.WithCancel(context.Background())
	l.closed = make(chan struct{})
}

// Hold keeps the store open until Release. It fails once the store is stopping.
func (l *Life) Hold(userCode bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return false
	}
	l.holds++
	if userCode {
		l.userCode++
	}
	return true
}

// Release ends a Hold.
func (l *Life) Release(userCode bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.holds--
	if userCode {
		l.userCode--
	}
	if l.stopped && l.holds == 0 {
		l.cancelBackground()
	}
}

// Visit is Hold for a transaction that may also begin while the store is stopping. It
// does not put off the end then, but closing the file waits for it, and Close must not.
func (l *Life) Visit() (leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.userCode++
	if !l.stopped {
		l.holds++
		return func() { l.Release(true) }
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.userCode--
	}
}

// Stop refuses new holds, and reports whether users' code is still running.
func (l *Life) Stop() (busy bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopped = true
	if l.holds == 0 {
		l.cancelBackground()
	}
	return l.userCode > 0
}

// Stopping reports whether Stop has been called.
func (l *Life) Stopping() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stopped
}

// CloseAtEnd closes the driver once the store has stopped and nothing holds it.
func (l *Life) CloseAtEnd(d io.Closer) {
	<-l.Background.Done()
	l.loops.Wait()
	l.CancelWork(driver.ErrClosed)
	l.closeErr = d.Close()
	close(l.closed)
}

// Wait returns the result of closing the driver, or the error of ctx if that ends first.
func (l *Life) Wait(ctx context.Context) error {
	select {
	case <-l.closed:
		return l.closeErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Go runs task under Background, and keeps the driver open until it returns. If Background
// has ended, Go runs it at once.
func (l *Life) Go(task func(context.Context)) {
	l.mu.Lock()
	over := l.Background.Err() != nil
	if !over {
		l.loops.Go(func() { task(l.Background) })
	}
	l.mu.Unlock()
	if over {
		task(l.Background)
	}
}

// Schedule runs task after each tick, until the store closes.
func (l *Life) Schedule(task func()) {
	l.loops.Go(func() {
		ticker := time.NewTicker(Tick)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				task()
			case <-l.Background.Done():
				return
			}
		}
	})
}

// UntilClose returns a context that also ends at Close.
func (l *Life) UntilClose(ctx context.Context) (context.Context, context.CancelFunc) {
	return EndWith(ctx, l.Work)
}

// EndWith returns a context that also ends with other, and then has its cause.
func EndWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// Pause sleeps for d, unless ctx ends first.
func Pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}
