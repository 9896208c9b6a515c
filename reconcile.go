package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

// Reconciler finds out what became of an unknown record, usually by looking up its
// OperationID or a note where the effect would be. An error, a panic and the zero
// Verdict all leave the record unknown, to be asked about again.
//
// It is called when a retry arrives, and in the background with backoff; never twice
// at once for one record, and never inside a transaction. Its verdict applies only
// if the record has not changed meanwhile. StateRetryable counts only from a call
// that began Options.QuietPeriod after the record became unknown, unless the verdict is
// Certain.
//
// On PostgreSQL, records that have no kind may be another service's. Their reconciler is
// asked when a retry arrives, and not in the background.
type Reconciler func(ctx context.Context, rec *Record) (Verdict, error)

// Rerun is the [Reconciler] for work that is safe to repeat. It lets the next retry
// run, with no quiet period.
func Rerun(context.Context, *Record) (Verdict, error) {
	return Verdict{State: StateRetryable, Reason: "the work is safe to repeat", Certain: true}, nil
}

const (
	// maxLookups bounds the calls of reconcilers that have not returned, which
	// includes those that ignore their deadline.
	maxLookups = 1024
	// maxBackoff is the longest time between two look-ups in the background.
	maxBackoff = 10 * time.Minute
	// quietMargin is how much longer than its attempt's time limit a quiet period is by default.
	quietMargin = 30 * time.Second
)

// lookups tracks the calls of reconcilers.
type lookups struct {
	mu   sync.Mutex
	byID map[storage.ID]*lookup

	// fresh is set when a record becomes unknown.
	fresh atomic.Bool
	// last and next, the times of the background passes, belong to passMu.
	passMu     sync.Mutex
	last, next storage.Time
}

type lookup struct {
	// over ends when the call returns, at its deadline, or at Close.
	over     context.Context
	resolved atomic.Bool
}

type lookupResult uint8

const (
	notAsked lookupResult = iota
	unresolved
	// resolved means that the record is no longer as it was read.
	resolved
)

// HasReconciler reports whether the store asks a reconciler about unknown records of a kind.
func (s *Store) HasReconciler(kind string) bool {
	return s.opts.Reconcilers[kind] != nil && !s.opts.ReadOnly
}

// reconcilerFor returns the reconciler that may judge a record, or nil.
func (s *Store) reconcilerFor(rec *record) Reconciler {
	if rec.lost {
		return nil // it would find nothing under an empty operation ID
	}
	return s.opts.Reconcilers[rec.kind]
}

// reconcilerForRetry is reconcilerFor with a retry at hand, which shows whose work a record
// with no kind is.
func (s *Store) reconcilerForRetry(rec *record, req *Request) Reconciler {
	adopter := s.opts.Reconcilers[req.Kind]
	if adopter != nil && rec.adoptedBy(req) && !rec.lost && req.Fingerprint.Equal(rec.fingerprint) {
		return adopter
	}
	return s.reconcilerFor(rec)
}

// quietUntil returns when a call that an unknown record's attempt made can no longer land.
func (s *Store) quietUntil(rec *record) storage.Time {
	if s.opts.QuietPeriod > 0 {
		return rec.after(s.opts.QuietPeriod)
	}
	return rec.after(cmp.Or(rec.timeLimit, s.opts.WorkTimeout)).Add(quietMargin)
}

// lookUp asks the reconciler, which may be nil, about an unknown record, or joins the call that is
// already asking, and waits no longer than ctx and the call's deadline. For point,
// see reconcileInTurn.
func (s *Store) lookUp(ctx context.Context, rec *record, reconciler Reconciler, point storage.Time) lookupResult {
	l := s.startLookup(rec, reconciler, point)
	if l == nil {
		return notAsked
	}
	select {
	case <-l.over.Done():
	case <-ctx.Done():
	}
	if l.resolved.Load() {
		return resolved
	}
	return unresolved
}

func (s *Store) startLookup(rec *record, reconciler Reconciler, point storage.Time) *lookup {
	if reconciler == nil || s.opts.ReadOnly || s.gap.Load() != nil {
		return nil
	}
	ls := &s.lookups
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l := ls.byID[rec.id]; l != nil {
		return l
	}
	if len(ls.byID) >= max(maxLookups, s.opts.ReconcileConcurrency) || !s.life.hold(true) {
		return nil
	}
	// The call is not the first caller's: others may join it, and it outlives them all.
	ctx, cancel := context.WithTimeout(s.life.work, s.opts.ReconcileTimeout)
	l := &lookup{over: ctx}
	if ls.byID == nil {
		ls.byID = map[storage.ID]*lookup{}
	}
	ls.byID[rec.id] = l
	go func(seen record) {
		defer func() {
			if p := recover(); p != nil {
				s.reconcilerFailed(&seen, fmt.Errorf("it panicked: %v", p))
			}
			ls.mu.Lock()
			delete(ls.byID, seen.id)
			ls.mu.Unlock()
			s.life.letGo(true)
			cancel()
		}()
		l.resolved.Store(s.reconcileInTurn(ctx, &seen, reconciler, point))
	}(*rec)
	return l
}

