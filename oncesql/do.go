package oncesql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/value"
)

// Do is [onceward.Do] for work whose whole effect is a transaction in db. It commits that
// transaction exactly once for the request, whatever crashes or pauses, and returns the work's value:
// to this caller, and with replayed true to every retry.
//
// Any error or panic rolls the transaction back, and a retry runs the work again. So does a value that
// cannot be encoded. An error wrapped by [onceward.Final] is stored, and every retry gets it.
//
// If the commit goes unanswered, Do looks for its receipt. Only if db cannot be reached does the
// error match [onceward.ErrOutcomeUnknown], and the reconciler looks once it can. The request's
// MarksNoReturn and InSteps have no effect.
func Do[T any](ctx context.Context, store *onceward.Store, db *sql.DB, req onceward.Request, work func(context.Context, *sql.Tx) (T, error), opts ...Option) (v T, replayed bool, err error) {
	began := time.Now()
	if err := checkNotNested(ctx, db); err != nil {
		return v, false, err
	}
	a, err := attach(ctx, store, db)
	if err != nil {
		return v, false, err
	}
	req.Reconciler, req.MarksNoReturn, req.InSteps = a.reference(req.Scope, req.Key), false, false
	var started, fromReceipt bool
	v, replayed, err = onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (v T, err error) {
		started = true
		v, fromReceipt, err = runForValue(ctx, a.newAttempt(c, "", began, opts), work)
		return v, err
	})
	if !started && errors.Is(err, onceward.ErrOutcomeUnknown) {
		err = a.explainHeld(ctx, &req, err)
	}
	return v, err == nil && (replayed || fromReceipt), err
}

// explainHeld adds to the error of an unknown record why this database was not asked, if it was not.
func (a *attachment) explainHeld(ctx context.Context, req *onceward.Request, held error) error {
	rec, err := a.store.Get(ctx, req.Scope, req.Key)
	if err == nil && strings.HasPrefix(rec.Reconciler, reconcilerPrefix) && !a.isNamedBy(rec.Reconciler) {
		return fmt.Errorf("%w; its transaction ran in another SQL database, which oncesql.Attach would ask", held)
	}
	return held
}

// Step is [onceward.Step] for a step whose whole effect is a transaction in db. Its errors and its
// recovery are those of [Do]: after any error but one wrapped by [onceward.Final], the next attempt
// runs the step again. A value over the store's MaxResponseBytes rolls the transaction back.
//
// The claim is one of store's, and the program has called [Attach]. With a nil claim, the
// transaction commits without a receipt.
func Step[T any](ctx context.Context, store *onceward.Store, db *sql.DB, c *onceward.Claim, name string, work func(context.Context, *sql.Tx) (T, error), opts ...Option) (v T, err error) {
	began := time.Now()
	if err := checkNotNested(ctx, db); err != nil {
		return v, err
	}
	a, err := attach(ctx, store, db)
	if err != nil {
		return v, onceward.Retryable(err)
	}
	if !a.atStart.Load() {
		return v, onceward.Retryable(notAttached("Step"))
	}
	var reference string
	if c != nil {
		if c.Store() != store {
			return v, onceward.Retryable(invalid("the claim is another store's; give the store that runs the operation"))
		}
		rec := c.Record()
		reference = a.reference(rec.Scope, rec.Key)
	}
	return onceward.Step(ctx, c, name, func(ctx context.Context, _ string) (v T, err error) {
		v, _, err = runForValue(ctx, a.newAttempt(c, name, began, opts), work)
		return v, err
	}, onceward.ReconciledBy(reference))
}

func notAttached(function string) error {
	return invalid("oncesql.%s needs oncesql.Attach(ctx, store, db) when the program starts, so that what a crash leaves is seen to", function)
}

// runForValue is attempt.run for work that returns a value.
func runForValue[T any](ctx context.Context, at *attempt, work func(context.Context, *sql.Tx) (T, error)) (v T, replayed bool, err error) {
	var first T
	resp, replayed, err := at.run(ctx, func(ctx context.Context, tx *sql.Tx) (resp onceward.Response, err error) {
		if first, err = work(ctx, tx); err != nil {
			return resp, err
		}
		if resp.Body, err = encode(first); err != nil {
			return resp, invalid("the work's value cannot be stored, so its transaction is rolled back: %v", err)
		}
		if limit := at.opts.MaxResponseBytes; at.isStep && len(resp.Body) > limit {
			return resp, invalid("the step's value is over the limit of %d bytes, so its transaction is rolled back; return less, or raise MaxResponseBytes", limit)
		}
		return resp, nil
	})
	switch {
	case err != nil:
		return v, false, err
	case !replayed:
		return first, false, nil
	}
	// After an error the reconciler completes the record with the receipt as it is.
	if v, err = value.Decode[T](resp.Body); err != nil {
		return v, false, fmt.Errorf("an earlier attempt has committed, and its receipt has no value of this type: %w", err)
	}
	return v, true, nil
}

// encode returns v as onceward.Do would store it, unless a replay could not read that.
func encode[T any](v T) ([]byte, error) {
	body, err := value.Encode(v)
	if err != nil {
		return nil, err
	}
	if _, err := value.Decode[T](body); err != nil && !errors.Is(err, value.ErrIncomplete) {
		return nil, err
	}
	return body, nil
}
