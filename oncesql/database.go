package oncesql

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"errors"
	"strings"
	"time"

	"github.com/onceward/onceward/internal/ctxmutex"
)

const (
	// maintenanceTimeout bounds each of the package's own transactions, and the release of a connection.
	maintenanceTimeout = 30 * time.Second
	// longestIdle is how long a transaction whose context has no deadline may be silent.
	longestIdle = 24 * time.Hour
)

var errChangesKept = errors.New("the work wrote to a table that cannot roll back; convert that table to InnoDB")

// database runs durable transactions on the application's pool.
type database struct {
	*dialect
	db *sql.DB
	// tables gives statements the tables' full names.
	tables *strings.Replacer
	// writer queues transactions where the database takes one at a time. Its own lock is polled
	// for, so under load some would fail as busy.
	writer ctxmutex.Mutex
}

// maintain runs one of the package's own transactions.
func (d *database) maintain(ctx context.Context, fn func(context.Context, *sql.Tx) error) error {
	ctx, cancel := context.WithTimeout(ctx, maintenanceTimeout)
	defer cancel()
	_, err := d.transact(ctx, d.maintenanceLevel, func(tx *sql.Tx) error { return fn(ctx, tx) })
	return err
}

// transact runs fn in a transaction, and commits it durably unless fn fails. rolledBack means
// that the database has confirmed a rollback.
func (d *database) transact(ctx context.Context, level sql.IsolationLevel, fn func(*sql.Tx) error) (rolledBack bool, err error) {
	if d.oneWriter {
		if err := d.writer.Lock(ctx); err != nil {
			return false, err
		}
		defer d.writer.Unlock()
	}
	conn, err := d.db.Conn(ctx)
	if err != nil {
		return false, err
	}
	defer conn.Close()

	idle := longestIdle
	if deadline, ok := ctx.Deadline(); ok {
		idle = min(max(time.Until(deadline), 0), longestIdle) + 2*time.Second
	}
	txCtx, ended := ctx, false
	if d.prepareSession != nil {
		restore, err := d.prepareSession(ctx, conn, idle)
		defer func() { restoreSession(conn, restore, ended) }()
		if err != nil {
			return false, err
		}
		// database/sql would roll back and close conn in a goroutine of its own, which restoreSession could not wait for.
		txCtx = context.WithoutCancel(ctx)
	}
	tx, err := conn.BeginTx(txCtx, &sql.TxOptions{Isolation: level})
	if err != nil {
		return false, err
	}
	defer rollBackAtEnd(ctx, tx)()

	if d.prepareTx != nil {
		err = d.prepareTx(ctx, tx, idle)
	}
	if err == nil {
		err = fn(tx)
	}
	if err != nil {
		ended = tx.Rollback() == nil
		if d.keptChanges != nil && d.keptChanges(conn) {
			return false, errors.Join(err, errChangesKept)
		}
		return ended, err
	}
	err = tx.Commit()
	ended = err == nil
	return false, err
}

// rollBackAtEnd rolls tx back when ctx ends, or when finish is called, unless it is over by then.
func rollBackAtEnd(ctx context.Context, tx *sql.Tx) (finish func()) {
	done := make(chan struct{})
	rollBack := func() {
		defer close(done)
		_ = tx.Rollback() // the receipt tells what became of it
	}
	stop := context.AfterFunc(ctx, rollBack)
	return func() {
		if stop() {
			rollBack()
		}
		<-done
	}
}

// restoreSession gives a connection its settings back, or else keeps it out of the pool. ended
// means that its transaction is known to be over.
func restoreSession(conn *sql.Conn, restore []string, ended bool) {
	ctx, cancel := context.WithTimeout(context.Background(), maintenanceTimeout)
	defer cancel()
	if !ended {
		// Turning autocommit on would commit what is pending. This fails if nothing is, or if the connection is lost.
		_, _ = conn.ExecContext(ctx, `ROLLBACK`)
	}
	for _, statement := range restore {
		if _, err := conn.ExecContext(ctx, statement); err != nil {
			_ = conn.Raw(func(any) error { return driver.ErrBadConn }) // which makes the pool close it
			return
		}
	}
}

// changesOneRow runs a statement, and reports whether it affected a row.
func (d *database) changesOneRow(ctx context.Context, tx *sql.Tx, statement string, args ...any) (bool, error) {
	result, err := tx.ExecContext(ctx, d.sql(statement), args...)
	if err != nil {
		return false, err
	}
	n, err := result.RowsAffected()
	return n == 1, err
}

// execIn runs a statement that ends with IN, on a list of values that follow its own arguments.
func execIn[V string | int64](ctx context.Context, d *database, tx *sql.Tx, statement string, values []V, args ...any) error {
	if len(values) == 0 {
		return nil
	}
	for _, v := range values {
		args = append(args, v)
	}
	_, err := tx.ExecContext(ctx, d.sql(statement+" (?"+strings.Repeat(", ?", len(values)-1)+")"), args...)
	return err
}
