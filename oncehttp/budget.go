package oncehttp

import (
	"context"
	"sync"
	"time"
)

const (
	defaultMaxBufferedBytes = 256 << 20
	// smallShare is the most that a request may hold and still use the last
	// quarter of a budget, which is kept from large requests.
	smallShare = 256 << 10
	// maxMemoryWait is how long a request waits for memory before it is refused.
	maxMemoryWait = 30 * time.Second
)

// defaultBudget is shared by all guards that set no cap, so that a program's
// memory does not grow with the number of its guarded routes.
var defaultBudget = &budget{limit: defaultMaxBufferedBytes}

// A budget caps the memory that requests, responses and replays take together.
// The zero budget has no cap.
type budget struct {
	limit int64

	mu   sync.Mutex
	used int64
	// freed is closed when memory is given back. It is nil while nobody waits.
	freed chan struct{}
}

// newBudget returns the budget for a value of Options.MaxBufferedBytes.
func newBudget(limit int64) *budget {
	if limit == 0 {
		return defaultBudget
	}
	return &budget{limit: limit}
}

// A share is one request's part of a budget. It is safe for concurrent use.
type share struct {
	budget *budget
	held   int64 // guarded by budget.mu
}

// take claims n bytes if they fit now.
func (s *share) take(n int) bool {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	return s.takeLocked(int64(n))
}

// wait claims n bytes as soon as they fit. It gives up when ctx ends, or after
// maxMemoryWait. A claim of more than half the budget counts as half, so that
// it can succeed, though never beside another of its size.
func (s *share) wait(ctx context.Context, n int) bool {
	b, size := s.budget, int64(n)
	if b.limit > 0 {
		size = min(size, b.limit/2)
	}
	var timeout <-chan time.Time
	for {
		b.mu.Lock()
		if s.takeLocked(size) {
			b.mu.Unlock()
			return true
		}
		if b.freed == nil {
			b.freed = make(chan struct{})
		}
		freed := b.freed
		b.mu.Unlock()

		if timeout == nil {
			timeout = time.After(maxMemoryWait)
		}
		select {
		case <-freed:
		case <-timeout:
			return false
		case <-ctx.Done():
			return false
		}
	}
}

// add counts n bytes whether or not they fit. A negative n gives bytes back.
func (s *share) add(n int) {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	s.addLocked(max(int64(n), -s.held))
}

// release gives back all that s holds. The share can be used again.
func (s *share) release() {
	s.budget.mu.Lock()
	defer s.budget.mu.Unlock()
	s.addLocked(-s.held)
}

func (s *share) takeLocked(n int64) bool {
	b := s.budget
	ceiling := b.limit
	if s.held+n > smallShare {
		ceiling -= b.limit / 4
	}
	if b.limit > 0 && b.used+n > ceiling {
		return false
	}
	s.addLocked(n)
	return true
}

func (s *share) addLocked(n int64) {
	b := s.budget
	s.held += n
	b.used += n
	if n < 0 && b.freed != nil {
		close(b.freed)
		b.freed = nil
	}
}
