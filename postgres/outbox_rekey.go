package postgres

// A message is encrypted when it is sent, and its transaction may commit at any time after that. The
// invariants that keep it from being left under a retired key:
//
//   - A sender that has kept its lease inserts before its replica reports the new key as active.
//     The server says whether it has, since a machine that was suspended does not know.
//   - Any other reads the keyring after it has inserted, and fails if its key is out of use.
//   - So when a rekey comes to the messages, each that has an earlier key is committed, or its
//     transaction has a lock on the table. The rekey waits for those.

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// senderPatience is how long a rekey waits for open transactions that have sent a message.
const senderPatience = 30 * time.Second

// checkKeyStillInUse follows the insert of a body that was encrypted under a lease, or under none.
func (b *backend) checkKeyStillInUse(ctx context.Context, lease int64, body []byte) error {
	if now, err := b.Lease(); err == nil {
		var isLive bool
		st := statement{sql: `SELECT EXISTS (SELECT FROM onceward.leases WHERE id = $1 AND ` + live + `)`, args: []any{now.ID}, rows: into(&isLive)}
		if err := b.repeat(ctx, b.leasePool, st); err != nil || isLive && now.ID == lease {
			return err
		}
		if !isLive {
			b.abandonLease(now.ID, errLapsed) // so Hold reads the keyring
		}
	}
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	if cipher.Outdated(body) {
		return fmt.Errorf("%w: the store's key has changed while this replica was without its lease; try the transaction again", onceward.ErrUnavailable)
	}
	return nil
}

const (
	// sendersSQL selects the IDs of the transactions that have written to messages, prepared ones too.
	sendersSQL = `
		WITH held AS MATERIALIZED (SELECT * FROM pg_locks WHERE granted)
		SELECT own.transactionid::text FROM held own
		WHERE own.locktype = 'transactionid' AND own.mode = 'ExclusiveLock' AND own.virtualtransaction IN (
			SELECT virtualtransaction FROM held
			WHERE relation = 'onceward.messages'::regclass AND mode = 'RowExclusiveLock'
				AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))`
	stillOpenSQL = `
		SELECT transactionid::text FROM pg_locks
		WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND transactionid::text = ANY ($1::text[])`
)

// awaitSenders returns once the transactions that have sent a message so far have ended.
func (b *backend) awaitSenders(ctx context.Context) error {
	var open []string
	st := statement{sql: sendersSQL, under: `SET LOCAL jit = off`, rows: func(rows pgx.Rows) (err error) {
		open, err = pgx.CollectRows(rows, pgx.RowTo[string])
		return err
	}}
	patient, cancel := context.WithTimeout(ctx, senderPatience)
	defer cancel()
	for wait := backoff(0); ; {
		// Those transactions may have every connection of the user's pool.
		if err := b.repeat(ctx, b.confirmPool, st); err != nil || len(open) == 0 {
			return err
		}
		if !wait.next(patient) {
			return b.whyStopped(ctx, fmt.Errorf("the transaction %s has sent a message, perhaps under an earlier key, and is still open; "+
				"look it up in pg_stat_activity or pg_prepared_xacts, let it end, and try again", open[0]))
		}
		st.sql, st.args = stillOpenSQL, []any{open}
	}
}

// reencryptSQL leaves an error that has changed since it was read, because that has the new key.
const reencryptSQL = `
	UPDATE onceward.messages m SET checksum = u.checksum, trace = u.trace, body = u.body,
		error = CASE m.error WHEN u.old_error THEN u.error ELSE m.error END
	FROM unnest($1::bigint[], $2::text[], $3::integer[], $4::bytea[], $5::bytea[], $6::bytea[], $7::bytea[])
		u (number, id, checksum, trace, body, error, old_error)
	WHERE m.number = u.number AND m.id = u.id`

func (b *backend) reencryptMessages(ctx context.Context, rewrote func(values int)) (unreadable error) {
	if err := b.awaitSenders(ctx); err != nil {
		return err
	}
	for from := uint64(0); ; {
		page, err := b.storedMessages(ctx, from)
		if err != nil || len(page) == 0 {
			return cmp.Or(err, unreadable)
		}
		from = page[len(page)-1].Number + 1
		n, passedOver, err := b.reencryptPage(ctx, page)
		if err != nil {
			return err
		}
		unreadable = cmp.Or(unreadable, passedOver)
		rewrote(n)
	}
}

// reencryptPage writes anew the stored messages that are outdated. unreadable is of the first that it passes over.
func (b *backend) reencryptPage(ctx context.Context, page []driver.Message) (rewritten int, unreadable, err error) {
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return 0, nil, err
	}
	defer release()
	var (
		rows      []messageRow
		oldErrors [][]byte
	)
	for _, stored := range page {
		if stored.Damage == nil && !stored.Outdated(cipher) {
			continue
		}
		plain := b.decryptMessage(cipher, stored)
		if plain.Damage != nil {
			unreadable = cmp.Or(unreadable, plain.Damage)
			continue
		}
		rows, oldErrors = append(rows, b.storedMessage(cipher, &plain)), append(oldErrors, []byte(stored.Error))
	}
	if len(rows) == 0 {
		return 0, unreadable, nil
	}
	err = b.writeOutbox(ctx, b.lockOutbox(), statement{sql: reencryptSQL, args: []any{
		column(rows, func(r *messageRow) int64 { return r.number }),
		column(rows, func(r *messageRow) string { return r.id }),
		column(rows, func(r *messageRow) int32 { return r.checksum }),
		column(rows, func(r *messageRow) []byte { return r.trace }),
		column(rows, func(r *messageRow) []byte { return r.body }),
		column(rows, func(r *messageRow) []byte { return r.error }),
		oldErrors,
	}})
	return len(rows), unreadable, err
}
