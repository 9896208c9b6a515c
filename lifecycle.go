package onceward

import (
	"context"
	"sync"
	"time"

	"github.com/onceward/onceward/driver"
)

// tick is how often background work looks for something to do.
const tick = time.Second

// lifecycle keeps the driver, and so the file's lock, open for as long as
// anything that the lock speaks for is running.
type lifecycle struct {
	// work ends at Close. Work and reconcilers run under it.
	work       context.Context
	cancelWork context.CancelCauseFunc
	// background ends when the last hold is let go. Background loops run under it.
	background       context.Context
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

func (l *lifecycle) init() {
	l.work, l.cancelWork = context.WithCancelCause(context.Background())
	l.background, l.cancelBackground = context.WithCancel(context.Background())
	l.closed = make(chan struct{})
}

// hold keeps the store open until release. It fails once the store is stopping.
func (l *lifecycle) hold(userCode bool) bool {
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

func (l *lifecycle) release(userCode bool) {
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

// visit is hold for a transaction that may also begin while the store is stopping. It
// does not put off the end then, but closing the file waits for it, and Close must not.
func (l *lifecycle) visit() (leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.userCode++
	if !l.stopped {
		l.holds++
		return func() { l.release(true) }
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.userCode--
	}
}

// stop refuses new holds, and reports whether users' code is still running.
func (l *lifecycle) stop() (busy bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.stopped = true
	if l.holds == 0 {
		l.cancelBackground()
	}
	return l.userCode > 0
}

func (l *lifecycle) stopping() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stopped
}

// closeAtEnd closes the driver once the store has stopped and nothing holds it.
func (l *lifecycle) closeAtEnd(d driver.Driver) {
	<-l.background.Done()
	l.loops.Wait()
	l.cancelWork(ErrClosed)
	l.closeErr = d.Close()
	close(l.closed)
}

// startTasks begins the background work.
func (s *Store) startTasks() {
	if s.isShared() {
		s.life.loops.Go(func() { s.watchReplicas(s.life.background) })
	}
	if s.opts.ReadOnly || s.maintainer.Wrecked() {
		return
	}
	s.logGap()
	tasks := []func(context.Context){s.expireClaims}
	if housekeeper, ok := s.driver.(driver.Housekeeper); ok {
		tasks = append(tasks, housekeeper.Tasks()...)
	}
	if s.isShared() {
		tasks = append(tasks, s.recoverOrphans, s.recoverForgotten)
	}
	tasks = append(tasks, s.sweepInBackground)
	if len(s.opts.Reconcilers) > 0 {
		tasks = append(tasks, s.reconcileInBackground)
	}
	if s.isShared() && s.opts.Reconcilers[""] != nil {
		s.opts.Logger.Warn("onceward: the reconciler for records without a kind is not asked in the background, " +
			"because in a shared database they may be another service's; give the requests a Kind, and register it under that")
	}
	scheduler := ability[driver.Scheduler](s.driver, &s.life)
	for _, task := range tasks {
		scheduler.Schedule(func() { task(s.life.background) })
	}
}

// Schedule runs task after each tick, until the store closes.
func (l *lifecycle) Schedule(task func()) {
	l.loops.Go(func() {
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				task()
			case <-l.background.Done():
				return
			}
		}
	})
}

// withLock runs fn while no other replica works on id, and reports whether it did. It
// does not if another is at it now, or if anyone has begun at or after unless.
func (s *Store) withLock(ctx context.Context, id driver.ID, unless driver.Time, fn func(context.Context)) (bool, error) {
	lock, err := s.shared.TryLock(ctx, id, unless)
	if lock == nil {
		return false, err
	}
	defer lock.Unlock()
	ctx, cancel := endWith(ctx, lock.Held)
	defer cancel()
	fn(ctx)
	return true, nil
}

// endWith returns a context that also ends with other, and then has its cause.
func endWith(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}

// untilClose returns a context that also ends at Close.
func (s *Store) untilClose(ctx context.Context) (context.Context, context.CancelFunc) {
	return endWith(ctx, s.life.work)
}

// pause sleeps for d, unless ctx ends first.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Hold keeps the store open and locked until release is called, as running work does: Shutdown
// waits for it, and Close does not. It fails with [ErrClosed] once the store is stopping.
func (s *Store) Hold() (release func(), err error) {
	if !s.life.hold(true) {
		return nil, ErrClosed
	}
	return sync.OnceFunc(func() { s.life.release(true) }), nil
}

// Context ends when [Store.Close] is called, or when a shutdown is over. Work under [Store.Hold] should end with it.
func (s *Store) Context() context.Context { return s.life.work }

// Go runs task in the background for the rest of the store's life. Its context ends when nothing
// holds the store any more, and the lock is kept until it returns. If that time has come already,
// Go runs it at once, so that it can clean up.
func (s *Store) Go(task func(context.Context)) {
	l := &s.life
	l.mu.Lock()
	over := l.background.Err() != nil
	if !over {
		l.loops.Go(func() { task(l.background) })
	}
	l.mu.Unlock()
	if over {
		task(l.background)
	}
}

// Shutdown refuses new reservations, waits for running work, claims and
// reconcilers to end, and closes the file. Replays are served meanwhile.
//
// If ctx ends first, Shutdown returns its error. The file stays locked while
// anything still runs, and closes by itself afterwards. Call Close to cancel
// what is left.
func (s *Store) Shutdown(ctx context.Context) error {
	if err := s.outsideTx(ctx); err != nil {
		return err
	}
	s.life.stop()
	select {
	case <-s.life.closed:
		return s.life.closeErr
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close cancels the contexts of running work and reconcilers, and does not wait
// for them. If there are none, the file is closed when it returns. Otherwise the
// file stays locked, and the work can still record its outcome, until the last
// of them returns: a second process must not take it for dead.
//
// Claims taken by hand do not keep the file open, and become unknown.
func (s *Store) Close() error {
	busy := s.life.stop()
	s.life.cancelWork(ErrClosed)
	for _, c := range s.owners.list() {
		if c.leased {
			s.dismiss(c)
		}
	}
	if busy {
		return nil
	}
	<-s.life.closed
	return s.life.closeErr
}
