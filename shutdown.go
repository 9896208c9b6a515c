package onceward

import (
	"context"
	"sync"
	"time"
)

// tick is how often background work looks for something to do.
const tick = time.Second

// lifecycle keeps the backend, and so the file's lock, open for as long as
// anything that the lock speaks for is running.
type lifecycle struct {
	// work ends at Close. Work and reconcilers run under it.
	work       context.Context
	cancelWork context.CancelCauseFunc
	// chores ends when the last hold is let go. Background loops run under it.
	chores       context.Context
	cancelChores context.CancelFunc
	loops        sync.WaitGroup

	mu      sync.Mutex
	stopped bool
	// holds counts claims, look-ups and waiters. Of those, foreign counts the ones
	// that run users' code, which may ignore Close for as long as it likes.
	holds, foreign int

	closed   chan struct{}
	closeErr error // written before closed is closed
}

func (l *lifecycle) init() {
	l.work, l.cancelWork = context.WithCancelCause(context.Background())
	l.chores, l.cancelChores = context.WithCancel(context.Background())
	l.closed = make(chan struct{})
}

// hold keeps the store open until letGo. It fails once the store is stopping.
func (l *lifecycle) hold(foreign bool) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped {
		return false
	}
	if l.holds++; foreign {
		l.foreign++
	}
	return true
}

func (l *lifecycle) letGo(foreign bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.holds--; foreign {
		l.foreign--
	}
	if l.stopped && l.holds == 0 {
		l.cancelChores()
	}
}

// visit is hold for a transaction that may also begin while the store is stopping. It
// does not put off the end then, but closing the file waits for it, and Close must not.
func (l *lifecycle) visit() (leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.foreign++; !l.stopped {
		l.holds++
		return func() { l.letGo(true) }
	}
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		l.foreign--
	}
}

// stop refuses new holds, and reports whether users' code is still running.
func (l *lifecycle) stop() (busy bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.stopped = true; l.holds == 0 {
		l.cancelChores()
	}
	return l.foreign > 0
}

func (l *lifecycle) stopping() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.stopped
}

// every runs pass after each tick, until the store closes.
func (l *lifecycle) every(pass func(context.Context)) {
	l.loops.Go(func() {
		ticker := time.NewTicker(tick)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				pass(l.chores)
			case <-l.chores.Done():
				return
			}
		}
	})
}

// start begins the background work, and the wait for the end.
func (s *Store) start() {
	if !s.opts.ReadOnly && !s.opts.still {
		s.life.every(s.tend)
		s.life.every(s.sweepInBackground)
		if s.file != nil {
			s.life.every(s.watchFile)
		}
		if s.file != nil && s.file.journal != nil {
			s.life.every(s.file.keepRoster)
		}
		if len(s.opts.Reconcilers) > 0 {
			s.life.every(s.reconcileInBackground)
		}
	}
	go func() {
		<-s.life.chores.Done()
		s.life.loops.Wait()
		s.life.cancelWork(ErrClosed)
		s.life.closeErr = s.backend.Close()
		close(s.life.closed)
	}()
}

// Shutdown refuses new reservations, waits for running work, claims and
// reconcilers to end, and closes the file. Replays are served meanwhile.
//
// If ctx ends first, Shutdown returns its error. The file stays locked while
// anything still runs, and closes by itself afterwards. Call Close to cancel
// what is left.
func (s *Store) Shutdown(ctx context.Context) error {
	if err := s.file.outsideTx(ctx); err != nil {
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
