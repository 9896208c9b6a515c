package onceward

// This file is the whole state machine. Its functions are pure: they take the time as an
// argument, do no I/O, and return a new record. Each transition carries its own guard, and
// returns the record unchanged, with an error, from a state that does not allow it.
//
//	absent, retryable -- begin ------> running
//	running ------------ settle -----> completed, failed, retryable, unknown or absent
//	running ------------ interrupt --> unknown, or retryable before a declared point of no return
//	unknown, retryable - settle -----> as above, by an owner that is merely late
//	unknown ------------ resolve ----> completed, failed or retryable
//	final by a verdict - amend ------> the same state, with another response
//	all but final ------ doubt ------> unknown
//	all but running ---- purge, at --> absent
//
// Nothing here leaves unknown because time has passed, unless its request set an UnknownTTL.
//
// A step of an operation has the same states, inside its record:
//
//	absent, retryable -- startStep ---> running
//	running ------------ endStep -----> completed, failed, retryable or unknown
//	unknown, retryable - endStep -----> as above, by an owner that is merely late
//	running ------------ interrupt ---> unknown, or retryable if it is safe to repeat
//	unknown ------------ resolveStep -> completed, failed or retryable
//
// An attempt that ends with a step unknown leaves its record unknown, whatever the work says.

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/internal/uuid"
)

// State is where a record stands.
type State uint8

// The five states. The zero State is none of them.
const (
	// StateRunning means that an owner is working.
	StateRunning = State(driver.Running)
	// StateCompleted means that the work succeeded.
	StateCompleted = State(driver.Completed)
	// StateFailed means that the work failed for good.
	StateFailed = State(driver.Failed)
	// StateRetryable means that the work failed and is known to be safe to run again.
	StateRetryable = State(driver.Retryable)
	// StateUnknown means that the effect may have happened.
	StateUnknown = State(driver.Unknown)
)

var stateNames = [...]string{
	StateRunning: "running", StateCompleted: "completed", StateFailed: "failed",
	StateRetryable: "retryable", StateUnknown: "unknown",
}

func (s State) valid() bool { return s >= StateRunning && s <= StateUnknown }

// String returns the state's name, such as "running".
func (s State) String() string {
	if !s.valid() {
		return fmt.Sprintf("State(%d)", uint8(s))
	}
	return stateNames[s]
}

// MarshalText returns the state's name. The zero State has the empty one.
func (s State) MarshalText() ([]byte, error) {
	if s > StateUnknown {
		return nil, invalid("%v is not a state", s)
	}
	return []byte(stateNames[s]), nil
}

// UnmarshalText reads a state's name, in any letter case.
func (s *State) UnmarshalText(text []byte) error {
	i := slices.Index(stateNames[:], strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return invalid("%q is not a state; give one of %s", text, strings.Join(stateNames[1:], ", "))
	}
	*s = State(i)
	return nil
}

// Record is a copy of what the store knows about one key.
type Record struct {
	Scope, Key string
	// Kind names the work, as the request gave it.
	Kind string
	// Label says what the request was, until the record is final.
	Label string
	State State
	// Revision changes with every write, and is never used again in this store.
	Revision    uint64
	Fingerprint Fingerprint
	// IgnoreMismatch is the last request's, until the record is final.
	IgnoreMismatch bool

	// Response is what a retry gets. An unknown record has one if its owner gave one.
	Response Response
	// ResponseGone means that Response holds only its status and Location header.
	ResponseGone bool

	// Attempt counts the times that the work was started, from 1.
	Attempt int
	// OperationID is the same for every attempt. Look the effect up by it.
	OperationID string
	// OperationIDLost means that the work may have run under another operation ID, which a restore
	// has lost. Look the effect up by the key or the notes: see [Verdict.WithoutID].
	OperationIDLost bool
	Notes           map[string]string
	// Input is the request's, until the record is final.
	Input []byte
	// TTL is the retention that the first request fixed.
	TTL time.Duration

	// Error and ErrorAt say why and when the work last failed or became unknown.
	Error   string
	ErrorAt time.Time
	// ResolvedBy, Reason and ResolvedAt describe the last verdict, if there was one.
	ResolvedBy, Reason string
	ResolvedAt         time.Time

	// Reconciler is the last attempt's Request.Reconciler, until the record is final. After
	// Request.Replaces it has more text, which tells the operation from the one that it replaced.
	Reconciler string

	// InSteps means that the last attempt declared Request.InSteps, and Steps lists them as they began.
	InSteps bool
	Steps   []StepRecord
	// Step is set only for a reconciler that is asked about a step, and is that step.
	Step *StepRecord
	// Unfinished means that the record is retryable and never expires, because its
	// work has made progress or has an Input.
	Unfinished bool
	// History has the attempts that have ended and the verdicts, the oldest first. It keeps
	// the first and the latest 15. It is empty if the first attempt gave the final outcome.
	History []HistoryEntry

	// CreatedAt is when the key was first reserved, and UpdatedAt when the record
	// entered its state.
	CreatedAt, UpdatedAt time.Time
	// Deadline is when a running record's time limit or lease ends, and Overdue
	// whether that has passed.
	Deadline time.Time
	Overdue  bool
	// ExpiresAt is when the key is forgotten. It is zero for a record that is
	// running or kept for ever.
	ExpiresAt time.Time
}

