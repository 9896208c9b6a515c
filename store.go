// Package onceward is an idempotency store that lives in a file. A client times out
// and retries; the work happens once, and the retry gets the first answer.
//
// Within one scope and one retention window, the work behind a key starts at most once,
// unless somebody who knows says that it may run again: the work itself, a [Reconciler]
// or an operator. No timer, crash or error says so for them. When the store cannot
// protect work, the work does not run.
//
// [Open] a store once, and run work under [Do]. A crash in the middle leaves the record
// unknown, until a reconciler or the onceward command gives a verdict. Work whose data
// lives in the same file can use [DoTx], which leaves nothing unknown. Work with several
// effects puts each in a [Step], and resumes where it stopped. For net/http, see package oncehttp;
// for tests, oncetest.
package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/encryption"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/lifecycle"
	"github.com/onceward/onceward/internal/logonce"
	"github.com/onceward/onceward/internal/uuid"
)

// Store keeps the records. It is safe for concurrent use, and a program needs one.
type Store struct {
	opts   Options
	driver driver.Driver
	keys   *encryption.Keys
	// These are the driver's optional abilities. One that it lacks has a stand-in, so none is nil.
	shared     driver.Shared
	limiter    driver.Limiter
	maintainer driver.Maintainer
	transactor transactor

	life     lifecycle.Life
	owners   owners
	watchers watchers
	lookups  lookups
	resumes  resumes
	archives archives
	rekeys   rekeys
	counters counters
	faults   logonce.Faults

	// restored is the store time at which the last period ends that the store may have forgotten, or zero.
	restored atomic.Int64
	// changingIDs is held while the setting behind IDs is read and replaced.
	changingIDs sync.Mutex

	// One sweep, one job of maintenance and one write transaction run at a time. So a
	// reservation queues behind one transaction, and not behind all of them.
	sweeping, maintaining ctxmutex.Mutex
}

// Open opens the file at path, or creates it, and locks it for this store alone.
// The lock proves that no earlier owner lives, so whatever was running becomes
// unknown, unless its owner is another process that still holds its Request.OwnerLock.
// A file that Open refuses is left as it was: the error matches
// [ErrLocked], [ErrDamaged], [ErrForeignFile], [ErrNewerFile], [ErrKeyNeeded] or one of package fs.
//
// The lock keeps the onceward command out too. A service lets it in with
// [github.com/onceward/onceward/admin.Serve].
func Open(path string, opts Options) (*Store, error) {
	if path == "" {
		return nil, invalid("the path is empty; name the file that keeps the records")
	}
	if scheme, _, isURL := strings.Cut(strings.ToLower(strings.TrimSpace(path)), "://"); isURL && (scheme == "postgres" || scheme == "postgresql") {
		return nil, invalid("the path is a database's URL, not shown because it may hold a password; open it with postgres.Connect")
	}
	return OpenDriver(fileConnector(path), opts)
}

func fileConnector(path string) driver.Connector {
	return func(config driver.Config) (driver.Driver, error) {
		file, err := filestore.Open(path, config, filestore.Options{})
		if err != nil {
			return nil, fmt.Errorf("opening %q: %w", path, err)
		}
		return file, nil
	}
}

// OpenDriver returns a store on any [driver.Driver]. It is for packages that provide one.
func OpenDriver(connect driver.Connector, opts Options) (*Store, error) {
	s, err := open(connect, opts)
	if err == nil {
		s.startTasks()
	}
	return s, err
}

