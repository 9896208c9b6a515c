package onceward

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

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
	// SweepBacklog counts the records that are due to be swept, up to a million.
	SweepBacklog int64
	// FileBytes is the size on disk. UsedBytes is the part that holds data, which is
	// what QuotaBytes limits, if it is not zero.
	FileBytes, UsedBytes, QuotaBytes int64
	// Messages counts what the outbox has yet to deliver, ParkedMessages included, and
	// OldestMessage is the longest that one has waited.
	Messages, ParkedMessages int64
	OldestMessage            time.Duration

	// FirstRuns and Reruns count the first and the later attempts begun.
	FirstRuns, Reruns uint64
	// Replays counts the requests answered from a completed or failed record.
	Replays uint64
	// These count the requests refused with ErrMismatch, ErrInProgress,
	// ErrOutcomeUnknown and ErrUnavailable.
	Mismatches, InProgressRefusals, UnknownRefusals, UnavailableRefusals uint64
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
		if out.Count += h.counts[i].Load(); i < len(b) {
			out.Counts = append(out.Counts, out.Count)
		}
	}
	return out
}

// meter holds the counters of Stats.
type meter struct {
	firstRuns, reruns, replays, unguarded                atomic.Uint64
	mismatches, inProgress, unknownRefusals, unavailable atomic.Uint64
	verdicts                                             [StateUnknown]atomic.Uint64
	reconcileErrors, discrepancies, unrecorded           atomic.Uint64
	swept, unknownDropped, damaged                       atomic.Uint64
	commits, retries                                     histogram
}

// began counts an attempt on a record that stood as rec.
func (m *meter) began(rec *record, arrived storage.Time) {
	if rec.absent() {
		m.firstRuns.Add(1)
		return
	}
	m.reruns.Add(1)
	m.retries.observe(retryBounds, arrived.Sub(rec.created))
}

// answered counts a request that did not run.
func (m *meter) answered(rec *record, answer error, arrived storage.Time) {
	switch {
	case errors.Is(answer, ErrMismatch):
		m.mismatches.Add(1)
		return
	case rec.state == StateRunning:
		m.inProgress.Add(1)
	case rec.state == StateUnknown:
		m.unknownRefusals.Add(1)
	default:
		m.replays.Add(1)
	}
	m.retries.observe(retryBounds, arrived.Sub(rec.created))
}

// CountUnguarded counts a request that an adapter would have guarded, and let through because
// it has no key. A client that should be sending keys shows in Stats.Unguarded.
func (s *Store) CountUnguarded() { s.meter.unguarded.Add(1) }

// Stats returns a snapshot. It reads the running and unknown records, and no others.
// With an error it still returns the counters, and whatever else it could read.
func (s *Store) Stats(ctx context.Context) (Stats, error) {
	m := &s.meter
	census, err := s.backend.Census(ctx)
	st := Stats{
		Running: census.Rows[storage.Running], Completed: census.Rows[storage.Completed], Failed: census.Rows[storage.Failed],
		Retryable: census.Rows[storage.Retryable], Unknown: census.Rows[storage.Unknown],
		SweepBacklog: census.Backlog, FileBytes: census.Bytes, UsedBytes: census.UsedBytes,

		FirstRuns: m.firstRuns.Load(), Reruns: m.reruns.Load(), Replays: m.replays.Load(), Unguarded: m.unguarded.Load(),
		Mismatches: m.mismatches.Load(), InProgressRefusals: m.inProgress.Load(),
		UnknownRefusals: m.unknownRefusals.Load(), UnavailableRefusals: m.unavailable.Load(),
		CompletedVerdicts: m.verdicts[StateCompleted].Load(), FailedVerdicts: m.verdicts[StateFailed].Load(),
		RetryableVerdicts: m.verdicts[StateRetryable].Load(), ReconcileErrors: m.reconcileErrors.Load(),
		Discrepancies: m.discrepancies.Load(), Unrecorded: m.unrecorded.Load(),
		Swept: m.swept.Load(), UnknownDropped: m.unknownDropped.Load(), DamageSeen: m.damaged.Load(),
		CommitLatency: m.commits.snapshot(commitBounds), RetryDelay: m.retries.snapshot(retryBounds),
	}
	if s.file != nil {
		st.QuotaBytes = s.opts.MaxBytes
	}
	err = cmp.Or(err, s.surveyRunning(ctx, &st), s.surveyUnknown(ctx, &st), s.countMessages(ctx, &st))
	return st, err
}

// surveyRunning finds the overdue records, and those that only look running on disk.
func (s *Store) surveyRunning(ctx context.Context, st *Stats) error {
	for rec, err := range s.scan(ctx, storage.Query{Set: storage.AllRunning}) {
		now := s.backend.Now()
		switch {
		case errors.Is(err, ErrDamaged):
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

func (s *Store) surveyUnknown(ctx context.Context, st *Stats) error {
	for row, err := range storage.Rows(ctx, s.backend, storage.Query{Set: storage.UnknownByDue, Limit: pageRows}) {
		if err != nil {
			return err
		}
		if row.Damage == nil {
			st.OldestUnknown = max(st.OldestUnknown, s.backend.Now().Sub(row.Since)-s.downtime(row.Since).Disproved)
		}
	}
	return nil
}
