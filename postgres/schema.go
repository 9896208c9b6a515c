package postgres

import (
	"context"
	_ "embed"
	"fmt"
	"io/fs"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
)

//go:embed schema.sql
var schemaSQL string

//go:embed upgrade2.sql
var upgradeSQL string

const (
	schemaVersion = 2
	createSchema  = "CREATE SCHEMA IF NOT EXISTS onceward;"
	// schemaLock is the advisory lock of whoever creates or upgrades the schema: "onceward" in ASCII.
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

// ensureSchema creates the schema, upgrades it or checks it. Replicas that start
// together queue for a lock, and each looks only once it has it.
func (b *backend) ensureSchema(ctx context.Context) error {
	var found int
	err := pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// A replica that is paused here must not keep the others from starting.
		_, err := tx.Exec(ctx, `SELECT set_config('idle_in_transaction_session_timeout', '30s', true), pg_advisory_xact_lock($1)`, schemaLock)
		if err != nil {
			return err
		}
		var hasSchema, hasStore bool
		err = tx.QueryRow(ctx, `
			SELECT count(*) > 0, count(c.oid) > 0
			FROM pg_namespace n LEFT JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = 'store'
			WHERE n.nspname = 'onceward'`).Scan(&hasSchema, &hasStore)
		if err != nil {
			return err
		}
		if !hasStore {
			return b.create(ctx, tx, hasSchema)
		}
		if err := tx.QueryRow(ctx, `SELECT coalesce(max(version), 0) FROM onceward.store`).Scan(&found); err != nil {
			return explainSchema(err)
		}
		if err := checkVersion(found); err != nil {
			return err
		}
		if found == schemaVersion || b.opts.Store.ReadOnly {
			return nil
		}
		return upgrade(ctx, tx)
	})
	if err != nil {
		return err
	}
	database := b.pool.Config().ConnConfig.Database
	switch {
	case found == 0:
		b.log.Info("onceward: created a new schema, with no records", "database", database)
	case found < schemaVersion && !b.opts.Store.ReadOnly:
		b.log.Warn("onceward: upgraded the schema; replicas of an older release stop taking work",
			"database", database, "from", found, "to", schemaVersion)
	}
	return nil
}

func (b *backend) create(ctx context.Context, tx pgx.Tx, hasSchema bool) error {
	if b.opts.Store.MustExist || b.opts.Store.ReadOnly {
		return fmt.Errorf("the database has no store (%w); check its name, or apply the SQL that `onceward schema` prints", fs.ErrNotExist)
	}
	sql := schemaSQL
	if hasSchema {
		// Even with IF NOT EXISTS, this needs a privilege that a schema's owner may lack.
		sql = strings.Replace(sql, createSchema, "", 1)
	}
	_, err := tx.Exec(ctx, sql)
	return explainSchema(err)
}

// upgrade takes the schema from version 1 to version 2. It rewrites no record.
func upgrade(ctx context.Context, tx pgx.Tx) error {
	_, err := tx.Exec(ctx, upgradeSQL)
	if abortCode(err) == notPermitted {
		return fmt.Errorf("the schema has version 1, and this role may not upgrade it: %w; "+
			"stop the replicas of the older release, and have an administrator apply this SQL:\n%s", err, upgradeSQL)
	}
	return explainSchema(err)
}

func explainSchema(err error) error {
	switch abortCode(err) {
	case duplicateTable, undefinedColumn:
		return fmt.Errorf("%w: the schema \"onceward\" holds other tables: %w; move them, or use another database", onceward.ErrForeignFile, err)
	case notPermitted:
		return fmt.Errorf("%w; have an administrator apply the SQL that `onceward schema` prints, and grant its use", err)
	}
	return err
}
