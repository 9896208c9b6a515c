package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
)

// An Observer is told of each event in a store, as it happens. It is called on the goroutine that
// caused the event, with that call's context, so it must be quick, and must not call the store
// or a claim. A panic in it is logged and ignored.
type Observer interface {
	Observe(ctx context.Context, e Event)
}

// A Tracer is an [Observer] that also follows work while it runs. Its methods have the same limits,
// and must not panic.
type Tracer interface {
	Observer
	// Start is called as a span begins. It returns the context for the span's work, and a function
	// that is called once at its end, with the state that it led to, or zero, and its error.
	Start(ctx context.Context, span Span) (_ context.Context, end func(State, error))
	// Trace returns what identifies the span in ctx, in at most 255 bytes, or "". That of the first
	// attempt is stored with its record, and comes back in each later Event and Span.
	Trace(ctx context.Context) string
}

// Span is work that a [Tracer] follows.
type Span struct {
	Type SpanType
	// These are as in [Event].
	Scope, Key, Kind, OperationID string
	Attempt                       int
	Step, Trace                   string
}

// SpanType says what a span is of. Later releases may add types.
type SpanType uint8

// The types of span.
const (
	SpanAttempt SpanType = iota + 1 // an attempt, from its reservation on
	SpanStep                        // a step that runs
	SpanLookup                      // a call of a reconciler
	// SpanDelivery is one try at delivering a message of the outbox. Its Kind and Key are the message's
	// topic and key, and its OperationID is the message's ID.
	SpanDelivery
)

func endNothing(State, error) {}

// startSpan tells the tracer, if there is one, of work on a record or on one of its steps.
func (s *Store) startSpan(ctx context.Context, what SpanType, rec *record, step string) (context.Context, func(State, error)) {
	tracer, ok := s.opts.Observer.(Tracer)
	if !ok {
		return ctx, endNothing
	}
	ctx, end := tracer.Start(ctx, Span{what, rec.id.Scope, rec.id.Key, rec.kind, rec.operationID, rec.attempt, step, rec.trace})
	var once sync.Once
	return ctx, func(state State, err error) { once.Do(func() { end(state, err) }) }
}

// startAttemptSpan also gives a record that has no trace the attempt's.
func (s *Store) startAttemptSpan(ctx context.Context, begun *record) (context.Context, func(State, error)) {
	ctx, end := s.startSpan(ctx, SpanAttempt, begun, "")
	if begun.trace == "" {
		begun.trace = s.traceOf(ctx)
	}
	return ctx, end
}

func (s *Store) traceOf(ctx context.Context) string {
	if tracer, ok := s.opts.Observer.(Tracer); ok {
		return redact.ClipTo(tracer.Trace(ctx), maxNameBytes)
	}
	return ""
}

// Event is one thing that happened to a record or a request. It never holds a response or notes.
type Event struct {
	Type EventType
	// These are the record's after the event, as far as they are known.
	Scope, Key, Kind, OperationID string
	Attempt                       int
	State                         State
	// Step names the step of an EventResolved that is about one.
	Step string
	// Trace is what a [Tracer] made of the record's first attempt.
	Trace string
	// Err is the cause of an event that is a failure, and otherwise nil.
	Err error
	// Count is 1, but for an EventExpired that stands for many records, and names none.
	Count int
}

// EventType says what happened. Later releases may add types.
type EventType uint8

// The types of event. [Stats] counts most of them.
const (
	EventStarted          EventType = iota + 1 // a first attempt began; under DoTx it has also ended
	EventRestarted                             // a later attempt began
	EventSettled                               // the owner said how its attempt ended
	EventInterrupted                           // an attempt ended, and nobody knows how
	EventResolved                              // a verdict was applied
	EventReplayed                              // a request was answered from a final record
	EventMismatch                              // a request got ErrMismatch
	EventInProgress                            // a request got ErrInProgress
	EventHeld                                  // a request got ErrOutcomeUnknown
	EventUnavailable                           // a request got ErrUnavailable
	EventUnguarded                             // see Store.CountUnguarded
	EventExpired                               // the sweeper removed a record or its response
	EventDropped                               // an unknown record went without a verdict
	EventReconcilerFailed                      // a reconciler failed, panicked or timed out
	EventDiscrepancy                           // an owner settled against a later attempt or verdict
	EventUnrecorded                            // the store failed to write an outcome
	EventDamage                                // a damaged record or index was met
	EventTooOld                                // a request got ErrTooOld
	EventFailover                              // the database failed over, and has lost nothing
	EventRestored                              // the database failed over or was restored, and may have lost commits
	eventTypes
)