// StepRecord is what the store knows about one step of an operation.
type StepRecord struct {
	// ID is what the step's function is given on every attempt. Look its effect up by it.
	Name, ID string
	State    State
	// Attempt is the operation's attempt in which the step last began.
	Attempt int
	// Value is that of a completed step, as JSON, until the operation is final.
	Value []byte
	// Error says why the step failed or became unknown.
	Error              string
	StartedAt, EndedAt time.Time
	// ResolvedBy and Reason describe the step's verdict, if it had one.
	ResolvedBy, Reason string
	// Reconciler is the step's [ReconciledBy], until the operation is final. After
	// Request.Replaces it has more text, as the record's has.
	Reconciler string
}

// HistoryEntry is the end of an attempt, or a verdict.
type HistoryEntry struct {
	// StartedAt is when the attempt began. It is zero for a verdict, and for an owner that came late.
	StartedAt, At time.Time
	Attempt       int
	// Step names the step that a verdict was for. State is what that step, or else the record, became.
	Step  string
	State State
	// Cause is the start of the attempt's error or of the verdict's reason.
	Cause string
	// By says who gave a verdict, and is empty for an attempt.
	By string
}

// ChildID returns the same ID as [Claim.ChildID], for a reconciler to look up.
func (r *Record) ChildID(name string) string { return uuid.Child(r.OperationID, name) }

// record is a Record as it is stored, in store time. The zero record, apart from
// its id and revision, is an absent one. Its maps and slices are never modified.
type record struct {
	id       driver.ID
	revision uint64
	state    State
	since    driver.Time // when it entered the state
	created  driver.Time

	kind        string
	fingerprint Fingerprint
	destination int64 // a digest, or zero if no request has named one
	operationID string
	attempt     int
	notes       map[string]string
	label       string
	input       []byte
	// trace is what a Tracer made of the first attempt.
	trace string

	// steps has those that are not in the archive. stepChanges counts their starts, ends and verdicts.
	steps       []step
	stepChanges int
	archive     archive
	// These have what the archive holds, if it has been read. They are not stored.
	archived      []step
	archivedInput []byte
	// replaced means that the attempt which this change begins takes another record's place, and
	// newInput that it brings the input. They are not stored.
	replaced, newInput bool
	// leftArchive means that this change ends the need for an archive. It is not stored.
	leftArchive bool
	history     []historyEntry

	response Response
	// responseDropped means that response is only a reference.
	responseDropped bool

	// shape describes the JSON that [Do] can decode, until the work itself has ended for good.
	shape string

	ttl, referenceTTL, unknownTTL time.Duration
	// downtime has passed since the record entered its state. It is not stored.
	downtime driver.Downtime

	// fence is the revision with which the attempt that may still settle the record
	// began. Zero stands for the record's own revision: either this write begins
	// the attempt, or no claim has that number and nobody may settle it.
	fence    uint64
	deadline driver.Time
	// timeLimit is how long the last attempt was given. It is zero if that is not known.
	timeLimit time.Duration
	// leased means that the deadline ends the attempt. Otherwise it only makes it overdue.
	leased bool
	// ownerLock names the lock by which the attempt with this fence lives, if it has one.
	ownerLock string
	// reconciler is the last attempt's Request.Reconciler.
	reconciler string
	// replaces is the first attempt's Request.Replaces, until the record is final.
	replaces uint64
	// ignoresMismatch is the last request's IgnoreMismatch, until the record is final. A resumer inherits it.
	ignoresMismatch bool
	// beforeNoReturn means that the attempt declared a point of no return and has not reached it.
	beforeNoReturn bool
	// inSteps means that the attempt has every effect inside a step.
	inSteps bool
	// progressed means that the work may have had some of its effects.
	progressed bool
	// idLost means that operationID is not the one under which the work may have run.
	idLost bool
	// provisional means that the record was set aside, and its original may still be there. Only
	// one of the two may be resumed.
	provisional bool
	// everUnknown means that the record was unknown at some time.
	everUnknown bool
	// recovered means that Open put the record in its state, having found it running.
	recovered bool
	// lost means that the record stands in for a damaged one, of which only the key is known.
	lost bool
	// startUnder is the replica's lease, until the write that begins the attempt.
	// ownerless means that this lease had lapsed when the record was read.
	startUnder int64
	ownerless  bool
	// guessed means that the key was taken to be new without a read. It is not stored.
	guessed bool

	failure            string
	failedAt           driver.Time
	resolvedBy, reason string
	resolvedAt         driver.Time

	// laterFlags and laterFields are what a later release has added. They are kept as they are.
	laterFlags  int64
	laterFields string
}

// step is a StepRecord as it is stored. Its times, like those of a historyEntry, count from
// when its record was created, so they mean the same in any row and any store.
type step struct {
	name    string
	state   State
	attempt int
	// repeatable and shape matter until the step is finished. See record.shape.
	repeatable bool
	shape      string
	// value is empty if it is not kept.
	value              []byte
	failure            string
	started, ended     time.Duration
	resolvedBy, reason string
	reconciler         string
}

func (s step) finished() bool { return s.state == StateCompleted || s.state == StateFailed }

func (s step) unknown() bool { return s.state == StateUnknown }

