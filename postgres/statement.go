package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// durable makes a commit wait for the disk in a session that would not. It leaves
// every other level as the operator chose it.
const durable = `CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END`

// settings hold for one transaction, so they neither depend on the session nor
// change it. Every statement is written for its indexes, and a plan made while a
// table was nearly empty would otherwise go on scanning it as it grows. The short
// lock_timeout keeps a stuck session from stalling a whole group of writes, and
// client_min_messages lets through the warning that standby.go looks for.
const settings = `SELECT ` + durable + `, ` + localParameters

const localParameters = `
	set_config('lock_timeout', '100ms', true), set_config('plan_cache_mode', 'force_generic_plan', true),
	set_config('enable_seqscan', 'off', true), set_config('enable_bitmapscan', 'off', true),
	set_config('enable_hashjoin', 'off', true), set_config('enable_mergejoin', 'off', true),
	set_config('jit', 'off', true), set_config('client_min_messages', 'warning', true)`

// byKey replaces settings for a read of one row, which needs only this of them.
const byKey = `SET LOCAL enable_seqscan = off`

// statement is SQL that is constant, its values, and what to do with its rows. The SQL calls
// the store's schema "onceward", whatever its name is: see schemaName.qualify.
type statement struct {
	sql  string
	args []any
	// before are run first, in the same transaction. Each has its own snapshot.
	before []statement
	// under, if set, takes the place of settings.
	under string
	// selfContained means that the statement evaluates durable itself whenever it writes, and goes
	// to a pool of the store's own. It is sent alone on a session that has the other settings.
	selfContained bool
	// rows may be nil. It is called again if the statement is tried again.
	rows func(pgx.Rows) error
}

// into scans the row of a statement that returns at most one.
func into(targets ...any) func(pgx.Rows) error {
	return func(rows pgx.Rows) error {
		if !rows.Next() {
			return nil
		}
		return rows.Scan(targets...)
	}
}

// unsentError is the error of a statement for which there was no connection.
type unsentError struct{ error }

func (u unsentError) Unwrap() error { return u.error }

// send runs st as a transaction, in one round trip. A replica that is paused
// therefore holds no lock. Rows count only if send returns nil.
func (b *backend) send(ctx context.Context, pool *pgxpool.Pool, st statement) error {
	conn, err := pool.Acquire(ctx)
	if err != nil {
		return unsentError{err}
	}
	defer conn.Release()
	run := b.runInTransaction
	if st.selfContained {
		configured, err := b.configureSession(ctx, conn.Conn().PgConn())
		if err != nil {
			return unsentError{err}
		}
		if configured {
			run = b.runAlone
		}
	}
	err = run(ctx, conn.Conn(), st)
	switch code := abortCode(err); {
	case takeCancelledWait(conn.Conn().PgConn()):
		return errUnconfirmed
	case code == readOnlyServer:
		_ = conn.Conn().Close(ctx) // the next connection may reach the new primary
	case code != "" && conn.Conn().PgConn().TxStatus() != idle:
		_, _ = conn.Exec(ctx, `ROLLBACK`)
	}
	return withRemedy(err)
}

// idle is the status of a connection that is in no transaction.
const idle = 'I'

func (b *backend) runInTransaction(ctx context.Context, conn *pgx.Conn, st statement) error {
	var batch pgx.Batch
	batch.Queue(`BEGIN ISOLATION LEVEL READ COMMITTED`)
	batch.Queue(cmp.Or(st.under, settings))
	queue := func(st statement) {
		if query := batch.Queue(b.schema.qualify(st.sql), st.args...); st.rows != nil {
			query.Query(st.rows)
		}
	}
	for _, earlier := range st.before {
		queue(earlier)
	}
	queue(st)
	batch.Queue(`COMMIT`)
	return conn.SendBatch(ctx, &batch).Close()
}

// runAlone leaves the transaction to the server, which commits it after it has sent the rows.
func (b *backend) runAlone(ctx context.Context, conn *pgx.Conn, st statement) error {
	rows, err := conn.Query(ctx, b.schema.qualify(st.sql), st.args...)
	if err != nil {
		return err
	}
	if st.rows != nil {
		err = st.rows(rows)
	}
	rows.Close()
	if rows.Err() != nil {
		return rows.Err()
	}
	return err
}