// open returns a store that does nothing in the background.
func open(connect driver.Connector, opts Options) (*Store, error) {
	if err := opts.prepare(); err != nil {
		return nil, err
	}
	keys, err := opts.loadKeys(context.Background())
	if err != nil {
		return nil, err
	}
	s := &Store{opts: opts, keys: keys, sweeping: ctxmutex.New(), maintaining: ctxmutex.New()}
	s.life.Init()
	s.owners.claims, s.owners.lost = map[*Claim]struct{}{}, map[driver.ID]loss{}
	s.watchers.byID, s.watchers.added = map[driver.ID]*watched{}, make(chan struct{}, 1)
	s.lookups.byID = map[driver.ID]*lookup{}
	s.resumes.slots = make(chan struct{}, opts.ReconcileConcurrency)
	d, err := connect(opts.driverConfig(records{s, keys}))
	if err != nil {
		return nil, err
	}
	s.driver = d
	s.shared = ability[driver.Shared](d, soleOwner{})
	s.limiter = ability[driver.Limiter](d, noLimit{})
	s.maintainer = ability[driver.Maintainer](d, rowMaintainer{s})
	s.transactor = ability[transactor](d, noTransactions{})
	if err := s.startKeys(context.Background()); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if file, ok := d.(driver.Exclusive); ok && !s.maintainer.Wrecked() {
		if err := s.recover(file); err != nil {
			return nil, errors.Join(fmt.Errorf("recovering %q: %w", file.Path(), err), d.Close())
		}
	}
	if err := s.loadRestored(context.Background()); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if err := s.declareAuditTTL(context.Background()); err != nil { // a full disk must not keep the store from opening
		opts.Logger.Warn("onceward: AuditTTL could not be stored, so commands sweep the audit trail by its earlier value", "error", err.Error())
	}
	go s.life.CloseAtEnd(d)
	return s, nil
}

// ability returns d as a T, or the stand-in if it is none.
func ability[T any](d driver.Driver, standIn T) T {
	if able, ok := d.(T); ok {
		return able
	}
	return standIn
}

type noLimit struct{}

func (noLimit) Admit(bool) error { return nil }

// startTasks begins the background work.
func (s *Store) startTasks() {
	if s.isShared() {
		s.life.Go(s.watchReplicas)
	}
	if s.opts.ReadOnly || s.maintainer.Wrecked() {
		return
	}
	s.logGap()
	tasks := []func(context.Context){s.expireClaims}
	if housekeeper, ok := s.driver.(driver.Housekeeper); ok {
		tasks = append(tasks, housekeeper.Tasks()...)
	}
	if s.isShared() {
		tasks = append(tasks, s.recoverOrphans)
	}
	tasks = append(tasks, s.sweepInBackground)
	if s.opts.Keys != nil && s.isShared() {
		tasks = append(tasks, s.followKeys)
	}
	if s.opts.Keys != nil && !s.opts.Salvage {
		tasks = append(tasks, s.rekeyInBackground)
	}
	tasks = append(tasks, s.reconcileInBackground)
	if len(s.opts.Resumers) > 0 {
		tasks = append(tasks, s.resumeInBackground)
	}
	if s.isShared() && s.opts.Reconcilers[""] != nil {
		s.opts.Logger.Warn("onceward: the reconciler for records without a kind is not asked in the background, " +
			"because in a shared database they may be another service's; give the requests a Kind, and register it under that")
	}
	scheduler := ability[driver.Scheduler](s.driver, &s.life)
	for _, task := range tasks {
		scheduler.Schedule(func() { task(s.life.Background) })
	}
}

// Hold keeps the store open and locked until release is called, as running work does: Shutdown
// waits for it, and Close does not. It fails with [ErrClosed] once the store is stopping.
func (s *Store) Hold() (release func(), err error) {
	if !s.life.Hold(true) {
		return nil, ErrClosed
	}
	return sync.OnceFunc(func() { s.life.Release(true) }), nil
}

// Context ends when [Store.Close] is called, or when a shutdown is over. Work under [Store.Hold] should end with it.
func (s *Store) Context() context.Context { return s.life.Work }

// Go runs task in the background for the rest of the store's life. Its context ends when nothing
// holds the store any more, and the lock is kept until it returns. If that time has come already,
// Go runs it at once, so that it can clean up.
func (s *Store) Go(task func(context.Context)) { s.life.Go(task) }

// Shutdown refuses new reservations, waits for running work, claims and
// reconcilers to end, and closes the file. Replays are served meanwhile.
//
// If ctx ends first, Shutdown returns its error. The file stays locked while
// anything still runs, and closes by itself afterwards. Call Close to cancel
// what is left.
func (s *Store) Shutdown(ctx context.Context) error {
	if err := s.outsideTx(ctx); err != nil {
		return err
	}
	s.life.Stop()
	return s.life.Wait(ctx)
}

// Close cancels the contexts of running work and reconcilers, and does not wait
// for them. If there are none, the file is closed when it returns. Otherwise the
// file stays locked, and the work can still record its outcome, until the last
// of them returns: a second process must not take it for dead.
//
// Claims taken by hand do not keep the file open, and become unknown.
func (s *Store) Close() error {
	busy := s.life.Stop()
	s.life.CancelWork(ErrClosed)
	for _, c := range s.owners.list() {
		if c.leased {
			s.dismiss(c)
		}
	}
	if busy {
		return nil
	}
	return s.life.Wait(context.Background())
}

