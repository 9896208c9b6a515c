package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
)

// Tx is a transaction on what an application keeps in the store's file: its own
// data, its unique constraints and its outbox. It is for one goroutine, and it and
// every slice read through it die when the function that was given it returns.
//
// An error from a constraint or a message, other than a [*ConflictError], rolls the
// transaction back even if the function ignores it. So does damage to the data: see [Bucket].
//
// One function runs at a time and sees what all before it wrote, so keep it short and off
// the network. Their commits then share a flush. It must not call the store or a claim: with
// the context that it was given, such a call gets [ErrInvalid]; with another
// context it cannot be told from another goroutine's, and may wait for ever.
//
// A function may see writes that are not yet durable, and its call returns only once they
// are. So act on what it read only after the call has returned.
//
// Only a store in a file has transactions. On any other, the error matches
// [errors.ErrUnsupported]. [Store.Require] gives that error when the program starts.
type Tx struct {
	store       *Store
	file        *filestore.Tx
	operationID string
	trace       string
	// refusal is why no constraint or message may be added. It is nil under a reservation.
	refusal error
	// broken is the error of a constraint or a message that is missing or half made.
	// It prevents the commit even if the application ignores it.
	broken error
	// damage is what the data has shown. It takes the place of however the function ends.
	damage error
	ended  atomic.Bool
}

// transactor is a driver that keeps the application's data too.
type transactor interface {
	Update(ctx context.Context, id driver.ID, settles bool, fn func(*filestore.Tx) error) error
	View(ctx context.Context, fn func(*filestore.Tx) error) error
}

// noTransactions stands in for a transactor. checkTx keeps its methods from being called.
type noTransactions struct{ transactor }

var errNoTransactions = fmt.Errorf("onceward: Update, View, DoTx, StepTx, CompleteTx and constraints need a store in a file; "+
	"on PostgreSQL keep that data in SQL tables, commit it with the record by postgres.DoTx, and send messages by postgres.Send: %w", errors.ErrUnsupported)

// An Ability is something that only some stores can do.
type Ability uint8

const (
	// FileTransactions is all that takes or gives a [Tx]: [Store.Update], [Store.View], [DoTx], [StepTx],
	// [CompleteTx], constraints, outbox.Send, and the Commit of oncehttp and of oncerpc.
	FileTransactions Ability = iota + 1
	// PostgresTransactions is DoTx, StepTx, Commit and Send of package postgres.
	PostgresTransactions
	// FileMaintenance is [Store.Backup] and [Store.Compact].
	FileMaintenance
	// OwnerLocks is Request.OwnerLock and [Store.Reclaim].
	OwnerLocks
	// Writes is starting work, and every other change. A read-only store lacks it.
	Writes
)

// Require returns an error that matches [errors.ErrUnsupported] if the store lacks any of the abilities.
// Call it where the code that uses them is given its store. A program that is moved to another
// kind of store then fails when it starts, and not at a request. It does no I/O.
//
// Middleware, interceptors and relays check what their own options need.
func (s *Store) Require(abilities ...Ability) error {
	var errs []error
	for _, a := range abilities {
		errs = append(errs, s.lacks(a))
	}
	return errors.Join(errs...)
}

// lacks returns why the store does not have an ability, or nil if it has.
func (s *Store) lacks(a Ability) error {
	switch a {
	case FileTransactions:
		if _, lacking := s.transactor.(noTransactions); lacking {
			return errNoTransactions
		}
	case PostgresTransactions:
		if !s.isShared() {
			return fmt.Errorf("onceward: DoTx, StepTx, Commit and Send of package postgres need a store from postgres.Open; "+
				"with a file, use onceward.DoTx for data in that file, or package oncesql for data in a database: %w", errors.ErrUnsupported)
		}
	case FileMaintenance:
		if _, lacking := s.maintainer.(rowMaintainer); lacking {
			return errNotAFile
		}
	case OwnerLocks:
		if _, inFile := s.driver.(driver.Exclusive); !inFile {
			return fmt.Errorf("%w: only a store in a file takes an OwnerLock; elsewhere, use Run: %w", ErrInvalid, errors.ErrUnsupported)
		}
	case Writes:
		if s.opts.ReadOnly {
			return fmt.Errorf("%w; leave Options.ReadOnly unset: %w", ErrReadOnly, errors.ErrUnsupported)
		}
	default:
		return invalid("%d is not an Ability", a)
	}
	return nil
}

