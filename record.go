package onceward

// This file is the whole state machine. Its functions are pure: they take the
// time as an argument, do no I/O, and return a new record.
//
//	(absent) ---- begin ----> running ---- settle ----> completed | failed | retryable
//	retryable --- begin ----> running -- interrupt ---> unknown (retryable before a declared mark)
//	unknown ----- resolve --> completed | failed | retryable
//	unknown ----- settle ---> the same, by an owner that is merely late
//
// Nothing here leaves unknown because time has passed, unless its request set an UnknownTTL.

import (
	"fmt"
	"maps"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

// State is where a record stands.
type State uint8

// The five states. The zero State is none of them.
const (
	// StateRunning means that an owner is working.
	StateRunning = State(storage.Running)
	// StateCompleted means that the work succeeded.
	StateCompleted = State(storage.Completed)
	// StateFailed means that the work failed for good.
	StateFailed = State(storage.Failed)
	// StateRetryable means that the work failed and is known to be safe to run again.
	StateRetryable = State(storage.Retryable)
	// StateUnknown means that the effect may have happened.
	StateUnknown = State(storage.Unknown)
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
func (r *Record) ChildID(name string) string { return childID(r.OperationID, name) }

// record is a Record as it is stored, in store time. The zero record, apart from
// its id and revision, is an absent one. Its maps are never modified.
type record struct {
	id       storage.ID
	revision uint64
	state    State
	since    storage.Time // when it entered the state
	created  storage.Time

	kind        string
	fingerprint Fingerprint
	destination int64 // a digest, or zero if no request has named one
	operationID string
	attempt     int
	notes       map[string]string

	response Response
	gone     bool

	// shape describes the JSON that [Do] can decode, until the record is final.
	shape string

	ttl, referenceTTL, unknownTTL time.Duration
	// downtime has passed since the record entered its state. It is not stored.
	downtime storage.Downtime

	// fence is the revision with which the attempt that may still settle the record
	// began. Zero stands for the record's own revision: either this write begins
	// the attempt, or no claim has that number and nobody may settle it.
	fence    uint64
	deadline storage.Time
	// timeLimit is how long the last attempt was given. It is zero if that is not known.
	timeLimit time.Duration
	// leased means that the deadline ends the attempt. Otherwise it only makes it overdue.
	leased bool
	// unmarked means that the attempt declared a point of no return and has not reached it.
	unmarked bool
	// doubted means that the record was unknown at some time.
	doubted bool
	// recovered means that Open put the record in its state, having found it running.
	recovered bool
	// lost means that the record stands in for a damaged one, of which only the key is known.
	lost bool
	// startUnder is the replica's lease, until the write that begins the attempt.
	// ownerless means that this lease had lapsed when the record was read.
	startUnder int64
	ownerless  bool

	failure            string
	failedAt           storage.Time
	resolvedBy, reason string
	resolvedAt         storage.Time
}

func (r *record) absent() bool { return r.state == 0 }

func (r *record) final() bool { return r.state == StateCompleted || r.state == StateFailed }

// lostRecord returns what takes the place of a damaged record. It matches any request, and
// has no operation ID that a reconciler could look up, so it waits for an operator.
func lostRecord(id storage.ID, ttl time.Duration, now storage.Time) record {
	rec := record{id: id, created: now, fingerprint: NoFingerprint, attempt: 1, ttl: ttl, unknownTTL: Forever, lost: true}
	return rec.interrupt(Response{}, false, "the record was damaged, and a repair removed what it held", now)
}

// after returns when the record will have been in its state for d, counting only the time
// that is sure to have passed.
func (r *record) after(d time.Duration) storage.Time {
	return r.since.Add(r.downtime.Uncounted).Add(d)
}

// expires returns when the record is forgotten.
func (r *record) expires() storage.Time {
	switch r.state {
	case StateRunning:
		return storage.Never
	case StateRetryable:
		return r.after(r.ttl)
	case StateUnknown:
		return r.after(max(r.ttl, r.referenceTTL, r.unknownTTL))
	}
	return r.after(max(r.ttl, r.referenceTTL))
}

// due returns when time next changes the record.
func (r *record) due() storage.Time {
	switch {
	case r.state == StateRunning:
		return r.deadline
	case r.final() && r.canLoseResponse():
		return r.after(r.ttl)
	}
	return r.expires()
}

// canLoseResponse is false for a failure that is only a message, which is
// answered in full for as long as the record lasts.
func (r *record) canLoseResponse() bool {
	return !r.gone && (r.state == StateCompleted || !r.response.empty())
}

func (r record) withoutResponse() record {
	if r.canLoseResponse() {
		r.response, r.gone = r.response.reference(), true
	}
	return r
}

// at returns the record as retention leaves it by now, swept or not.
func (r record) at(now storage.Time) record {
	switch {
	case r.absent() || r.state == StateRunning || now < r.due():
		return r
	case now < r.expires():
		return r.withoutResponse()
	}
	return r.removed()
}

func (r *record) removed() record { return record{id: r.id, revision: r.revision} }

// answer says what a request gets from the record: to run, or else an error,
// which is nil for a replay.
func (r *record) answer(req *Request) (run bool, err error) {
	if r.absent() {
		return true, nil
	}
	if r.destination != 0 && req.Destination != "" && r.destination != req.destinationDigest() {
		return false, &MismatchError{Part: "destination"}
	}
	if !req.IgnoreMismatch && !r.lost {
		if req.Kind != r.kind && !r.adoptedBy(req) {
			return false, &MismatchError{Part: "kind"}
		}
		if part, differs := req.Fingerprint.mismatch(r.fingerprint); differs {
			return false, &MismatchError{Part: part}
		}
	}
	switch r.state {
	case StateRunning:
		return false, ErrInProgress
	case StateRetryable:
		return true, nil
	case StateUnknown:
		return false, errHeld
	}
	return false, r.outcome()
}

// adoptedBy reports whether the record, which has no kind, is taken for one of the request's.
func (r *record) adoptedBy(req *Request) bool { return req.AdoptsKindless && r.kind == "" }

// yieldsTo reports whether the record is an unknown one that no longer holds its key
// against the request. A client cannot choose another derived key, so after the retention
// its request is a new one.
func (r *record) yieldsTo(req *Request, now storage.Time) bool {
	return req.DerivedKey && r.state == StateUnknown && now >= r.after(max(r.ttl, r.referenceTTL))
}

// setAside returns a copy of the record under a key that no request has.
func (r record) setAside() record {
	suffix := fmt.Sprintf("#%d", r.revision)
	r.id.Key = r.id.Key[:min(len(r.id.Key), MaxKeyBytes-len(suffix))] + suffix
	r.revision, r.fence = 0, 0
	return r
}

// outcome returns the error that stands for a final record.
func (r *record) outcome() error {
	switch {
	case r.gone && r.state == StateFailed:
		return &triaged{DeadLetter, fmt.Errorf("%w, and it failed: %s", ErrResponseGone, r.failure)}
	case r.gone:
		return ErrResponseGone
	case r.state == StateFailed:
		return &FailedError{Message: r.failure, Response: r.response}
	}
	return nil
}

// begin starts an attempt on a record that answered run. The request has its
// defaults filled in.
func (r record) begin(req *Request, leased bool, now storage.Time) record {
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
	r.fence, r.deadline, r.leased, r.unmarked = 0, now.Add(req.Timeout), leased, req.MarksNoReturn
	return r
}

func (r record) enter(state State, now storage.Time) record {
	r.state, r.since, r.downtime, r.recovered = state, now, storage.Downtime{}, false
	r.response, r.gone = Response{}, false
	r.deadline, r.leased, r.ownerless = 0, false, false
	if r.final() {
		r.fence, r.unknownTTL, r.unmarked = 0, 0, false
		r.shape, r.timeLimit = "", 0
	}
	return r
}

// heldBy reports whether the attempt with this fence may still write. One that
// is late may, until another attempt starts or a final verdict lands.
func (r *record) heldBy(fence uint64) bool {
	return !r.absent() && !r.final() && r.fence == fence
}

// lapsed reports whether the record is running on a lease that has ended.
func (r *record) lapsed(now storage.Time) bool { return r.leased && r.overdue(now) }

func (r *record) overdue(now storage.Time) bool { return r.state == StateRunning && now >= r.deadline }

func (r record) withFailure(cause string, now storage.Time) record {
	r.failure, r.failedAt = cause, now
	return r
}

func (r record) withResponse(resp Response, referenceOnly bool) record {
	if r.response = resp; referenceOnly {
		return r.withoutResponse()
	}
	return r
}

func (r record) complete(resp Response, referenceOnly bool, now storage.Time) record {
	return r.enter(StateCompleted, now).withResponse(resp, referenceOnly)
}

func (r record) fail(resp Response, referenceOnly bool, cause string, now storage.Time) record {
	return r.enter(StateFailed, now).withResponse(resp, referenceOnly).withFailure(cause, now)
}

func (r record) release(cause string, now storage.Time) record {
	r.fence = 0
	return r.enter(StateRetryable, now).withFailure(cause, now)
}

// discard frees the key. Only a first attempt that was never unknown can vouch that
// nothing was done. Any other record is only released: its operation ID may be known
// downstream, and its notes may be the only trace of an effect.
func (r record) discard(now storage.Time) record {
	if r.doubted || r.attempt > 1 {
		return r.release("discarded", now)
	}
	return r.removed()
}

// interrupt ends an attempt that did not say what became of it. Its owner may
// still settle the record.
func (r record) interrupt(resp Response, referenceOnly bool, cause string, now storage.Time) record {
	if r.unmarked {
		return r.enter(StateRetryable, now).withFailure(cause, now)
	}
	r.doubted = true
	return r.enter(StateUnknown, now).withResponse(resp, referenceOnly).withFailure(cause, now)
}

// recover ends an attempt that Open found running.
func (r record) recover(now storage.Time) record {
	r = r.interrupt(Response{}, false, causeRestart, now)
	r.recovered = true
	return r
}

// resolve applies a verdict to an unknown record.
func (r record) resolve(v Verdict, referenceOnly bool, by string, now storage.Time) record {
	r.resolvedBy, r.reason, r.resolvedAt = by, v.Reason, now
	switch v.State {
	case StateCompleted:
		return r.complete(v.Response, referenceOnly, now)
	case StateFailed:
		return r.fail(v.Response, referenceOnly, v.Reason, now)
	}
	return r.enter(StateRetryable, now)
}

func (r record) marked() record {
	r.unmarked = false
	return r
}

func (r record) extended(by time.Duration, now storage.Time) record {
	r.deadline, r.timeLimit = now.Add(by), max(r.timeLimit, by)
	return r
}

func (r record) withNote(name, value string) record {
	notes := make(map[string]string, len(r.notes)+1)
	maps.Copy(notes, r.notes)
	notes[name] = value
	r.notes = notes
	return r
}

// export returns the record in wall time, where epoch is store time zero.
func (r *record) export(now storage.Time, epoch time.Time) *Record {
	wall := func(t storage.Time) time.Time {
		if t == 0 || t == storage.Never {
			return time.Time{}
		}
		return epoch.Add(time.Duration(t))
	}
	// A wall clock that stepped back took the epoch with it.
	past := func(t storage.Time) time.Time {
		if t == 0 {
			return time.Time{}
		}
		return wall(t).Add(r.downtime.Disproved)
	}
	return &Record{
		Scope: r.id.Scope, Key: r.id.Key, Kind: r.kind, State: r.state, Revision: r.revision,
		Fingerprint: r.fingerprint, Response: r.response, ResponseGone: r.gone,
		Attempt: r.attempt, OperationID: r.operationID, Notes: maps.Clone(r.notes), TTL: r.ttl,
		Error: r.failure, ErrorAt: past(r.failedAt),
		ResolvedBy: r.resolvedBy, Reason: r.reason, ResolvedAt: past(r.resolvedAt),
		CreatedAt: past(r.created), UpdatedAt: past(r.since),
		Deadline: wall(r.deadline), Overdue: r.overdue(now), ExpiresAt: wall(r.expires()),
	}
}
