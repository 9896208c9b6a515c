package oncehttp

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

const (
	defaultMaxBufferedBytes = 256 << 20
	// smallShare is the most that a request may hold and still use the last
	// quarter of a budget, which is kept from large requests.
	smallShare = 256 << 10
)

// defaultBudget is shared by all guards that set no cap, so that a program's
// memory does not grow with the number of its guarded routes.
var defaultBudget = newBudget(defaultMaxBufferedBytes)

// A budget caps the memory that requests, responses and replays take together.
// The zero budget has no cap.
type budget struct {
	limit int64
	// parsing lets the parsing of large bodies take half of the limit.
	parsing *semaphore.Weighted

	mu   sync.Mutex
	used int64
}

func newBudget(limit int64) *budget {
	return &budget{limit: limit, parsing: semaphore.NewWeighted(limit / 2)}
}

// A share is one request's part of a budget. It is safe for concurrent use.
type share struct {
	budget *budget
	held   int64 // guarded by budget.mu
}

// take claims n bytes if they fit now.
func (s *share) take(n int) bool {
	b := s.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	ceiling := b.limit
	if s.held+int64(n) > smallShare {
		ceiling -= b.limit / 4
	}
	if b.limit > 0 && b.used+int64(n) > ceiling {
		return false
	}
	s.addLocked(int64(n))
	return true
}

// awaitParsing waits for its turn to parse a body in n bytes, and returns the function that
// ends the turn. Only ctx ends the wait: a parse never waits for a client, so the queue
// always moves, and the room for the waiting bodies bounds its length.
func (b *budget) awaitParsing(ctx context.Context, n int64) (done func(), err error) {
	n = min(n, b.limit/2) // a larger parse runs alone
	if err := b.parsing.Acquire(ctx, n); err != nil {
		return nil, err
	}
	memory := &share{budget: b}
	memory.add(int(n))
	return func() {
		memory.release()
		b.parsing.Release(n)
	}, nil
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

func (s *share) addLocked(n int64) {
	s.held += n
	s.budget.used += n
}