func (s *Store) checkTx(ctx context.Context) error {
	if err := s.lacks(FileTransactions); err != nil {
		return err
	}
	return s.outsideTx(ctx)
}

// txKey finds, in a context, the transaction of a store that the context was made for.
type txKey struct{ store *Store }

var errNested = invalid("the store was called from inside one of its own transactions, which it would wait for; make the call before or after")

// outsideTx refuses a call that could wait for the transaction that makes it. Even a
// read can: behind a writer that is waiting to remap the file.
func (s *Store) outsideTx(ctx context.Context) error {
	if tx, ok := ctx.Value(txKey{s}).(*Tx); ok && !tx.ended.Load() {
		return errNested
	}
	return nil
}

// OperationID is that of the record that commits with the transaction, and is empty
// under [Store.Update] and [Store.View].
func (tx *Tx) OperationID() string { return tx.operationID }

// Update runs fn once, in a write transaction that has no record, and commits it
// durably unless fn returns an error, which comes back as it is, or panics.
//
// An error that matches [ErrOutcomeUnknown] means that the disk failed during the
// commit, which may or may not be there when the file is next opened. After any
// other, nothing was written.
//
// Past the quota it adds no constraint or message, but can still change Data: that
// is how an application deletes its way back under.
func (s *Store) Update(ctx context.Context, fn func(context.Context, *Tx) error) error {
	if err := s.checkTx(ctx); err != nil {
		return err
	}
	leave, err := s.enterTx()
	if err != nil {
		return unavailable(err)
	}
	defer leave()
	run := txRun{tx: Tx{store: s, trace: s.traceOf(ctx)}}
	err = run.update(ctx, driver.ID{}, func(file *filestore.Tx) error {
		run.tx.refusal = s.limiter.Admit(true)
		return run.call(ctx, file, fn)
	})
	switch {
	case err == nil:
		return nil
	case run.err != nil:
		return run.err
	case errors.Is(err, driver.ErrInDoubt):
		return commitInDoubt(err)
	}
	return unavailable(err)
}

// View runs fn on a snapshot that holds only what is durable, and returns its error.
// It waits for no other transaction, but while it lasts the space that they free is
// not reused.
func (s *Store) View(ctx context.Context, fn func(context.Context, *Tx) error) error {
	if err := s.checkTx(ctx); err != nil {
		return err
	}
	defer s.life.Visit()() // reads go on while Shutdown waits, as replays do
	run := txRun{tx: Tx{store: s}}
	err := s.transactor.View(ctx, func(file *filestore.Tx) error { return run.call(ctx, file, fn) })
	run.raise()
	if err != nil && run.err == nil {
		return unavailable(err)
	}
	return run.err
}

// enterTx admits a write transaction like any attempt.
func (s *Store) enterTx() (leave func(), err error) {
	place := &Claim{store: s}
	if err := s.admit(place); err != nil {
		return nil, err
	}
	return func() { s.dismiss(place) }, nil
}

// txRun is one call of an application's function, and how it ended.
type txRun struct {
	tx Tx
	// settles means that work has run, whose outcome is recorded even after Close.
	settles bool
	// err is why the function's writes are rolled back: its own error, or errAborted.
	err error
	// rolledBack stays set where the store's own failure takes the place of err.
	rolledBack bool
	// panicked is what it panicked with.
	panicked any
}

var errAborted = errors.New("the function did not return")

// update runs steps in a write transaction. If the application's function panicked, then so
// does update, once the transaction is rolled back.
func (r *txRun) update(ctx context.Context, id driver.ID, steps func(*filestore.Tx) error) error {
	s := r.tx.store
	if !r.settles {
		var cancel context.CancelFunc
		ctx, cancel = s.life.UntilClose(ctx)
		defer cancel()
	}
	err := s.transactor.Update(ctx, id, r.settles, steps)
	r.raise()
	if err != nil && !errors.Is(err, errRolledBack) {
		r.err = nil // it may rest on writes that never became durable
	}
	if errors.Is(err, context.Canceled) {
		return cmp.Or(context.Cause(s.life.Work), err)
	}
	return err
}

