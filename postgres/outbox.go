package postgres

// The outbox is two tables. Senders only insert into messages, so they wait for nobody. Everything else is
// done on the store's own connections, under one advisory lock, in one round trip. The invariants:
//
//   - A message is numbered as its transaction commits. So one that commits after another is visible,
//     or after waiting for its locks, has the higher number.
//   - Each message is either not yet queued, or its topic and key have a row in lanes. That row says when
//     its head is due, so a relay finds its work without reading the backlog.
//   - A head stays until it is delivered or dropped, even if a lower number becomes visible.
//   - Whoever changes or deletes a head sets its lane's due to null, unless a relay holds the lane.
//     The relay does so when it lets go.

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/message"
)

var _ driver.Outbox = (*backend)(nil)

// lockOutboxSQL waits for longer than settings allow, since the holder's commit waits for the disk.
const lockOutboxSQL = `SELECT set_config('lock_timeout', $2, true), pg_advisory_xact_lock($1)`

// endStalledSQL ends the session that holds the lock if it has waited $2 for its client, as when a network
// fails in the middle of a round trip. Only TCP keepalive would end it otherwise, after hours.
const endStalledSQL = `
	SELECT pg_terminate_backend(pid) FROM pg_locks l JOIN pg_stat_activity a USING (pid)
	WHERE l.locktype = 'advisory' AND l.granted AND (l.classid::bigint << 32 | l.objid::bigint) = $1 AND l.objsubid = 1
		AND a.datname = current_database() AND a.wait_event = 'ClientRead' AND a.xact_start < now() - $2::text::interval`

func (b *backend) lockOutbox() statement {
	return statement{sql: lockOutboxSQL, args: []any{b.schema.lockKey("outbox"), fmt.Sprintf("%dms", min(b.opts.Timeout/2, time.Hour).Milliseconds()+1)}}
}

// writeOutbox runs statements as one transaction, once. With nil, the synchronous standbys have it.
func (b *backend) writeOutbox(ctx context.Context, statements ...statement) error {
	if b.opts.Store.ReadOnly {
		return onceward.ErrReadOnly
	}
	if err := context.Cause(b.open); err != nil {
		return err
	}
	limited, cancel := context.WithTimeout(ctx, b.opts.Timeout)
	defer cancel()
	defer context.AfterFunc(b.open, cancel)()
	last := statements[len(statements)-1]
	last.before = statements[:len(statements)-1]
	err := b.send(limited, b.confirmPool, last)
	if abortCode(err) == lockTimeout {
		_ = b.send(limited, b.confirmPool, statement{sql: endStalledSQL, args: b.lockOutbox().args}) // the next try shows whether it helped
	}
	if inDoubt(err) {
		return fmt.Errorf("%w: %w", driver.ErrInDoubt, err)
	}
	return err
}

// readOutbox is fetch. A read-only store leaves a schema of version 1 as it is, and that has no messages.
func (b *backend) readOutbox(ctx context.Context, st statement) error {
	err := b.fetch(ctx, st)
	if b.opts.Store.ReadOnly && abortCode(err) == undefinedTable {
		return nil
	}
	return err
}

func (b *backend) outboxLog() message.Log {
	return message.Log{Logger: b.log, Faults: &b.outbox.faults, Now: b.Now(), Encrypted: b.opts.Store.Keys != nil}
}

// Origin implements driver.Outbox.
func (b *backend) Origin() string { return "postgres:" + b.id }

// pageSQL selects up to $2 messages from the number $1, and stops after the one that reaches $3 bytes.
const pageSQL = `
	SELECT ` + messageColumns + `, coalesce(
		(SELECT h.number FROM onceward.lanes l JOIN onceward.messages h ON h.number = l.head WHERE l.topic = m.topic AND l.key = m.key),
		(SELECT number FROM onceward.messages WHERE topic <> '' AND topic = m.topic AND key = m.key ORDER BY topic, key, number LIMIT 1))
	FROM (
		SELECT *, sum(octet_length(body)) OVER (ORDER BY number ROWS UNBOUNDED PRECEDING) - octet_length(body) AS before
		FROM (SELECT * FROM onceward.messages WHERE number >= $1 ORDER BY number LIMIT $2) m
	) m WHERE before < $3 ORDER BY number`

// Messages implements driver.Outbox.
func (b *backend) Messages(ctx context.Context, from uint64) (page []driver.Message, next uint64, err error) {
	cipher := b.keys.Cipher()
	page, err = b.storedMessages(ctx, from)
	if err != nil || len(page) == 0 {
		return nil, 0, err
	}
	for i := range page {
		page[i] = b.decryptMessage(cipher, page[i])
	}
	return page, page[len(page)-1].Number + 1, nil
}

// storedMessages returns a page from a number on, not yet decrypted.
func (b *backend) storedMessages(ctx context.Context, from uint64) (page []driver.Message, err error) {
	err = b.readOutbox(ctx, statement{sql: pageSQL, args: []any{int64(from), driver.PageRows, driver.MaxPageBytes}, rows: func(rows pgx.Rows) (err error) {
		page, err = pgx.CollectRows(rows, b.scanMessage)
		return err
	}})
	return page, err
}

// CountMessages implements driver.Outbox.
func (b *backend) CountMessages(ctx context.Context) (counts driver.MessageCounts, err error) {
	var oldest *int64
	err = b.readOutbox(ctx, statement{
		sql: `SELECT count(*), count(*) FILTER (WHERE parked), min(created) FROM onceward.messages`, under: `SET LOCAL jit = off`,
		rows: into(&counts.Messages, &counts.Parked, &oldest),
	})
	if oldest != nil {
		counts.Oldest = max(b.Now().Sub(driver.Time(*oldest)), 0)
	}
	return counts, err
}

