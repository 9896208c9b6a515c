package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/lifecycle"
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/internal/value"
)

// Verdict says what became of an unknown record. The zero Verdict says that it is
// still unknown.
type Verdict struct {
	// State is StateCompleted (it happened), StateFailed (it failed for good) or
	// StateRetryable (it did not happen, and may run again).
	State State
	// Response is what retries get, if it completed or failed. For work under [Do],
	// its Body is the value as JSON: see [Completed].
	Response Response
	// ResponseGone says that Response is not whole, as after [Claim.OmitResponse]. Only its reference is
	// kept, and retries get [ErrResponseGone]. It is not for a step.
	ResponseGone bool
	// Reason stays on the record. For a failure, it is the message that retries get.
	Reason string
	// Certain says that no call which is still on its way can prove a reconciler's "it did
	// not happen" wrong, as when it has barred the operation ID at the provider. The verdict
	// then applies at once, without the quiet period.
	Certain bool
	// MayHaveHappened goes with StateRetryable for work that is safe to repeat, as opposed to work that
	// did not happen. The record is then unfinished, so the repeat has the same operation ID.
	MayHaveHappened bool
	// WithoutID says that a reconciler did not rely on the operation ID. Its StateRetryable
	// counts for a record with OperationIDLost only if this is set.
	WithoutID bool
}

