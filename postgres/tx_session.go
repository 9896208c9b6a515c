package postgres

// The work of DoTx cannot outlive its session of the server, so its key need not wait for a lease.
//
// In the round trip that begins its transaction, DoTx notes in the table sessions which session works
// on its reservation. Once that session is gone, anyone may take the record out of its lease by negating
// that column, and it is then an orphan like any other.
//
// The owner may have lost only its connection, and go on to act elsewhere. So a note is of one revision,
// at which an orphan becomes retryable, and every later write of a running row makes its lease positive
// again. The note follows such a write only if that is driver.Swap.Repeatable.
//
// The lease decides if there is no note, if a crash has lost it, or if the process ID is used again. None of
// this needs the timeline's guard: it changes no revision, and the write that ends the attempt has the guard.
//
// A lock would not do. The server releases it at the first error in the transaction, while the owner
// has yet to record that, and taking it would fix the snapshot and isolation level before the work could.

import (
	"context"
	"fmt"
	"math"
	"sync/atomic"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
)

// txAttempt is one call of DoTx. The store passes it to Get and Swap in their contexts.
type txAttempt struct {
	backend *backend
	id      driver.ID
	// reserved is the version that the note is of. It is nil until the reservation is written.
	reserved atomic.Pointer[reservation]
}

// reservation names one version of a running row. A failover can give the revision to another row.
type reservation struct {
	revision uint64
	checksum int32
}

type txAttemptKey struct{}

// attemptOn returns the call of DoTx for id that ctx comes from, or nil.
func (b *backend) attemptOn(ctx context.Context, id driver.ID) *txAttempt {
	a, _ := ctx.Value(txAttemptKey{}).(*txAttempt)
	if a == nil || a.backend != b || a.id != id {
		return nil
	}
	return a
}

// isReserving reports whether a call of DoTx is trying to reserve id under ctx.
func (b *backend) isReserving(ctx context.Context, id driver.ID) bool {
	a := b.attemptOn(ctx, id)
	return a != nil && a.reserved.Load() == nil
}

// followAttempt tells a call of DoTx which of the swaps was its reservation, or has changed that.
func (b *backend) followAttempt(ctx context.Context, swaps []*driver.Swap) {
	for _, s := range swaps {
		if s.Err != nil || !s.Repeatable {
			continue
		}
		a := b.attemptOn(ctx, s.Row.ID)
		if a == nil {
			continue
		}
		written := &reservation{s.Row.Revision, checksum(&s.Row)}
		switch noted := a.reserved.Load(); {
		case noted == nil && s.Lease != 0:
			a.reserved.Store(written)
		case noted != nil && noted.revision == s.From:
			a.reserved.Store(written)
			b.moveNote(ctx, noted, written)
		}
	}
}

// moveNote reports no failure, after which the lease decides. The work may have the pool's only connection.
func (b *backend) moveNote(ctx context.Context, from, to *reservation) {
	_ = b.repeat(ctx, b.confirmPool, statement{
		under: `SET LOCAL synchronous_commit = off`,
		sql:   `UPDATE onceward.sessions SET revision = $3, checksum = $4 WHERE revision = $1 AND checksum = $2`,
		args:  []any{int64(from.revision), from.checksum, int64(to.revision), to.checksum},
	})
}

// These go on either side of a reservation's values. Together they are one message, so a pooler gives
// all of it one session. The note has a commit of its own, which waits for no disk and no standby.
const (
	beforeReservationSQL = `
		BEGIN ISOLATION LEVEL READ COMMITTED;
		SET LOCAL synchronous_commit = off;
		INSERT INTO onceward.sessions (pid, revision, checksum) VALUES (pg_backend_pid(), `
	afterReservationSQL = `) ON CONFLICT (revision) DO NOTHING;
		COMMIT;
		BEGIN`
)

// begin starts the work's transaction, and notes its session.
func (a *txAttempt) begin(ctx context.Context) (pgx.Tx, error) {
	var opts pgx.TxOptions
	if r := a.reserved.Load(); r != nil {
		opts.BeginQuery = fmt.Sprintf("%s%d, %d%s", a.backend.schema.qualify(beforeReservationSQL), r.revision, r.checksum, afterReservationSQL)
	}
	tx, err := a.backend.pool.BeginTx(ctx, opts)
	return tx, withRemedy(err)
}

// orphanSQL takes the records with revisions from $1 to $2 out of their leases, if their sessions
// are gone. Every role can see which sessions there are.
const orphanSQL = `
	UPDATE onceward.records SET lease = -lease WHERE ctid = ANY (ARRAY(
		SELECT r.ctid FROM onceward.records r
		WHERE ` + running + ` AND revision BETWEEN $1 AND $2 AND lease > 0 AND (
			SELECT NOT EXISTS (SELECT FROM pg_stat_get_activity(s.pid))
			FROM onceward.sessions s WHERE s.revision = r.revision AND s.checksum = r.checksum)
		FOR UPDATE SKIP LOCKED))
	RETURNING true`

// forgetSessionsSQL deletes the notes whose reservations have been written over.
const forgetSessionsSQL = `
	DELETE FROM onceward.sessions WHERE ctid = ANY (ARRAY(
		SELECT ctid FROM onceward.sessions s
		WHERE NOT EXISTS (SELECT FROM onceward.records WHERE ` + running + ` AND revision = s.revision)
		ORDER BY revision FOR UPDATE SKIP LOCKED))`

// orphanIfRolledBack reports whether a row that a call of DoTx has met has just become an orphan.
// After a failure the row stays in progress, which is safe.
func (b *backend) orphanIfRolledBack(ctx context.Context, row *driver.Row) (orphaned bool) {
	if row.State != driver.Running || row.Orphaned || b.opts.Store.ReadOnly || !b.isReserving(ctx, row.ID) {
		return false
	}
	revision := int64(row.Revision)
	return b.fetch(ctx, statement{sql: orphanSQL, args: []any{revision, revision}, rows: into(&orphaned)}) == nil && orphaned
}

// Tasks implements driver.Housekeeper.
func (b *backend) Tasks() []func(context.Context) {
	return []func(context.Context){b.orphanRolledBack}
}

// orphanRolledBack frees the keys that no call of DoTx has come for, and wakes those who wait. It
// reports no failure: heartbeatLoop says when the database is out of reach.
func (b *backend) orphanRolledBack(ctx context.Context) {
	_ = b.fetch(ctx, statement{before: []statement{{sql: forgetSessionsSQL}}, sql: orphanSQL, args: []any{int64(0), int64(math.MaxInt64)}})
}