var eventNames = [eventTypes]string{
	EventStarted: "started", EventRestarted: "restarted", EventSettled: "settled", EventInterrupted: "interrupted",
	EventResolved: "resolved", EventReplayed: "replayed", EventMismatch: "mismatch", EventInProgress: "in_progress",
	EventHeld: "held", EventUnavailable: "unavailable", EventUnguarded: "unguarded", EventExpired: "expired",
	EventDropped: "dropped", EventReconcilerFailed: "reconciler_failed", EventDiscrepancy: "discrepancy",
	EventUnrecorded: "unrecorded", EventDamage: "damage", EventTooOld: "too_old",
	EventFailover: "failover", EventRestored: "restored",
}

// String returns the type's name, such as "in_progress".
func (t EventType) String() string {
	if t == 0 || t >= eventTypes {
		return fmt.Sprintf("EventType(%d)", uint8(t))
	}
	return eventNames[t]
}

// notify counts an event, and tells the observer.
func (s *Store) notify(ctx context.Context, what EventType, rec *record, err error) {
	s.emit(ctx, rec.event(what, err))
}

func (r *record) event(what EventType, err error) Event {
	return Event{
		Type: what, Scope: r.id.Scope, Key: r.id.Key, Kind: r.kind, OperationID: r.operationID,
		Attempt: r.attempt, State: r.state, Trace: r.trace, Err: err, Count: 1,
	}
}

// noteExpired follows the dropping of records in bulk.
func (s *Store) noteExpired(ctx context.Context, records int) {
	if records > 0 {
		s.emit(ctx, Event{Type: EventExpired, Count: records})
	}
}

func (s *Store) emit(ctx context.Context, e Event) {
	s.counters.events[e.Type].Add(uint64(e.Count))
	if s.opts.Observer == nil {
		return
	}
	defer func() {
		if p := recover(); p != nil {
			s.taskFailed(context.Background(), "observing", fmt.Errorf("the observer panicked: %v", p))
		}
	}()
	s.opts.Observer.Observe(ctx, e)
}

// noteStart follows an attempt that is durable, whose request came at arrived.
func (s *Store) noteStart(ctx context.Context, rec *record, arrived driver.Time) {
	if rec.attempt == 1 {
		s.notify(ctx, EventStarted, rec, nil)
		return
	}
	s.counters.retries.observe(retryBounds, arrived.Sub(rec.created))
	s.notify(ctx, EventRestarted, rec, nil)
}

// noteAnswer follows a request that did not run.
func (s *Store) noteAnswer(ctx context.Context, rec *record, answer error, arrived driver.Time) {
	what := EventReplayed
	switch {
	case errors.Is(answer, ErrMismatch):
		s.notify(ctx, EventMismatch, rec, answer)
		return
	case rec.state == StateRunning:
		what = EventInProgress
	case rec.state == StateUnknown:
		what = EventHeld
	}
	s.counters.retries.observe(retryBounds, arrived.Sub(rec.created))
	s.notify(ctx, what, rec, nil)
}

// noteInterrupted follows an attempt that ended without an outcome.
func (s *Store) noteInterrupted(ctx context.Context, rec *record) {
	s.notify(ctx, EventInterrupted, rec, errors.New(rec.failure))
	if rec.state == StateUnknown {
		s.opts.Logger.Warn("onceward: outcome unknown", s.attrs(rec, "cause", s.loggable(rec.failure))...)
	}
}