// Driver returns what keeps the records, for a package that uses its other abilities.
// Rows must be written through the store alone.
func (s *Store) Driver() driver.Driver { return s.driver }

// Options returns the store's options, with their defaults filled in.
func (s *Store) Options() Options {
	opts := s.opts
	opts.Reconcilers, opts.Resumers = maps.Clone(opts.Reconcilers), maps.Clone(opts.Resumers)
	return opts
}

// A transition is one of the functions in record.go, with its arguments.
type transition func(rec record, now driver.Time) (record, error)

// A writer stores a record, and returns it with its new revision.
type writer func(record) (record, error)

// update is the one loop in which a record changes. It reads the record, applies a transition
// to what retention has left of it, and writes the result if the revision is still the one
// read. Otherwise it starts again. It returns the last record that the transition returned.
func (s *Store) update(ctx context.Context, read func() (record, error), change transition, write writer) (record, error) {
	for range maxConflicts {
		stored, err := read()
		if err != nil {
			return stored, err
		}
		now := s.driver.Now()
		current := &stored
		if stored.isDue(now) {
			current = new(stored.at(now))
		}
		next, err := change(*current, now)
		if err != nil {
			return next, err
		}
		next, err = write(next)
		if err == nil && stored.state == StateUnknown && stored.expires() <= now {
			s.noteDropped(ctx, &stored)
		}
		if !errors.Is(err, driver.ErrConflict) {
			return next, err
		}
	}
	return record{}, errContended
}

// updateKey is update with the usual read and write.
func (s *Store) updateKey(ctx context.Context, id driver.ID, change transition) (record, error) {
	read := func() (record, error) { return s.load(ctx, id) }
	return s.update(ctx, read, change, s.writer(ctx))
}

// writer returns the usual writer for update.
func (s *Store) writer(ctx context.Context) writer {
	return func(rec record) (record, error) {
		err := s.write(ctx, &rec)
		return rec, err
	}
}

// Reserve takes the key for the caller, or says what became of it. With a nil
// error there is either a claim, which is durable and which the caller must
// settle, or a completed record. The record also comes with [ErrInProgress],
// [ErrOutcomeUnknown], [ErrResponseGone] and a [*FailedError].
//
// The claim has a lease of req.Timeout, after which the record becomes unknown.
// If ctx ends, Reserve returns a claim or leaves no reservation.
func (s *Store) Reserve(ctx context.Context, req Request) (*Claim, *Record, error) {
	return s.reserve(ctx, &req, true)
}

func (s *Store) reserve(ctx context.Context, req *Request, leased bool) (c *Claim, answer *Record, err error) {
	answer, err = s.reserveOrReplay(ctx, req, leased, func(begun record) (_ record, err error) {
		c, err = s.claim(ctx, &begun, req.restored)
		return begun, err
	})
	return c, answer, err
}

