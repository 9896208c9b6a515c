package postgres

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"time"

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
	// defaultSchemaLock is the advisory lock that every release takes to create or upgrade the
	// default schema: "onceward" in ASCII.
	defaultSchemaLock int64 = 0x6f6e636577617264

	// upgradeLockTimeout is how long one try at an upgrade waits for the table of records, while all
	// other use of it waits too. It outlasts the second after which autovacuum gives way.
	upgradeLockTimeout = `SET LOCAL lock_timeout = '1500ms'`
	// upgradePause lets the replicas in service catch up between two tries.
	upgradePause = time.Second
	// upgradeTimeouts is how many times Options.Timeout the tries go on for.
	upgradeTimeouts = 6
)

// Schema returns the SQL that [Open] runs on an empty database, for those who run
// their own migrations. `onceward schema` prints the same.
func Schema() string { return schemaSQL }

// SchemaSQL is [Schema] for a store whose [Options.Schema] is name.
func SchemaSQL(name string) (string, error) {
	schema, err := newSchemaName(name)
	if err != nil {
		return "", err
	}
	return schema.qualify(schemaSQL), nil
}

func checkVersion(version int) error {
	switch {
	case version > schemaVersion:
		return fmt.Errorf("%w: the schema has version %d, and this release reads version %d; upgrade",
			onceward.ErrNewerFile, version, schemaVersion)
	case version < 1:
		return fmt.Errorf("%w: the schema's table \"store\" holds no version; put its row back from a backup", onceward.ErrDamaged)
	}
	return nil
}

var errRecordsInUse = errors.New("a long transaction, such as a backup's, is using the table of records")

// ensureSchema creates the schema, upgrades it or checks it.
func (b *backend) ensureSchema(ctx context.Context) error {
	log := b.log.With("database", b.pool.Config().ConnConfig.Database, "schema", b.schema.name)
	start := time.Now()
	found, err := b.trySchema(ctx)
	for errors.Is(err, errRecordsInUse) && time.Since(start)/upgradeTimeouts < b.opts.Timeout {
		log.Warn("onceward: the upgrade of the schema is waiting, and has changed nothing yet",
			"because", errRecordsInUse.Error(), "waited", time.Since(start).Round(time.Second))
		if !sleep(ctx, upgradePause) {
			return errors.Join(err, ctx.Err())
		}
		found, err = b.trySchema(ctx)
	}
	switch {
	case err != nil:
		return err
	case found == 0:
		log.Info("onceward: created a new schema, with no records")
	case found < schemaVersion && !b.opts.Store.ReadOnly:
		log.Warn("onceward: upgraded the schema; replicas of an older release stop taking work",
			"from", found, "to", schemaVersion, "took", time.Since(start).Round(time.Millisecond))
	}
	return nil
}

// trySchema is one transaction of ensureSchema. It returns the version that it found, or zero
// for none. Replicas that start together queue for a lock, and each looks only once it has it.
func (b *backend) trySchema(ctx context.Context) (found int, err error) {
	lock := defaultSchemaLock
	if b.schema.name != defaultSchema {
		lock = b.schema.lockKey("schema")
	}
	err = pgx.BeginTxFunc(ctx, b.pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
		// A replica that is paused here must not keep the others from starting.
		_, err := b.execIn(ctx, tx, `SELECT set_config('idle_in_transaction_session_timeout', '30s', true), pg_advisory_xact_lock($1)`, lock)
		if err != nil {
			return err
		}
		var hasSchema, hasStore bool
		var twin *string
		if err := b.queryRowIn(ctx, tx, findSchema, b.schema.name).Scan(&hasSchema, &hasStore, &twin); err != nil {
			return err
		}
		switch {
		case !hasStore && twin != nil:
			return fmt.Errorf("%w: the schema %q has no store, and %q has one; write the name in that way, or choose one that differs by more than case",
				onceward.ErrInvalid, b.schema.name, *twin)
		case !hasStore:
			return b.create(ctx, tx, hasSchema)
		}
		if err := b.queryRowIn(ctx, tx, `SELECT coalesce(max(version), 0) FROM onceward.store`).Scan(&found); err != nil {
			return b.explainSchema(err)
		}
		if err := checkVersion(found); err != nil {
			return err
		}
		if found == schemaVersion || b.opts.Store.ReadOnly {
			return nil
		}
		return b.upgrade(ctx, tx)
	})
	return found, err
}