// reconcile makes one call, and reports whether the record has changed since it was seen.
func (s *Store) reconcile(ctx context.Context, seen *record, reconciler Reconciler) (changed bool) {
	// What a scan saw may be old, and a reconciler should not be asked twice.
	rec, err := s.load(ctx, seen.id)
	if err != nil {
		return false
	}
	began := s.backend.Now()
	if rec = rec.at(began); rec.state != StateUnknown || rec.kind != seen.kind || rec.operationID != seen.operationID {
		return true
	}
	v := s.ask(ctx, reconciler, &rec, began)
	switch {
	case !v.decides():
		return false
	case v.State == StateRetryable && !v.Certain && began < s.quietUntil(&rec):
		return false // a call that timed out may still land
	}
	v.Reason = clip(cmp.Or(v.Reason, "the reconciler found it "+v.State.String()))
	_, err = s.applyVerdict(context.WithoutCancel(ctx), rec, v, "reconciler")
	if err != nil && !errors.Is(err, storage.ErrConflict) {
		s.reconcilerFailed(&rec, fmt.Errorf("its verdict could not be written: %w", err))
		return false
	}
	return true
}

// ask calls the reconciler, and gives the zero Verdict for an error. A call that is
// late is reported at its deadline, since it may never return.
func (s *Store) ask(ctx context.Context, reconciler Reconciler, rec *record, now storage.Time) Verdict {
	var once sync.Once
	failed := func(err error) { once.Do(func() { s.reconcilerFailed(rec, err) }) }
	defer once.Do(func() {}) // waits for a report that has begun, and rules out a later one
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			failed(fmt.Errorf("it has not answered within the ReconcileTimeout of %v", s.opts.ReconcileTimeout))
		}
	})()
	v, err := reconciler(ctx, rec.export(now, s.backend.Epoch()))
	if err != nil {
		failed(err)
		return Verdict{}
	}
	return v
}

func (s *Store) reconcilerFailed(rec *record, err error) {
	s.meter.reconcileErrors.Add(1)
	s.opts.Logger.Warn("onceward: a reconciler failed", rec.attrs("error", describe(err, ""))...)
}

// Reconciled counts the unknown records that a pass met.
type Reconciled struct {
	// Resolved are no longer unknown, and Unresolved still are.
	Resolved, Unresolved int
	// Skipped were not asked about, usually because their kind has no reconciler.
	Skipped int
}

// Reconcile asks about every unknown record now, without waiting for its backoff.
func (s *Store) Reconcile(ctx context.Context) (Reconciled, error) {
	if err := s.file.outsideTx(ctx); err != nil {
		return Reconciled{}, err
	}
	return s.reconcilePass(ctx, func(*record) (storage.Time, bool) { return storage.Never, true })
}

// reconcilePass asks about the unknown records that wanted picks, for a point of
// their schedule, ReconcileConcurrency at a time.
func (s *Store) reconcilePass(ctx context.Context, wanted func(*record) (point storage.Time, ok bool)) (Reconciled, error) {
	var (
		counts  [resolved + 1]atomic.Int64
		workers sync.WaitGroup
		failure error
	)
	slots := make(chan struct{}, s.opts.ReconcileConcurrency)
	for row, err := range storage.Rows(ctx, s.backend, storage.Query{Set: storage.UnknownByDue, Limit: pageRows}) {
		if failure = cmp.Or(err, ctx.Err()); failure != nil {
			break
		}
		rec, err := s.decode(row)
		if err != nil || rec.expires() <= s.backend.Now() {
			continue
		}
		point, ok := wanted(&rec)
		if !ok {
			continue
		}
		slots <- struct{}{}
		workers.Go(func() {
			counts[s.lookUp(ctx, &rec, s.reconcilerFor(&rec), point)].Add(1)
			<-slots
		})
	}
	workers.Wait()
	return Reconciled{
		Resolved: int(counts[resolved].Load()), Unresolved: int(counts[unresolved].Load()), Skipped: int(counts[notAsked].Load()),
	}, failure
}

// reconcileInBackground asks about each record that has reached a point of its
// schedule since the last pass. The schedule follows from when the record became
// unknown, so backoff costs no memory and no writes.
func (s *Store) reconcileInBackground(ctx context.Context) {
	ls := &s.lookups
	ls.passMu.Lock()
	defer ls.passMu.Unlock()
	s.noticeUnknown(ctx)
	now := s.backend.Now()
	if !ls.fresh.Swap(false) && now < ls.next {
		return
	}
	next := storage.Never
	_, err := s.reconcilePass(ctx, func(rec *record) (storage.Time, bool) {
		if s.reconcilerFor(rec) == nil || rec.kind == "" && s.replica != nil {
			return 0, false
		}
		quiet := s.quietUntil(rec).Sub(max(rec.since, 0))
		next = min(next, nextLookup(rec.since, now, quiet))
		point := lastLookup(rec.since, now, quiet)
		return point, ls.last == 0 || ls.last < point && point <= now
	})
	if err != nil {
		ls.next = 0
		s.choreFailed(ctx, "reconciling", err)
		return
	}
	ls.last, ls.next = now, next
}

// lastLookup returns the latest point of a record's schedule that is not after now,
// or the first if all are.
func lastLookup(since, now storage.Time, quiet time.Duration) storage.Time {
	point := nextLookup(since, now.Add(-maxBackoff), quiet)
	for next := point; next <= now; next = nextLookup(since, next, quiet) {
		point = next
	}
	return point
}

// nextLookup returns the first point of a record's schedule after a time. The
// points are when it became unknown, 1, 2, 4 and so on seconds later up to every
// maxBackoff, and the end of the quiet period.
func nextLookup(since, after storage.Time, quiet time.Duration) storage.Time {
	age := after.Sub(since)
	if age < 0 {
		return since
	}
	point := time.Second
	for point <= age && point < maxBackoff {
		point *= 2
	}
	if point >= maxBackoff {
		point = age - age%maxBackoff + maxBackoff
	}
	if age < quiet {
		point = min(point, quiet)
	}
	return since.Add(point)
}