// reserveOrReplay answers a request from its record. If the work is to run, it has start write
// the attempt, and returns no record.
func (s *Store) reserveOrReplay(ctx context.Context, req *Request, leased bool, start writer) (*Record, error) {
	if err := req.prepare(&s.opts); err != nil {
		return nil, err
	}
	var (
		arrived = s.driver.Now()
		wait    *waiter
		asked   bool
	)
	if req.hasAge() {
		req.locate(arrived, s.driver.Epoch())
	}
	var guessErr error
	if s.expectsNewKey() {
		var rec record
		if rec, guessErr = s.startUnread(req, leased, start); guessErr == nil {
			s.noteStart(ctx, &rec, arrived)
			return nil, nil
		}
	}
	defer func() { wait.stop() }()
	for {
		var answer error
		read := func() (record, error) { return s.loadFor(ctx, req) }
		rec, err := s.update(ctx, read, func(rec record, now driver.Time) (next record, err error) {
			if rec.outlivedBy(req, now) {
				answer = errOutlived
				return rec, answer
			}
			req.restored = driver.Time(s.restored.Load())
			next, answer = rec.begin(req, leased, now)
			if answer != nil {
				return next, answer
			}
			return s.admitAttempt(next, rec.absent())
		}, start)

		switch {
		case err == nil:
			s.noteStart(ctx, &rec, arrived)
			return nil, nil
		case errors.Is(answer, errCompleted):
			s.noteAnswer(ctx, &rec, answer, arrived)
			return s.export(&rec), nil
		case answer == nil || errors.Is(answer, ErrInvalid) || errors.Is(answer, errNeedsSteps):
			return nil, s.refuse(ctx, req, err)
		case req.resumes != 0:
			return nil, answer
		case errors.Is(answer, ErrInProgress) && errors.Is(guessErr, driver.ErrInDoubt):
			return nil, s.refuse(ctx, req, guessErr) // the reservation may be this request's own

		case errors.Is(answer, errOutlived):
			if err := s.setAside(ctx, rec, req); err != nil {
				return nil, s.refuse(ctx, req, err)
			}
			continue
		case errors.Is(answer, errForgotten):
			if err := s.recall(ctx, req); err != nil {
				return nil, s.refuse(ctx, req, err)
			}
			continue
		case errors.Is(answer, ErrTooOld):
			s.notify(ctx, EventTooOld, &record{id: req.id(), kind: req.Kind}, answer)
			return nil, answer

		case errors.Is(answer, ErrInProgress) && req.Wait > 0 && wait == nil:
			// Start watching, then look again, so that no change falls in between.
			if wait, err = s.watch(req.id(), req.Wait); err != nil {
				return nil, s.refuse(ctx, req, err)
			}
			continue
		case errors.Is(answer, ErrInProgress) && wait != nil:
			if wait.next(ctx) {
				continue
			}
			if ctx.Err() != nil {
				answer = fmt.Errorf("%w: %w", answer, ctx.Err())
			}

		case errors.Is(answer, ErrOutcomeUnknown) && !asked:
			asked = true
			if s.lookUp(ctx, &rec, s.kindForRetry(&rec, req), driver.Never) == resolved {
				continue
			}
		}
		s.noteAnswer(ctx, &rec, answer, arrived)
		if errors.Is(answer, ErrMismatch) {
			return nil, answer // the record is another request's business
		}
		return s.export(&rec), answer
	}
}

// admitAttempt gives an attempt that has begun its operation ID, and asks the driver whether it may start.
func (s *Store) admitAttempt(begun record, newKey bool) (record, error) {
	if begun.operationID == "" {
		begun.operationID = uuid.New().String()
	}
	return begun, s.limiter.Admit(newKey)
}

// expectsNewKey reports whether to try startUnread. A Tracer would see an attempt in each wrong guess.
func (s *Store) expectsNewKey() bool {
	guesser, ok := s.driver.(driver.Guesser)
	_, traced := s.opts.Observer.(Tracer)
	return ok && !traced && guesser.ExpectsNewKey()
}

// startUnread starts the first attempt on a key without reading it. The write fails if the key has a
// record, so a wrong guess costs only time. Its error is no answer to the request.
func (s *Store) startUnread(req *Request, leased bool, start writer) (record, error) {
	req.restored = driver.Time(s.restored.Load())
	begun, err := record{id: req.id(), guessed: true}.begin(req, leased, s.driver.Now())
	if err != nil {
		return begun, err
	}
	if begun, err = s.admitAttempt(begun, true); err != nil {
		return begun, err
	}
	return start(begun)
}

// errOutlived means that a record no longer holds its derived key.
var errOutlived = errors.New("the key is a new request's")

// setAside frees the key of an unknown or unfinished record, which it first copies to another key.
func (s *Store) setAside(ctx context.Context, rec record, req *Request) error {
	whole, err := s.readArchive(ctx, rec)
	if err != nil {
		return err
	}
	aside, err := whole.unarchived().setAside(req, s.driver.Now())
	if err != nil {
		return nil //nolint:nilerr // the record has changed, and the caller reads it again
	}
	// A conflict means that another request has taken the same step.
	if err := s.write(ctx, new(aside)); err != nil && !errors.Is(err, driver.ErrConflict) {
		return err
	}
	switch err := s.write(ctx, new(whole.removed())); {
	case errors.Is(err, driver.ErrConflict):
		s.dropIfOvertaken(ctx, &aside, rec.id)
		return nil
	case err != nil:
		return err
	}
	// If this fails, the record is still listed, and waits for an operator.
	_, _ = s.updateKey(ctx, aside.id, func(rec record, _ driver.Time) (record, error) { return rec.confirm() })
	s.opts.Logger.Warn("onceward: a derived key is used again after its retention, and its "+rec.state.String()+" record has a new key", s.attrs(&aside)...)
	return nil
}

