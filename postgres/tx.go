package postgres

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// DoTx is [onceward.Do] for work whose only effect is in the store's database. work
// gets a transaction from the store's pool, which DoTx commits together with the
// record, so the effect happens exactly once whatever crashes or pauses.
//
// Any error or panic rolls the transaction back, and leaves the record retryable, as
// a crash does; an error wrapped by [onceward.Final] fails it for good. Work that also
// acts elsewhere must call [onceward.Claim.MarkNoReturn] first.
//
// If the process dies or its connection is cut during the work, the key is free as soon as the server has
// ended the session. It waits for [Options.Lease] only if the transaction had not begun, or if the work
// has called MarkNoReturn or taken a step.
func DoTx[T any](ctx context.Context, s *onceward.Store, req onceward.Request, work func(context.Context, pgx.Tx, *onceward.Claim) (T, error)) (v T, replayed bool, err error) {
	b, err := backendOf(s)
	if err != nil {
		return v, false, err
	}
	req.MarksNoReturn = true
	attempt := &txAttempt{backend: b, id: driver.ID{Scope: req.Scope, Key: req.Key}}
	return onceward.Do(context.WithValue(ctx, txAttemptKey{}, attempt), s, req, func(ctx context.Context, c *onceward.Claim) (v T, err error) {
		tx, err := attempt.begin(ctx)
		if err != nil {
			return v, err
		}
		defer b.rollBack(tx)
		w := &workTx{Tx: tx, timeout: b.opts.Timeout}
		if v, err = work(ctx, w, c); err != nil {
			return v, err
		}
		if err := w.releaseSavepoints(ctx); err != nil {
			return v, err
		}
		done, err := onceward.Completed(v)
		if err != nil {
			return v, err
		}
		return v, Commit(ctx, tx, c, done.Response)
	})
}

// StepTx is [onceward.Step] for a step whose only effect is in the store's database. work gets a
// transaction from the store's pool, which StepTx commits together with the step, so the step is
// never unknown. Any error or panic rolls the transaction back, and the next attempt runs the step
// again; an error wrapped by [onceward.Final] fails it for good. The transaction must stay at
// READ COMMITTED if other steps run beside it.
func StepTx[T any](ctx context.Context, c *onceward.Claim, name string, work func(ctx context.Context, tx pgx.Tx, stepID string) (T, error)) (T, error) {
	var t transaction
	defer func() {
		if t.tx != nil {
			t.rollBack(t.tx)
		}
	}()
	return onceward.StepIn(ctx, c, name, func(ctx context.Context, d driver.Driver, stepID string) (v T, _ driver.Transaction, err error) {
		own, ok := d.(ownDriver)
		if !ok {
			return v, nil, fmt.Errorf("onceward: postgres.StepTx needs a store from postgres.Open; for a file, use onceward.StepTx: %w", errors.ErrUnsupported)
		}
		t.backend = own.unwrap()
		if t.tx, err = t.pool.Begin(ctx); err != nil {
			return v, nil, err
		}
		w := &workTx{Tx: t.tx, timeout: t.opts.Timeout}
		if v, err = work(ctx, w, stepID); err == nil {
			err = w.releaseSavepoints(ctx)
		}
		return v, &t, err
	})
}

// workTx keeps work from committing its effect without the record.
type workTx struct {
	pgx.Tx
	timeout      time.Duration
	hasSavepoint bool
}

// Begin puts a savepoint of the store's around those of the work. pgx leaves a savepoint in
// place when it rolls back to it, and the record cannot be written inside one.
func (w *workTx) Begin(ctx context.Context) (pgx.Tx, error) {
	if !w.hasSavepoint {
		if _, err := w.Exec(ctx, `SAVEPOINT onceward_work`); err != nil {
			return nil, err
		}
		w.hasSavepoint = true
	}
	return w.Tx.Begin(ctx)
}

// releaseSavepoints ends all that Begin has made. Like the commit, it is not cancelled by ctx.
func (w *workTx) releaseSavepoints(ctx context.Context) error {
	if !w.hasSavepoint {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), w.timeout)
	defer cancel()
	_, err := w.Exec(ctx, `RELEASE SAVEPOINT onceward_work`)
	return err
}

func (*workTx) Commit(context.Context) error {
	return fmt.Errorf("%w: this transaction is committed with its record; return from the work instead", onceward.ErrInvalid)
}

// Commit completes the claim inside tx, and commits tx. Call it in place of tx.Commit:
// the application's writes and the record then happen together or not at all. tx must
// be on the store's database, outside any savepoint, and must not have taken a
// snapshot before the claim was made. Like all settling, Commit is not cancelled by ctx.
// pgx leaves the savepoint of a nested transaction in place when it rolls that back. So begin
// one more around it, and commit that first. [DoTx] does so for its work.
//
// With nil, both are durable. With [onceward.ErrNotRecorded] the commit went
// unanswered and could not be looked up, or no synchronous standby confirmed it; a retry
// finds out. With any other error neither happened, and tx is rolled back. The claim can
// then still be released, or used with another transaction, unless the error is
// [onceward.ErrClaimLost].
//
// With a nil claim, as for a request without a key, it only commits.
func Commit(ctx context.Context, tx pgx.Tx, claim *onceward.Claim, resp onceward.Response) error {
	if _, inDoTx := tx.(*workTx); inDoTx || claim == nil {
		return tx.Commit(ctx)
	}
	ctx = context.WithoutCancel(ctx)
	t := &transaction{tx: tx}
	err := claim.CompleteIn(ctx, resp, func(d driver.Driver) (driver.Transaction, error) {
		own, ok := d.(ownDriver)
		if !ok {
			return nil, fmt.Errorf("onceward: the claim is of a store in a file, which cannot commit with another database: %w", errors.ErrUnsupported)
		}
		t.backend = own.unwrap()
		return t, nil
	})
	switch {
	case err == nil:
	case t.backend != nil:
		t.rollBack(tx)
	default:
		_ = tx.Rollback(ctx) // as in rollBack
	}
	return err
}