// Completed returns the verdict that work under [Do] happened, with v as its value.
func Completed[T any](v T) (Verdict, error) {
	body, _, err := roundTrip(v)
	if err != nil {
		return Verdict{}, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return Verdict{State: StateCompleted, Response: Response{Body: body}}, nil
}

func (v *Verdict) decides() bool {
	return v.State == StateCompleted || v.State == StateFailed || v.State == StateRetryable
}

// Resolution is an operator's verdict on one record.
type Resolution struct {
	Scope, Key string
	// Step, if set, is the step that the verdict is about. Its value is the Body of the verdict's Response.
	Step string
	// Revision, if not zero, is the only revision that the verdict may apply to.
	Revision uint64
	// Verdict must have a State and a Reason.
	Verdict Verdict
	// Amend replaces the response and the reason of the verdict that made the record final, and starts its
	// retention again. The State must be the record's. What the work itself stored cannot be amended, nor can a step.
	Amend bool
	// By says who gives it. The default is the name of the context's [Actor], or else "operator".
	By string
	// DryRun makes every check, and returns the record as it would be, without writing it.
	DryRun bool
}

// Resolve applies a verdict to an unknown record at once, with no quiet period,
// and returns the record. It fails with [ErrNotFound], with [ErrInProgress] if
// the work is running, and with [ErrChanged] if the record is in any other state
// or at another revision. Concurrent calls share their flushes. Each verdict has an entry in [Store.Audit].
//
// Each unknown step needs its own verdict before the work may run again. A verdict of completed
// or failed that names no step ends the whole operation, and may also be given to an unfinished one.
func (s *Store) Resolve(ctx context.Context, r Resolution) (*Record, error) {
	id := driver.ID{Scope: r.Scope, Key: r.Key}
	r.By = cmp.Or(r.By, driver.ActorOf(ctx).Name, "operator")
	if err := errors.Join(checkID(id), checkSize("By", r.By, maxNameBytes), checkSize("Step", r.Step, maxNameBytes), s.checkVerdict(&r.Verdict)); err != nil {
		return nil, err
	}
	switch {
	case r.Amend && r.Verdict.State == StateRetryable:
		return nil, invalid("an amendment corrects a response, and never lets work run again")
	case r.Amend && r.Step != "":
		return nil, invalid("a step cannot be amended, since a later attempt may have used its value; resolve the whole operation")
	}
	rec, err := s.resolve(ctx, &r, true)
	if err != nil {
		return nil, err
	}
	return s.export(&rec), nil
}

// resolve applies the verdict of an operator or a reconciler. Only an operator can correct the body of a
// whole operation, so only then is that checked.
func (s *Store) resolve(ctx context.Context, r *Resolution, byOperator bool) (record, error) {
	v := &r.Verdict
	read := func() (record, error) {
		rec, err := s.load(ctx, driver.ID{Scope: r.Scope, Key: r.Key})
		if err != nil {
			return rec, err
		}
		whole, err := s.readArchive(ctx, rec)
		if unreadable(err) && r.Step == "" {
			return rec, nil // an operation that cannot resume can still be closed
		}
		return whole, err
	}
	return s.update(ctx, read, func(rec record, now driver.Time) (next record, err error) {
		referenceOnly := v.ResponseGone || !v.Response.fits(s.opts.MaxResponseBytes)
		switch {
		case r.Amend:
			next, err = rec.amend(v, r.Revision, r.By, referenceOnly, now)
		case r.Step == "":
			next, err = rec.resolve(v, r.Revision, r.By, referenceOnly, now)
		default:
			next, err = rec.resolveStep(r.Step, v, r.Revision, r.By, now)
		}
		switch {
		case err != nil:
		case r.Step != "":
			judged, _ := rec.step(r.Step)
			err = checkStepValue(judged, v)
		case byOperator:
			err = checkBody(rec.shape, v)
		}
		if err == nil && next.valueBytes() > max(rec.valueBytes(), s.opts.MaxResponseBytes) {
			err = invalid("the values of the steps would be over the limit of %d bytes; shorten this one", s.opts.MaxResponseBytes)
		}
		return next, err
	}, func(next record) (record, error) {
		if r.DryRun {
			return next, nil
		}
		if err := s.writeAudited(ctx, s.verdictEntry(ctx, r, &next), &next)[0].Err; err != nil {
			return next, err
		}
		if r.Amend {
			s.opts.Logger.Info("onceward: amended", s.attrs(&next, "by", s.loggable(r.By), "reason", s.loggable(v.Reason))...)
			return next, nil
		}
		s.counters.verdicts[v.State].Add(1)
		event, attrs := next.event(EventResolved, nil), s.attrs(&next, "state", v.State.String(), "by", s.loggable(r.By), "reason", s.loggable(v.Reason))
		if r.Step != "" {
			event.Step, attrs = r.Step, append(attrs, "step", s.loggable(r.Step))
		}
		s.emit(ctx, event)
		s.opts.Logger.Info("onceward: resolved", attrs...)
		return next, nil
	})
}

// verdictEntry returns the audit entry of a verdict or an amendment.
func (s *Store) verdictEntry(ctx context.Context, r *Resolution, rec *record) *driver.AuditEntry {
	e := s.newAuditEntry(ctx, AuditVerdict)
	if r.Amend {
		e.Action = driver.AuditAmend
	}
	e.Scope, e.Key, e.Kind, e.Step, e.OperationID = r.Scope, r.Key, rec.kind, r.Step, rec.operationID
	e.By, e.State, e.Reason = r.By, driver.State(r.Verdict.State), r.Verdict.Reason
	return e
}

// checkBody refuses a body that retries under [Do] could not decode. A verdict may have
// no body, and they then get [ErrResponseGone].
func checkBody(shape string, v *Verdict) error {
	if v.State != StateCompleted || len(v.Response.Body) == 0 {
		return nil
	}
	if err := value.Conforms(shape, v.Response.Body); err != nil {
		return invalid("the work ran under Do, whose retries could not decode this body: %v; give its value as JSON, or no body", err)
	}
	return nil
}

// checkStepValue refuses a value that the next attempt could not use. The operation could then never
// go on, since a step cannot be amended.
func checkStepValue(judged step, v *Verdict) error {
	if v.State != StateCompleted || judged.shape == "" {
		return nil
	}
	if len(v.Response.Body) == 0 {
		return invalid("the step %q returns a value, which the next attempt needs; give it as the body, in JSON", judged.name)
	}
	if err := value.Conforms(judged.shape, v.Response.Body); err != nil {
		return invalid("the next attempt could not decode this body as the value of the step %q: %v; give it as JSON", judged.name, err)
	}
	return nil
}

func (s *Store) checkVerdict(v *Verdict) error {
	switch {
	case !v.decides():
		return invalid("a verdict is completed, failed or retryable, not %v", v.State)
	case strings.TrimSpace(v.Reason) == "":
		return invalid("the verdict has no reason; say how you know")
	case v.State == StateRetryable && !v.Response.empty():
		return invalid("a retryable record has no response; leave it out")
	case !v.Response.fits(s.opts.MaxResponseBytes):
		return invalid("the response is over the limit of %d bytes; shorten it", s.opts.MaxResponseBytes)
	}
	return checkSize("the reason", v.Reason, redact.MaxTextBytes)
}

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
// The reconciler of a step finds that step in rec.Step, and looks up its ID. The reconciler of
// the kind is not asked while a step is unknown.
//
// On PostgreSQL, records that have no kind may be another service's. Their reconciler is
// asked when a retry arrives, and not in the background.
type Reconciler func(ctx context.Context, rec *Record) (Verdict, error)

// Rerun is the [Reconciler] for work that is safe to repeat. It lets the next retry
// run, with no quiet period.
func Rerun(context.Context, *Record) (Verdict, error) {
	return Verdict{State: StateRetryable, Reason: rerunReason, Certain: true, MayHaveHappened: true}, nil
}

const (
	rerunReason = "the work is safe to repeat"
	// lockRetry is how often a retry asks whether another replica's look-up is over.
	lockRetry = 50 * time.Millisecond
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
	byID map[driver.ID]*lookup

	// added has the reconcilers from AddReconciler by name. Its map is replaced under mu, and never modified.
	added atomic.Pointer[map[string]Reconciler]
	// addedAtLast is what added was at the last background pass, and belongs to passMu.
	addedAtLast *map[string]Reconciler

	// fresh is set when a record becomes unknown.
	fresh atomic.Bool
	// digest is the last driver.Shared.UnknownDigest.
	digest atomic.Int64
	// last and next, the times of the background passes, belong to passMu.
	passMu     sync.Mutex
	last, next driver.Time
}

type lookup struct {
	// over ends when the call returns, at its deadline, or at Close.
	over     context.Context
	resolved atomic.Bool
	// skipped means that the call was for the background, and was left to another replica.
	skipped atomic.Bool
}

type lookupResult uint8

const (
	notAsked lookupResult = iota
	unresolved
	// resolved means that the record is no longer as it was read.
	resolved
)

// HasReconciler reports whether the store asks a reconciler about unknown records of a kind, or about their steps.
func (s *Store) HasReconciler(kind string) bool {
	for name := range s.opts.Reconcilers {
		if name == kind || strings.HasPrefix(name, kind+"/") {
			return !s.opts.ReadOnly
		}
	}
	return false
}

// AddReconciler is for packages that bring their own reconciler, such as oncesql. It judges the
// attempts and steps that name it in Request.Reconciler or [ReconciledBy], whatever their kind, and
// no other reconciler is asked about those. The name has no space. A later call replaces an earlier one.
//
// What it looks up must be kept until the record is settled, and for the record's TTL at least. A
// restore or a repeated [Copy] may bring a record that is older, which then waits for an operator.
func (s *Store) AddReconciler(name string, r Reconciler) error {
	if name == "" || strings.Contains(name, " ") || r == nil {
		return invalid("a reconciler needs a function, and a name that has no space")
	}
	ls := &s.lookups
	ls.mu.Lock()
	defer ls.mu.Unlock()
	added := map[string]Reconciler{}
	if earlier := ls.added.Load(); earlier != nil {
		added = maps.Clone(*earlier)
	}
	added[name] = r
	ls.added.Store(&added)
	return nil
}

// named returns the added reconciler that an attempt or a step has named, or nil.
func (ls *lookups) named(reference string) Reconciler {
	added := ls.added.Load()
	if added == nil {
		return nil
	}
	name, _, _ := strings.Cut(reference, " ")
	return (*added)[name]
}

// namesReconciler reports whether the record's attempt or an unknown step has named its reconciler.
func (r *record) namesReconciler() bool {
	return r.reconciler != "" || slices.ContainsFunc(r.steps, func(s step) bool { return s.unknown() && s.reconciler != "" })
}

// A question is what a reconciler can be asked about a record.
type question struct {
	reconciler Reconciler
	// step is empty if the question is about the whole record.
	step string
}

// questions returns what can be asked about an unknown record, which is taken to be of this kind.
func (s *Store) questions(rec *record, kind string) (questions []question) {
	ask := func(step, named string, names ...string) {
		if named != "" {
			if reconciler := s.lookups.named(named); reconciler != nil {
				questions = append(questions, question{reconciler, step})
			}
			return
		}
		for _, name := range names {
			if reconciler := s.opts.Reconcilers[name]; reconciler != nil {
				questions = append(questions, question{reconciler, step})
				return
			}
		}
	}
	for _, step := range rec.steps {
		if step.unknown() {
			ask(step.name, step.reconciler, kind+"/"+step.name, kind+"/*")
		}
	}
	// Under a lost record's empty operation ID, a reconciler would find nothing.
	if !rec.lost && !slices.ContainsFunc(rec.steps, step.unknown) {
		ask("", rec.reconciler, kind)
	}
	return questions
}

func (s *Store) canReconcile(rec *record, kind string) bool { return len(s.questions(rec, kind)) > 0 }

// kindForRetry returns the kind whose reconcilers judge a record. A retry shows whose work a
// record with no kind is.
func (s *Store) kindForRetry(rec *record, req *Request) string {
	if rec.adoptedBy(req) && s.canReconcile(rec, req.Kind) && req.Fingerprint.Equal(rec.fingerprint) {
		return req.Kind
	}
	return rec.kind
}

// quietUntil returns when a call that an unknown record's attempt made can no longer land.
func (s *Store) quietUntil(rec *record) driver.Time {
	if s.opts.QuietPeriod > 0 {
		return rec.after(s.opts.QuietPeriod)
	}
	return rec.after(cmp.Or(rec.timeLimit, s.opts.WorkTimeout)).Add(quietMargin)
}

// lookUp asks the reconcilers of a kind about an unknown record, or joins the call that is
// already asking, and waits no longer than ctx and the call's deadline. For point,
// see reconcileOnce.
func (s *Store) lookUp(ctx context.Context, rec *record, kind string, point driver.Time) lookupResult {
	for {
		l := s.startLookup(rec, kind, point)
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
		// A caller that wants an answer now gets none from a skipped call, and so makes its own.
		if point != driver.Never || !l.skipped.Load() || ctx.Err() != nil {
			return unresolved
		}
	}
}

func (s *Store) startLookup(rec *record, kind string, point driver.Time) *lookup {
	if !s.canReconcile(rec, kind) || s.opts.ReadOnly || s.limiter.Admit(false) != nil {
		return nil
	}
	ls := &s.lookups
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if l := ls.byID[rec.id]; l != nil {
		return l
	}
	if len(ls.byID) >= max(maxLookups, s.opts.ReconcileConcurrency) || !s.life.Hold(true) {
		return nil
	}
	// The call is not the first caller's: others may join it, and it outlives them all.
	ctx, cancel := context.WithTimeout(s.life.Work, s.opts.ReconcileTimeout)
	l := &lookup{over: ctx}
	ls.byID[rec.id] = l
	go func(seen record) {
		defer func() {
			if p := recover(); p != nil {
				s.reconcilerFailed(ctx, &seen, fmt.Errorf("it panicked: %v", p))
			}
			ls.mu.Lock()
			delete(ls.byID, seen.id)
			ls.mu.Unlock()
			s.life.Release(true)
			cancel()
		}()
		changed, skipped := s.reconcileOnce(ctx, &seen, kind, point)
		l.resolved.Store(changed)
		l.skipped.Store(skipped)
	}(*rec)
	return l
}

// reconcileOnce is reconcile, by one replica at a time. point is the point of the
// record's schedule that the call is for, and one replica's call serves for all: the others' are skipped. With
// driver.Never somebody wants an answer now, and waits for the lock.
func (s *Store) reconcileOnce(ctx context.Context, seen *record, kind string, point driver.Time) (changed, skipped bool) {
	for {
		took, err := s.withLock(ctx, seen.id, point, func(ctx context.Context) { changed = s.reconcile(ctx, seen, kind) })
		if err != nil {
			s.taskFailed(ctx, "reconciling", err)
		}
		switch {
		case took || err != nil:
			return changed, false
		case point != driver.Never:
			return false, true
		case !lifecycle.Pause(ctx, lockRetry):
			return false, false
		}
	}
}

// reconcile asks each question once, and reports whether the record has changed since it was seen.
func (s *Store) reconcile(ctx context.Context, seen *record, kind string) (changed bool) {
	asked := map[string]bool{}
	for len(asked) == 0 || ctx.Err() == nil {
		// What a scan saw may be old, and a reconciler should not be asked twice.
		rec, err := s.loadWhole(ctx, seen.id)
		if err != nil {
			return false
		}
		rec = rec.at(s.driver.Now())
		if rec.state != StateUnknown || rec.kind != seen.kind || rec.operationID != seen.operationID {
			return true
		}
		questions := slices.DeleteFunc(s.questions(&rec, kind), func(q question) bool { return asked[q.step] })
		if len(questions) == 0 {
			return false
		}
		asked[questions[0].step] = true
		if s.judge(ctx, &rec, questions[0]) {
			return true
		}
	}
	return false
}

// judge asks one question, applies the verdict if it counts, and reports whether the
// record is now other than unknown, or has changed under it.
func (s *Store) judge(ctx context.Context, rec *record, q question) (changed bool) {
	began := s.driver.Now()
	v := s.ask(ctx, q, rec, began)
	switch {
	case !v.decides():
		return false
	case v.State == StateRetryable && !v.Certain && began < s.quietUntil(rec):
		return false // a call that timed out may still land
	case v.State == StateRetryable && rec.idLost && !v.WithoutID:
		return false // it may have looked under an ID that was never used
	}
	v.Reason = redact.Clip(cmp.Or(v.Reason, "the reconciler found it "+v.State.String()))
	r := Resolution{Scope: rec.id.Scope, Key: rec.id.Key, Step: q.step, Revision: rec.revision, Verdict: v, By: "reconciler"}
	next, err := s.resolve(context.WithoutCancel(ctx), &r, false)
	if err != nil && !errors.Is(err, ErrChanged) && !errors.Is(err, ErrInProgress) && !errors.Is(err, ErrNotFound) {
		s.reconcilerFailed(ctx, rec, fmt.Errorf("its verdict could not be written: %w", err))
		return false
	}
	return err != nil || next.state != StateUnknown
}

// ask calls the reconciler, and gives the zero Verdict for an error. A call that is
// late is reported at its deadline, since it may never return.
func (s *Store) ask(ctx context.Context, q question, rec *record, now driver.Time) (v Verdict) {
	var once sync.Once
	failed := func(err error) { once.Do(func() { s.reconcilerFailed(ctx, rec, err) }) }
	defer once.Do(func() {}) // waits for a report that has begun, and rules out a later one
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			failed(fmt.Errorf("it has not answered within the ReconcileTimeout of %v", s.opts.ReconcileTimeout))
		}
	})()
	exported := rec.export(now, s.driver.Epoch())
	if i := slices.IndexFunc(exported.Steps, func(s StepRecord) bool { return s.Name == q.step }); i >= 0 {
		exported.Step = &exported.Steps[i]
	}
	traced, endSpan := s.startSpan(ctx, SpanLookup, rec, q.step)
	err := errAborted
	defer func() { endSpan(v.State, err) }()
	if v, err = q.reconciler(traced, exported); err != nil {
		failed(err)
		return Verdict{}
	}
	return v
}

