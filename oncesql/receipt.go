package oncesql

// This file has the rows of onceward_receipts, and the reconciler that reads them.
//
// An operation or a step has one row for all its attempts, so at most one of them commits.
//
//	none ------ the first statement of the work's transaction --> open
//	open ------ the last statement of that transaction ---------> committed, with the result
//	none ------ bar --------------------------------------------> barred
//	barred ---- the first statement of a later attempt ---------> open
//
// So a transaction that may still commit holds the row's lock. A bar waits for that lock, and adds one
// to the column bars, whatever the state. Once it has committed, the state that it read is certain:
//
//   - committed: the work happened.
//   - barred: it did not, and no attempt that has ended can do it. To pass a bar, an attempt reads
//     the count of bars, learns from the store that it is still running, and then takes the row only if
//     the count is the same. An attempt that has ended fails the second or the third of these.
//   - open: the work committed part of its transaction by itself. Only a person can tell how much.

import (
	"context"
	"crypto/sha256"
	"database/sql"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/uuid"
)

const (
	stateOpen      = "open"
	stateCommitted = "committed"
	stateBarred    = "barred"

	// databaseRow has the database's ID in its column store. It is in the same table as the
	// receipts, so that a table which has been emptied is another database.
	databaseRow = "database"
	// reconcilerPrefix and the database's ID make the name of its reconciler.
	reconcilerPrefix = "oncesql:"

	// barRetention is how long a row is kept that may be barring a paused attempt. See slowStart.
	barRetention = 30 * 24 * time.Hour
	// barTries is how often a bar is tried at once. The pool may have other connections that were cut.
	barTries = 3
)

// A receipt is a row of onceward_receipts.
type receipt struct {
	store, state string
	bars         int64
	result       []byte
}

// digest is in lower-case hex, so that no collation takes two for the same.
func digest(parts ...string) string {
	var b []byte
	for _, part := range parts {
		b = append(binary.AppendUvarint(b, uint64(len(part))), part...)
	}
	sum := sha256.Sum256(b)
	return hex.EncodeToString(sum[:16])
}

func (a *attachment) reconcilerName() string { return reconcilerPrefix + a.databaseID }

// reference returns what an attempt stores as its Request.Reconciler. It names the database, and
// sets the attempt's receipt apart from those of other stores and keys that have the same operation ID.
func (a *attachment) reference(scope, key string) string {
	return a.reconcilerName() + " " + digest(a.storeID, scope, key)
}

// isNamedBy reports whether a reference is to this database.
func (a *attachment) isNamedBy(reference string) bool {
	return strings.HasPrefix(reference, a.reconcilerName()+" ")
}

// receiptID uses only what stays the same when a record is copied to another store or set aside under another key.
func receiptID(reference, operationID, step string) string {
	return digest(reference, operationID, step)
}

type querier interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
}

// read returns the zero receipt if there is none.
func (a *attachment) read(ctx context.Context, q querier, id string) (r receipt, err error) {
	err = q.QueryRowContext(ctx, a.sql(`SELECT store, state, bars, result FROM {receipts} WHERE id = ?`), id).Scan(&r.store, &r.state, &r.bars, &r.result)
	if errors.Is(err, sql.ErrNoRows) {
		return receipt{}, nil
	}
	return r, err
}

// lock writes a row, and so waits for any transaction that has it. A row that is missing is made as a bar of the store's.
func (a *attachment) lock(ctx context.Context, tx *sql.Tx, id, store string) error {
	due := a.dueAfter(barRetention)
	_, err := tx.ExecContext(ctx, a.sql(`INSERT`+receiptValues+a.upsert+`bars = onceward_receipts.bars + 1,
		due = CASE onceward_receipts.state WHEN 'barred' THEN ? ELSE onceward_receipts.due END`), id, store, stateBarred, 1, due, due)
	return err
}

// identify returns the database's ID, which the first store to attach makes.
func (a *attachment) identify(ctx context.Context) (id string, err error) {
	err = a.maintain(ctx, func(ctx context.Context, tx *sql.Tx) error {
		if err := a.lock(ctx, tx, databaseRow, uuid.New().String()); err != nil {
			return err
		}
		row, err := a.read(ctx, tx, databaseRow)
		id = row.store
		return err
	})
	return id, err
}

var errOtherDatabase = errors.New("the pool leads to another database than it did, or onceward_receipts has been emptied, " +
	"so the lack of a receipt shows nothing; point it at the first again, or look for the effect and resolve the record")

// bar stops every attempt so far from committing, and returns the row. It writes to a committed
// row too: SQLite can show a commit that a killed process never flushed, and this flushes it.
func (a *attachment) bar(ctx context.Context, id string) (found receipt, err error) {
	ctx, cancel := context.WithTimeout(ctx, a.opts.ReconcileTimeout)
	defer cancel()
	for range barTries {
		err = a.maintain(ctx, func(ctx context.Context, tx *sql.Tx) (err error) {
			if err := a.lock(ctx, tx, id, a.storeID); err != nil {
				return err
			}
			if found, err = a.read(ctx, tx, id); err != nil || found.state == stateCommitted {
				return err
			}
			database, err := a.read(ctx, tx, databaseRow)
			if err == nil && database.store != a.databaseID {
				return errOtherDatabase
			}
			return err
		})
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	return found, err
}

var errPartlyCommitted = errors.New("part of the work's effect may be in the database without its receipt, " +
	"as after its own Commit, or DDL on MariaDB and MySQL; look there, and resolve the record")

// reconcile is asked only about attempts and steps that name this database.
func (a *attachment) reconcile(ctx context.Context, rec *onceward.Record) (onceward.Verdict, error) {
	id := receiptID(rec.Reconciler, rec.OperationID, "")
	if rec.Step != nil {
		id = receiptID(rec.Step.Reconciler, rec.OperationID, rec.Step.Name)
	}
	found, err := a.bar(ctx, id)
	if err != nil {
		return onceward.Verdict{}, fmt.Errorf("looking for the SQL receipt: %w", err)
	}
	switch found.state {
	case stateCommitted:
		kept, err := a.decodeResult(ctx, id, found.result)
		if !rec.IgnoreMismatch && !kept.answers(rec.Fingerprint) {
			// The next attempt meets the receipt, and is refused.
			return onceward.Verdict{State: onceward.StateRetryable, Certain: true, Reason: "another request's receipt has kept its SQL transaction from running"}, nil
		}
		return onceward.Verdict{State: onceward.StateCompleted, Response: kept.resp, ResponseGone: kept.gone, Reason: "its receipt is in the SQL database"}, err
	case stateBarred:
		return onceward.Verdict{State: onceward.StateRetryable, Certain: true, Reason: "its SQL transaction did not commit, and is barred from doing so"}, nil
	}
	return onceward.Verdict{}, errPartlyCommitted
}