// call keeps a panic in fn from the layers below, which would take it for damage. A Goexit
// unwinds through them, and they roll back and unlock in deferred calls.
func (r *txRun) call(ctx context.Context, file *filestore.Tx, fn func(context.Context, *Tx) error) error {
	s := r.tx.store
	if err := errors.Join(ctx.Err(), context.Cause(s.life.Work)); err != nil && !r.settles {
		return err
	}
	ctx, cancel := s.life.UntilClose(context.WithValue(ctx, txKey{s}, &r.tx))
	defer cancel()

	r.tx.file, r.err, r.rolledBack = file, errAborted, true
	func() {
		defer r.tx.ended.Store(true)
		defer func() {
			r.panicked = recover()
			if r.tx.damage != nil {
				r.panicked, r.err = nil, r.tx.damage
			}
			if r.panicked != nil {
				// The panic is raised again from elsewhere, without this stack.
				s.opts.Logger.Error("onceward: a transaction panicked, and is rolled back", "stack", string(debug.Stack()))
			}
		}()
		r.err = fn(ctx, &r.tx)
		if r.err == nil {
			r.err = r.tx.broken
		}
	}()
	if r.err != nil {
		// The layers below must not mistake the application's error for one of theirs.
		return errRolledBack
	}
	r.rolledBack = false
	return nil
}

var errRolledBack = errors.New("the application rolled the transaction back")

func (r *txRun) raise() {
	if r.panicked != nil {
		panic(r.panicked)
	}
}

func commitInDoubt(err error) error {
	return &triaged{Hold, fmt.Errorf("%w: the commit is on the disk whole or not at all, and a retry after the next Open will tell: %w", ErrOutcomeUnknown, err)}
}

// DoTx is [Do] for work whose whole effect is in the store's file. The work's writes
// and the completed record are one commit, so a crash leaves both or neither, and
// nothing is ever unknown. The work runs at most once in a call: see [Tx] for what
// it may do. A replay or a refusal writes nothing, and waits for no transaction.
//
// Any error, panic or runtime.Goexit rolls the work's writes back, and so does a value
// that cannot be encoded. An error wrapped by [Final] is then stored, and this caller
// and every retry get the same [*FailedError]. Any other leaves the record as it was,
// so that a retry runs.
//
// If the disk fails during the commit, the error matches [ErrOutcomeUnknown]. Once
// the file is opened again, a retry replays or runs.
func DoTx[T any](ctx context.Context, s *Store, req Request, work func(context.Context, *Tx) (T, error)) (v T, replayed bool, err error) {
	if err := errors.Join(s.checkTx(ctx), checkResult[T]()); err != nil {
		return v, false, err
	}
	req.InSteps = false // it has none, so it must not resume an operation that has
	var first T
	op := txOperation{store: s, req: &req, work: encoding(s, work, &first)}
	rec, err := s.reserveOrReplay(ctx, &req, false, func(begun record) (record, error) { return op.start(ctx, begun) })
	if err == nil && rec == nil && op.final != nil {
		err = &FailedError{Message: describe(op.final, "")}
	}
	if err != nil {
		return v, false, err
	}
	if rec == nil {
		return first, false, nil
	}
	v, err = replay[T](rec.Response)
	return v, err == nil, err
}

// encoding makes work yield its value as Do stores it, and leaves in decoded what its
// caller gets.
func encoding[T any](s *Store, work func(context.Context, *Tx) (T, error), decoded *T) func(context.Context, *Tx) (Response, error) {
	return func(ctx context.Context, tx *Tx) (resp Response, err error) {
		v, err := work(ctx, tx)
		if err != nil {
			return resp, err
		}
		if resp.Body, *decoded, err = encodeResult(s.opts.Logger, v); err != nil {
			return resp, fmt.Errorf("%w: the work's value cannot be stored, so its writes are rolled back: %w", ErrInvalid, err)
		}
		return resp, nil
	}
}

// txOperation is one call of DoTx.
type txOperation struct {
	store *Store
	req   *Request
	work  func(context.Context, *Tx) (Response, error)
	// final is the work's error if it has failed for good.
	final error
}

