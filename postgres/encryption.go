package postgres

// The keyring is the setting "keyring", and a replica's report of its keys is the setting "keys:" and its lease.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// encryptedTables has those that hold what a cipher covers.
const encryptedTables = `onceward.records, onceward.audit, onceward.messages`

// acceptKeyring fails if the store lacks a key. It comes before the lease is taken.
func (b *backend) acceptKeyring(ctx context.Context) error {
	keyring, err := b.Keyring(ctx)
	if err != nil {
		return err
	}
	return b.keys.Accept(keyring)
}

// Keyring implements driver.Encrypter. A write may be waiting for it, so it does without the user's
// pool, and waits for a server that is down for as long as a write does.
func (b *backend) Keyring(ctx context.Context) (keyring []byte, err error) {
	limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
	defer cancel()
	for wait := backoff(0); ; {
		err = b.repeat(limited, b.leasePool, statement{sql: `SELECT value FROM onceward.settings WHERE name = 'keyring'`, rows: into(&keyring)})
		if b.opts.Store.ReadOnly && abortCode(err) == undefinedTable {
			return nil, nil // a read-only store leaves a schema of version 1 as it is
		}
		if _, down := errors.AsType[unsentError](err); !down || !wait.next(limited) {
			return keyring, err
		}
	}
}

// SwapKeyring implements driver.Encrypter. It is safe to repeat, since it also takes next for old.
func (b *backend) SwapKeyring(ctx context.Context, old, next []byte) error {
	if b.opts.Store.ReadOnly {
		return onceward.ErrReadOnly
	}
	var swapped bool
	st := statement{sql: `
		UPDATE onceward.settings SET value = $1::bytea WHERE name = 'keyring' AND value IN ($1::bytea, $2::bytea) RETURNING true`,
		args: []any{next, old}, rows: into(&swapped)}
	if old == nil {
		st.sql, st.args = `
		INSERT INTO onceward.settings AS stored (name, value) VALUES ('keyring', $1::bytea)
		ON CONFLICT (name) DO UPDATE SET value = excluded.value WHERE stored.value = excluded.value RETURNING true`, []any{next}
	}
	if err := b.repeat(ctx, b.writer, st); err != nil || swapped {
		return err
	}
	return driver.ErrConflict
}

// reportName is that of the report of a row of leases.
const reportName = `convert_to('keys:' || id, 'UTF8')`

// ReportKeys implements driver.KeyReporter. It also deletes the reports of leases that are gone.
func (b *backend) ReportKeys(ctx context.Context, lease int64, report []byte) error {
	return b.repeat(ctx, b.writer, statement{sql: `
		WITH gone AS (
			DELETE FROM onceward.settings WHERE name IN (
				SELECT name FROM onceward.settings WHERE name > 'keys:' AND name < 'keys;' AND name <> $1::bytea
					AND name <> ALL (ARRAY(SELECT ` + reportName + ` FROM onceward.leases)) FOR UPDATE SKIP LOCKED)
		)
		INSERT INTO onceward.settings (name, value) VALUES ($1::bytea, $2::bytea) ON CONFLICT (name) DO UPDATE SET value = excluded.value`,
		args: []any{[]byte("keys:" + strconv.FormatInt(lease, 10)), report}})
}

// KeyReports implements driver.KeyReporter.
func (b *backend) KeyReports(ctx context.Context) (reports [][]byte, err error) {
	err = b.repeat(ctx, b.leasePool, statement{
		sql: `SELECT (SELECT value FROM onceward.settings WHERE name = ` + reportName + `) FROM onceward.leases WHERE ` + live,
		rows: func(rows pgx.Rows) (err error) {
			reports, err = pgx.CollectRows(rows, pgx.RowTo[[]byte])
			return err
		},
	})
	return reports, err
}

// Unused implements driver.Encrypter. A table has no pages until its first row, even one that is rolled back.
func (b *backend) Unused(ctx context.Context) (unused bool, err error) {
	err = b.fetch(ctx, statement{
		sql:  `SELECT pg_relation_size('onceward.records') + pg_relation_size('onceward.audit') + pg_relation_size('onceward.messages') = 0`,
		rows: into(&unused),
	})
	return unused, err
}

// Reencrypt implements driver.Encrypter.
func (b *backend) Reencrypt(ctx context.Context, rewrote func(values int)) error {
	return errors.Join(b.reencryptAudit(ctx, rewrote), b.reencryptMessages(ctx, rewrote))
}

func (b *backend) reencryptAudit(ctx context.Context, rewrote func(values int)) (unreadable error) {
	for after := (driver.AuditID{}); ; {
		var page []driver.AuditEntry
		err := b.fetch(ctx, statement{
			sql: selectAudit + ` LIMIT $3`, args: []any{after[:], bytes.Repeat([]byte{0xff}, len(after)), driver.PageRows},
			rows: func(rows pgx.Rows) (err error) {
				page, err = pgx.CollectRows(rows, scanAuditEntry)
				return err
			},
		})
		if err != nil || len(page) == 0 {
			return cmp.Or(err, unreadable)
		}
		after = page[len(page)-1].ID
		var c auditColumns
		cipher, release, err := b.keys.Hold(ctx)
		if err != nil {
			return err
		}
		for _, e := range page {
			if e.Damage == nil && !cipher.Outdated([]byte(e.Ciphertext)) {
				continue
			}
			if e = e.Decrypt(cipher); e.Damage != nil {
				unreadable = cmp.Or(unreadable, e.Damage)
				continue
			}
			c.add(cipher, &e)
		}
		if len(c.ids) > 0 { // only an entry's count ever changes, so no other write is undone
			err = b.repeat(ctx, b.writer, statement{sql: `
				UPDATE onceward.audit stored SET checksum = e.checksum, data = e.data
				FROM unnest($1::bytea[], $2::integer[], $3::bytea[]) e (id, checksum, data) WHERE stored.id = e.id`,
				args: []any{c.ids, c.sums, c.data}})
		}
		release()
		if err != nil {
			return err
		}
		rewrote(len(c.ids))
	}
}

// EraseTraces implements driver.Encrypter. A vacuum frees the earlier versions of rows for reuse, and
// new statistics replace the samples of them. Only VACUUM FULL would erase them, and it stops the service.
// The server passes over a table that the role does not own.
func (b *backend) EraseTraces(ctx context.Context) (remains string, err error) {
	tables := b.schema.qualify(encryptedTables + `, onceward.settings`)
	if _, err := b.writer.Exec(ctx, `VACUUM (ANALYZE) `+tables, pgx.QueryExecModeSimpleProtocol); err != nil {
		return "", fmt.Errorf("vacuuming: %w", err)
	}
	return "earlier versions of the values stay in the database's backups, in its write-ahead log, and in the free space of its tables; " +
		"to erase the last of these, have the tables' owner run this, which holds up the service while it lasts: VACUUM (FULL, ANALYZE) " + tables, nil
}