// touchLanes follows a statement named changed, which returns the topic and key of the messages that it has changed.
const touchLanes = `touched AS (
	UPDATE onceward.lanes l SET due = NULL FROM (SELECT DISTINCT topic, key FROM changed) c
	WHERE l.topic = c.topic AND l.key = c.key AND l.lease IS NULL
)`

// auditChanged is like touchLanes. It stores the entry in $2 to $5, if there is one, and selects the count.
const auditChanged = `audited AS (
	INSERT INTO onceward.audit (id, since, count, checksum, data)
	SELECT id, since, (SELECT count(*) FROM changed), checksum, data
	FROM unnest($2::bytea[], $3::bigint[], $4::integer[], $5::bytea[]) e (id, since, checksum, data)
	WHERE EXISTS (SELECT FROM changed)
) SELECT count(*) FROM changed`

const (
	retrySQL = `WITH changed AS (
		UPDATE onceward.messages SET attempts = 0, parked = false, due = least(due, $6) WHERE number = ANY ($1::bigint[]) RETURNING topic, key
	), ` + touchLanes + `, ` + auditChanged
	dropSQL = `WITH changed AS (
		DELETE FROM onceward.messages WHERE number = ANY ($1::bigint[]) RETURNING topic, key
	), ` + touchLanes + `, ` + auditChanged
)

// Retry implements driver.Outbox.
func (b *backend) Retry(ctx context.Context, numbers []uint64, entry *driver.AuditEntry) (int, error) {
	return b.editMessages(ctx, retrySQL, numbers, entry, int64(b.Now()))
}

// Drop implements driver.Outbox.
func (b *backend) Drop(ctx context.Context, numbers []uint64, entry *driver.AuditEntry) (int, error) {
	found, err := b.editMessages(ctx, dropSQL, numbers, entry)
	b.outboxLog().Dropped(found)
	return found, err
}

func (b *backend) editMessages(ctx context.Context, sql string, numbers []uint64, entry *driver.AuditEntry, moreArgs ...any) (found int, err error) {
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return 0, err
	}
	defer release()
	var c auditColumns
	if entry != nil {
		c.add(cipher, entry)
	}
	args := []any{column(numbers, func(n *uint64) int64 { return int64(*n) }), c.ids, c.since, c.sums, c.data}
	if err := b.writeOutbox(ctx, b.lockOutbox(), statement{sql: sql, args: append(args, moreArgs...), rows: into(&found)}); err != nil {
		return 0, err
	}
	b.outbox.expectWork()
	return found, nil
}

const (
	importSQL = `
		INSERT INTO onceward.messages (due, attempts, parked, error, created, checksum, id, topic, key, trace, body)
		SELECT due, attempts, parked, error, created, checksum, id, topic, key, trace, body
		FROM unnest($1::bigint[], $2::integer[], $3::boolean[], $4::bytea[], $5::bigint[], $6::integer[], $7::text[], $8::bytea[], $9::bytea[], $10::bytea[], $11::bytea[])
			WITH ORDINALITY u (due, attempts, parked, error, created, checksum, id, topic, key, trace, body, n)
		ORDER BY n`
	importStatesSQL = `WITH changed AS (
		UPDATE onceward.messages m SET due = u.due, attempts = u.attempts, parked = u.parked, error = u.error
		FROM unnest($1::bigint[], $2::integer[], $3::boolean[], $4::bytea[], $5::bigint[]) u (due, attempts, parked, error, number)
		WHERE m.number = u.number RETURNING topic, key
	), ` + touchLanes + ` SELECT`
)

// Import implements driver.Outbox.
func (b *backend) Import(ctx context.Context, batch driver.MessageBatch) error {
	if err := message.CheckAll(batch.Messages); err != nil {
		return err
	}
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	stored := func(m *driver.Message) messageRow { return b.storedMessage(cipher, m) }
	var statements []statement
	if batch.Setting != "" {
		statements = append(statements, statement{
			sql: `INSERT INTO onceward.settings (name, value) VALUES ($1, $2)`, args: []any{[]byte(batch.Setting), []byte(batch.Value)},
		})
	}
	rows := column(batch.Messages, stored)
	statements = append(statements, statement{sql: importSQL, args: append(stateColumns(rows),
		column(rows, func(r *messageRow) int64 { return r.created }),
		column(rows, func(r *messageRow) int32 { return r.checksum }),
		column(rows, func(r *messageRow) string { return r.id }),
		column(rows, func(r *messageRow) []byte { return r.topic }),
		column(rows, func(r *messageRow) []byte { return r.key }),
		column(rows, func(r *messageRow) []byte { return r.trace }),
		column(rows, func(r *messageRow) []byte { return r.body }),
	)})
	if states := column(batch.States, stored); len(states) > 0 {
		numbers := column(states, func(r *messageRow) int64 { return r.number })
		statements = append(statements, b.lockOutbox(), statement{sql: importStatesSQL, args: append(stateColumns(states), numbers)})
	}
	err = b.writeOutbox(ctx, statements...)
	if abortCode(err) == uniqueViolation {
		return errors.Join(driver.ErrConflict, err)
	}
	b.outbox.expectWork()
	return err
}

// stateColumns returns the arrays of due, attempts, parked and error.
func stateColumns(rows []messageRow) []any {
	return []any{
		column(rows, func(r *messageRow) int64 { return r.due }),
		column(rows, func(r *messageRow) int32 { return r.attempts }),
		column(rows, func(r *messageRow) bool { return r.parked }),
		column(rows, func(r *messageRow) []byte { return r.error }),
	}
}