// start makes a whole attempt, of which only the outcome is ever stored.
func (op *txOperation) start(ctx context.Context, begun record) (done record, err error) {
	s := op.store
	leave, err := s.enterTx()
	if err != nil {
		return begun, err
	}
	defer leave()

	ctx, endSpan := s.startAttemptSpan(ctx, &begun)
	defer func() { endSpan(done.state, err) }()
	run := txRun{tx: Tx{store: s, operationID: begun.operationID, trace: begun.trace}}
	done, err = run.complete(ctx, begun.id, func(file *filestore.Tx, stored record) (record, error) {
		if stored.revision != begun.revision {
			return stored, driver.ErrConflict
		}
		result, err := op.attempt(ctx, &run, file)
		if err != nil {
			return stored, err
		}
		return begun.settle(begun.fence, result, s.driver.Now())
	})
	switch {
	case err == nil:
		return done, nil
	case errors.Is(err, driver.ErrInDoubt):
		s.notify(ctx, EventUnrecorded, &begun, err)
		s.opts.Logger.Error("onceward: a commit may not have reached the disk", s.attrs(&begun, "error", err.Error())...)
		return begun, commitInDoubt(err)
	case run.err != nil:
		return begun, rolledBack(ctx, run.err)
	}
	return begun, err
}

// attempt runs the work. If that fails for good, its writes are rolled back and the failure is its outcome.
func (op *txOperation) attempt(ctx context.Context, run *txRun, file *filestore.Tx) (outcome, error) {
	timed, cancel := context.WithTimeout(ctx, op.req.Timeout)
	defer cancel()
	resp, err := run.respond(timed, file, op.work)
	switch {
	case err == nil:
		return outcome{state: StateCompleted, response: resp, referenceOnly: !resp.fits(op.store.opts.MaxResponseBytes)}, nil
	case stateOf(run.err, context.Cause(ctx)) != StateFailed:
		return outcome{}, err
	}
	file.Discard()
	op.final = run.err
	return outcome{state: StateFailed, cause: describe(op.final, "")}, nil
}

// rolledBack sorts the error of work that has left no trace, and hides any Retryable or Final in it.
func rolledBack(ctx context.Context, err error) error {
	_, conflict := errors.AsType[*ConflictError](err)
	cancelled := context.Cause(ctx) // which may be another operation's conflict
	if stateOf(err, cancelled) != StateRetryable && !errors.Is(err, cancelled) && (conflict || errors.Is(err, ErrInvalid)) {
		return &triaged{DeadLetter, err}
	}
	return &triaged{Redeliver, err}
}

func (r *txRun) respond(ctx context.Context, file *filestore.Tx, work func(context.Context, *Tx) (Response, error)) (resp Response, err error) {
	err = r.call(ctx, file, func(ctx context.Context, tx *Tx) (err error) {
		resp, err = work(ctx, tx)
		return err
	})
	return resp, err
}

// complete commits the record that steps makes of the stored one, with whatever else steps wrote.
// Nothing else can write that record meanwhile, so there is no conflict to try again after.
func (r *txRun) complete(ctx context.Context, id driver.ID, steps func(*filestore.Tx, record) (record, error)) (rec record, err error) {
	var (
		s     = r.tx.store
		swap  *driver.Swap
		start time.Time
	)
	cipher, release, err := s.keys.Hold(ctx)
	if err != nil {
		return rec, err
	}
	defer release()
	err = r.update(ctx, id, func(file *filestore.Tx) (err error) {
		row := file.Row()
		if rec, err = s.decode(&row); err != nil {
			return err
		}
		if rec, err = steps(file, rec); err != nil {
			return err
		}
		start, swap = time.Now(), rec.swap(cipher)
		return file.Swap(swap)
	})
	if err == nil {
		s.afterCommit(start, []*record{&rec}, []*driver.Swap{swap})
	}
	return rec, err
}

// CompleteTx is [Claim.CompleteTx] for work under [Do]: it stores finish's value as Do
// would, and the work must return what CompleteTx returns. A value that cannot be
// encoded rolls the writes back.
//
// If the work is cut short before this call, a verdict of completed does not make finish's
// writes. So put the work in steps, or make it safe to repeat and reconcile it with [Rerun].
func CompleteTx[T any](ctx context.Context, c *Claim, finish func(context.Context, *Tx) (T, error)) (v T, err error) {
	if err := checkResult[T](); err != nil {
		return v, err
	}
	if c == nil {
		return v, c.CompleteTx(ctx, nil) // which refuses it
	}
	var decoded T
	if err := c.CompleteTx(ctx, encoding(c.store, finish, &decoded)); err != nil {
		return v, err
	}
	return decoded, nil
}

