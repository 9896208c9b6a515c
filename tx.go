package onceward

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"sync/atomic"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/storage"
)

// Tx is a transaction on what an application keeps in the store's file: its own
// data, its unique constraints and its outbox. It is for one goroutine, and it and
// every slice read through it die when the function that was given it returns.
//
// An error from a constraint or a message, other than a [*ConflictError], rolls the
// transaction back even if the function ignores it.
//
// There is one writer at a time, and every reservation waits for it, so keep the
// function short and off the network. It must not call the store or a claim: with
// the context that it was given, such a call gets [ErrInvalid]; with another
// context it cannot be told from another goroutine's, and may wait for ever.
//
// Only a store in a file has transactions. On any other, the error matches
// [errors.ErrUnsupported].
type Tx struct {
	store       *Store
	bolt        *bbolt.Tx
	operationID string
	// refusal is why no constraint or message may be added. It is nil under a reservation.
	refusal error
	// sent is set once the relay has something to wake for.
	sent bool
	// broken is the error of a constraint or a message that is missing or half made.
	// It prevents the commit even if the application ignores it.
	broken error
	ended  atomic.Bool
}

// transactions is what a store keeps for them.
type transactions struct {
	// turn is taken before the file's writer. So a reservation queues behind one
	// transaction and not all of them, and a final failure is stored before a
	// duplicate can start.
	turn chan struct{}
	// posted wakes the relay.
	posted   chan struct{}
	relaying atomic.Bool
}

func (t *transactions) init() { t.turn, t.posted = make(chan struct{}, 1), make(chan struct{}, 1) }

// Data returns the application's own root bucket, in which the store keeps nothing.
// Its values have no checksums. Do not reach past it with its Tx method.
func (tx *Tx) Data() *bbolt.Bucket { return tx.bolt.Bucket(dataBucket) }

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
	leave, err := s.enterTx(ctx)
	if err != nil {
		return unavailable(err)
	}
	defer leave()
	run := txRun{tx: Tx{store: s, refusal: s.refusesAdditions()}}
	err = run.write(ctx, func(t *table) error { return run.call(ctx, t.tx, fn) })
	switch {
	case err == nil:
		return nil
	case run.err != nil:
		return run.err
	case run.inDoubt(err):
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
	defer s.life.visit()() // reads go on while Shutdown waits, as replays do
	run := txRun{tx: Tx{store: s}}
	err := s.view(ctx, func(tx *bbolt.Tx) error { return run.call(ctx, tx, fn) })
	if run.raise(); err != nil && run.err == nil {
		return unavailable(err)
	}
	return run.err
}

var errNoTransactions = fmt.Errorf("onceward: transactions, constraints and the outbox need a store in a file; "+
	"on PostgreSQL keep that data in SQL tables, and commit it with the record by postgres.DoTx: %w", errors.ErrUnsupported)

func (s *Store) checkTx(ctx context.Context) error {
	if s.file == nil {
		return errNoTransactions
	}
	return s.file.outsideTx(ctx)
}

// enterTx admits a write transaction like any attempt, and waits for its turn.
func (s *Store) enterTx(ctx context.Context) (leave func(), err error) {
	if err := s.file.displaced(); err != nil {
		return nil, err
	}
	place := &Claim{store: s}
	if err := s.admit(place); err != nil {
		return nil, err
	}
	select {
	case s.txs.turn <- struct{}{}:
		return func() {
			<-s.txs.turn
			s.dismiss(place)
		}, nil
	case <-ctx.Done():
		err = ctx.Err()
	case <-s.life.work.Done():
		err = ErrClosed
	}
	s.dismiss(place)
	return nil, err
}

// txRun is one call of an application's function, and how it ended.
type txRun struct {
	tx Tx
	// settles means that work has run, whose outcome is recorded even after Close.
	settles bool
	// err is why the function's writes are rolled back: its own error, or errAborted.
	err error
	// panicked is what it panicked with.
	panicked any
	// committing is set once only the commit is left to do.
	committing bool
}

var errAborted = errors.New("the function did not return")

// write runs steps in a write transaction. If the application's function
// panicked, then so does write, once the transaction is rolled back.
func (r *txRun) write(ctx context.Context, steps func(*table) error) error {
	s := r.tx.store
	err := s.update(ctx, func(t *table) error {
		if r.settles {
			t.lower(ordinary)
		} else {
			t.lower(application)
		}
		err := steps(t)
		r.committing = err == nil
		return err
	})
	if r.raise(); err == nil && r.tx.sent {
		s.txs.wakeRelay()
	}
	return err
}

// call keeps a panic in fn from the layers below, which would take it for damage. A Goexit
// unwinds through them, and they roll back and unlock in deferred calls.
func (r *txRun) call(ctx context.Context, bolt *bbolt.Tx, fn func(context.Context, *Tx) error) error {
	s := r.tx.store
	if err := errors.Join(ctx.Err(), context.Cause(s.life.work)); err != nil && !r.settles {
		return err
	}
	ctx, cancel := context.WithCancelCause(context.WithValue(ctx, txKey{s.file}, &r.tx))
	defer cancel(nil)
	defer context.AfterFunc(s.life.work, func() { cancel(ErrClosed) })()

	r.tx.bolt, r.err = bolt, errAborted
	func() {
		defer r.tx.ended.Store(true)
		defer func() {
			if r.panicked = recover(); r.panicked != nil {
				// The panic is raised again from elsewhere, without this stack.
				s.opts.Logger.Error("onceward: a transaction panicked, and is rolled back", "stack", string(debug.Stack()))
			}
		}()
		if r.err = fn(ctx, &r.tx); r.err == nil {
			r.err = r.tx.broken
		}
	}()
	if r.err != nil {
		// The layers below must not mistake the application's error for one of theirs.
		return errRolledBack
	}
	return nil
}

var errRolledBack = errors.New("the application rolled the transaction back")

func (r *txRun) raise() {
	if r.panicked != nil {
		panic(r.panicked)
	}
}

// inDoubt reports whether a failed write may be on the disk all the same.
func (r *txRun) inDoubt(err error) bool {
	traceless := errors.Is(err, boltfile.ErrFull) || errors.Is(err, ErrDamaged)
	return err != nil && r.committing && (!traceless || errors.Is(err, boltfile.ErrFailed))
}

func commitInDoubt(err error) error {
	return &triaged{Hold, fmt.Errorf("%w: the commit is on the disk whole or not at all, and a retry after the next Open will tell: %w", ErrOutcomeUnknown, err)}
}

var (
	errTxEnded    = invalid("the transaction has ended; use a Tx only inside the function that was given it")
	errTxReadOnly = invalid("View cannot write; use Update, DoTx or CompleteTx")
)

// use runs one of the store's own operations inside the application's function,
// where a damaged page must not pass for the application's panic.
func (tx *Tx) use(writes bool, op func() error) (err error) {
	switch {
	case tx == nil || tx.bolt == nil || tx.ended.Load():
		return errTxEnded
	case writes && !tx.bolt.Writable():
		return errTxReadOnly
	}
	defer func() {
		if p := recover(); p != nil {
			err = storage.Damaged(storage.ID{}, fmt.Sprintf("a page cannot be read (%v)", p))
		}
		if errors.Is(err, ErrDamaged) {
			tx.store.reportDamage(err)
		}
		if _, conflict := errors.AsType[*ConflictError](err); err != nil && !conflict {
			tx.broken = err
		}
	}()
	return op()
}

// room refuses to add a constraint or a message past the quota, or while the store has a gap.
func (tx *Tx) room() error {
	if tx.refusal != nil {
		return unavailable(tx.refusal)
	}
	return nil
}
