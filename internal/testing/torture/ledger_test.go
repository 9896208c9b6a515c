package torture

import (
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"strings"

	"github.com/onceward/onceward"
)

// An event is a line of the log that the child keeps apart from the store. Each is
// written at the moment that makes it safe to believe after a crash: an effect and
// a permit before the store hears of them, an acknowledgement after it has answered.
type event struct {
	Kind eventKind
	Key  string `json:",omitempty"`
	// Step is set for an event of one step, whose Run has the step's ID.
	Step  string         `json:",omitempty"`
	Run   run            `json:",omitzero"`
	State onceward.State `json:",omitempty"`
	Text  string         `json:",omitempty"`
}

// about names what an event is about: a key, or one of its steps.
func (e event) about() string { return path.Join(e.Key, e.Step) }

type eventKind string

const (
	// effect is the thing that must not happen twice.
	effect eventKind = "effect"
	// permit is somebody who knows saying that a run may be followed by another.
	permit eventKind = "permit"
	// outcome and noted are acknowledgements.
	outcome eventKind = "outcome"
	noted   eventKind = "noted"
	// begin and end enclose the phase that Text names. An end with State completed succeeded.
	begin eventKind = "begin"
	end   eventKind = "end"
	// wrong is an answer that the child could itself tell was wrong.
	wrong eventKind = "wrong"
)

const (
	phaseOpen    = "open"
	phaseSweep   = "sweep"
	phaseBackup  = "backup"
	phaseCompact = "compact"
	phaseClose   = "close"
	phaseRekey   = "rekey"
	// phaseStep lasts from a step's effect until its outcome is stored, and phaseResume while a resumer works.
	phaseStep   = "step"
	phaseResume = "resumer"
	// phaseRecover is the part of Open that deals with running records, if there are any.
	phaseRecover = "recovery"
	// phaseCheckpoint is not logged, but read from the file.
	phaseCheckpoint = "checkpoint"
)

// A run names one attempt.
type run struct {
	Operation string
	Attempt   int
}

func runOf(c *onceward.Claim) run { return run{c.OperationID(), c.Attempt()} }

func lastRun(r *onceward.Record) run { return run{r.OperationID, r.Attempt} }

// follows reports whether r is a later attempt of the same operation.
func (r run) follows(other run) bool {
	return r.Operation == other.Operation && r.Attempt > other.Attempt
}

// value is the only result that a run may have. Its length varies up to three pages.
func (r run) value(key string) string {
	head := fmt.Sprintf("%s %d %s;", r.Operation, r.Attempt, key)
	repeats := 1 + hash(head)%6
	if hash(head)%23 == 0 {
		repeats = hash(head) % 250
	}
	return head + strings.Repeat(head, int(repeats))
}

func (r run) body(key string) []byte { return []byte(`"` + r.value(key) + `"`) }

func (r run) failure() string { return fmt.Sprintf("%s %d declined", r.Operation, r.Attempt) }

// runIn returns the run that a value or a failure names.
func runIn(text string) (r run) {
	_, _ = fmt.Sscan(text, &r.Operation, &r.Attempt) // what does not parse matches no run
	return r
}

// A ledger judges a log of events. It knows nothing that the store told it, other
// than acknowledgements.
type ledger struct {
	mode mode
	keys map[string]*account
	// opened means that an Open has returned, so the file must exist.
	opened bool
	// wasFull means that ENOSPC was injected in some life.
	wasFull bool
	// keyring has the keys that the store may need. A rekey adds one at its start, and at its end
	// takes the others away. neverPlain means that all work has been done with keys.
	keyring    keyring
	neverPlain bool
	// soundBackup is the last one that passed its audit, and how many outcomes it had to hold.
	soundBackup struct {
		data   []byte
		finals int
	}
	// phases counts those that have begun and not ended.
	phases map[string]int
	// backedUp is what the backup must hold, or nil if none is acknowledged.
	// backingUp is the same for the one under way.
	backedUp, backingUp map[string]event
	// finals are the acknowledged outcomes, by what they are about.
	finals map[string]event

	acknowledged int
}

// An account is the history of one key, or of one of its steps.
type account struct {
	effects, permits map[run]bool
	// released and noted are the latest runs whose release and note were acknowledged.
	released, noted run
	steps           map[string]*account
}

