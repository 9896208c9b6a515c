package oncesql

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward"
)

const (
	// slowStart is how long after its reservation an attempt trusts that a bar against it would still
	// be there. A later one asks the store, which the usual one must not: it holds a connection
	// meanwhile, and the store may need one of the same pool.
	slowStart = time.Hour
	// maxPasses bounds the tries at passing a bar, each of which another bar can spoil.
	maxPasses = 10
)

// An Option changes how a transaction runs.
type Option func(*sql.TxOptions)

// Isolation runs the transaction at that level, and not at the database's default. A serialization
// failure is like any other error: the transaction is rolled back, and a retry runs.
func Isolation(level sql.IsolationLevel) Option {
	return func(o *sql.TxOptions) { o.Isolation = level }
}

// workFunc has the effect, and returns the response to keep with it.
type workFunc func(context.Context, *sql.Tx) (onceward.Response, error)

// An attempt runs work for a claim, or for one of its steps. See receipt.go for its row.
type attempt struct {
	*attachment
	// claim is nil for work that has no key, and so no receipt.
	claim *onceward.Claim
	id    string
	ttl   time.Duration
	// began is from before the store knew of the attempt or the step.
	began  time.Time
	isStep bool
	txOpts []Option
	work   workFunc
	// request is the fingerprint that the receipt keeps.
	request onceward.Fingerprint

	// started means that the work was called. resp is its response, and result what its receipt holds.
	started bool
	resp    onceward.Response
	result  []byte
}

// newAttempt is called once the attempt or the step has begun, so that the record has its reference.
func (a *attachment) newAttempt(c *onceward.Claim, step string, began time.Time, opts []Option) *attempt {
	at := &attempt{attachment: a, claim: c, began: began, isStep: step != "", txOpts: opts}
	if c == nil {
		return at
	}
	rec := c.Record()
	reference := rec.Reconciler
	if i := slices.IndexFunc(rec.Steps, func(s onceward.StepRecord) bool { return s.Name == step }); i >= 0 {
		reference = rec.Steps[i].Reconciler
	}
	at.id, at.ttl, at.request = receiptID(reference, rec.OperationID, step), rec.TTL, rec.Fingerprint
	return at
}

var (
	errRowTaken = errors.New("the receipt's row is there already")
	errTxLost   = errors.New("the work went on after its transaction had been rolled back; return the error of each statement that fails")
)

// run commits the work with its receipt, and returns its response. If another attempt has committed,
// it returns that one's, and replayed is true. The error is wrapped by onceward.Retryable or
// onceward.Final if, and only if, the work is certain to have had no effect.
func (at *attempt) run(ctx context.Context, work workFunc) (resp onceward.Response, replayed bool, err error) {
	at.work = work
	if at.claim == nil {
		return at.runWithoutReceipt(ctx)
	}
	var passing int64
	for range maxPasses {
		rolledBack, err := at.transactWork(ctx, func(ctx context.Context, tx *sql.Tx) error { return at.inTx(ctx, tx, passing) })
		switch {
		case err == nil:
			return at.resp, false, nil
		case at.started:
			return at.findOut(ctx, rolledBack, err)
		case !errors.Is(err, errRowTaken):
			return resp, false, onceward.Retryable(err)
		}

		found, err := at.bar(ctx, at.id)
		if err != nil {
			return resp, false, fmt.Errorf("reading the receipt of an earlier attempt: %w", err)
		}
		if found.state == stateCommitted {
			return at.replay(ctx, found.result)
		}
		if err := at.claim.Check(ctx); err != nil {
			return resp, false, onceward.Retryable(err)
		}
		if found.state == stateOpen {
			// This attempt runs, so an operator has said that it may. Its own rollback must not bring the doubt back.
			if err := at.closeOpen(ctx, found.bars); err != nil {
				return resp, false, onceward.Retryable(err)
			}
		}
		passing = found.bars
	}
	return resp, false, onceward.Retryable(fmt.Errorf("%w: the attempt was barred %d times in a row; try again", onceward.ErrBusy, maxPasses))
}