// rollBack ignores a failure, after which pgx closes the connection.
func (b *backend) rollBack(tx pgx.Tx) {
	ctx, cancel := context.WithTimeout(context.Background(), b.opts.Timeout)
	defer cancel()
	_ = tx.Rollback(ctx)
}

type transaction struct {
	*backend
	tx pgx.Tx
}

func (t *transaction) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	ctx, cancel := context.WithTimeout(ctx, t.opts.Timeout)
	defer cancel()
	found := driver.Row{ID: id}
	rows, err := t.queryIn(ctx, t.tx, selectRow, []byte(id.Scope), []byte(id.Key))
	if err == nil {
		err = eachVisibleRow(rows, func(row visibleRow) { found = row.Row })
	}
	return found, err
}

// A row written inside a savepoint has an xmin that is not the transaction's. That is refused even if tx
// is the outermost: a snapshot lists no such ID, so a reader could take the row for one that a standby has. From
// here on the transaction holds the record's row, so the server is told to end it if
// the commit does not follow, as when the replica is paused or cut off.
const completeSQL = `
WITH updated AS (
	UPDATE onceward.records SET revision = $14 + nextval('onceward.revisions'), lease = CASE $7::smallint WHEN 1 THEN abs(lease) END,
		state = $7, checksum = $8, data = $9, expires = $13, since = CASE $7::smallint WHEN 1 THEN $10::bigint ELSE $10 + lag END,
		due = CASE $7::smallint WHEN 1 THEN $11::bigint ELSE least($11, 9223372036854775807 - lag) + lag END
	FROM ` + lag + ` clock WHERE scope = $4 AND key = $5 AND revision = $6 AND $14 = ` + timelineBase + `
	RETURNING revision, records.xmin <> pg_current_xact_id()::xid AS nested
), receipt AS (
	INSERT INTO onceward.receipts (writer, number, results) SELECT $2, $3, ARRAY[revision] FROM updated
)
SELECT coalesce(max(revision), 0), coalesce(bool_or(nested), false),
	current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
		AND NOT EXISTS (SELECT FROM onceward.records WHERE scope = $4 AND key = $5 AND revision >= $6),
	(SELECT id::text FROM onceward.store), ($14 = ` + timelineBase + `) IS TRUE,
	` + waitsForStandby + `,
	` + durable + `, set_config('idle_in_transaction_session_timeout', $12, true)
FROM updated`

func (t *transaction) Commit(ctx context.Context, s *driver.Swap) {
	ctx, cancel := context.WithTimeout(ctx, t.opts.Timeout)
	defer cancel()
	var (
		revision                              int64
		nested, stale, onTimeline, replicated bool
		store                                 string
	)
	base, done := t.timeline.beginWrite([]*driver.Swap{s})
	defer done()
	number := t.receipts.last.Add(1)
	s.Err = t.queryRowIn(ctx, t.tx, completeSQL, int64(t.Now()), t.receipts.writer, number,
		[]byte(s.Row.Scope), []byte(s.Row.Key), int64(s.From), int16(s.Row.State), checksum(&s.Row), s.Row.Data,
		int64(s.Row.Since), int64(s.Row.Due), fmt.Sprintf("%dms", min(t.opts.Timeout/2, time.Hour).Milliseconds()+1), s.Row.Expires, base,
	).Scan(&revision, &nested, &stale, &store, &onTimeline, &replicated, nil, nil)
	switch {
	case s.Err != nil:
		s.Err = withRemedy(s.Err)
	case store != t.id:
		s.Err = fmt.Errorf("%w: the transaction is on another database than the claim's store", onceward.ErrInvalid)
	case !onTimeline:
		s.Err = t.timeline.refused()
	case nested:
		s.Err = fmt.Errorf("%w: the transaction is inside a savepoint, which pgx leaves in place after a Rollback; "+
			"begin one more nested transaction around those that may roll back, commit that, and pass the outermost", onceward.ErrInvalid)
	case stale:
		s.Err = errors.New("onceward: the transaction's snapshot is older than the claim's last write; begin it after reserving, and after any note or mark")
	case revision == 0:
		s.Err = driver.ErrConflict
	default:
		s.Err = t.tx.Commit(ctx)
		if s.Err == nil && replicated {
			// The user's connection does not tell whether the wait for the standby was cancelled.
			s.Err = errUnconfirmed
		}
		if inDoubt(s.Err) {
			_, s.Err = t.commitResult(t.confirmPool, number, s.Err)
		}
		if s.Err == nil {
			s.Row.Revision = uint64(revision)
			t.receipts.spend(number)
		}
	}
}