// noteDropped follows the removal of an unknown record. That is the last chance to say that
// its effect was never accounted for.
func (s *Store) noteDropped(ctx context.Context, rec *record) {
	s.notify(ctx, EventDropped, rec, nil)
	s.opts.Logger.Warn("onceward: an unknown record was dropped without a verdict", s.attrs(rec, "cause", s.loggable(rec.failure))...)
}

func (s *Store) reportDamage(err error) {
	s.notify(context.Background(), EventDamage, &record{}, err)
	if s.faults.IsNew(err.Error(), s.driver.Now()) {
		s.opts.Logger.Error("onceward: damage found", "error", err.Error())
	}
}

func (s *Store) noteDiscrepancy(ctx context.Context, rec *record, what string) {
	s.notify(ctx, EventDiscrepancy, rec, errors.New(what))
	s.opts.Logger.Error("onceward: discrepancy; check the effect by its operation ID", s.attrs(rec, "what", s.loggable(what))...)
}

// taskFailed reports a background pass that will be tried again.
func (s *Store) taskFailed(ctx context.Context, task string, err error) {
	if ctx.Err() == nil && s.faults.IsNew(task+err.Error(), s.driver.Now()) {
		s.opts.Logger.Error("onceward: background work failed", "work", task, "error", err.Error())
	}
}

// attrs names a record in a log line, followed by more names and values. Users'
// text goes only into values, which slog quotes. Responses and notes are never logged.
func (s *Store) attrs(r *record, more ...string) []any {
	attrs := []any{"scope", r.id.Scope, "key", r.id.Key, "kind", r.kind, "operation_id", s.loggable(r.operationID)}
	for _, m := range more {
		attrs = append(attrs, m)
	}
	return attrs
}

// loggable keeps out of the log what a store with keys would encrypt.
func (s *Store) loggable(text string) string {
	if s.opts.Keys != nil {
		return redact.Withheld
	}
	return text
}

// Stats is a snapshot of a store. The first groups describe what is stored. The
// counters and histograms count from when this store was opened.
type Stats struct {
	// The records in each state, including expired ones that are not yet swept.
	Running, Completed, Failed, Retryable, Unknown int64
	// Overdue counts the running records that are past their time limit.
	Overdue int64
	// OldestUnknown is the longest that a record has been unknown, and OldestOverdue
	// the longest that one has been past its limit.
	OldestUnknown, OldestOverdue time.Duration
	// Unfinished counts the retryable records that never expire: see [Record.Unfinished].
	// OldestUnfinished is the longest since one of them was created.
	Unfinished       int64
	OldestUnfinished time.Duration
	// SweepBacklog counts the records that are due to be swept, up to a million.
	SweepBacklog int64
	// FileBytes is the size on disk. UsedBytes is the part that holds data, which is
	// what QuotaBytes limits, if it is not zero.
	FileBytes, UsedBytes, QuotaBytes int64
	// Messages counts what the outbox has yet to deliver, ParkedMessages included, and
	// OldestMessage is the longest that one has waited.
	Messages, ParkedMessages int64
	OldestMessage            time.Duration
	Encryption               Encryption
	// RestoredAt is the end of the last period of which the store may have forgotten work, as after a
	// restore or a failover that lost commits. It is zero if there has been none.
	RestoredAt time.Time

	// FirstRuns and Reruns count the first and the later attempts begun.
	FirstRuns, Reruns uint64
	// Replays counts the requests answered from a completed or failed record.
	Replays uint64
	// These count the requests refused with ErrMismatch, ErrInProgress,
	// ErrOutcomeUnknown and ErrUnavailable.
	Mismatches, InProgressRefusals, UnknownRefusals, UnavailableRefusals uint64
	// TooOldRefusals counts those refused with ErrTooOld.
	TooOldRefusals uint64
	// Unguarded counts the calls of [Store.CountUnguarded].
	Unguarded uint64
	// These count the verdicts applied, of reconcilers and operators.
	CompletedVerdicts, FailedVerdicts, RetryableVerdicts uint64
	// ReconcileErrors counts the calls of a reconciler that failed, panicked or timed out.
	ReconcileErrors uint64
	// Discrepancies counts the owners that tried to settle after being replaced, or
	// completed after a verdict that they had not. Each may be a duplicated effect.
	Discrepancies uint64
	// Unrecorded counts the outcomes that the store failed to write.
	Unrecorded uint64
	// Swept counts what the sweeper removed. UnknownDropped counts the unknown records
	// that expired or were purged without a verdict.
	Swept, UnknownDropped uint64
	// DamageSeen counts the times that a damaged record or index was met.
	DamageSeen uint64
	// Failovers counts the failovers of PostgreSQL that lost nothing, and Restores its failovers and
	// restores that may have lost commits.
	Failovers, Restores uint64

	// CommitLatency is how long each write took to become durable, queueing included.
	CommitLatency Histogram
	// RetryDelay is how long after a key's first request each retry arrived. Choose a
	// retention well past its tail. Retries later than the retention cannot be seen,
	// unless Request.ReferenceTTL is set.
	RetryDelay Histogram
}

