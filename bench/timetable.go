package main

import (
	"sync"
	"time"
)

// A timetable keeps a store in the steady state, whatever its speed. It gives each new record the next of
// a series of expiry times, which are spaced at the rate at which the store will then be written.
// So records expire in the order in which they came, and as fast as others replace them.
type timetable struct {
	mu      sync.Mutex
	start   time.Time
	periods []period
	next    time.Duration // from start, the expiry time of the next record
	// due counts the records that fall due in each tick from start.
	due []int
}

// A period is the time that one case has, and the rate of writes that is expected in it.
type period struct {
	end  time.Duration // from the timetable's start
	rate float64
}

const tick = 5 * time.Millisecond

func newTimetable(start time.Time, periods []period) *timetable {
	return &timetable{start: start, periods: periods, due: make([]int, periods[len(periods)-1].end/tick+1)}
}

// expiries is how many records fall due in the periods.
func expiries(periods []period) int {
	var total float64
	var start time.Duration
	for _, p := range periods {
		total += p.rate * (p.end - start).Seconds()
		start = p.end
	}
	return int(total)
}

// take returns the expiry time of one new record.
func (t *timetable) take() time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, p := range t.periods {
		if t.next < p.end {
			at := t.next
			t.next += time.Duration(float64(time.Second) / p.rate)
			t.due[at/tick]++
			return t.start.Add(at)
		}
	}
	return afterTheRun()
}

// takeAt returns an expiry time outside the series, for one new record.
func (t *timetable) takeAt(at time.Duration) time.Time {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.due[at/tick]++
	return t.start.Add(at)
}

// setRate corrects a period's rate, for the expiry times that are not yet taken.
func (t *timetable) setRate(period int, rate float64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.periods[period].rate = max(rate, 1)
}

// fallenDue counts the records whose expiry time has passed.
func (t *timetable) fallenDue() (total int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	ticks := min(max(int(time.Since(t.start)/tick), 0), len(t.due))
	for _, n := range t.due[:ticks] {
		total += n
	}
	return total
}