// replay is run for an operation that has committed already. A response that is gone comes back empty.
func (at *attempt) replay(ctx context.Context, stored []byte) (resp onceward.Response, replayed bool, err error) {
	kept, err := at.decodeResult(ctx, at.id, stored)
	if err != nil {
		return resp, false, err
	}
	if kept.request != nil {
		if err := at.claim.CheckFingerprint(*kept.request); err != nil {
			return resp, false, fmt.Errorf("%w; the SQL database has that request's receipt, under the same OperationID", err)
		}
	}
	if kept.gone {
		return resp, true, nil
	}
	return kept.resp, true, nil
}

func (at *attempt) runWithoutReceipt(ctx context.Context) (resp onceward.Response, replayed bool, err error) {
	succeeded := false
	_, err = at.transactWork(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
		resp, err = at.work(ctx, tx)
		succeeded = err == nil
		return err
	})
	if succeeded && errors.Is(err, sql.ErrTxDone) && ctx.Err() == nil {
		err = nil // the work has committed by itself
	}
	return resp, false, err
}

// inTx is the whole transaction. passing is the count of bars that the attempt may pass, or zero.
func (at *attempt) inTx(ctx context.Context, tx *sql.Tx, passing int64) (err error) {
	if err := at.open(ctx, tx, passing); err != nil {
		return err
	}
	// The monotonic clock may have stopped while the machine slept.
	if max(time.Since(at.began), time.Since(at.began.Round(0))) > slowStart {
		if err := at.claim.Check(ctx); err != nil {
			return err
		}
	}
	at.started = true
	if at.resp, err = at.work(ctx, tx); err != nil {
		return err
	}
	kept := result{resp: at.resp, request: &at.request}
	if len(at.resp.Body) > at.opts.MaxResponseBytes || at.omitsResponse() {
		kept = kept.withoutResponse()
	}
	if at.result, err = at.encodeResult(ctx, at.id, kept); err != nil {
		return err
	}
	return at.fill(ctx, tx)
}

// omitsResponse is false for a step, whose value a later attempt needs.
func (at *attempt) omitsResponse() bool { return !at.isStep && at.claim.Progress().ResponseOmitted }

// open takes the row, or returns errRowTaken.
func (at *attempt) open(ctx context.Context, tx *sql.Tx, passing int64) (err error) {
	var taken bool
	if passing == 0 {
		// The row of a later attempt also stops the earlier ones, so it counts as a bar when it is cleaned.
		earlier := at.claim.Attempt() - 1
		taken, err = at.changesOneRow(ctx, tx, at.insertNew, at.id, at.storeID, stateOpen, earlier, at.dueAfter(at.ttl))
	} else {
		taken, err = at.changesOneRow(ctx, tx, `UPDATE {receipts} SET state = 'open', store = ? WHERE id = ? AND state = 'barred' AND bars = ?`, at.storeID, at.id, passing)
	}
	if err == nil && !taken {
		return errRowTaken
	}
	return err
}

// fill gives the open row its result.
func (at *attempt) fill(ctx context.Context, tx *sql.Tx) error {
	filled, err := at.changesOneRow(ctx, tx, at.fillReceipt, at.result, at.dueAfter(at.ttl), at.id, at.storeID)
	if err == nil && !filled {
		return errTxLost
	}
	return err
}

// closeOpen makes an open row a bar, unless another bar has come since the one that counted bars.
func (at *attempt) closeOpen(ctx context.Context, bars int64) error {
	return at.maintain(ctx, func(ctx context.Context, tx *sql.Tx) error {
		_, err := at.changesOneRow(ctx, tx, `UPDATE {receipts} SET state = 'barred' WHERE id = ? AND state = 'open' AND bars = ?`, at.id, bars)
		return err
	})
}

// leaveOpen keeps the reconciler from saying that nothing happened.
func (at *attempt) leaveOpen(ctx context.Context) error {
	return at.maintain(ctx, func(ctx context.Context, tx *sql.Tx) error {
		if err := at.lock(ctx, tx, at.id, at.storeID); err != nil {
			return err
		}
		_, err := at.changesOneRow(ctx, tx, `UPDATE {receipts} SET state = 'open' WHERE id = ? AND state = 'barred'`, at.id)
		return err
	})
}

