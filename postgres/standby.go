package postgres

// A commit first becomes durable on the primary, and then waits for the synchronous
// standbys. If that wait is cancelled, the server cannot take the commit back: it sends
// a warning, and reports success. A failover may forget such a commit, so it is in doubt.
//
// pgx passes warnings only to the handler that a connection was made with, so only the
// store's own connections can tell. A commit on any other is confirmed by a later one
// on these: a standby that has the later commit has every earlier one.

import (
	"context"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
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