// findSchema tells whether the schema $1 exists and whether it has a store, and names any schema
// with a store that differs from it by case at most. An application may have a table "store" too.
const findSchema = `
	SELECT count(*) FILTER (WHERE name = $1) > 0, count(*) FILTER (WHERE name = $1 AND has_store) > 0, min(name) FILTER (WHERE has_store)
	FROM (
		SELECT n.nspname::text AS name, EXISTS (
			SELECT FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid
			WHERE c.relnamespace = n.oid AND c.relname = 'store' AND a.attname = 'clock_offset') AS has_store
		FROM pg_namespace n WHERE lower(n.nspname::text) = lower($1::text COLLATE "C")
	) alike`

func (b *backend) create(ctx context.Context, tx pgx.Tx, hasSchema bool) error {
	if b.opts.Store.MustExist || b.opts.Store.ReadOnly {
		return fmt.Errorf("the database has no store in the schema %q (%w); check both names, or apply the SQL that `onceward schema` prints",
			b.schema.name, fs.ErrNotExist)
	}
	sql := schemaSQL
	if hasSchema {
		// Even with IF NOT EXISTS, this needs a privilege that a schema's owner may lack.
		sql = strings.Replace(sql, createSchema, "", 1)
	}
	return b.explainSchema(b.runScript(ctx, tx, sql))
}

// upgrade takes the schema from version 1 to version 2. It rewrites no record, so it takes
// the same few milliseconds at any size.
func (b *backend) upgrade(ctx context.Context, tx pgx.Tx) error {
	script := b.schema.qualify(upgradeSQL)
	if b.opts.Store.MustExist {
		// An operator's command must not put a service out of work.
		var serving bool
		if err := b.queryRowIn(ctx, tx, `SELECT EXISTS (SELECT FROM onceward.leases WHERE `+live+`)`).Scan(&serving); err != nil {
			return b.explainSchema(err)
		}
		if serving {
			return fmt.Errorf("the schema has version 1, and an upgrade would stop the replicas of the older release that are in service; "+
				"use that release, or stop them first, or apply this SQL:\n%s", script)
		}
	}
	// Every replica waits for this transaction, so one that is paused in it is cut off soon.
	err := b.runScript(ctx, tx, `SET LOCAL idle_in_transaction_session_timeout = '3s';`+upgradeLockTimeout+";\n"+upgradeSQL)
	switch abortCode(err) {
	case notPermitted:
		return fmt.Errorf("the schema has version 1, and this role may not upgrade it: %w; "+
			"stop the replicas of the older release, and have an administrator apply this SQL:\n%s", err, script)
	case lockTimeout, deadlock:
		return fmt.Errorf("the schema has version 1, and was not upgraded: %w (%w); start again when it has ended", errRecordsInUse, err)
	}
	return b.explainSchema(err)
}

// runScript runs several statements, which have no arguments.
func (b *backend) runScript(ctx context.Context, tx pgx.Tx, sql string) error {
	return tx.Conn().PgConn().Exec(ctx, b.schema.qualify(sql)).Close()
}

func (b *backend) explainSchema(err error) error {
	switch abortCode(err) {
	case duplicateTable, undefinedColumn:
		return fmt.Errorf("%w: the schema %q holds other tables: %w; move them, or give the store a schema of its own",
			onceward.ErrForeignFile, b.schema.name, err)
	case notPermitted:
		return fmt.Errorf("%w; have an administrator apply the SQL that `onceward schema` prints, and grant its use", err)
	}
	return err
}
