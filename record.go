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
//	all but final ------ doubt ------> unknown
//	all but running ---- purge, at --> absent
//
// Nothing here leaves unknown because time has passed, unless its request set an UnknownTTL.

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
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
	Kind  string
	State State
	// Revision changes with every write, and is never used again in this store.
	Revision    uint64
	Fingerprint Fingerprint

	// Response is what a retry gets. An unknown record has one if its owner gave one.
	Response Response
	// ResponseGone means that Response holds only its status and Location header.
	ResponseGone bool

	// Attempt counts the times that the work was started, from 1.
	Attempt int
	// OperationID is the same for every attempt. Look the effect up by it.
	OperationID string
	Notes       map[string]string
	// TTL is the retention that the first request fixed.
	TTL time.Duration

	// Error and ErrorAt say why and when the work last failed or became unknown.
	Error   string
	ErrorAt time.Time
	// ResolvedBy, Reason and ResolvedAt describe the last verdict, if there was one.
	ResolvedBy, Reason string
	ResolvedAt         time.Time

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

// ChildID returns the same ID as [Claim.ChildID], for a reconciler to look up.
func (r *Record) ChildID(name string) string { return uuid.Child(r.OperationID, name) }

// record is a Record as it is stored, in store time. The zero record, apart from
// its id and revision, is an absent one. Its maps are never modified.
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

	response Response
	// responseDropped means that response is only a reference.
	responseDropped bool

	// shape describes the JSON that [Do] can decode, until the record is final.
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
	// beforeNoReturn means that the attempt declared a point of no return and has not reached it.
	beforeNoReturn bool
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

	failure            string
	failedAt           driver.Time
	resolvedBy, reason string
	resolvedAt         driver.Time

	// laterFlags and laterFields are what a later release has added. They are kept as they are.
	laterFlags  int64
	laterFields string
}

func (r *record) absent() bool { return r.state == 0 }

func (r *record) final() bool { return r.state == StateCompleted || r.state == StateFailed }

// after returns when the record will have been in its state for d, counting only the time
// that is sure to have passed.
func (r *record) after(d time.Duration) driver.Time {
	return r.since.Add(r.downtime.Uncounted).Add(d)
}

// expires returns when the record is forgotten.
func (r *record) expires() driver.Time {
	switch r.state {
	case StateRunning:
		return driver.Never
	case StateRetryable:
		return r.after(r.ttl)
	case StateUnknown:
		return r.after(max(r.ttl, r.referenceTTL, r.unknownTTL))
	}
	return r.after(max(r.ttl, r.referenceTTL))
}

// due returns when time next changes the record.
func (r *record) due() driver.Time {
	switch {
	case r.state == StateRunning:
		return r.deadline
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

// at returns the record as retention leaves it by now, swept or not.
func (r record) at(now driver.Time) record {
	switch {
	case r.absent() || r.state == StateRunning || now < r.due():
		return r
	case now < r.expires():
		return r.withoutResponse()
	}
	return r.removed()
}

func (r *record) removed() record { return record{id: r.id, revision: r.revision} }

// An outcome is how an attempt ended.
type outcome struct {
	// state is zero for an attempt that is discarded.
	state    State
	response Response
	// referenceOnly keeps the response out of the record.
	referenceOnly bool
	cause         string
}

// What a transition answers where the caller has no use for another error.
var (
	errCompleted  = errors.New("the work is completed")
	errWrongState = errors.New("the record's state does not allow this")
)

// begin starts an attempt, or returns what the request gets in place of one. That is
// errCompleted for a replay. The request has its defaults filled in.
func (r record) begin(req *Request, leased bool, now driver.Time) (record, error) {
	if req.Replaces != 0 && r.revision == req.Replaces && r.final() {
		r = r.removed()
	}
	if err := r.mismatch(req); err != nil {
		return r, err
	}
	switch r.state {
	case StateRunning:
		return r, ErrInProgress
	case StateUnknown:
		return r, errHeld
	case StateCompleted, StateFailed:
		return r, r.finalError()
	}

	if r.absent() || r.lost {
		r.created, r.operationID, r.lost = now, req.OperationID, false
		r.ttl, r.referenceTTL, r.unknownTTL = req.TTL, req.ReferenceTTL, req.UnknownTTL
	}
	// These differ only if mismatches are ignored, and the response will be this request's.
	r.kind, r.fingerprint = req.Kind, req.Fingerprint
	if r.destination == 0 {
		r.destination = req.destinationDigest()
	}
	if len(req.Notes) > 0 {
		// An earlier attempt's notes win: they say how far it got.
		notes := maps.Clone(req.Notes)
		maps.Copy(notes, r.notes)
		r.notes = notes
	}
	r = r.enter(StateRunning, now)
	r.attempt++
	r.shape, r.timeLimit = req.shape, req.Timeout
	r.fence, r.deadline, r.leased, r.beforeNoReturn = 0, now.Add(req.Timeout), leased, req.MarksNoReturn
	return r, checkNotes(r.notes)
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
	case req.Kind != r.kind && !r.adoptedBy(req):
		return &MismatchError{Part: "kind"}
	}
	if part, differs := req.Fingerprint.mismatch(r.fingerprint); differs {
		return &MismatchError{Part: part}
	}
	return nil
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
	case o.state == 0 && r.attempt == 1 && !r.everUnknown:
		return r.removed(), nil
	case o.state == 0:
		// Only a first attempt can vouch that nothing was done. An earlier one may have used the
		// operation ID downstream, and its notes may be the only trace of an effect.
		o = outcome{state: StateRetryable, cause: "discarded"}
	case o.state == StateRunning || !o.state.valid():
		return r, invalid("an attempt cannot end as %v", o.state)
	}
	r.fence = 0
	return r.end(o, now), nil
}

