package oncesql

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// A dialect is all that differs between databases.
type dialect struct {
	// name is as [Schema] takes it.
	name              string
	numbersParameters bool
	// oneWriter means that the database runs one write transaction at a time.
	oneWriter bool
	// implicitCommits means that DDL commits the transaction that it is in.
	implicitCommits bool
	// noAutocommit means that prepareSession keeps statements from committing once a transaction is lost.
	noAutocommit bool
	// maintenanceLevel is the isolation of the package's own transactions. Each of their statements
	// sees the latest commits, and locks only the rows that it changes.
	maintenanceLevel sql.IsolationLevel

	// locateTables gives the quoted schema of the tables, and how many of them are durable and transactional.
	locateTables string
	// insertNew adds a receipt row, and affects none if there is one. upsert continues an insert with assignments.
	insertNew, upsert string
	// fillReceipt affects one row if it finds the open one. Its parameters are result, due, id and store.
	fillReceipt string
	// withoutRollback, if set, names a table of the application's that takes no part in transactions.
	withoutRollback string
	// ignoresFlushes, if set, tells whether the server never flushes, which no session can change.
	ignoresFlushes string

	// Each of these may be nil. They see to it that a commit is durable, and that the server ends a
	// transaction whose client has been silent for idle. restore is for when the transaction is over.
	prepareSession func(ctx context.Context, conn *sql.Conn, idle time.Duration) (restore []string, err error)
	prepareTx      func(ctx context.Context, tx *sql.Tx, idle time.Duration) error
	// keptChanges, which may be nil, reports whether the connection's last rollback left changes in place.
	keptChanges func(conn *sql.Conn) bool
}

const (
	receiptValues = ` INTO {receipts} (id, store, state, bars, due) VALUES (?, ?, ?, ?, ?) `
	updateReceipt = `UPDATE {receipts} SET state = 'committed', result = ?, due = ? WHERE id = ? AND store = ? AND state = 'open'`
)

var sqlite = dialect{
	name:           "sqlite",
	oneWriter:      true,
	locateTables:   `SELECT 'main', count(*) FROM main.sqlite_master WHERE type = 'table' AND name IN ('onceward_receipts', 'onceward_messages')`,
	insertNew:      `INSERT` + receiptValues + `ON CONFLICT (id) DO NOTHING`,
	upsert:         `ON CONFLICT (id) DO UPDATE SET `,
	fillReceipt:    updateReceipt,
	prepareSession: prepareSQLite,
}

var postgresql = dialect{
	name:              "postgresql",
	numbersParameters: true,
	maintenanceLevel:  sql.LevelReadCommitted,
	locateTables: `SELECT min(relnamespace::regnamespace::text), count(*) FROM pg_class
		WHERE oid IN ('onceward_receipts'::regclass, 'onceward_messages'::regclass) AND relpersistence = 'p'
			AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'onceward_receipts'::regclass)`,
	insertNew: `INSERT` + receiptValues + `ON CONFLICT (id) DO NOTHING`,
	upsert:    `ON CONFLICT (id) DO UPDATE SET `,
	// An UPDATE would search the table. Under SERIALIZABLE that takes predicate locks, by which
	// transactions that have nothing else in common would abort each other.
	fillReceipt: `WITH filled AS (
			INSERT INTO {receipts} AS r (result, due, id, store, state, bars) VALUES (?, ?, ?, ?, 'open', 0)
			ON CONFLICT (id) DO UPDATE SET state = 'committed', result = excluded.result, due = excluded.due WHERE r.state = 'open'
			RETURNING state
		) SELECT 1 FROM filled WHERE state = 'committed'`,
	ignoresFlushes: `SELECT current_setting('fsync') = 'off'`,
	prepareTx:      preparePostgreSQL,
}

var mysql = dialect{
	name:             "mysql",
	implicitCommits:  true,
	noAutocommit:     true,
	maintenanceLevel: sql.LevelReadCommitted,
	locateTables: "SELECT concat('`', replace(database(), '`', '``'), '`'), count(*) FROM information_schema.tables " +
		"WHERE table_schema = database() AND table_name IN ('onceward_receipts', 'onceward_messages') AND engine = 'InnoDB'",
	withoutRollback: `SELECT t.table_name FROM information_schema.tables t JOIN information_schema.engines e ON e.engine = t.engine
		WHERE t.table_schema = database() AND e.transactions <> 'YES' ORDER BY 1 LIMIT 1`,
	keptChanges:    mySQLKeptChanges,
	insertNew:      `INSERT IGNORE` + receiptValues,
	upsert:         `ON DUPLICATE KEY UPDATE `,
	fillReceipt:    updateReceipt,
	prepareSession: prepareMySQL,
}

