// Package commit lets concurrent writers share flushes.
//
// There is no timer and no goroutine. A caller that finds nobody flushing
// becomes the leader and flushes at once, so a lone caller waits for nobody.
// Callers that arrive meanwhile queue up, and the first of them leads the next
// group. The invariants:
//
//   - One flush runs at a time, and items are flushed in the order of arrival.
//   - Submit returns nil only after the flush that held its item has returned.
//   - Submit returns an error only if its item is never flushed.
//   - The queue holds one item for each blocked caller, so whoever bounds the
//     callers bounds the queue.
package commit

import (
	"context"
	"runtime"
	"slices"
	"sync"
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
	// lead gets true when the waiter is to lead, or false when it was flushed.
	lead chan bool
}

// Submit returns once item was flushed, or withdraws it if ctx ends first.
func (q *Queue[T]) Submit(ctx context.Context, item T, weight int) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w, _ := q.spare.Get().(*waiter[T])
	if w == nil {
		w = &waiter[T]{lead: make(chan bool, 1)}
	}
	w.item, w.weight = item, weight
	defer func() {
		*w = waiter[T]{lead: w.lead}
		q.spare.Put(w)
	}()
	q.mu.Lock()
	q.waiting = append(q.waiting, w)
	leads := !q.led
	q.led = true
	q.mu.Unlock()

	if !leads {
		select {
		case leads = <-w.lead:
		case <-ctx.Done():
			if q.withdraw(w) {
				return ctx.Err()
			}
			leads = <-w.lead
		}
	}
	if leads {
		q.flushGroup()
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
func (q *Queue[T]) flushGroup() {
	q.mu.Lock()
	// The last group's callers are runnable, and most come straight back with
	// another write. Letting them run first makes one group of what would be two.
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

	q.Flush(q.group)
	clear(q.group)
	q.group = q.group[:0]

	for _, w := range members[1:] {
		w.lead <- false
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	q.crowded = n+len(q.waiting) > 1
	if q.led = len(q.waiting) > 0; q.led {
		q.waiting[0].bound = true
		q.waiting[0].lead <- true
	}
}