// Histogram counts durations.
type Histogram struct {
	// Counts[i] is the number of durations of at most Bounds[i].
	Bounds []time.Duration
	Counts []uint64
	// Count and Seconds are the number and the sum of them all.
	Count   uint64
	Seconds float64
}

const day = 24 * time.Hour

type bounds [14]time.Duration

var (
	commitBounds = &bounds{
		250 * time.Microsecond, 500 * time.Microsecond, time.Millisecond, 2500 * time.Microsecond,
		5 * time.Millisecond, 10 * time.Millisecond, 25 * time.Millisecond, 50 * time.Millisecond,
		100 * time.Millisecond, 250 * time.Millisecond, 500 * time.Millisecond, time.Second, 5 * time.Second, 30 * time.Second,
	}
	retryBounds = &bounds{
		100 * time.Millisecond, time.Second, 10 * time.Second, time.Minute, 5 * time.Minute, 15 * time.Minute,
		time.Hour, 3 * time.Hour, 6 * time.Hour, 12 * time.Hour, day, 3 * day, 7 * day, 30 * day,
	}
)

type histogram struct {
	counts [len(bounds{}) + 1]atomic.Uint64
	micros atomic.Uint64
}

func (h *histogram) observe(b *bounds, d time.Duration) {
	i, _ := slices.BinarySearch(b[:], d)
	h.counts[i].Add(1)
	h.micros.Add(uint64(max(d, 0).Microseconds()))
}

func (h *histogram) snapshot(b *bounds) Histogram {
	out := Histogram{Bounds: slices.Clone(b[:]), Seconds: float64(h.micros.Load()) / 1e6}
	for i := range h.counts {
		out.Count += h.counts[i].Load()
		if i < len(b) {
			out.Counts = append(out.Counts, out.Count)
		}
	}
	return out
}

// counters holds what Stats counts.
type counters struct {
	events           [eventTypes]atomic.Uint64
	verdicts         [StateUnknown]atomic.Uint64
	commits, retries histogram
}

func (s *Store) count(what EventType) uint64 { return s.counters.events[what].Load() }

// CountUnguarded counts a request that an adapter would have guarded, and let through because
// it has no key. A client that should be sending keys shows in Stats.Unguarded.
func (s *Store) CountUnguarded() { s.notify(context.Background(), EventUnguarded, &record{}, nil) }