// unclear reports whether the step would be unknown if its attempt ended now.
func (s step) unclear() bool { return s.unknown() || s.state == StateRunning && !s.repeatable }

// archive describes the finished steps, and the input, that have moved to rows of their own.
type archive struct {
	// last is the key of the newest row, which names the one before it.
	last                    string
	rows, steps, valueBytes int
	hasInput                bool
}

type historyEntry struct {
	// started is negative if the entry is not the end of a running attempt.
	started, at time.Duration
	attempt     int
	state       State
	step        string
	cause, by   string
}

const (
	maxSteps = 1000
	// maxOpenSteps bounds the steps that have begun and are not finished. They stay in the record.
	maxOpenSteps = 100

	maxHistory           = 16
	maxHistoryCauseBytes = 256

	// unfinishedDue is the due time of unfinished records. It never comes, and
	// sets them apart from those that are merely kept for ever.
	unfinishedDue = driver.Never - driver.Time(365*day)
)

func (r *record) absent() bool { return r.state == 0 }

func (r *record) final() bool { return r.state == StateCompleted || r.state == StateFailed }

func (r *record) hasInput() bool { return len(r.input) > 0 || r.archive.hasInput }

// tookSteps reports whether some step may have had its effect.
func (r *record) tookSteps() bool {
	return r.progressed && r.stepChanges > 0 || slices.ContainsFunc(r.steps, func(s step) bool { return s.state == StateRunning })
}

// unfinished reports whether the record waits to be resumed. To forget it would
// repeat what was done, or lose what was asked.
func (r *record) unfinished() bool {
	return r.state == StateRetryable && (r.progressed || r.hasInput())
}

// step returns the step with a name, if the record itself has it.
func (r *record) step(name string) (step, bool) {
	i := slices.IndexFunc(r.steps, func(s step) bool { return s.name == name })
	if i < 0 {
		return step{name: name}, false
	}
	return r.steps[i], true
}

// after returns when the record will have been in its state for d, counting only the time
// that is sure to have passed.
func (r *record) after(d time.Duration) driver.Time {
	return r.since.Add(r.downtime.Uncounted).Add(d)
}

// expires returns when the record is forgotten.
func (r *record) expires() driver.Time {
	switch {
	case r.state == StateRunning, r.unfinished(), r.state == StateUnknown && (r.tookSteps() || r.hasInput()):
		return driver.Never
	case r.state == StateRetryable:
		return r.after(r.ttl)
	case r.state == StateUnknown:
		return r.after(max(r.ttl, r.referenceTTL, r.unknownTTL))
	}
	return r.after(max(r.ttl, r.referenceTTL))
}

// due returns when time next changes the record.
func (r *record) due() driver.Time {
	switch {
	case r.state == StateRunning:
		return r.deadline
	case r.unfinished():
		return unfinishedDue
	case r.final() && r.canLoseResponse():
		return r.after(r.ttl)
	}
	return r.expires()
}

// endsWhenDue reports whether the record can be dropped unread when it is due. The end of an
// unknown one must be logged, and downtime that comes to count makes one due sooner.
func (r *record) endsWhenDue() bool {
	return r.state != StateRunning && r.state != StateUnknown && r.due() == r.expires() && r.downtime.Uncounted == 0
}

// canLoseResponse is false for a failure that is only a message, which is
// answered in full for as long as the record lasts.
func (r *record) canLoseResponse() bool {
	return !r.responseDropped && (r.state == StateCompleted || !r.response.empty())
}

func (r record) withoutResponse() record {
	if r.canLoseResponse() {
		r.response, r.responseDropped = r.response.reference(), true
	}
	return r
}

// isDue reports whether retention has changed the record by now.
func (r *record) isDue(now driver.Time) bool {
	return !r.absent() && r.state != StateRunning && now >= r.due()
}

// at returns the record as retention leaves it by now, swept or not.
func (r record) at(now driver.Time) record {
	switch {
	case !r.isDue(now):
		return r
	case now < r.expires():
		return r.withoutResponse()
	}
	return r.removed()
}

func (r *record) removed() record {
	return record{id: r.id, revision: r.revision, leftArchive: r.archive.rows > 0}
}

// An outcome is how an attempt ended.
type outcome struct {
	// state is zero for an attempt that is discarded.
	state    State
	response Response
	// referenceOnly keeps the response out of the record.
	referenceOnly bool
	cause         string
	// replaced and newInput are those of the attempt's beginning, and matter if it is discarded.
	replaced, newInput bool
}

// What a transition answers where the caller has no use for another error.
var (
	errCompleted  = errors.New("the work is completed")
	errWrongState = errors.New("the record's state does not allow this")
	// errForgotten means that the request may have run in a period that the store has lost.
	errForgotten = errors.New("the request is older than a restore")
)

