package oncetest

import (
	"fmt"
	"slices"
	"sync"
	"testing"
)

// EachCrash runs a test once for every point at which its work can crash. The test builds its fakes
// and a [Harness], gives the point to [Harness.CrashAt], runs the work, lets it recover, and checks
// the effects.
//
// The first call, which is given t itself, has no crash and finds the points: before and after the
// work, on each side of every note and mark, and before, inside and after each step and transaction.
// Each then has a subtest that is named for it. So every call must take the same steps, in any
// order, and none may call t.Parallel. T is usually *testing.T.
func EachCrash[T interface {
	testing.TB
	Run(name string, f func(T)) bool
}](t T, test func(t T, point CrashPoint)) {
	t.Helper()
	first := &route{}
	test(t, CrashPoint{route: first})
	stops := first.end()
	if len(stops) == 0 {
		t.Error("oncetest: no work ran after CrashAt; give it the point before the test runs its work")
	}
	if t.Failed() {
		return
	}
	for _, s := range stops {
		t.Run(s.name, func(t T) { test(t, CrashPoint{stop: s}) })
	}
}

// A CrashPoint is a moment in the course of some work, which [EachCrash] has found.
type CrashPoint struct {
	stop stop
	// route is set instead for the run that finds the points.
	route *route
}

// String describes the point, such as "in charge, after its effect".
func (p CrashPoint) String() string {
	if p.stop == (stop{}) {
		return "nowhere"
	}
	return p.stop.name
}

// A moment is one side of a write to the store.
type moment int

const (
	beforeWork moment = iota + 1
	afterWork
	afterOutcome
	beforeNote // or a mark, or the extension of a lease
	afterNote
	beforeWrite // of a step: its start, a note inside it, or its end
	afterWrite
	beforeTx
	inTx
	afterTx
)

// A place is where in the work's code a moment falls.
type place struct {
	moment moment
	step   string
	// write counts the writes of one run of the step, from 1.
	write int
}

// describe needs to know whether the write is the one that ends its step.
func (p place) describe(endsStep bool) string {
	step := p.step
	if step == "" {
		step = "the transaction"
	}
	switch m := p.moment; {
	case m == beforeWork:
		return "before the work"
	case m == afterWork:
		return "after the work"
	case m == afterOutcome:
		return "after the outcome"
	case m == beforeNote:
		return "before a note or mark"
	case m == afterNote:
		return "after a note or mark"
	case m == inTx:
		return "in " + step + ", before its commit"
	case m == afterTx, m == afterWrite && endsStep:
		return "after " + step
	case m == beforeWrite && endsStep:
		return "in " + step + ", after its effect"
	case m == beforeTx, m == beforeWrite && p.write == 1:
		return "before " + step
	case p.write == 1:
		return "in " + step + ", before its effect"
	case m == beforeWrite:
		return fmt.Sprintf("in %s, before note %d", step, p.write-1)
	}
	return fmt.Sprintf("in %s, after note %d", step, p.write-1)
}

// A stop is one visit to a place. A later attempt, or another operation, makes another.
type stop struct {
	place
	visit int
	name  string
}

// A route lists the stops that work has made.
type route struct {
	mu    sync.Mutex
	stops []stop
}

func (r *route) add(s stop) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.stops = append(r.stops, s)
}

// noteStepEnd renames the latest stops on each side of a write, which has turned out to be its step's last.
func (r *route) noteStepEnd(step string, write int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range []place{{beforeWrite, step, write}, {afterWrite, step, write}} {
		for i, s := range slices.Backward(r.stops) {
			if s.place == p {
				r.stops[i].name = p.describe(true)
				break
			}
		}
	}
}

// end returns the stops, each under a name of its own.
func (r *route) end() []stop {
	r.mu.Lock()
	defer r.mu.Unlock()
	stops, used := slices.Clone(r.stops), map[string]int{}
	for i, s := range stops {
		used[s.name]++
		if n := used[s.name]; n > 1 {
			stops[i].name = fmt.Sprintf("%s (%d)", s.name, n)
		}
	}
	return stops
}

// A plan has the crashes that a test has asked for.
type plan struct {
	mu sync.Mutex
	// next is from CrashBeforeWork or CrashAfterWork, and point from CrashAt. Each is zero once it is reached.
	next  place
	point CrashPoint
	// visits counts from CrashAt on.
	visits map[place]int
}

func (p *plan) setNext(m moment) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.next = place{moment: m}
}

func (p *plan) setPoint(point CrashPoint) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.point, p.visits = point, map[place]int{}
}

// pass notes that work has reached a place, and reports whether it is to crash there.
func (p *plan) pass(at place) (crash bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if at == p.next {
		p.next, crash = place{}, true
	}
	if p.point == (CrashPoint{}) {
		return crash
	}
	p.visits[at]++
	switch {
	case p.point.route != nil:
		p.point.route.add(stop{at, p.visits[at], at.describe(false)})
	case at == p.point.stop.place && p.visits[at] == p.point.stop.visit:
		p.point, crash = CrashPoint{}, true
	}
	return crash
}

func (p *plan) noteStepEnd(step string, write int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.point.route != nil {
		p.point.route.noteStepEnd(step, write)
	}
}

// unreached describes a crash that is still to come, or is empty.
func (p *plan) unreached() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next != (place{}) {
		return p.next.describe(false)
	}
	return p.point.stop.name
}
