// Package groupcommit lets concurrent writers share flushes.
//
// There is no timer and no goroutine. A caller that finds nobody flushing
// becomes the leader and flushes at once, so a lone caller waits for nobody.
// Callers that arrive meanwhile queue up, and the first of them leads the next
// group, once the last group's callers have had time to submit again. The invariants:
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

	// freeWaiters holds waiters that nobody else refers to, each with an empty channel.
	freeWaiters sync.Pool

	mu        sync.Mutex
	waiting   []*waiter[T]
	hasLeader bool
	// group and contended belong to the leader. contended means that the last flush had, or
	// held up, other callers.
	group     []T
	contended bool
}

type waiter[T any] struct {
	item   T
	weight int
	// taken is set, under Queue.mu, once it is too late to withdraw.
	taken bool
	// signal gets nil when the waiter is to lead, or else the group in which it was flushed.
	signal chan *flushed
}

// flushed is a group whose callers are waking up. Most submit another write at once, so the
// last of them to wake appoints the next leader, whose group then includes those writes.
// If the cores are busy, that could take long. So once as much time has passed as the flush
// took, the next caller to wake appoints the leader instead.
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
	return q.submit(ctx, item, weight, func() {})
}

// SubmitThen is Submit that cannot be withdrawn. It calls queued once item has its place in the order.
func (q *Queue[T]) SubmitThen(item T, weight int, queued func()) {
	_ = q.submit(context.Background(), item, weight, queued) // fails only if its context ends
}

func (q *Queue[T]) submit(ctx context.Context, item T, weight int, queued func()) error {
	w, _ := q.freeWaiters.Get().(*waiter[T])
	if w == nil {
		w = &waiter[T]{signal: make(chan *flushed, 1)}
	}
	w.item, w.weight = item, weight
	defer func() {
		*w = waiter[T]{signal: w.signal}
		q.freeWaiters.Put(w)
	}()
	q.mu.Lock()
	q.waiting = append(q.waiting, w)
	leads := !q.hasLeader
	q.hasLeader = true
	q.mu.Unlock()
	queued()

	var g *flushed
	if !leads && ctx.Done() == nil {
		g = <-w.signal // cheaper than a select, for a context that never ends
	} else if !leads {
		select {
		case g = <-w.signal:
		case <-ctx.Done():
			if q.withdraw(w) {
				return ctx.Err()
			}
			g = <-w.signal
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
	if w.taken {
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
	for i, had := 0, 0; q.contended && i < maxYields && len(q.waiting) > had; i++ {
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
		w.taken = true
		q.group = append(q.group, w.item)
	}
	q.mu.Unlock()

	start := time.Now()
	q.Flush(q.group)
	clear(q.group)
	q.group, q.contended = q.group[:0], n > 1

	now := time.Now()
	g := &flushed{until: now.Add(now.Sub(start))}
	g.asleep.Store(int64(n))
	for _, w := range members[1:] {
		w.signal <- g
	}
	return g
}

func (q *Queue[T]) passLead() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.hasLeader = len(q.waiting) > 0
	if q.hasLeader {
		q.contended, q.waiting[0].taken = true, true
		q.waiting[0].signal <- nil
	}
}