// begin starts an attempt, or returns what the request gets in place of one. That is
// errCompleted for a replay. The request has its defaults filled in.
func (r record) begin(req *Request, leased bool, now driver.Time) (record, error) {
	if req.OwnerLock != "" && !leased {
		return r, invalid("OwnerLock is for Reserve; work under Do or Run lives in this process")
	}
	if req.resumes != 0 && (r.revision != req.resumes || !r.unfinished()) {
		return r, errWrongState
	}
	if r.replacedBy(req) {
		r = r.givenUp()
	}
	if err := r.mismatch(req); err != nil {
		return r, err
	}
	switch {
	case r.state == StateRunning:
		return r, ErrInProgress
	case r.state == StateUnknown:
		return r, errHeld
	case r.final():
		return r, r.finalError()
	case r.tookSteps() && !req.InSteps:
		return r, errNeedsSteps
	case r.absent():
		if err := req.checkAge(now); err != nil {
			return r, err
		}
	}
	r = r.started(req, leased, now)
	return r, checkNotes(r.notes)
}

// recall makes an unknown record for a request that has none, and that begin found to be older
// than a restore.
func (r record) recall(req *Request, now driver.Time) (record, error) {
	if r.replacedBy(req) {
		r = r.givenUp()
	}
	if !r.absent() {
		return r, errWrongState
	}
	r = r.started(req, false, now)
	r.idLost = req.OperationID == ""
	r.beforeNoReturn = false
	r.reconciler = "" // the attempt that it would look for is not known
	return r.interrupted(outcome{cause: "the request was first sent before a restore, which may have lost its record"}, now), nil
}

// replacedBy reports whether the record is the one whose place the request takes.
func (r *record) replacedBy(req *Request) bool {
	return req.Replaces != 0 && r.revision == req.Replaces && r.final()
}

// givenUp is removed for a record that is replaced.
func (r *record) givenUp() record {
	absent := r.removed()
	absent.replaced = true
	return absent
}

// started is the part of begin that has no guard.
func (r record) started(req *Request, leased bool, now driver.Time) record {
	if r.absent() || r.lost {
		r.created, r.operationID, r.replaces, r.lost = now, req.OperationID, req.Replaces, false
		r.ttl, r.referenceTTL, r.unknownTTL = req.TTL, req.referenceTTL(now), req.UnknownTTL
	}
	// Another request's input stays only if work of this kind has made progress from it.
	r.newInput = true
	if r.hasInput() {
		_, differs := r.differsFrom(req)
		r.newInput = differs && (!r.progressed || req.Kind != r.kind)
	}
	if r.newInput {
		r.input, r.archive.hasInput = slices.Clone(req.Input), false
	}
	// These differ only if mismatches are ignored, and the response will be this request's.
	r.kind, r.fingerprint = req.Kind, req.Fingerprint
	if req.resumes == 0 {
		r.ignoresMismatch = req.IgnoreMismatch
	}
	if r.destination == 0 {
		r.destination = req.destinationDigest()
	}
	if len(req.Notes) > 0 {
		// An earlier attempt's notes win: they say how far it got.
		notes := maps.Clone(req.Notes)
		maps.Copy(notes, r.notes)
		r.notes = notes
	}
	r.label = cmp.Or(req.Label, r.label)
	r = r.enter(StateRunning, now)
	r.attempt++
	r.shape, r.timeLimit, r.idLost = req.shape, req.Timeout, false
	r.fence, r.deadline = 0, now.Add(req.Timeout)
	r.leased, r.ownerLock = leased && req.OwnerLock == "", req.OwnerLock
	r.inSteps, r.beforeNoReturn = req.InSteps, req.MarksNoReturn || req.InSteps
	r.reconciler = r.qualified(req.Reconciler)
	return r
}

// qualified returns what to store for the reconciler that an attempt or a step names. A request that
// replaces a record may keep its operation ID, so the text then goes on with that record's revision.
func (r *record) qualified(reconciler string) string {
	if reconciler == "" || r.replaces == 0 {
		return reconciler
	}
	return fmt.Sprint(reconciler, " replacing ", r.replaces)
}

// mismatch returns an error if the record is another request's.
func (r *record) mismatch(req *Request) error {
	switch {
	case r.absent() || r.lost:
		return nil
	case r.destination != 0 && req.Destination != "" && r.destination != req.destinationDigest():
		return &MismatchError{Part: "destination"}
	case req.IgnoreMismatch:
		return nil
	}
	if part, differs := r.differsFrom(req); differs {
		return &MismatchError{Part: part}
	}
	return nil
}

// differsFrom reports whether the request has another kind or fingerprint, and which part differs.
func (r *record) differsFrom(req *Request) (part string, differs bool) {
	if req.Kind != r.kind && !r.adoptedBy(req) {
		return "kind", true
	}
	return req.Fingerprint.mismatch(r.fingerprint)
}

// adoptedBy reports whether the record, which has no kind, is taken for one of the request's.
func (r *record) adoptedBy(req *Request) bool { return req.AdoptsKindless && r.kind == "" }

// finalError returns the error that stands for a final record.
func (r *record) finalError() error {
	switch {
	case r.responseDropped && r.state == StateFailed:
		return &triaged{DeadLetter, fmt.Errorf("%w, and it failed: %s", ErrResponseGone, r.failure)}
	case r.responseDropped:
		return ErrResponseGone
	case r.state == StateFailed:
		return &FailedError{Message: r.failure, Response: r.response}
	}
	return errCompleted
}

