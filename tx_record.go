package onceward

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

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
	if err := cmp.Or(s.checkTx(ctx), checkResult[T]()); err != nil {
		return v, false, err
	}
	var first T
	op := txOperation{store: s, req: &req, work: encoding(s, work, &first)}
	rec, err := s.arbitrate(ctx, &req, func(stored, rec record, arrived storage.Time) error {
		return op.start(ctx, stored, rec, arrived)
	})
	if err = cmp.Or(err, op.err); err != nil {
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
	// final is the work's error once it has failed for good. It is kept in case
	// storing it meets a conflict, because the work must not run again.
	final error
	// err is the caller's error if start returned nil.
	err error
}

// start makes a whole attempt in place of stored, which retention has left as rec.
// It returns an error only if the attempt has left no trace.
func (op *txOperation) start(ctx context.Context, stored, rec record, arrived storage.Time) error {
	s := op.store
	begun, err := s.begin(op.req, rec, false)
	if err != nil {
		return err
	}
	leave, err := s.enterTx(ctx)
	if err != nil {
		return err
	}
	defer leave()

	if op.final == nil {
		run := txRun{tx: Tx{store: s, operationID: begun.operationID}}
		switch err := op.commit(ctx, &run, begun); {
		case run.inDoubt(err):
			s.meter.unrecorded.Add(1)
			s.opts.Logger.Error("onceward: a commit may not have reached the disk", begun.attrs("error", err.Error())...)
			op.err = commitInDoubt(err)
			return nil
		case run.err != nil && markOf(run.err, context.Cause(ctx)) != StateFailed:
			op.err = rolledBack(ctx, run.err)
			return nil
		case run.err != nil:
			op.final = run.err
		case err != nil:
			return err
		}
	}
	if op.final != nil {
		// bbolt has no savepoints, so the failure is a write of its own.
		failed := begun.fail(Response{}, false, describe(op.final, ""), s.backend.Now())
		if err := s.write(context.WithoutCancel(ctx), &failed); err != nil {
			return err
		}
		op.err = failed.outcome()
	}
	if s.meter.began(&rec, arrived); rec.absent() {
		s.dropped(&stored)
	}
	return nil
}

func (op *txOperation) commit(ctx context.Context, run *txRun, begun record) error {
	s := op.store
	_, err := run.complete(ctx, func(t *table) (record, error) {
		if at, err := t.locate(begun.id); err != nil || at.revision() != begun.revision {
			return begun, cmp.Or(err, storage.ErrConflict)
		}
		ctx, cancel := context.WithTimeout(ctx, op.req.Timeout)
		defer cancel()
		resp, err := run.respond(ctx, t, op.work)
		return begun.complete(resp, !resp.fits(s.opts.MaxResponseBytes), s.backend.Now()), err
	})
	return err
}

// rolledBack sorts the error of work that has left no trace, and hides its marks.
func rolledBack(ctx context.Context, err error) error {
	_, conflict := errors.AsType[*ConflictError](err)
	cancelled := context.Cause(ctx) // which may be another operation's conflict
	if markOf(err, cancelled) != StateRetryable && !errors.Is(err, cancelled) && (conflict || errors.Is(err, ErrInvalid)) {
		return &triaged{DeadLetter, err}
	}
	return &triaged{Redeliver, err}
}

func (r *txRun) respond(ctx context.Context, t *table, work func(context.Context, *Tx) (Response, error)) (resp Response, err error) {
	err = r.call(ctx, t.tx, func(ctx context.Context, tx *Tx) (err error) {
		resp, err = work(ctx, tx)
		return err
	})
	return resp, err
}

// complete commits the record that steps returns with whatever else they wrote.
func (r *txRun) complete(ctx context.Context, steps func(*table) (record, error)) (rec record, err error) {
	var (
		s     = r.tx.store
		swap  storage.Swap
		start time.Time
	)
	err = r.write(ctx, func(t *table) (err error) {
		if rec, err = steps(t); err != nil {
			return err
		}
		start, swap = time.Now(), storage.Swap{Row: rec.row(), From: rec.revision}
		err = t.swap(&swap)
		return cmp.Or(err, swap.Err)
	})
	if err == nil {
		s.meter.commits.observe(commitBounds, time.Since(start))
		s.written(&rec, swap.Row.Revision)
	}
	return rec, err
}

// CompleteTx is [Claim.CompleteTx] for work under [Do]: it stores finish's value as Do
// would, and the work must return what CompleteTx returns. A value that cannot be
// encoded rolls the writes back.
func CompleteTx[T any](ctx context.Context, c *Claim, finish func(context.Context, *Tx) (T, error)) (v T, err error) {
	if err := checkResult[T](); err != nil {
		return v, err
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
	defer s.life.visit()() // once the store is stopping, it is the claim that keeps it open
	c.turn.Lock()
	defer c.turn.Unlock()
	if c.isClosed() {
		return errSettled
	}
	s.txs.turn <- struct{}{}
	defer func() { <-s.txs.turn }()

	ctx = context.WithoutCancel(ctx)
	run := txRun{tx: Tx{store: s, operationID: c.operationID}, settles: true}
	defer func() { // also when finish has panicked
		c.mu.Lock()
		defer c.mu.Unlock()
		c.rolledBack = c.rolledBack || run.err != nil
	}()
	var (
		from record
		resp Response
	)
	done, err := run.complete(ctx, func(t *table) (record, error) {
		row, err := t.get(c.id)
		if err == nil {
			from, err = s.decode(row)
		}
		if from = from.at(s.backend.Now()); err != nil || !from.heldBy(c.fence) {
			return from, cmp.Or(err, ErrClaimLost)
		}
		resp, err = run.respond(ctx, t, finish)
		resp = resp.clone() // it outlives the transaction, whose pages it may point into
		return from.complete(resp, c.omits(resp), s.backend.Now()), err
	})

	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case err == nil:
		c.rec, c.committed = done, &resp
		c.uncommitted = c.conclude(&from, true, nil)
	case run.err != nil:
		return run.err
	case run.inDoubt(err):
		c.uncommitted = commitInDoubt(c.conclude(&from, true, err))
	case errors.Is(err, ErrClaimLost):
		c.uncommitted = c.conclude(&from, true, err)
	default:
		c.uncommitted = unavailable(err)
	}
	return c.uncommitted
}

func (c *Claim) isClosed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.closed
}
