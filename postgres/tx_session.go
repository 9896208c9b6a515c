package postgres

// The work of DoTx cannot outlive its session of the server, so its key need not wait for a lease.
//
// In the round trip that begins its transaction, DoTx notes in the table sessions which session works
// on its reservation. Once that session is gone, anyone may take the record out of its lease, and it is
// then an orphan like any other.
//
// Nothing here is needed for safety: an owner commits only on the revision that it holds. The lease
// decides if there is no note yet, if a crash has lost it, or if the process ID is used again. It also
// decides after any later write of the record, such as MarkNoReturn, since that changes the revision.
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
	// reserved is nil until the reservation is written.
	reserved atomic.Pointer[reservation]
}

// reservation names one version of a running row. A failover can give the revision to another row.
type reservation struct {
	revision uint64
	checksum int32
}

type txAttemptKey struct{}

// reserving returns the call of DoTx that is trying to reserve id under ctx, or nil.
func (b *backend) reserving(ctx context.Context, id driver.ID) *txAttempt {
	a, _ := ctx.Value(txAttemptKey{}).(*txAttempt)
	if a == nil || a.reserved.Load() != nil || a.backend != b || a.id != id {
		return nil
	}
	return a
}

// noteReservation tells a call of DoTx which of the swaps was its reservation.
func (b *backend) noteReservation(ctx context.Context, swaps []*driver.Swap) {
	for _, s := range swaps {
		if s.Err != nil || s.Lease == 0 {
			continue
		}
		if a := b.reserving(ctx, s.Row.ID); a != nil {
			a.reserved.Store(&reservation{s.Row.Revision, checksum(&s.Row)})
		}
	}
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
	UPDATE onceward.records SET lease = NULL WHERE ctid = ANY (ARRAY(
		SELECT r.ctid FROM onceward.records r
		WHERE ` + running + ` AND revision BETWEEN $1 AND $2 AND lease IS NOT NULL AND (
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
	if row.State != driver.Running || row.Orphaned || b.opts.Store.ReadOnly || b.reserving(ctx, row.ID) == nil {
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