func (s *Store) reconcilerFailed(ctx context.Context, rec *record, err error) {
	s.notify(ctx, EventReconcilerFailed, rec, err)
	s.opts.Logger.Warn("onceward: a reconciler failed", s.attrs(rec, "error", s.loggable(describe(err, "")))...)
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
	if err := s.outsideTx(ctx); err != nil {
		return Reconciled{}, err
	}
	return s.reconcilePass(ctx, func(*record) (driver.Time, bool) { return driver.Never, true })
}

// reconcilePass asks about the unknown records that wanted picks, for a point of
// their schedule, ReconcileConcurrency at a time.
func (s *Store) reconcilePass(ctx context.Context, wanted func(*record) (point driver.Time, ok bool)) (Reconciled, error) {
	var (
		counts  [resolved + 1]atomic.Int64
		workers sync.WaitGroup
		failure error
	)
	slots := make(chan struct{}, s.opts.ReconcileConcurrency)
	for row, err := range driver.Rows(ctx, s.driver, driver.Query{Set: driver.UnknownByDue, Limit: driver.PageRows}) {
		failure = cmp.Or(err, ctx.Err())
		if failure != nil {
			break
		}
		rec, err := s.decode(&row)
		if err != nil || rec.expires() <= s.driver.Now() {
			continue
		}
		point, ok := wanted(&rec)
		if !ok {
			continue
		}
		slots <- struct{}{}
		workers.Go(func() {
			counts[s.lookUp(ctx, &rec, rec.kind, point)].Add(1)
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
	added := ls.added.Load()
	if added == nil && len(s.opts.Reconcilers) == 0 {
		return
	}
	if added != ls.addedAtLast {
		ls.addedAtLast, ls.last, ls.next = added, 0, 0 // its records have not been asked about
	}
	if digest, err := s.shared.UnknownDigest(ctx); err == nil && ls.digest.Swap(digest) != digest {
		ls.fresh.Store(true) // another replica has left a record unknown
	}
	now := s.driver.Now()
	if !ls.fresh.Swap(false) && now < ls.next {
		return
	}
	next := driver.Never
	_, err := s.reconcilePass(ctx, func(rec *record) (driver.Time, bool) {
		if !s.canReconcile(rec, rec.kind) || rec.kind == "" && s.isShared() && !rec.namesReconciler() {
			return 0, false
		}
		quiet := s.quietUntil(rec).Sub(max(rec.since, 0))
		next = min(next, nextLookup(rec.since, now, quiet))
		point := lastLookup(rec.since, now, quiet)
		return point, ls.last == 0 || ls.last < point && point <= now
	})
	if err != nil {
		ls.next = 0
		s.taskFailed(ctx, "reconciling", err)
		return
	}
	ls.last, ls.next = now, next
}

// lastLookup returns the latest point of a record's schedule that is not after now,
// or the first if all are.
func lastLookup(since, now driver.Time, quiet time.Duration) driver.Time {
	point := nextLookup(since, now.Add(-maxBackoff), quiet)
	for next := point; next <= now; next = nextLookup(since, next, quiet) {
		point = next
	}
	return point
}

// nextLookup returns the first point of a record's schedule after a time. The
// points are when it became unknown, 1, 2, 4 and so on seconds later up to every
// maxBackoff, and the end of the quiet period.
func nextLookup(since, after driver.Time, quiet time.Duration) driver.Time {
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
