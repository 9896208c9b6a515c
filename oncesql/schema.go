package oncesql

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
)

//go:embed schema/*.sql
var schemas embed.FS

// Schema returns the statements that create the package's two tables, for programs that run their own
// migrations. The database is "sqlite", "postgresql", or "mysql", which is also for MariaDB. The same
// files are in the package's folder schema. Where the tables are missing, [Attach] creates them.
func Schema(database string) (string, error) {
	text, err := schemas.ReadFile("schema/" + strings.ToLower(strings.TrimSpace(database)) + ".sql")
	if err != nil {
		return "", fmt.Errorf("%w: there is no schema for %q; give sqlite, postgresql or mysql", onceward.ErrInvalid, database)
	}
	return string(text), nil
}

// findTables creates the tables if they are missing, checks them, and learns their full names.
func (d *database) findTables(ctx context.Context) error {
	if d.probeTables(ctx) != nil {
		// If another replica is creating them too, one of the two fails, and both then find them.
		created := d.createTables(ctx)
		if err := d.probeTables(ctx); err != nil {
			return fmt.Errorf("the tables onceward_receipts and onceward_messages can be neither read nor created; "+
				"apply oncesql.Schema(%q), and grant their use: %w", d.name, errors.Join(created, err))
		}
	}
	var (
		schema  sql.NullString
		durable int
	)
	if err := d.db.QueryRowContext(ctx, d.locateTables).Scan(&schema, &durable); err != nil {
		return err
	}
	if durable != 2 {
		return errors.New("onceward_receipts and onceward_messages must be ordinary tables of one schema: InnoDB on MariaDB and MySQL, and not UNLOGGED on PostgreSQL")
	}
	// Work may change its connection's default schema.
	d.tables = strings.NewReplacer("{receipts}", schema.String+".onceward_receipts", "{messages}", schema.String+".onceward_messages")
	return nil
}

// checkRollback refuses a database in which a transaction that is rolled back could still have an effect.
func (d *database) checkRollback(ctx context.Context) error {
	if d.withoutRollback == "" {
		return nil
	}
	var table string
	switch err := d.db.QueryRowContext(ctx, d.withoutRollback).Scan(&table); {
	case errors.Is(err, sql.ErrNoRows):
		return nil
	case err != nil:
		return err
	}
	return fmt.Errorf("the table %q cannot roll back, so a retry would repeat what was written to it; "+
		"convert it to InnoDB, or move it to another database and keep it out of these transactions", table)
}

func (d *database) probeTables(ctx context.Context) error {
	var none int
	return d.db.QueryRowContext(ctx, `SELECT count(*) FROM onceward_receipts r, onceward_messages m
		WHERE 1 = 0 AND coalesce(r.result, m.message) IS NULL AND r.id = m.lane AND r.store = m.store AND r.state = '' AND r.bars + r.due = m.number`).Scan(&none)
}

func (d *database) createTables(ctx context.Context) error {
	schema, err := Schema(d.name)
	if err != nil {
		return err
	}
	return d.maintain(ctx, func(ctx context.Context, tx *sql.Tx) error {
		// Not every driver takes several statements at once.
		for statement := range strings.SplitSeq(strings.TrimSuffix(strings.TrimSpace(schema), ";"), ";") {
			if _, err := tx.ExecContext(ctx, statement); err != nil {
				return err
			}
		}
		return nil
	})
}

// sql returns a statement as the database takes it. The statement has ? for each
// parameter, and {receipts} or {messages} for a table.
func (d *database) sql(statement string) string {
	if d.numbersParameters {
		parts := strings.Split(statement, "?")
		for i := 1; i < len(parts); i++ {
			parts[i] = "$" + strconv.Itoa(i) + parts[i]
		}
		statement = strings.Join(parts, "")
	}
	return d.tables.Replace(statement)
}
