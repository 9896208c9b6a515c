package postgres

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/message"
	"github.com/onceward/onceward/internal/redact"
	"github.com/onceward/onceward/internal/uuid"
	"github.com/onceward/onceward/outbox"
)

// Send writes a message that [outbox.Relay] delivers if, and only if, tx commits, and returns its ID.
// tx is the one that [DoTx] or [StepTx] gives, or any other on the store's database, at any isolation
// level. After an error tx cannot commit, even if the error is ignored.
//
// Messages with one topic and key are delivered in the order of their commits, whenever in its
// transaction each was sent. Two commits that are under way at once may come in either order. Send
// takes no lock, so it never waits for another transaction. A deferred trigger fixes the order: after
// SET CONSTRAINTS ALL IMMEDIATE, that is the order of the calls.
func Send(ctx context.Context, s *onceward.Store, tx pgx.Tx, m outbox.Message) (id string, err error) {
	if tx == nil {
		return "", fmt.Errorf("%w: the transaction is nil; a message is sent in the one that has its effect", onceward.ErrInvalid)
	}
	defer func() {
		if err != nil {
			// If this does not reach the server, then neither does a commit: pgx closes the connection.
			limited, cancel := context.WithTimeout(context.WithoutCancel(ctx), abortTimeout)
			defer cancel()
			_, _ = tx.Exec(limited, `DO $$ BEGIN RAISE 'onceward: a message of this transaction was not sent'; END $$`)
		}
	}()
	b, err := backendOf(s)
	if err != nil {
		return "", err
	}
	return b.sendMessage(ctx, tx, m)
}

const (
	abortTimeout  = 10 * time.Second
	maxTraceBytes = 255
)

// sendSQL reads no message, so it adds no conflict between serializable transactions. It returns
// true if the lease $10 is live after the insert. An old snapshot may fail to show that.
const sendSQL = `
	INSERT INTO onceward.messages (created, due, attempts, checksum, parked, id, topic, key, trace, error, body)
	SELECT $1::bigint, $2::bigint, 0, $3::integer, false, $4::text, $5::bytea, $6::bytea, $7::bytea, '', $8::bytea
	FROM onceward.store WHERE id::text = $9::text
	RETURNING EXISTS (SELECT FROM onceward.leases l WHERE l.id = $10::bigint AND ` + live + ` AND renewed + length > clock_timestamp())`

func (b *backend) sendMessage(ctx context.Context, tx pgx.Tx, m outbox.Message) (string, error) {
	if b.opts.Store.ReadOnly {
		return "", onceward.ErrReadOnly
	}
	if err := driver.CheckMessage(m.Topic, m.Key, m.Body); err != nil {
		return "", err
	}
	sent := driver.Message{ID: message.ID(uuid.New()), Topic: m.Topic, Key: m.Key, Body: m.Body, CreatedAt: b.Epoch().Add(time.Duration(b.Now()))}
	if tracer, ok := b.opts.Store.Observer.(onceward.Tracer); ok {
		sent.Trace = redact.ClipTo(tracer.Trace(ctx), maxTraceBytes)
	}
	lease, _ := b.Lease() // zero if there is none
	cipher, release, err := b.keys.Hold(ctx)
	if err != nil {
		return "", err
	}
	defer release()
	r := b.storedMessage(cipher, &sent)
	var leased bool
	err = b.queryRowIn(ctx, tx, sendSQL, r.created, r.due, r.checksum, r.id, r.topic, r.key, r.trace, r.body, b.id, lease.ID).Scan(&leased)
	if abortCode(err) == undefinedTable || errors.Is(err, pgx.ErrNoRows) {
		return "", fmt.Errorf("%w: the transaction is on another database than the store; use package oncesql", onceward.ErrInvalid)
	}
	if err != nil {
		return "", withRemedy(err)
	}
	if !leased {
		if err := b.checkKeyStillInUse(ctx, lease.ID, r.body); err != nil {
			return "", err
		}
	}
	b.outbox.expectWork()
	return sent.ID, nil
}
