package postgres

// A commit first becomes durable on the primary, and then waits for the synchronous
// standbys. If that wait is cancelled, the server cannot take the commit back: it sends
// a warning, and reports success. A failover may forget such a commit, so it is in doubt.
//
// pgx passes warnings only to the handler that a connection was made with, so only the
// store's own connections can tell. A commit on any other is confirmed by a later one
// on these: a standby that has the later commit has every earlier one.
//
// The primary shows a commit in doubt to its readers, so an outcome is replayed only
// after such a later commit. For all but the newest, that is the lease's last renewal.

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward/driver"
)

var errUnconfirmed = errors.New("no synchronous standby has confirmed the commit; check that one is connected")

// waitsForStandby is true in a transaction whose commit will wait for a standby.
const waitsForStandby = `current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') <> 'local'`

// waitCancelledKey is in a connection's custom data from the warning until takeCancelledWait.
const waitCancelledKey = "onceward.waitCancelled"

// watchCancelledWaits makes a pool's connections remember the warning. The hooks that
// config has are still called.
func watchCancelledWaits(config *pgxpool.Config) {
	beforeConnect := config.BeforeConnect
	config.BeforeConnect = func(ctx context.Context, c *pgx.ConnConfig) error {
		if beforeConnect != nil {
			if err := beforeConnect(ctx, c); err != nil {
				return err
			}
		}
		onNotice := c.OnNotice
		c.OnNotice = func(conn *pgconn.PgConn, notice *pgconn.Notice) {
			// The warning has no SQLSTATE of its own, and its text is translated.
			// The name of the server's source file is not.
			if notice.SeverityUnlocalized == "WARNING" && notice.File == "syncrep.c" {
				conn.CustomData()[waitCancelledKey] = true
			}
			if onNotice != nil {
				onNotice(conn, notice)
			}
		}
		return nil
	}
}

// takeCancelledWait reports whether conn has had the warning since the last call.
func takeCancelledWait(conn *pgconn.PgConn) bool {
	data := conn.CustomData()
	_, cancelled := data[waitCancelledKey]
	delete(data, waitCancelledKey)
	return cancelled
}

// outcomeXID is the transaction that wrote a row r of records, if that is completed or
// failed and commits wait for a standby. Otherwise it is zero.
const outcomeXID = `CASE WHEN r.state IN (2, 3) AND ` + waitsForStandby + ` THEN r.xmin::text::bigint ELSE 0 END`

// snapshot tells which transactions had ended when a statement began.
type snapshot struct {
	// xmax is the first ID from which none had, and active lists the earlier ones that had not.
	xmax   int64
	active []int64
}

// snapshotColumns are the fields of the statement's snapshot.
const snapshotColumns = `pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
	ARRAY(SELECT pg_snapshot_xip(pg_current_snapshot())::text::bigint)`

// includes reports whether a transaction had ended. A row has only the low 32 bits of its
// transaction's ID, so a very old one can be taken for a new one, which costs a commit.
func (s *snapshot) includes(xid uint32) bool {
	earlier := int32(xid-uint32(s.xmax)) < 0
	return earlier && !slices.ContainsFunc(s.active, func(active int64) bool { return uint32(active) == xid })
}

// needsConfirmation reports whether a standby may lack the outcome with this outcomeXID.
// A read-only store cannot find out, and runs no work that it could replay.
func (b *backend) needsConfirmation(xid uint32) bool {
	return xid != 0 && !b.opts.Store.ReadOnly && !b.leases.confirmed.Load().includes(xid)
}

// awaitStandbys returns nil once the standbys have every commit that was visible before
// the call. It joins the next group of writes with a swap that changes nothing.
func (b *backend) awaitStandbys(ctx context.Context) error {
	// No record has an ID without a scope. All but the first such swap of a group conflict.
	swap := &driver.Swap{Row: driver.Row{ID: driver.ID{Key: "confirm"}, Data: []byte{}}}
	b.Swap(ctx, swap)
	if swap.Err != nil && !errors.Is(swap.Err, driver.ErrConflict) {
		return fmt.Errorf("waiting for a standby to have the record's outcome: %w", swap.Err)
	}
	return nil
}