// settle ends the attempt that has this fence. An owner that is late may still do so, until
// another attempt starts or a final verdict lands.
func (r record) settle(fence uint64, o outcome, now driver.Time) (record, error) {
	switch {
	case !r.heldBy(fence):
		return r, ErrClaimLost
	case o.state == StateUnknown:
		return r.interrupted(o, now), nil
	case slices.ContainsFunc(r.steps, step.unclear):
		return r, errStepUnclear
	case (o.state == 0 || o.state == StateRetryable) && r.lostLaterHistory():
		// The owner cannot vouch for what is lost: steps that the next attempt would repeat, or a later attempt.
		return r.interrupted(outcome{cause: causeHistoryLost}, now), nil
	case o.state == 0 && r.attempt == 1 && !r.everUnknown && !r.tookSteps() && !o.replaced:
		return r.removed(), nil
	case o.state == 0:
		// Only a first attempt can vouch that nothing was done. An earlier one may have used the
		// operation ID downstream, and its notes may be the only trace of an effect.
		if o.newInput && !r.progressed {
			r.input, r.archive.hasInput = nil, false // a resumer must not do what was turned away
		}
		o = outcome{state: StateRetryable, cause: "discarded"}
	case o.state == StateRunning || !o.state.valid():
		return r, invalid("an attempt cannot end as %v", o.state)
	}
	r.fence, r.ownerLock = 0, ""
	return r.endAttempt(o, now), nil
}

// note sets a note, for the attempt that has this fence.
func (r record) note(fence uint64, name, value string) (record, error) {
	if !r.heldBy(fence) {
		return r, ErrClaimLost
	}
	notes := make(map[string]string, len(r.notes)+1)
	maps.Copy(notes, r.notes)
	notes[name] = value
	r.notes, r.progressed = notes, true
	return r, checkNotes(notes)
}

var errAttemptEnded = fmt.Errorf("%w: its attempt has ended", ErrClaimLost)

// passNoReturn records that the running attempt with this fence is about to have its effect.
func (r record) passNoReturn(fence uint64) (record, error) {
	if !r.heldBy(fence) || r.state != StateRunning {
		return r, errAttemptEnded
	}
	if r.reconciler != "" {
		return r, invalid("the work has declared that its only effect is its transaction; put each effect in a Step")
	}
	r.beforeNoReturn, r.progressed = false, true
	return r, nil
}

// startStep records that the running attempt with this fence begins a step. The caller
// has seen to it that the archive has no step of that name.
func (r record) startStep(fence uint64, begun step, now driver.Time) (record, error) {
	earlier, again := r.step(begun.name)
	open := 0
	for _, s := range r.steps {
		if !s.finished() {
			open++
		}
	}
	switch {
	case !r.heldBy(fence) || r.state != StateRunning:
		return r, errAttemptEnded
	case !r.inSteps:
		return r, errNotInSteps
	case slices.ContainsFunc(r.steps, step.unknown):
		return r, errStepUnclear
	case again && earlier.state != StateRetryable:
		return r, errWrongState
	case !again && len(r.steps)+r.archive.steps >= maxSteps:
		return r, invalid("the operation has %d steps, which is the limit; split it", maxSteps)
	case !again && open >= maxOpenSteps:
		return r, invalid("%d steps have begun and are not finished, which is the limit; run fewer at once", maxOpenSteps)
	}
	begun.state, begun.attempt, begun.started = StateRunning, r.attempt, now.Sub(r.created)
	begun.reconciler = r.qualified(begun.reconciler)
	r.stepChanges++
	return r.withStep(begun), nil
}

// endStep records how a step of the attempt with this fence ended. An owner that is late may
// still do so, until another attempt starts or the step has a final verdict.
func (r record) endStep(fence uint64, name string, o outcome, now driver.Time) (record, error) {
	s, _ := r.step(name)
	lateDoubt := o.state == StateUnknown && r.state != StateRunning
	switch {
	case !r.heldBy(fence) || s.attempt != r.attempt || s.finished():
		return r, ErrClaimLost
	case o.state == StateRunning || !o.state.valid():
		return r, invalid("a step cannot end as %v", o.state)
	case lateDoubt && s.repeatable:
		return r, errAttemptEnded // the end of its attempt has recorded that
	}
	r.stepChanges++
	r = r.withEnded(s, o, now)
	if lateDoubt {
		// Its call may have been made only now, after a verdict that it had not happened.
		return r.interrupted(outcome{response: r.response, referenceOnly: r.responseDropped, cause: o.cause}, now), nil
	}
	return r.freed(now), nil
}

// archiving returns the row, with this key, to which the record's finished steps and its input can move.
func (r *record) archiving(key string, now driver.Time) record {
	return record{
		id: driver.ID{Scope: archiveScope, Key: key}, state: StateCompleted, since: now, created: now,
		fingerprint: NoFingerprint, attempt: 1, ttl: Forever,
		operationID: r.operationID, notes: map[string]string{"scope": r.id.Scope, "key": r.id.Key},
		steps: slices.DeleteFunc(slices.Clone(r.steps), func(s step) bool { return !s.finished() }),
		input: r.input, archive: archive{last: r.archive.last},
	}
}