// note sets a note, for the attempt that has this fence.
func (r record) note(fence uint64, name, value string) (record, error) {
	if !r.heldBy(fence) {
		return r, ErrClaimLost
	}
	notes := make(map[string]string, len(r.notes)+1)
	maps.Copy(notes, r.notes)
	notes[name] = value
	r.notes = notes
	return r, checkNotes(notes)
}

var errAttemptEnded = fmt.Errorf("%w: its attempt has ended", ErrClaimLost)

// passNoReturn records that the running attempt with this fence is about to have its effect.
func (r record) passNoReturn(fence uint64) (record, error) {
	if !r.heldBy(fence) || r.state != StateRunning {
		return r, errAttemptEnded
	}
	r.beforeNoReturn = false
	return r, nil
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
		r.fence = 0 // a later attempt may have taken the place of its late owner
	}
	r.beforeNoReturn = false
	return r.interrupted(outcome{response: r.response, referenceOnly: r.responseDropped, cause: cause}, now), nil
}

// resolve applies a verdict to an unknown record. A revision other than zero must be the record's.
func (r record) resolve(v *Verdict, revision uint64, by string, referenceOnly bool, now driver.Time) (record, error) {
	switch {
	case !v.decides():
		return r, errWrongState
	case r.absent():
		return r, ErrNotFound
	case r.state == StateRunning:
		return r, ErrInProgress
	case r.state != StateUnknown:
		return r, fmt.Errorf("%w: it is %v, and only an unknown record takes a verdict", ErrChanged, r.state)
	case revision != 0 && revision != r.revision:
		return r, fmt.Errorf("%w: it is at revision %d, not %d; look at it again", ErrChanged, r.revision, revision)
	}
	r.resolvedBy, r.reason, r.resolvedAt = by, v.Reason, now
	if v.State == StateRetryable {
		return r.enter(StateRetryable, now), nil
	}
	return r.end(outcome{v.State, v.Response, referenceOnly, v.Reason}, now), nil
}

// purge removes a record that is not running.
func (r record) purge() (record, error) {
	if r.absent() || r.state == StateRunning {
		return r, errWrongState
	}
	return r.removed(), nil
}

// setAside returns a copy, under a key that no request has, of an unknown record that no longer
// holds its own key against req. A client cannot choose another derived key, so after the
// retention its request is a new one.
func (r record) setAside(req *Request, now driver.Time) (record, error) {
	if !req.DerivedKey || r.state != StateUnknown || now < r.after(max(r.ttl, r.referenceTTL)) {
		return r, errWrongState
	}
	suffix := fmt.Sprintf("#%d", r.revision)
	r.id.Key = r.id.Key[:min(len(r.id.Key), MaxKeyBytes-len(suffix))] + suffix
	r.revision, r.fence = 0, 0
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
		r.fence, r.unknownTTL, r.beforeNoReturn = 0, 0, false
		r.shape, r.timeLimit = "", 0
	}
	return r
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
	if !r.beforeNoReturn {
		o.state, r.everUnknown = StateUnknown, true
	}
	return r.end(o, now)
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
	if earlier.final() || !r.final() && earlier.everUnknown && !r.everUnknown {
		return false
	}
	return r.attempt > earlier.attempt || r.attempt == earlier.attempt && r.stage() > earlier.stage()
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