// dropIfOvertaken deletes the copy that setAside made, if the operation has gone on under its own key.
func (s *Store) dropIfOvertaken(ctx context.Context, aside *record, original driver.ID) {
	rec, err := s.read(ctx, original)
	if err == nil && !rec.absent() && rec.operationID == aside.operationID && rec.created <= aside.since {
		_, _ = s.updateKey(ctx, aside.id, func(rec record, _ driver.Time) (record, error) { return rec.purge() })
	}
}

// recall stores the unknown record of a request that is older than a restore.
func (s *Store) recall(ctx context.Context, req *Request) error {
	rec, err := s.updateKey(ctx, req.id(), func(rec record, now driver.Time) (record, error) {
		next, err := rec.recall(req, now)
		if err != nil {
			return rec, err
		}
		next.operationID = cmp.Or(next.operationID, uuid.New().String())
		return next, s.limiter.Admit(true)
	})
	if errors.Is(err, errWrongState) {
		return nil // a duplicate has done it
	}
	if err == nil {
		s.noteInterrupted(ctx, &rec)
	}
	return err
}

// refuse explains why a request got neither a claim nor an answer.
func (s *Store) refuse(ctx context.Context, req *Request, cause error) error {
	if _, explained := cause.(*triaged); explained || errors.Is(cause, ErrInvalid) { //nolint:errorlint // only DoTx's own
		return cause
	}
	if !errors.Is(cause, context.Canceled) {
		s.notify(ctx, EventUnavailable, &record{id: req.id(), kind: req.Kind}, cause)
	}
	return unavailable(cause)
}

// Get returns the record for a key, or [ErrNotFound] if there is none or it has expired.
func (s *Store) Get(ctx context.Context, scope, key string) (*Record, error) {
	id := driver.ID{Scope: scope, Key: key}
	if err := checkID(id); err != nil {
		return nil, err
	}
	rec, err := s.loadWhole(ctx, id)
	if err != nil {
		return nil, err
	}
	rec = rec.at(s.driver.Now())
	if rec.absent() {
		return nil, ErrNotFound
	}
	return s.export(&rec), nil
}

// Health returns nil if the store takes new reservations, and otherwise the reason why not.
// After a failed flush it takes none until it is opened again, so a supervisor can restart
// the program then. A restart does not cure a full disk, a reached quota or a [Gap].
func (s *Store) Health(ctx context.Context) error {
	if s.life.Stopping() {
		return ErrClosed
	}
	if err := s.outsideTx(ctx); err != nil {
		return err
	}
	if err := s.driver.Health(ctx); err != nil {
		return err
	}
	if err := s.keys.Ready(ctx); err != nil {
		return err
	}
	return s.limiter.Admit(true)
}

func (s *Store) export(rec *record) *Record { return rec.export(s.driver.Now(), s.driver.Epoch()) }

// loadFor loads the record that a request names. It reads a large one only after
// the request's AwaitMemory has returned.
func (s *Store) loadFor(ctx context.Context, req *Request) (record, error) {
	if req.AwaitMemory == nil {
		return s.load(ctx, req.id())
	}
	rec, err := s.load(driver.SmallRowsOnly(ctx), req.id())
	large, isLarge := errors.AsType[*driver.LargeRowError](err)
	if !isLarge {
		return rec, err
	}
	if err := req.AwaitMemory(ctx, large.Size); err != nil {
		return record{}, err
	}
	req.AwaitMemory = nil
	return s.load(ctx, req.id())
}

// load reads a record, and first ends its attempt if the owner has gone. If that cannot be
// written, the record is returned as if it had been.
func (s *Store) load(ctx context.Context, id driver.ID) (record, error) {
	rec, err := s.read(ctx, id)
	if err != nil || rec.state != StateRunning {
		return rec, err
	}
	var writeErr error
	rec, err = s.update(ctx, s.readAfter(ctx, rec), s.interruptOrphan, func(rec record) (record, error) {
		writeErr = s.write(ctx, &rec)
		return rec, writeErr
	})
	switch {
	case err == nil:
		s.noteInterrupted(ctx, &rec)
	case !errors.Is(err, errWrongState) && !errors.Is(err, writeErr):
		return rec, err
	}
	return rec, nil
}

