//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

func (db *database) requireRefused(t *testing.T, why string) {
	t.Helper()
	err := oncesql.Attach(t.Context(), oncetest.New(t, onceward.Options{}).Store(), db.DB)
	require.ErrorIs(t, err, onceward.ErrUnavailable)
	require.ErrorContains(t, err, why)
}

func TestASessionIsSafeForTheTransactionAndThenAsItWas(t *testing.T) {
	settings := map[string]struct{ set, show, inside, outside string }{
		sqlite:     {`PRAGMA synchronous = OFF`, `PRAGMA synchronous`, "3", "0"},
		postgreSQL: {`SET synchronous_commit = off`, `SHOW synchronous_commit`, "on", "off"},
		mariaDB:    {`SET autocommit = 1`, `SELECT @@autocommit`, "0", "1"},
	}
	eachDatabase(t, func(t *testing.T, db *database) {
		db.SetMaxOpenConns(1)
		setting := settings[db.kind]
		execute(t, db.DB, setting.set)
		got, err := db.do(t.Context(), attached(t, db).Store(), "k", func(ctx context.Context, tx *sql.Tx) (v string, err error) {
			err = tx.QueryRowContext(ctx, setting.show).Scan(&v)
			return v, err
		})
		require.NoError(t, err)
		assert.Equal(t, setting.inside, got)
		require.NoError(t, db.QueryRowContext(t.Context(), setting.show).Scan(&got))
		assert.Equal(t, setting.outside, got)
	})
}

func TestSQLiteWithoutAJournalIsRefused(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"OFF", "MEMORY"} {
		open(t, sqlite, "file:"+filepath.Join(t.TempDir(), "app.db")+"?_journal_mode="+mode).requireRefused(t, "journal_mode="+mode)
	}
	inMemory := open(t, sqlite, ":memory:")
	inMemory.SetMaxOpenConns(1)
	attached(t, inMemory)
}

// This changes the shared server, so it does not run beside other tests.
func TestMariaDBThatDoesNotFlushIsRefused(t *testing.T) {
	db := newDatabase(t, mariaDB)
	store := attached(t, db).Store()
	execute(t, db.DB, `SET GLOBAL innodb_flush_log_at_trx_commit = 2`)
	defer execute(t, db.DB, `SET GLOBAL innodb_flush_log_at_trx_commit = 1`)
	db.requireRefused(t, "innodb_flush_log_at_trx_commit=2")
	_, err := db.do(t.Context(), store, "k", effect("first"))
	require.ErrorContains(t, err, "innodb_flush_log_at_trx_commit=2")
	assert.Zero(t, db.count(t, effects))
}

func TestATableThatCannotRollBack(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, mariaDB)
	h := attached(t, db)
	execute(t, db.DB, `ALTER TABLE effects ENGINE = MyISAM`)
	db.requireRefused(t, `"effects" cannot roll back`)

	_, err := db.do(t.Context(), h.Store(), "k", effectThen(func(context.Context, *sql.Tx) error { return errRefused }))
	require.ErrorContains(t, err, "convert that table to InnoDB")
	h.Advance(time.Hour)
	db.requireHeld(t, h.Store())
}

func TestAnImplicitCommitOnMariaDB(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, mariaDB)
	h := attached(t, db)
	definingThen := func(result error) work {
		return effectThen(func(ctx context.Context, tx *sql.Tx) error {
			_, err := tx.ExecContext(ctx, `CREATE OR REPLACE VIEW one AS SELECT 1`)
			return errors.Join(err, result)
		})
	}
	_, err := db.do(t.Context(), h.Store(), "succeeds", definingThen(nil))
	require.NoError(t, err)
	assert.Equal(t, 1, db.count(t, receipts))

	_, err = db.do(t.Context(), h.Store(), "k", definingThen(onceward.Retryable(errRefused)))
	require.ErrorContains(t, err, "DDL")
	h.Advance(time.Hour)
	db.requireHeld(t, h.Store())
}

func TestTheSchemaServesMigrations(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		schema, err := oncesql.Schema(db.kind)
		require.NoError(t, err)
		for statement := range strings.SplitSeq(strings.TrimSuffix(schema, ";\n"), ";") {
			execute(t, db.DB, statement)
		}
		db.requireAnswer(t, attached(t, db).Store(), "retry")

		switch db.kind {
		case postgreSQL:
			execute(t, db.DB, `ALTER TABLE onceward_receipts SET UNLOGGED`)
			db.requireRefused(t, "UNLOGGED")
		case mariaDB:
			execute(t, db.DB, `ALTER TABLE onceward_receipts ENGINE = MyISAM`)
			db.requireRefused(t, "InnoDB")
		}
		execute(t, db.DB, `ALTER TABLE onceward_receipts DROP COLUMN bars`)
		db.requireRefused(t, "apply oncesql.Schema")
	})
	_, err := oncesql.Schema("oracle")
	assert.ErrorIs(t, err, onceward.ErrInvalid)
}

func TestThroughPgBouncer(t *testing.T) {
	t.Parallel()
	pooled := pgtest.Pooler(t, newDatabase(t, postgreSQL).address, "pool_mode = transaction")
	db := open(t, postgreSQL, pooled+"&default_query_exec_mode=exec")
	store := attached(t, db).Store()
	db.leaveUnknown(t, store)
	db.down.Store(false)
	db.requireAnswer(t, store, "first")
}