// archivedTo leaves out what is durable in a row from archiving, for the attempt with this fence.
func (r record) archivedTo(fence uint64, row *record) (record, error) {
	if !r.heldBy(fence) || r.archive.last != row.archive.last {
		return r, errWrongState
	}
	r.steps = slices.DeleteFunc(slices.Clone(r.steps), func(s step) bool {
		_, moved := row.step(s.name)
		return moved
	})
	r.archive = archive{
		last: row.id.Key, rows: r.archive.rows + 1, steps: r.archive.steps + len(row.steps),
		valueBytes: r.archive.valueBytes + row.valueBytes(), hasInput: r.hasInput(),
	}
	r.input = nil
	return r, nil
}

// valueBytes returns the size of all the steps' values.
func (r *record) valueBytes() int {
	size := r.archive.valueBytes
	for _, s := range r.steps {
		size += len(s.value)
	}
	return size
}

// unarchived returns the record, whose archive has been read, with all of that inside it.
func (r record) unarchived() record {
	if r.archive.rows == 0 {
		return r
	}
	moved := slices.DeleteFunc(slices.Clone(r.archived), func(s step) bool {
		_, stillHere := r.step(s.name)
		return stillHere
	})
	r.steps = append(moved, r.steps...)
	if r.archive.hasInput {
		r.input = r.archivedInput
	}
	r.archive, r.archived, r.archivedInput, r.leftArchive = archive{}, nil, nil, true
	return r
}

// extend renews the lease of the running attempt with this fence.
func (r record) extend(fence uint64, by time.Duration, now driver.Time) (record, error) {
	if !r.heldBy(fence) || r.state != StateRunning {
		return r, errAttemptEnded
	}
	r.deadline, r.timeLimit = now.Add(by), max(r.timeLimit, by)
	return r, nil
}

// interrupt ends a running attempt whose owner has gone. That owner may still settle the record.
func (r record) interrupt(cause string, now driver.Time) (record, error) {
	if r.state != StateRunning {
		return r, errWrongState
	}
	r = r.interrupted(outcome{cause: cause}, now)
	r.recovered = cause == causeRestart
	return r, nil
}

// doubt makes a record unknown whose later versions the store has lost. The work may have
// run, and passed its point of no return, at any time until now.
func (r record) doubt(cause string, now driver.Time) (record, error) {
	if r.absent() || r.final() {
		return r, errWrongState
	}
	if r.state == StateUnknown {
		cause = r.failure
	}
	if r.state != StateRunning {
		r.fence, r.ownerLock = 0, "" // a later attempt may have taken the place of its late owner
	}
	r.beforeNoReturn = false
	r = r.withoutStaleReconcilers(now)
	return r.interrupted(outcome{response: r.response, referenceOnly: r.responseDropped, cause: cause}, now), nil
}

// lostLaterHistory reports whether the record is unknown, and a restore has put its last attempt in doubt.
func (r *record) lostLaterHistory() bool {
	return r.state == StateUnknown && slices.ContainsFunc(r.history, func(e historyEntry) bool {
		return e.attempt == r.attempt && e.cause == causeHistoryLost
	})
}

// checkVerdict is the guard that all verdicts share. A revision other than zero must be the record's.
func (r *record) checkVerdict(v *Verdict, revision uint64, takesOne bool) error {
	switch {
	case !v.decides():
		return errWrongState
	case r.absent():
		return ErrNotFound
	case r.state == StateRunning:
		return ErrInProgress
	case !takesOne:
		return fmt.Errorf("%w: it is %v, and only an unknown record takes this verdict", ErrChanged, r.state)
	case revision != 0 && revision != r.revision:
		return fmt.Errorf("%w: it is at revision %d, not %d; look at it again", ErrChanged, r.revision, revision)
	}
	return nil
}

// resolve applies a verdict to an unknown record. A final one also closes an unfinished record.
func (r record) resolve(v *Verdict, revision uint64, by string, referenceOnly bool, now driver.Time) (record, error) {
	if err := r.checkVerdict(v, revision, r.state == StateUnknown || r.unfinished() && v.State != StateRetryable); err != nil {
		return r, err
	}
	if i := slices.IndexFunc(r.steps, step.unknown); i >= 0 && v.State == StateRetryable {
		return r, invalid("the step %q is unknown, and needs a verdict of its own; name it, as with --step", r.steps[i].name)
	}
	r = r.withVerdict("", v, by, now)
	if v.State == StateRetryable {
		return r.enter(StateRetryable, now), nil
	}
	return r.endByVerdict(v, referenceOnly, now), nil
}

// amend replaces the response of a final verdict, and starts its retention again.
func (r record) amend(v *Verdict, revision uint64, by string, referenceOnly bool, now driver.Time) (record, error) {
	if err := r.checkVerdict(v, revision, true); err != nil {
		return r, err
	}
	switch {
	case !r.final():
		return r, fmt.Errorf("%w: it is %v, and has no final verdict to amend", ErrChanged, r.state)
	case v.State != r.state:
		return r, fmt.Errorf("%w: it is %v, and an amendment cannot make it %v", ErrChanged, r.state, v.State)
	case !r.endedByVerdict():
		return r, fmt.Errorf("%w: its outcome was stored by the work itself or by an earlier release, and cannot be amended", ErrChanged)
	}
	now = max(now, r.after(0)) // another replica's clock may be a little ahead
	return r.withVerdict("", v, by, now).endByVerdict(v, referenceOnly, now), nil
}