// accountIn returns the account with a name, which it opens if there is none.
func accountIn(accounts map[string]*account, name string) *account {
	if accounts[name] == nil {
		accounts[name] = &account{effects: map[run]bool{}, permits: map[run]bool{}, steps: map[string]*account{}}
	}
	return accounts[name]
}

// standing returns the runs that had their effect, and that nobody has let be repeated.
func (a *account) standing() (runs []run) {
	for r := range a.effects {
		if !a.permits[r] {
			runs = append(runs, r)
		}
	}
	return runs
}

func newLedger(m mode) *ledger {
	return &ledger{mode: m, keys: map[string]*account{}, phases: map[string]int{}, finals: map[string]event{}}
}

// enter adds a line of the log, and returns an error if it breaks the promise.
func (l *ledger) enter(line []byte) error {
	var e event
	if err := json.Unmarshal(line, &e); err != nil {
		return fmt.Errorf("the child wrote %q: %w", line, err)
	}
	switch {
	case e.Kind == effect && e.Step == "":
		l.mode.count("effects judged", 1)
	case e.Kind == effect:
		l.mode.count("effects of steps judged", 1)
	case e.Kind == outcome && e.Step != "":
		l.mode.count("outcomes of the step "+e.Step+" judged", 1)
	}
	return l.judge(e)
}

func (l *ledger) judge(e event) error {
	switch e.Kind {
	case wrong:
		return fmt.Errorf("wrong answer for %q: %s", e.Key, e.Text)
	case begin:
		l.phases[e.Text]++
		if e.Text == phaseBackup {
			l.backedUp, l.backingUp = nil, maps.Clone(l.finals)
		}
		if e.Text == phaseRekey {
			l.keyring.Newest++
		}
		return nil
	case end:
		l.phases[e.Text]--
		if l.phases[e.Text] <= 0 {
			delete(l.phases, e.Text)
		}
		if e.State == onceward.StateCompleted && e.Text == phaseBackup {
			l.backedUp = l.backingUp
		}
		if e.State == onceward.StateCompleted && e.Text == phaseRekey {
			l.keyring.Oldest = l.keyring.Newest
		}
		l.opened = l.opened || e.State == onceward.StateCompleted && e.Text == phaseOpen
		return nil
	}

	a := accountIn(l.keys, e.Key)
	if e.Step != "" {
		a = accountIn(a.steps, e.Step)
	}
	switch e.Kind {
	case permit:
		a.permits[e.Run] = true
	case noted:
		a.noted = e.Run
	case effect:
		return l.judgeEffect(a, e)
	case outcome:
		l.acknowledged++
		return l.judgeOutcome(a, e)
	}
	return nil
}

// judgeEffect allows for an owner so late that its effect comes after its successor's.
func (l *ledger) judgeEffect(a *account, e event) error {
	if a.effects[e.Run] {
		return fmt.Errorf("duplicated effect: %s ran twice as %v", e.about(), e.Run)
	}
	for r := range a.effects {
		if e.Step != "" && r.Operation != e.Run.Operation {
			return fmt.Errorf("duplicated effect: %s ran as %v, and under another ID as %v", e.about(), r, e.Run)
		}
	}
	a.effects[e.Run] = true
	if runs := a.standing(); len(runs) > 1 {
		return fmt.Errorf("duplicated effect: %s ran as %v with no verdict in between", e.about(), runs)
	}
	if final, ok := l.finals[e.about()]; ok && final.Run != e.Run && !final.Run.follows(e.Run) {
		return fmt.Errorf("duplicated effect: %s ran as %v after %v was acknowledged as %v", e.about(), e.Run, final.Run, final.State)
	}
	return nil
}

func (l *ledger) judgeOutcome(a *account, e event) error {
	if e.State == onceward.StateRetryable {
		if !a.released.follows(e.Run) {
			a.released = e.Run
		}
		return nil
	}
	if final, ok := l.finals[e.about()]; ok && final != e {
		return fmt.Errorf("two outcomes: %s was %v by %v, and then %v by %v", e.about(), final.State, final.Run, e.State, e.Run)
	}
	l.finals[e.about()] = e
	for r := range a.effects {
		if r.follows(e.Run) {
			return fmt.Errorf("a replaced owner wrote: %s was %v by %v after %v began", e.about(), e.State, e.Run, r)
		}
	}
	return nil
}