// CompleteTx commits finish's writes together with the completed record. finish runs
// once, and only if the claim still holds its record: see [Tx] for what it may do. Like
// all settling it is not cancelled by ctx, so finish's context ends only at [Store.Close].
// Work under [Do] uses the function [CompleteTx], whose value Do can replay.
//
// If finish returns an error, which comes back as it is, or panics, its writes are rolled
// back and the claim is still to be settled. The same goes for an error that matches
// [ErrUnavailable]. If the disk fails during the commit, the error matches both
// [ErrNotRecorded] and [ErrOutcomeUnknown]. A nil Claim gets [ErrInvalid].
func (c *Claim) CompleteTx(ctx context.Context, finish func(context.Context, *Tx) (Response, error)) error {
	if c == nil {
		return invalid("there is no claim to complete; work without a key can use Store.Update")
	}
	s := c.store
	if err := s.checkTx(ctx); err != nil {
		return err
	}
	defer s.life.Visit()() // once the store is stopping, it is the claim that keeps it open
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.writing.Unlock()
	run := txRun{tx: Tx{store: s, operationID: c.operationID, trace: c.rec.trace}, settles: true}
	c.mu.Unlock() // so that finish can read the claim

	ctx = context.WithoutCancel(ctx)
	defer func() { // also when finish has panicked
		c.mu.Lock()
		defer c.mu.Unlock()
		c.progress.RolledBack = c.progress.RolledBack || run.rolledBack
	}()
	var (
		from record
		resp Response
	)
	done, err := run.complete(ctx, c.id, func(file *filestore.Tx, stored record) (_ record, err error) {
		stored = stored.at(s.driver.Now())
		if _, err := stored.settle(c.fence, outcome{state: StateCompleted}, s.driver.Now()); err != nil {
			return stored, err // before finish runs
		}
		if resp, err = run.respond(ctx, file, finish); err != nil {
			return stored, err
		}
		resp = resp.clone() // it outlives the transaction, whose pages it may point into
		return c.settling(outcome{state: StateCompleted, response: resp}, &from)(stored, s.driver.Now())
	})

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		c.rec, c.progress.Committed = done, &resp
		c.progress.Uncommitted = c.conclude(ctx, &from, true, nil)
	case run.err != nil:
		return run.err
	case errors.Is(err, errStepUnclear):
		return err
	case errors.Is(err, driver.ErrInDoubt):
		c.progress.Uncommitted = commitInDoubt(c.conclude(ctx, &from, true, err))
	case errors.Is(err, ErrClaimLost):
		c.progress.Uncommitted = c.conclude(ctx, &from, true, err)
	default:
		c.progress.Uncommitted = unavailable(err)
	}
	return c.progress.Uncommitted
}

// CompleteIn is [Claim.Complete] as the last write of a transaction that belongs to the
// application, for packages that provide a driver. join is given the claim's driver, and returns
// that transaction. If it is known not to have committed, the claim stays as it was.
func (c *Claim) CompleteIn(ctx context.Context, resp Response, join func(driver.Driver) (driver.Transaction, error)) error {
	s := c.store
	tx, err := join(s.driver)
	if err != nil {
		return err
	}
	if err := c.lock(ctx); err != nil {
		return err
	}
	defer c.unlock()
	var from record
	err = c.updateIn(ctx, tx, c.settling(outcome{state: StateCompleted, response: resp}, &from))
	if err != nil && !errors.Is(err, ErrClaimLost) && !errors.Is(err, driver.ErrInDoubt) {
		return err
	}
	return c.conclude(ctx, &from, true, err)
}

// updateIn is [Claim.update] as the last write of the application's transaction, which it commits.
func (c *Claim) updateIn(ctx context.Context, tx driver.Transaction, change transition) error {
	s, tried := c.store, false
	read := func() (record, error) {
		if !tried {
			tried = true
			return c.rec, nil
		}
		row, err := tx.Get(ctx, c.id)
		if err != nil {
			return record{}, err
		}
		return s.decode(&row)
	}
	rec, err := s.update(ctx, read, change, func(rec record) (record, error) {
		cipher, release, err := s.keys.Hold(ctx)
		if err != nil {
			return rec, err
		}
		defer release()
		start, swap := time.Now(), rec.swap(cipher)
		tx.Commit(ctx, swap)
		s.afterCommit(start, []*record{&rec}, []*driver.Swap{swap})
		return rec, swap.Err
	})
	if err == nil {
		c.rec = rec
	}
	return err
}