// dialectOf asks the database what it is, since a driver's name or type may be any wrapper's.
func dialectOf(ctx context.Context, db *sql.DB) (*dialect, error) {
	if err := db.PingContext(ctx); err != nil {
		return nil, err
	}
	var version string
	serverErr := db.QueryRowContext(ctx, `SELECT version()`).Scan(&version)
	if serverErr == nil && strings.HasPrefix(version, "PostgreSQL ") {
		return &postgresql, nil
	}
	probe, d := `SELECT @@innodb_flush_log_at_trx_commit`, &mysql
	if serverErr != nil {
		probe, d = `SELECT sqlite_version()`, &sqlite
	}
	if err := db.QueryRowContext(ctx, probe).Scan(&version); err != nil {
		return nil, fmt.Errorf("the database does not answer as SQLite, PostgreSQL, MariaDB or MySQL does; for another, use onceward.Do with a reconciler: %w",
			errors.Join(errors.ErrUnsupported, serverErr, err))
	}
	return d, nil
}

func prepareSQLite(ctx context.Context, conn *sql.Conn, _ time.Duration) (restore []string, err error) {
	var mode, file string
	if err := conn.QueryRowContext(ctx, `PRAGMA main.journal_mode`).Scan(&mode); err != nil {
		return nil, err
	}
	if mode == "off" || mode == "memory" {
		if err := conn.QueryRowContext(ctx, `SELECT file FROM pragma_database_list WHERE name = 'main'`).Scan(&file); err != nil {
			return nil, err
		}
	}
	if file != "" { // a database in memory has nothing to keep
		return nil, fmt.Errorf("with journal_mode=%s a crash can leave half of a transaction; use WAL or DELETE", strings.ToUpper(mode))
	}

	// FULL is enough in WAL mode. With a rollback journal, only EXTRA flushes the deletion that is the commit.
	const extra = 3
	wanted := map[string]int{"main.synchronous": extra}
	if runtime.GOOS == "darwin" {
		wanted["fullfsync"] = 1 // its plain fsync leaves data in the drive's cache
	}
	for pragma, value := range wanted {
		var was int
		if err := conn.QueryRowContext(ctx, `PRAGMA `+pragma).Scan(&was); err != nil {
			return restore, err
		}
		if was == value {
			continue
		}
		restore = append(restore, fmt.Sprintf(`PRAGMA %s = %d`, pragma, was))
		if _, err := conn.ExecContext(ctx, fmt.Sprintf(`PRAGMA %s = %d`, pragma, value)); err != nil {
			return restore, err
		}
	}
	return restore, nil
}

// preparePostgreSQL sets nothing that outlasts the transaction, so it works through a pooler.
func preparePostgreSQL(ctx context.Context, tx *sql.Tx, idle time.Duration) error {
	_, err := tx.ExecContext(ctx, `SELECT
		CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true) END,
		CASE current_setting('idle_in_transaction_session_timeout') WHEN '0' THEN set_config('idle_in_transaction_session_timeout', $1, true) END`,
		strconv.FormatInt(min(idle.Milliseconds(), math.MaxInt32), 10))
	return err
}

// prepareMySQL also turns autocommit off. A deadlock rolls the whole transaction back, and each
// later statement of work that went on would otherwise commit by itself.
func prepareMySQL(ctx context.Context, conn *sql.Conn, idle time.Duration) (restore []string, err error) {
	var flush, binlog, syncBinlog, autocommit, wait int64
	err = conn.QueryRowContext(ctx, `SELECT @@innodb_flush_log_at_trx_commit, @@log_bin, @@sync_binlog, @@autocommit, @@wait_timeout`).
		Scan(&flush, &binlog, &syncBinlog, &autocommit, &wait)
	switch {
	case err != nil:
		return nil, err
	case flush != 1 && flush != 3: // MariaDB's 3 flushes twice
		return nil, fmt.Errorf("with innodb_flush_log_at_trx_commit=%d a power cut can take back a commit whose record says completed; set it to 1", flush)
	case binlog != 0 && syncBinlog != 1:
		return nil, fmt.Errorf("with a binary log and sync_binlog=%d a power cut can take back a commit whose record says completed; set it to 1", syncBinlog)
	}
	const set = `SET autocommit = %d, wait_timeout = %d`
	_, err = conn.ExecContext(ctx, fmt.Sprintf(set, 0, min(wait, int64(idle/time.Second))))
	return []string{fmt.Sprintf(set, autocommit, wait)}, err
}

// mySQLKeptChanges finds the tables that withoutRollback cannot: those of other databases, and those made since.
func mySQLKeptChanges(conn *sql.Conn) bool {
	const incompleteRollback = 1196
	ctx, cancel := context.WithTimeout(context.Background(), maintenanceTimeout)
	defer cancel()
	var (
		level, message string
		code           int
	)
	return conn.QueryRowContext(ctx, `SHOW WARNINGS`).Scan(&level, &code, &message) == nil && code == incompleteRollback
}