// queryIn runs one of the store's statements in a transaction of the application's.
func (b *backend) queryIn(ctx context.Context, tx pgx.Tx, sql string, args ...any) (pgx.Rows, error) {
	return tx.Query(ctx, b.schema.qualify(sql), b.withExecMode(args)...)
}

// queryRowIn is queryIn for a statement that returns one row.
func (b *backend) queryRowIn(ctx context.Context, tx pgx.Tx, sql string, args ...any) pgx.Row {
	return tx.QueryRow(ctx, b.schema.qualify(sql), b.withExecMode(args)...)
}

// execIn is queryIn for a statement that returns no rows.
func (b *backend) execIn(ctx context.Context, tx pgx.Tx, sql string, args ...any) (pgconn.CommandTag, error) {
	return tx.Exec(ctx, b.schema.qualify(sql), b.withExecMode(args)...)
}

// withRemedy says what to do about an error that comes of connecting to the wrong place.
func withRemedy(err error) error {
	switch abortCode(err) {
	case readOnlyServer:
		return fmt.Errorf("%w; the server is a standby, or default_transaction_read_only is on: "+
			"connect to the primary, and add target_session_attrs=read-write to a URL with several hosts", err)
	case duplicateStatement, undefinedStatement:
		return fmt.Errorf("%w; a connection pooler has stopped keeping prepared statements: "+
			"open the store again, which then does without them", err)
	}
	return err
}

// The SQLSTATE codes that the store tells apart.
const (
	uniqueViolation    = "23505"
	readOnlyServer     = "25006"
	undefinedStatement = "26000"
	deadlock           = "40P01"
	notPermitted       = "42501"
	undefinedColumn    = "42703"
	undefinedTable     = "42P01"
	duplicateStatement = "42P05"
	duplicateTable     = "42P07"
	lockTimeout        = "55P03"
)

// abortCode returns the code with which the server aborted a transaction, or "" if
// it did not say so. A session that is ended may have committed first.
func abortCode(err error) string {
	e, ok := errors.AsType[*pgconn.PgError](err)
	if !ok || e.SeverityUnlocalized != "ERROR" || strings.HasPrefix(e.Code, "08") {
		return ""
	}
	return e.Code
}

// inDoubt reports whether a transaction that ended with err may have committed, or may yet.
func inDoubt(err error) bool {
	_, neverSent := errors.AsType[unsentError](err)
	return err != nil && !neverSent && abortCode(err) == ""
}

// isTransient reports whether trying again may help.
func isTransient(err error) bool {
	code := abortCode(err)
	return err != nil && (code == "" || code == lockTimeout || code == deadlock || code == readOnlyServer)
}

// fetch runs a statement that is safe to repeat on the user's pool.
func (b *backend) fetch(ctx context.Context, st statement) error { return b.repeat(ctx, b.pool, st) }

// repeat runs a statement that is safe to repeat. It gets past connections that have
// been cut, but does not wait for a server that is down.
func (b *backend) repeat(ctx context.Context, pool *pgxpool.Pool, st statement) error {
	if err := context.Cause(b.open); err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
	defer cancel()
	defer context.AfterFunc(b.open, cancel)()
	for wait := backoff(0); ; {
		err := b.send(limited, pool, st)
		if err != nil && limited.Err() != nil {
			return b.whyStopped(ctx, b.noAnswer())
		}
		if _, down := errors.AsType[unsentError](err); down || !isTransient(err) || !wait.next(limited) {
			return err
		}
	}
}

// whyStopped returns why retries ended: the store was closed, ctx ended, or else timedOut.
func (b *backend) whyStopped(ctx context.Context, timedOut error) error {
	switch {
	case b.open.Err() != nil:
		return context.Cause(b.open)
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return timedOut
}

func (b *backend) noAnswer() error {
	return fmt.Errorf("no answer in %v: the database is out of reach, or the pool has no free connection", b.opts.Timeout)
}

// backoff is the wait before the next try. The first is at once.
type backoff time.Duration

const longestBackoff = 200 * time.Millisecond

// next waits, and reports whether there is still time to try.
func (d *backoff) next(ctx context.Context) bool {
	wait := time.Duration(*d)
	*d = backoff(min(max(2*wait, time.Millisecond), longestBackoff))
	return sleep(ctx, wait)
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}
