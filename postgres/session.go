package postgres

// Beginning a transaction and giving it its settings costs the server nearly as much as a small write.
// So a connection of the store's own is given the settings once, if its session is sure to keep
// them and to serve nobody else. Through a pooler, every transaction still sets its own.

import (
	"context"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// sessionSettings leave out durable, so that a change of synchronous_commit on the server is followed.
var sessionSettings = `SELECT set_config('default_transaction_isolation', 'read committed', false), ` +
	strings.ReplaceAll(localParameters, `, true)`, `, false)`)

// configuredKey has, in a connection's custom data, the result of configureSession.
const configuredKey = "onceward.configured"

// configureSession gives a connection sessionSettings if it can keep them, and reports whether it has them.
func (b *backend) configureSession(ctx context.Context, conn *pgconn.PgConn) (bool, error) {
	if configured, known := conn.CustomData()[configuredKey].(bool); known || b.sessionsMayBeReset {
		return configured, nil
	}
	direct, err := isDirect(ctx, conn)
	if err == nil && direct {
		err = conn.Exec(ctx, sessionSettings).Close()
	}
	if err != nil {
		return false, err
	}
	conn.CustomData()[configuredKey] = direct
	return direct, nil
}

// hasHooksBetweenUses reports whether a pool calls the application between two uses of a
// connection. Such a hook may run RESET ALL.
func hasHooksBetweenUses(config *pgxpool.Config) bool {
	return config.AfterRelease != nil || config.PrepareConn != nil || config.BeforeAcquire != nil //nolint:staticcheck // programs still set it
}