// Stats returns a snapshot. It reads the running, unknown and unfinished records, and no others.
// With an error it still returns the counters, and whatever else it could read.
func (s *Store) Stats(ctx context.Context) (Stats, error) {
	c := &s.counters
	st := Stats{
		FirstRuns: s.count(EventStarted), Reruns: s.count(EventRestarted), Replays: s.count(EventReplayed),
		Unguarded: s.count(EventUnguarded), Mismatches: s.count(EventMismatch), InProgressRefusals: s.count(EventInProgress),
		UnknownRefusals: s.count(EventHeld), UnavailableRefusals: s.count(EventUnavailable),
		CompletedVerdicts: c.verdicts[StateCompleted].Load(), FailedVerdicts: c.verdicts[StateFailed].Load(),
		RetryableVerdicts: c.verdicts[StateRetryable].Load(), ReconcileErrors: s.count(EventReconcilerFailed),
		Discrepancies: s.count(EventDiscrepancy), Unrecorded: s.count(EventUnrecorded),
		Swept: s.count(EventExpired), UnknownDropped: s.count(EventDropped), DamageSeen: s.count(EventDamage), TooOldRefusals: s.count(EventTooOld),
		Failovers: s.count(EventFailover), Restores: s.count(EventRestored),
		CommitLatency: c.commits.snapshot(commitBounds), RetryDelay: c.retries.snapshot(retryBounds),
	}
	if err := ctx.Err(); err != nil {
		return st, err
	}
	if err := s.outsideTx(ctx); err != nil {
		return st, err
	}
	usage, err := s.driver.Usage(ctx)
	st.Running, st.Completed, st.Failed = usage.Rows[driver.Running], usage.Rows[driver.Completed], usage.Rows[driver.Failed]
	st.Retryable, st.Unknown, st.SweepBacklog = usage.Rows[driver.Retryable], usage.Rows[driver.Unknown], usage.Backlog
	st.FileBytes, st.UsedBytes, st.QuotaBytes = usage.Bytes, usage.UsedBytes, usage.QuotaBytes
	errs := []error{err, s.countRunning(ctx, &st), s.countWaiting(ctx, &st)}
	if s.opts.ReadOnly && s.isShared() {
		errs = append(errs, s.loadRestored(ctx)) // only a store that writes is told of a failover
	}
	if at := s.restored.Load(); at != 0 {
		st.RestoredAt = s.driver.Epoch().Add(time.Duration(at))
	}
	if outbox, ok := s.driver.(driver.Outbox); ok {
		counts, err := outbox.CountMessages(ctx)
		st.Messages, st.ParkedMessages, st.OldestMessage = counts.Messages, counts.Parked, counts.Oldest
		errs = append(errs, err)
	}
	status, err := s.keys.Status(ctx)
	st.Encryption, errs = Encryption(status), append(errs, err)
	return st, cmp.Or(errs...)
}

// countRunning finds the overdue records, and those that only look running on disk.
func (s *Store) countRunning(ctx context.Context, st *Stats) error {
	for rec, err := range s.scan(ctx, driver.Query{Set: driver.AllRunning}) {
		now := s.driver.Now()
		st.countOpen(&rec, now)
		switch {
		case unreadable(err):
		case err != nil:
			return err
		case rec.overdue(now):
			st.Overdue++
			st.OldestOverdue = max(st.OldestOverdue, now.Sub(rec.deadline))
		case rec.state == StateUnknown:
			st.Running, st.Unknown = max(st.Running-1, 0), st.Unknown+1
		case rec.state == StateRetryable:
			st.Running, st.Retryable = max(st.Running-1, 0), st.Retryable+1
		}
	}
	return nil
}

// countWaiting reads the unknown and the unfinished records.
func (s *Store) countWaiting(ctx context.Context, st *Stats) error {
	for _, q := range []driver.Query{{Set: driver.UnknownByDue}, unfinishedRows} {
		for rec, err := range s.scan(ctx, q) {
			if err != nil && !unreadable(err) {
				return err
			}
			now := s.driver.Now()
			st.countOpen(&rec, now)
			if rec.state == StateUnknown {
				st.OldestUnknown = max(st.OldestUnknown, now.Sub(rec.since)-rec.downtime.Disproved)
			}
		}
	}
	return nil
}

// countOpen counts a record that is not final. The driver has taken its archive's rows for completed records.
func (st *Stats) countOpen(rec *record, now driver.Time) {
	st.Completed = max(st.Completed-int64(rec.archive.rows), 0)
	if rec.unfinished() {
		st.Unfinished++
		st.OldestUnfinished = max(st.OldestUnfinished, now.Sub(rec.created)-rec.downtime.Disproved)
	}
}
