// Package groupcommit lets concurrent writers share flushes.
//
// There is no timer and no goroutine. A caller that finds nobody flushing
// becomes the leader and flushes at once, so a lone caller waits for nobody.
// Callers that arrive meanwhile queue up, and the first of them leads the next
// group, once the last group's callers have had a turn to come back. The invariants:
//
//   - One flush runs at a time, and items are flushed in the order of arrival.
//   - Submit returns nil only after the flush that held its item has returned.
//   - Submit returns an error only if its item is never flushed.
//   - The queue holds one item for each blocked caller, so whoever bounds the
//     callers bounds the queue.
package groupcommit

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// maxYields bounds how often a leader lets others run while its group keeps growing.
const maxYields = 4

// Queue groups items of type T. Set its fields before the first Submit.
type Queue[T any] struct {
	// Flush makes a group durable, and leaves each item's result in the item.
	// It must not panic, or keep the slice.
	Flush func(group []T)
	// MaxWeight bounds a group. An item that is heavier goes alone.
	MaxWeight int

	// spare holds waiters that nobody else refers to, each with an empty channel.
	spare sync.Pool

	mu      sync.Mutex
	waiting []*waiter[T]
	led     bool
	// group and crowded belong to the leader.
	group   []T
	crowded bool
}

type waiter[T any] struct {
	item   T
	weight int
	// bound is set, under Queue.mu, once it is too late to withdraw.
	bound bool
	// called gets nil when the waiter is to lead, or else the group in which it was flushed.
	called chan *flushed
}

// flushed is a group whose callers are waking up. Most come straight back with another
// write, so the lead passes only when the last of them is awake: that makes one group of
// what would be two, and waits for nothing but the scheduler. If the cores are busy, it
// passes sooner: with the first to wake after as long as another flush would have taken.
type flushed struct {
	asleep atomic.Int64
	until  time.Time
}

// wake reports whether the caller is the one to pass the lead.
func (g *flushed) wake() bool {
	left := g.asleep.Add(-1)
	return left == 0 || left > 0 && time.Until(g.until) < 0 && g.asleep.Swap(0) > 0
}

// Submit returns once item was flushed, or withdraws it if ctx ends first.
func (q *Queue[T]) Submit(ctx context.Context, item T, weight int) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w, _ := q.spare.Get().(*waiter[T])
	if w == nil {
		w = &waiter[T]{called: make(chan *flushed, 1)}
	}
	w.item, w.weight = item, weight
	defer func() {
		*w = waiter[T]{called: w.called}
		q.spare.Put(w)
	}()
	q.mu.Lock()
	q.waiting = append(q.waiting, w)
	leads := !q.led
	q.led = true
	q.mu.Unlock()

	var g *flushed
	if !leads && ctx.Done() == nil {
		g = <-w.called // cheaper than a select, and no settlement can be cancelled
	} else if !leads {
		select {
		case g = <-w.called:
		case <-ctx.Done():
			if q.withdraw(w) {
				return ctx.Err()
			}
			g = <-w.called
		}
	}
	if g == nil {
		g = q.flushGroup()
	}
	if g.wake() {
		q.passLead()
	}
	return nil
}

func (q *Queue[T]) withdraw(w *waiter[T]) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if w.bound {
		return false
	}
	i := slices.Index(q.waiting, w)
	q.waiting = slices.Delete(q.waiting, i, i+1)
	return true
}

// flushGroup is run by the leader, which is first in the queue.
func (q *Queue[T]) flushGroup() *flushed {
	q.mu.Lock()
	// The last group's callers are awake, but some are still on their way.
	for i, had := 0, 0; q.crowded && i < maxYields && len(q.waiting) > had; i++ {
		had = len(q.waiting)
		q.mu.Unlock()
		runtime.Gosched()
		q.mu.Lock()
	}
	n, weight := 1, q.waiting[0].weight
	for n < len(q.waiting) && weight+q.waiting[n].weight <= q.MaxWeight {
		weight += q.waiting[n].weight
		n++
	}
	members := q.waiting[:n]
	q.waiting = append(make([]*waiter[T], 0, len(q.waiting)), q.waiting[n:]...)
	for _, w := range members {
		w.bound = true
		q.group = append(q.group, w.item)
	}
	q.mu.Unlock()

	start := time.Now()
	q.Flush(q.group)
	clear(q.group)
	q.group, q.crowded = q.group[:0], n > 1

	now := time.Now()
	g := &flushed{until: now.Add(now.Sub(start))}
	g.asleep.Store(int64(n))
	for _, w := range members[1:] {
		w.called <- g
	}
	return g
}

func (q *Queue[T]) passLead() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.led = len(q.waiting) > 0; q.led {
		q.crowded, q.waiting[0].bound = true, true
		q.waiting[0].called <- nil
	}
}
