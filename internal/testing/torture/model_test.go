package torture

import (
	"slices"
	"time"

	"github.com/onceward/onceward"
)

// This file is the model: what one key does, written from the manual and sharing
// no code with the store. Time is counted in whole units.

const (
	unit = time.Minute
	// unknownUnits is Options.UnknownTTL.
	unknownUnits = 4
)

type verb string

const (
	reserve  verb = "reserve"
	transact verb = "transact"
	look     verb = "get"
	resolve  verb = "resolve"
	// tick ends the leases that have run out, and restart all of them.
	tick    verb = "tick"
	restart verb = "restart"

	complete verb = "complete"
	fail     verb = "fail"
	release  verb = "release"
	discard  verb = "discard"
	abandon  verb = "abandon"
	note     verb = "note"
	mark     verb = "mark"
	extend   verb = "extend"
	// An operation has one step, which a reservation may start.
	endStep verb = "end the step"

	resolveStep verb = "resolve the step"
)

// A stepping says what an attempt does about the step.
type stepping int

const (
	withoutSteps stepping = iota
	skipsStep
	startsStep
	startsRepeatableStep
)

// An operation is one call on one key.
type operation struct {
	Verb verb
	Key  string
	Now  int
	// ID is unique. It is what the call writes: an operation ID, a body or a note.
	ID string
	// Claim is the ID of the call that reserved the claim that this one uses.
	Claim string

	// Variant picks the request's fingerprint.
	Variant               int
	TTL, Reference, Lease int
	Marks                 bool
	Steps                 stepping
	// Verdict is also how endStep ends the step.
	Verdict onceward.State
}

// An answer is all that the caller sees.
type answer struct {
	Error   string
	Granted bool
	view
}

type view struct {
	State      onceward.State
	Run        run
	Body, Note string
	Gone       bool
	Step       stepView
}

type stepView struct {
	State   onceward.State
	Attempt int
	Body    string
}

func (s stepView) finished() bool {
	return s.State == onceward.StateCompleted || s.State == onceward.StateFailed
}

// An entry is the state of a key. The zero entry is an absent one.
type entry struct {
	view
	variant, ttl, reference int
	since, deadline         int
	// holder is the claim that may still write.
	holder            string
	unmarked, doubted bool
	// progressed means that there was a note or a mark, or that the step may have had its effect.
	progressed          bool
	inSteps, repeatable bool
}

func (e entry) unfinished() bool { return e.State == onceward.StateRetryable && e.progressed }

func (e entry) tookStep() bool {
	return e.progressed && e.Step.State != 0 || e.Step.State == onceward.StateRunning
}

func (e entry) stepUnclear() bool {
	return e.Step.State == onceward.StateUnknown || e.Step.State == onceward.StateRunning && !e.repeatable
}

// stepEnded gives the step an outcome, and frees a record that was unknown for that step alone.
func (e entry) stepEnded(state onceward.State, body string, now int) entry {
	e.progressed = e.progressed || state != onceward.StateRetryable
	e.Step.State = state
	switch {
	case state == onceward.StateUnknown && e.repeatable:
		e.Step.State = onceward.StateRetryable
	case state == onceward.StateCompleted:
		e.Step.Body = body
	}
	if e.State == onceward.StateUnknown && e.unmarked && !e.stepUnclear() {
		return e.become(onceward.StateRetryable, "", now)
	}
	return e
}

// attemptEnded cuts a running step short.
func (e entry) attemptEnded(state onceward.State, body string, now int) entry {
	if e.Step.State == onceward.StateRunning {
		e = e.stepEnded(onceward.StateUnknown, "", now)
	}
	return e.become(state, body, now)
}

func (e entry) final() bool {
	return e.State == onceward.StateCompleted || e.State == onceward.StateFailed
}

func (e entry) lapsed(now int) bool { return e.State == onceward.StateRunning && now >= e.deadline }

// aged applies retention.
func (e entry) aged(now int) entry {
	switch age := now - e.since; {
	case e.unfinished(), e.State == onceward.StateUnknown && e.tookStep():
	case e.State == onceward.StateRetryable && age >= e.ttl,
		e.State == onceward.StateUnknown && age >= max(e.ttl, e.reference, unknownUnits),
		e.final() && age >= max(e.ttl, e.reference):
		return entry{}
	case e.final() && age >= e.ttl:
		e.Body, e.Gone = "", true
	}
	return e
}

func (e entry) become(state onceward.State, body string, now int) entry {
	e.State, e.Body, e.since = state, body, now
	if e.final() {
		e.holder, e.Step.Body = "", ""
	}
	return e
}

func (e entry) interrupted(now int) entry {
	if e.unmarked && !e.stepUnclear() {
		return e.attemptEnded(onceward.StateRetryable, "", now)
	}
	e.doubted = true
	return e.attemptEnded(onceward.StateUnknown, "", now)
}

// noticed ends a lease that has run out.
func (e entry) noticed(now int) entry {
	if e.lapsed(now) {
		return e.interrupted(now)
	}
	return e
}