// endedByVerdict reports whether a verdict gave a final record its state. An attempt that ends
// after any verdict adds to the history, so the last entry tells.
func (r *record) endedByVerdict() bool {
	if len(r.history) == 0 {
		return false
	}
	last := r.history[len(r.history)-1]
	return last.by != "" && last.step == "" && last.state == r.state
}

// resolveStep applies a verdict to an unknown step. If the whole record is in doubt, as after a
// restore or a repair, a step that is not finished or not recorded may have run too. The archive has been read.
func (r record) resolveStep(name string, v *Verdict, revision uint64, by string, now driver.Time) (record, error) {
	if err := r.checkVerdict(v, revision, r.state == StateUnknown); err != nil {
		return r, err
	}
	whole := r.unarchived()
	s, recorded := whole.step(name)
	inDoubt := (r.inSteps || r.lost) && !r.beforeNoReturn && !s.finished() && v.State != StateRetryable && len(whole.steps) < maxSteps
	switch {
	case s.unknown() || inDoubt:
	case recorded:
		return r, fmt.Errorf("%w: its step %q is %v, and only an unknown step takes a verdict", ErrChanged, name, s.state)
	default:
		return r, fmt.Errorf("%w: it has no step %q; 'onceward inspect' lists its steps", ErrChanged, name)
	}
	s.resolvedBy, s.reason = by, v.Reason
	r.stepChanges++
	r = r.withVerdict(name, v, by, now)
	return r.withEnded(s, outcome{state: v.State, response: v.Response, cause: v.Reason}, now).freed(now), nil
}

// purge removes a record that is not running.
func (r record) purge() (record, error) {
	if r.absent() || r.state == StateRunning {
		return r, errWrongState
	}
	return r.removed(), nil
}

// outlivedBy reports whether the record is unknown or unfinished, and no longer holds its key against
// req. A client cannot choose another derived key, so after the retention its request is a new one.
func (r *record) outlivedBy(req *Request, now driver.Time) bool {
	return req.DerivedKey && (r.state == StateUnknown || r.unfinished()) && now >= r.after(max(r.ttl, r.referenceTTL))
}

// setAside returns a copy, under a key that no request has, of a record that req has outlived.
func (r record) setAside(req *Request, now driver.Time) (record, error) {
	if !r.outlivedBy(req, now) {
		return r, errWrongState
	}
	suffix := fmt.Sprintf("#%d", r.revision)
	r.id.Key = r.id.Key[:min(len(r.id.Key), MaxKeyBytes-len(suffix))] + suffix
	r.revision, r.fence, r.provisional = 0, 0, true
	return r, nil
}

// confirm lets a record from setAside be resumed, once its original is gone.
func (r record) confirm() (record, error) {
	if !r.provisional {
		return r, errWrongState
	}
	r.provisional = false
	return r, nil
}

// lostRecord returns what takes the place of a damaged record. It matches any request, and
// has no operation ID that a reconciler could look up, so it waits for an operator.
func lostRecord(id driver.ID, ttl time.Duration, now driver.Time) record {
	rec := record{id: id, created: now, fingerprint: NoFingerprint, attempt: 1, ttl: ttl, unknownTTL: Forever, lost: true}
	return rec.interrupted(outcome{cause: "the record was damaged, and a repair removed what it held"}, now)
}

// The functions below are parts of transitions, and have no guards of their own.

func (r record) enter(state State, now driver.Time) record {
	r.state, r.since, r.downtime, r.recovered = state, now, driver.Downtime{}, false
	r.response, r.responseDropped = Response{}, false
	r.deadline, r.leased, r.ownerless = 0, false, false
	if r.final() {
		r.fence, r.ownerLock, r.unknownTTL, r.beforeNoReturn = 0, "", 0, false
		r = r.unarchived()
		r.shape, r.timeLimit, r.label, r.input, r.progressed = "", 0, "", nil, false
		r.replaces, r.ignoresMismatch = 0, false
		r = r.replaceReconcilers("") // which also gives it steps of its own
		for i := range r.steps {
			r.steps[i].value = nil
		}
	}
	return r
}

// replaceReconcilers changes each reconciler that the record's attempt or one of its steps has named.
func (r record) replaceReconcilers(with string) record {
	if r.reconciler != "" {
		r.reconciler = with
	}
	r.steps = slices.Clone(r.steps)
	for i := range r.steps {
		if r.steps[i].reconciler != "" {
			r.steps[i].reconciler = with
		}
	}
	return r
}

// staleReconciler has an empty name, which no reconciler can have. So none is asked, not even the kind's.
const staleReconciler = " (none, since its evidence may be gone)"

// withoutStaleReconcilers is for a record that the store has not always had in this state. The reconcilers
// that it names keep their evidence for its TTL, and after that only while they see it unsettled.
func (r record) withoutStaleReconcilers(now driver.Time) record {
	if now >= r.created.Add(r.ttl) {
		return r.replaceReconcilers(staleReconciler)
	}
	return r
}

// withStep returns the record with a step added or replaced.
func (r record) withStep(s step) record {
	r.steps = slices.Clone(r.steps)
	if i := slices.IndexFunc(r.steps, func(other step) bool { return other.name == s.name }); i >= 0 {
		r.steps[i] = s
	} else {
		r.steps = append(r.steps, s)
	}
	return r
}