// readAfter returns a read for update. Its first call returns known, and later calls read the driver.
func (s *Store) readAfter(ctx context.Context, known record) func() (record, error) {
	used := false
	return func() (record, error) {
		if used {
			return s.read(ctx, known.id)
		}
		used = true
		return known, nil
	}
}

// read returns a record exactly as it is stored.
func (s *Store) read(ctx context.Context, id driver.ID) (record, error) {
	if err := s.outsideTx(ctx); err != nil {
		return record{id: id}, err
	}
	return s.decode(new(s.get(ctx, id)))
}

// get returns a row, with any error as its Damage.
func (s *Store) get(ctx context.Context, id driver.ID) driver.Row {
	row, err := s.driver.Get(ctx, id)
	if err == nil {
		err = driver.CheckRowSize(ctx, len(row.Data))
	}
	if err != nil {
		return driver.Row{ID: id, Damage: err}
	}
	return row
}

// decode reports the damage that it meets.
func (s *Store) decode(row *driver.Row) (rec record, err error) {
	err = rec.decode(row, s.keys.Cipher())
	if errors.Is(err, driver.ErrPlaintext) { // a rekey may have ended since the row was read
		*row = s.get(context.Background(), row.ID)
		err = rec.decode(row, s.keys.Cipher())
	}
	if errors.Is(err, ErrDamaged) {
		s.reportDamage(err)
	}
	if !rec.absent() {
		rec.downtime = s.driver.Downtime(rec.since)
	}
	return rec, err
}

// write stores rec if its revision is still the stored one, and gives it the new one.
func (s *Store) write(ctx context.Context, rec *record) error {
	return s.writeAll(ctx, rec)[0].Err
}

// writeAll is write for records that share a commit but not its result.
func (s *Store) writeAll(ctx context.Context, recs ...*record) []*driver.Swap {
	return s.writeAudited(ctx, nil, recs...)
}

// writeAudited is writeAll with an audit entry, or nil, which counts the records that are written.
func (s *Store) writeAudited(ctx context.Context, entry *driver.AuditEntry, recs ...*record) []*driver.Swap {
	if len(recs) == 0 {
		return nil
	}
	swaps := make([]*driver.Swap, len(recs))
	cipher, release, err := s.holdCipher(ctx)
	if err != nil {
		for i, rec := range recs {
			swaps[i] = &driver.Swap{Row: driver.Row{ID: rec.id}, Err: err}
		}
		return swaps
	}
	defer release()
	for i, rec := range recs {
		swaps[i] = rec.swap(cipher)
		swaps[i].Audit = entry
	}
	start := time.Now()
	s.driver.Swap(ctx, swaps...)
	s.afterCommit(start, recs, swaps)
	return swaps
}

// holdCipher returns the cipher for a write, or why the caller may not make one. Call release once the write has its result.
func (s *Store) holdCipher(ctx context.Context) (c driver.Cipher, release func(), err error) {
	if err := s.outsideTx(ctx); err != nil {
		return nil, nil, err
	}
	return s.keys.Hold(ctx)
}

func (r *record) swap(c driver.Cipher) *driver.Swap {
	repeatable := r.state == StateRunning && !r.inDoubt()
	return &driver.Swap{Row: r.row(c), From: r.revision, Lease: r.startUnder, Guessed: r.guessed, Repeatable: repeatable}
}

// afterCommit gives each record whose swap is durable its new revision, and wakes those who wait for it.
func (s *Store) afterCommit(start time.Time, recs []*record, swaps []*driver.Swap) {
	wrote := false
	for i, rec := range recs {
		if swaps[i].Err != nil {
			continue
		}
		wrote = true
		rec.revision, rec.startUnder, rec.guessed = swaps[i].Row.Revision, 0, false
		rec.fence = cmp.Or(rec.fence, rec.revision)
		if rec.state == StateUnknown && s.canReconcile(rec, rec.kind) {
			s.lookups.fresh.Store(true)
		}
		if s.canResume(rec) {
			s.resumes.fresh.Store(true)
		}
		if rec.leftArchive {
			s.archives.stale.Store(true)
		}
		s.watchers.wake(rec.id)
	}
	if wrote {
		s.counters.commits.observe(commitBounds, time.Since(start))
	}
}
