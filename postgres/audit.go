package postgres

import (
	"bytes"
	"context"
	"hash/crc32"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// auditSwaps is the part of a write that stores the entries of the swaps that it applies. $16 has,
// for each swap, the position of its entry in the other arrays, or zero.
const auditSwaps = `, audited AS (
	INSERT INTO onceward.audit AS stored (id, since, count, checksum, data)
	SELECT id, since, applied.count, checksum, data
	FROM (SELECT ($16::integer[])[n] AS n, count(*) FROM w WHERE ` + applied + ` GROUP BY 1) applied
		JOIN unnest($17::bytea[], $18::bigint[], $19::integer[], $20::bytea[]) WITH ORDINALITY e (id, since, checksum, data, n) USING (n)
	` + addToCount + `
)`

const addToCount = `ON CONFLICT (id) DO UPDATE SET count = stored.count + excluded.count`

// auditColumns has entries as an array for each column.
type auditColumns struct {
	ids, data     [][]byte
	since, counts []int64
	sums          []int32
}

func (c *auditColumns) add(cipher driver.Cipher, e *driver.AuditEntry) {
	data := e.Encrypt(cipher).Data()
	c.ids, c.data = append(c.ids, bytes.Clone(e.ID[:])), append(c.data, data)
	c.since, c.counts = append(c.since, int64(e.Since)), append(c.counts, e.Count)
	c.sums = append(c.sums, auditChecksum(e.ID[:], data))
}

// auditChecksum is part of the schema.
func auditChecksum(id, data []byte) int32 {
	return int32(crc32.Update(crc32.Checksum(id, castagnoli), castagnoli, data))
}

// auditArgs returns the values of auditSwaps, or nil if no swap has an entry.
func auditArgs(cipher driver.Cipher, swaps []*driver.Swap) []any {
	var (
		c         auditColumns
		positions []int32
		known     map[*driver.AuditEntry]int32
	)
	for i, s := range swaps {
		if s.Audit == nil {
			continue
		}
		if known == nil {
			positions, known = make([]int32, len(swaps)), map[*driver.AuditEntry]int32{}
		}
		if known[s.Audit] == 0 {
			c.add(cipher, s.Audit)
			known[s.Audit] = int32(len(c.ids))
		}
		positions[i] = known[s.Audit]
	}
	if known == nil {
		return nil
	}
	return []any{positions, c.ids, c.since, c.sums, c.data}
}

const selectAudit = `SELECT id, since, count, checksum, role, data FROM onceward.audit WHERE id > $1 AND id < $2 ORDER BY id`

// Audit implements driver.Auditor.
func (b *backend) Audit(ctx context.Context, q driver.AuditQuery) (page []driver.AuditEntry, more bool, err error) {
	after, before := q.After[:], q.Before[:]
	if q.Before == (driver.AuditID{}) {
		before = bytes.Repeat([]byte{0xff}, len(before))
	}
	sql := selectAudit + ` LIMIT $3`
	if q.NewestFirst {
		sql = selectAudit + ` DESC LIMIT $3`
	}
	for {
		var some []driver.AuditEntry
		cipher := b.keys.Cipher() // from before the read, so that it accepts all that is found
		err = b.fetch(ctx, statement{sql: sql, args: []any{after, before, q.Limit}, rows: func(rows pgx.Rows) (err error) {
			some, err = pgx.CollectRows(rows, scanAuditEntry)
			return err
		}})
		if b.opts.Store.ReadOnly && abortCode(err) == undefinedTable {
			return nil, false, nil // a read-only store leaves a schema of version 1 as it is
		}
		for i := range some {
			some[i] = some[i].Decrypt(cipher)
		}
		page, more = append(page, some...), len(some) == q.Limit
		if err != nil || !more || page[len(page)-1].Damage == nil {
			return page, more, err
		}
		// A page may not end with a damaged entry.
		if last := page[len(page)-1].ID; q.NewestFirst {
			before = last[:]
		} else {
			after = last[:]
		}
	}
}

func scanAuditEntry(row pgx.CollectableRow) (e driver.AuditEntry, err error) {
	var (
		id, data []byte
		since    int64
		sum      int32
		role     string
	)
	if err := row.Scan(&id, &since, &e.Count, &sum, &role, &data); err != nil {
		return e, err
	}
	copy(e.ID[:], id)
	if auditChecksum(id, data) != sum || !e.SetData(data) {
		return driver.AuditEntry{ID: e.ID, Damage: driver.Damaged(driver.ID{}, driver.DamagedAuditEntry(e.ID).What)}, nil
	}
	e.Since = driver.Time(since)
	if e.Identity == "" {
		e.Identity = "postgres:" + role
	}
	return e, nil
}

// AddAudit implements driver.Auditor.
func (b *backend) AddAudit(ctx context.Context, entries []driver.AuditEntry) error {
	if b.opts.Store.ReadOnly {
		return onceward.ErrReadOnly
	}
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	var c auditColumns
	for _, e := range entries {
		c.add(cipher, &e)
	}
	return b.repeat(ctx, b.writer, statement{sql: `
		INSERT INTO onceward.audit (id, since, count, checksum, data)
		SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bigint[], $4::integer[], $5::bytea[])
		ON CONFLICT (id) DO NOTHING`,
		args: []any{c.ids, c.since, c.counts, c.sums, c.data}})
}

// DropAudit implements driver.Auditor. It counts only what it deletes, so it is safe to repeat.
func (b *backend) DropAudit(ctx context.Context, ids []driver.AuditID, why *driver.AuditEntry) error {
	if b.opts.Store.ReadOnly {
		return onceward.ErrReadOnly
	}
	dropped := make([][]byte, len(ids))
	for i := range ids {
		dropped[i] = ids[i][:]
	}
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	var c auditColumns
	if why != nil {
		c.add(cipher, why)
	}
	return b.repeat(ctx, b.writer, statement{sql: `
		WITH dropped AS (DELETE FROM onceward.audit WHERE id = ANY ($1::bytea[]) RETURNING 1)
		INSERT INTO onceward.audit AS stored (id, since, count, checksum, data)
		SELECT id, since, (SELECT count(*) FROM dropped), checksum, data
		FROM unnest($2::bytea[], $3::bigint[], $4::integer[], $5::bytea[]) e (id, since, checksum, data)
		WHERE EXISTS (SELECT FROM dropped) ` + addToCount,
		args: []any{dropped, c.ids, c.since, c.sums, c.data}})
}