// withEnded gives a step its outcome. Only the word that nothing happened is no progress.
func (r record) withEnded(s step, o outcome, now driver.Time) record {
	r.progressed = r.progressed || o.state != StateRetryable
	s.state, s.failure, s.ended = o.state, o.cause, now.Sub(r.created)
	switch {
	case o.state == StateUnknown && s.repeatable:
		s.state = StateRetryable
	case o.state == StateCompleted && !o.referenceOnly:
		s.value = slices.Clone(o.response.Body)
	}
	if o.state == StateCompleted {
		s.failure = ""
	}
	if s.finished() {
		s.repeatable, s.shape = false, ""
	}
	return r.withStep(s)
}

// interruptSteps ends the steps that are running.
func (r record) interruptSteps(cause string, now driver.Time) record {
	for _, s := range r.steps {
		if s.state == StateRunning {
			r = r.withEnded(s, outcome{state: StateUnknown, cause: cause}, now)
		}
	}
	return r
}

// inDoubt reports whether the record needs a verdict if its attempt ends without an outcome.
func (r *record) inDoubt() bool {
	return !r.beforeNoReturn || slices.ContainsFunc(r.steps, step.unclear)
}

// freed makes an unknown record retryable if nothing about it is in doubt any more.
func (r record) freed(now driver.Time) record {
	if r.state == StateUnknown && !r.inDoubt() {
		return r.enter(StateRetryable, now)
	}
	return r
}

func (r record) withVerdict(step string, v *Verdict, by string, now driver.Time) record {
	r.resolvedBy, r.reason, r.resolvedAt = by, v.Reason, now
	r.progressed = r.progressed || v.MayHaveHappened
	return r.withHistory(historyEntry{started: -1, step: step, state: v.State, cause: v.Reason, by: by}, now)
}

// withHistory adds an entry. A full history gives up its second.
func (r record) withHistory(e historyEntry, now driver.Time) record {
	e.at, e.attempt, e.cause = now.Sub(r.created), r.attempt, redact.ClipTo(e.cause, maxHistoryCauseBytes)
	r.history = append(slices.Clone(r.history), e)
	if len(r.history) > maxHistory {
		r.history = slices.Delete(r.history, 1, 2)
	}
	return r
}

// endAttempt is end for an attempt. A first one that is final needs no history.
func (r record) endAttempt(o outcome, now driver.Time) record {
	r = r.interruptSteps(o.cause, now)
	if len(r.history) > 0 || o.state == StateRetryable || o.state == StateUnknown {
		entry := historyEntry{started: -1, state: o.state, cause: o.cause}
		if r.state == StateRunning {
			entry.started = max(r.since.Sub(r.created), 0)
		}
		r = r.withHistory(entry, now)
	}
	return r.end(o, now)
}

// endByVerdict is end for a final verdict. It keeps the shape, to check an amendment by.
func (r record) endByVerdict(v *Verdict, referenceOnly bool, now driver.Time) record {
	ended := r.end(outcome{state: v.State, response: v.Response, referenceOnly: referenceOnly, cause: v.Reason}, now)
	ended.shape = r.shape
	return ended
}

// end enters the outcome's state. A retryable record has no response, and a completed one
// keeps the last failure.
func (r record) end(o outcome, now driver.Time) record {
	r = r.enter(o.state, now)
	if o.state != StateCompleted {
		r.failure, r.failedAt = o.cause, now
	}
	if o.state != StateRetryable {
		r.response = o.response
	}
	if o.state != StateRetryable && o.referenceOnly {
		return r.withoutResponse()
	}
	return r
}

// interrupted ends an attempt that did not say what became of it.
func (r record) interrupted(o outcome, now driver.Time) record {
	o.state = StateRetryable
	if r.inDoubt() {
		o.state, r.everUnknown = StateUnknown, true
	}
	return r.endAttempt(o, now)
}

// heldBy reports whether the attempt with this fence may still write.
func (r *record) heldBy(fence uint64) bool {
	return !r.absent() && !r.final() && r.fence == fence
}

// lapsed reports whether the record is running on a lease that has ended.
func (r *record) lapsed(now driver.Time) bool { return r.leased && r.overdue(now) }

func (r *record) overdue(now driver.Time) bool { return r.state == StateRunning && now >= r.deadline }

// follows reports whether r is a later version of the same operation than earlier. It compares
// no times or revisions, so the two may come from different stores. What is unknown may have
// been running in a backup, so a final state always follows it. Any other that was never
// unknown itself does not: it would let the work run again without a verdict.
func (r *record) follows(earlier *record) bool {
	switch {
	case earlier.final():
		return false
	case !r.final() && (earlier.everUnknown && !r.everUnknown || r.stepChanges < earlier.stepChanges):
		return false
	case r.attempt != earlier.attempt:
		return r.attempt > earlier.attempt
	}
	return r.stepChanges > earlier.stepChanges || r.stage() > earlier.stage()
}

// stage orders what one attempt can pass through.
func (r *record) stage() int {
	switch {
	case r.final():
		return 4
	case r.state == StateRunning:
		return 0
	case r.beforeNoReturn: // a backup shows this of work that may since have passed its point of no return
		return 1
	case r.state == StateUnknown:
		return 2
	}
	return 3
}