// findOut asks the database what became of a transaction whose work was started, and that ended with cause.
func (at *attempt) findOut(ctx context.Context, rolledBack bool, cause error) (resp onceward.Response, replayed bool, err error) {
	cutShort := ctx.Err() != nil
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), at.opts.ReconcileTimeout)
	defer cancel()
	// With autocommit, statements that followed the end of the transaction have committed one by one.
	if errors.Is(cause, errTxLost) && !at.noAutocommit || errors.Is(cause, errChangesKept) {
		return resp, false, errors.Join(cause, errPartlyCommitted, at.leaveOpen(ctx))
	}

	// After a rollback no commit is on its way, unless from an earlier attempt. So a read is enough.
	if rolledBack && at.claim.Attempt() == 1 {
		if found, err := at.read(ctx, at.db, at.id); err == nil && (found.state == "" || found.state == stateBarred) {
			return resp, false, hadNoEffect(cause)
		}
	}
	found, err := at.bar(ctx, at.id)
	switch {
	case err != nil:
		return resp, false, errors.Join(cause, fmt.Errorf("the receipt cannot be read now, and the reconciler will look again: %w", err))
	case found.state == stateCommitted && bytes.Equal(found.result, at.result):
		return at.resp, false, nil
	case found.state == stateCommitted:
		return at.replay(ctx, found.result)
	case found.state == stateBarred:
		return resp, false, hadNoEffect(cause)
	}

	// The open row has committed. If the work called Commit and then succeeded, all of its effect has too.
	calledCommit := at.result != nil && errors.Is(cause, sql.ErrTxDone) && (!cutShort || !at.implicitCommits)
	if !calledCommit {
		return resp, false, errors.Join(cause, errPartlyCommitted)
	}
	at.logOnce("onceward: work commits its SQL transaction by itself, so a crash just afterwards needs an operator; return from the work instead")
	if err := at.maintain(ctx, at.fill); err != nil {
		at.logOnce("onceward: the receipt of work that committed by itself could not be given its result")
	}
	return at.resp, false, nil
}

// hadNoEffect marks the error of a transaction that is rolled back.
func hadNoEffect(err error) error {
	if onceward.StateOf(err) == onceward.StateFailed {
		return err
	}
	return onceward.Retryable(err)
}

// A workTx is the transaction that a work's context belongs to.
type workTx struct {
	*attachment
	tx *sql.Tx
	// outer is the transaction, of another database, inside which this one began. It may be nil.
	outer          *workTx
	ended, hasSent atomic.Bool
}

type workTxKey struct{}

func workTxOf(ctx context.Context) *workTx {
	w, _ := ctx.Value(workTxKey{}).(*workTx)
	return w
}

// checkNotNested refuses a transaction inside another of the same pool. It could wait for that
// one, and would commit without it.
func checkNotNested(ctx context.Context, db *sql.DB) error {
	for w := workTxOf(ctx); w != nil; w = w.outer {
		if w.db == db && !w.ended.Load() {
			return invalid("oncesql was called from inside one of its own transactions on that database; use the *sql.Tx that the work was given")
		}
	}
	return nil
}

// transactWork is transact with the caller's options, and with a context by which [Send] finds the transaction.
func (at *attempt) transactWork(ctx context.Context, fn func(context.Context, *sql.Tx) error) (rolledBack bool, err error) {
	var txOpts sql.TxOptions
	for _, opt := range at.txOpts {
		opt(&txOpts)
	}
	w := &workTx{attachment: at.attachment, outer: workTxOf(ctx)}
	defer func() {
		w.ended.Store(true)
		if w.hasSent.Load() {
			at.wakeForwarder()
		}
	}()
	return at.transact(ctx, txOpts.Isolation, func(tx *sql.Tx) error {
		w.tx = tx
		return fn(context.WithValue(ctx, workTxKey{}, w), tx)
	})
}
