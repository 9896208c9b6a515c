package postgres

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/onceward/onceward"
)

//go:embed schema.sql
var schemaSQL string

const (
	schemaVersion = 1
	createSchema  = "CREATE SCHEMA IF NOT EXISTS onceward;"
	// schemaLock is the advisory lock of whoever creates the schema: "onceward" in ASCII.
	schemaLock int64 = 0x6f6e636577617264
)

// Schema returns the SQL that [Open] runs on an empty database, for those who run
// their own migrations. `onceward schema` prints the same.
func Schema() string { return schemaSQL }

func checkVersion(version int) error {
	switch {
	case version > schemaVersion:
		return fmt.Errorf("%w: the schema has version %d, and this release reads version %d; upgrade",
			onceward.ErrNewerFile, version, schemaVersion)
	case version < 1:
		return fmt.Errorf("%w: onceward.store holds no version; put its row back from a backup", onceward.ErrDamaged)
	}
	return nil
}

// ensureSchema creates the schema or checks it. Replicas that start together queue
// for a lock, and each looks only once it has it.
func (b *backend) ensureSchema(ctx context.Context) error {
	return pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// A replica that is paused here must not keep the others from starting.
		_, err := tx.Exec(ctx, `SELECT set_config('idle_in_transaction_session_timeout', '30s', true), pg_advisory_xact_lock($1)`, schemaLock)
		if err != nil {
			return err
		}
		var hasSchema, hasStore bool
		if err := tx.QueryRow(ctx, `
			SELECT count(*) > 0, count(c.oid) > 0
			FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'store'
			WHERE n.nspname = 'onceward'`).Scan(&hasSchema, &hasStore); err != nil {
			return err
		}
		switch {
		case hasStore:
			var version int
			if err := tx.QueryRow(ctx, `SELECT coalesce(max(version), 0) FROM onceward.store`).Scan(&version); err != nil {
				return explainSchema(err)
			}
			return checkVersion(version)
		case b.opts.Store.MustExist || b.opts.Store.ReadOnly:
			return fmt.Errorf("the database has no store (%w); check its name, or apply the SQL that `onceward schema` prints", fs.ErrNotExist)
		}
		sql := schemaSQL
		if hasSchema {
			// Even with IF NOT EXISTS, this needs a privilege that a schema's owner may lack.
			sql = strings.Replace(sql, createSchema, "", 1)
		}
		_, err = tx.Exec(ctx, sql)
		return explainSchema(err)
	})
}

func explainSchema(err error) error {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		switch refusal.Code {
		case "42P07", "42703": // a table is in the way, or lacks a column
			return fmt.Errorf("%w: the schema \"onceward\" holds other tables: %w; move them, or use another database", onceward.ErrForeignFile, err)
		case "42501":
			return fmt.Errorf("%w; have an administrator apply the SQL that `onceward schema` prints, and grant its use", err)
		}
	}
	return err
}