func (e entry) step(op operation) (entry, answer) {
	e = e.aged(op.Now)
	if op.Claim != "" {
		return e.stepByOwner(op)
	}
	e = e.noticed(op.Now)
	switch {
	case op.Verb == restart && e.State == onceward.StateRunning:
		return e.interrupted(op.Now), answer{}
	case op.Verb == tick || op.Verb == restart:
		return e, answer{}
	case op.Verb == reserve || op.Verb == transact:
		return e.stepByRequest(op)
	case e.State == 0:
		return e, answer{Error: "not found"}
	case op.Verb == look:
	case e.State == onceward.StateRunning:
		return e, answer{Error: "in progress"}
	case op.Verb == resolveStep:
		// After a mark the whole record is in doubt, and so is a step that it does not show as finished.
		doubted := e.inSteps && !e.unmarked && !e.Step.finished() && op.Verdict != onceward.StateRetryable
		if e.State != onceward.StateUnknown || e.Step.State != onceward.StateUnknown && !doubted {
			return e, answer{Error: "changed"}
		}
		e = e.stepEnded(op.Verdict, op.ID, op.Now)
	case e.State != onceward.StateUnknown && (!e.unfinished() || op.Verdict == onceward.StateRetryable):
		return e, answer{Error: "changed"}
	case op.Verdict == onceward.StateRetryable && e.Step.State == onceward.StateUnknown:
		return e, answer{Error: "invalid"}
	case op.Verdict == onceward.StateRetryable:
		e = e.become(op.Verdict, "", op.Now)
	default:
		e = e.become(op.Verdict, op.ID, op.Now)
	}
	return e, answer{view: e.view}
}

func (e entry) stepByRequest(op operation) (entry, answer) {
	if e.State == 0 {
		e = entry{view: view{Run: run{Operation: op.ID}}, variant: op.Variant, ttl: op.TTL, reference: op.Reference}
	}
	a := answer{view: e.view}
	switch {
	case e.variant != op.Variant:
		return e, answer{Error: "mismatch"}
	case e.State == onceward.StateRunning:
		a.Error = "in progress"
	case e.State == onceward.StateUnknown:
		a.Error = "unknown"
	case e.Gone:
		a.Error = "gone"
	case e.State == onceward.StateFailed:
		a.Error = "failed"
	case e.State == onceward.StateCompleted:
	case e.tookStep() && op.Steps == withoutSteps:
		return e, answer{Error: "unavailable"}
	case op.Verb == transact:
		e.Run.Attempt++
		return e.become(onceward.StateCompleted, op.ID, op.Now), answer{Granted: true, view: view{Body: op.ID}}
	default:
		e.Run.Attempt++
		e.holder, e.deadline, e.unmarked = op.ID, op.Now+op.Lease, op.Marks || op.Steps != withoutSteps
		e.inSteps = op.Steps != withoutSteps
		a = answer{Granted: true, view: view{Run: e.Run, Note: e.Note}}
		if op.Steps >= startsStep {
			if !e.Step.finished() {
				e.Step, e.repeatable = stepView{State: onceward.StateRunning, Attempt: e.Run.Attempt}, op.Steps == startsRepeatableStep
			}
			a.Step = stepView{State: e.Step.State, Body: e.Step.Body}
		}
		return e.become(onceward.StateRunning, "", op.Now), a
	}
	if op.Verb == transact { // which returns a value, and no record
		a.view = view{}
		if a.Error == "" {
			a.Body = e.Body
		}
	}
	return e, a
}

func (e entry) stepByOwner(op operation) (entry, answer) {
	ended := e.State != onceward.StateRunning || e.lapsed(op.Now)
	if e.holder != op.Claim || ended && (op.Verb == mark || op.Verb == extend) {
		return e, answer{Error: "claim lost"}
	}
	if e.stepUnclear() && slices.Contains([]verb{complete, fail, release, discard}, op.Verb) {
		return e.interrupted(op.Now), answer{Error: "unknown"}
	}
	switch op.Verb {
	case endStep:
		lateDoubt := ended && op.Verdict == onceward.StateUnknown
		if e.Step.finished() || lateDoubt && e.repeatable {
			return e, answer{Error: "claim lost"}
		}
		e = e.stepEnded(op.Verdict, op.ID, op.Now)
		if lateDoubt {
			e = e.interrupted(op.Now)
		}
	case complete:
		e = e.attemptEnded(onceward.StateCompleted, op.ID, op.Now)
	case fail:
		e = e.attemptEnded(onceward.StateFailed, op.ID, op.Now)
	case discard, release:
		if op.Verb == discard && !e.doubted && e.Run.Attempt == 1 && !e.tookStep() {
			return entry{}, answer{}
		}
		e.holder = ""
		e = e.attemptEnded(onceward.StateRetryable, "", op.Now)
	case abandon:
		e = e.interrupted(op.Now)
	case note:
		e.Note, e.progressed = op.ID, true
	case mark:
		e.unmarked, e.progressed = false, true
	case extend:
		e.deadline = op.Now + op.Lease
	}
	return e, answer{}
}
