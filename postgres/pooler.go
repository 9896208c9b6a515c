package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// probeRounds is how often checkPooler tries, since a busy pooler can pass by chance.
const probeRounds = 4

// checkPooler fails if a pooler in front of the server mixes up its clients' prepared
// statements. Otherwise that would show only later, and only in some requests.
func (b *backend) checkPooler(ctx context.Context) error {
	first, err := b.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer first.Release()
	if first.Conn().Config().DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		return nil
	}
	// A pooler greets its clients with a process ID that it has made up.
	var serverPID int64
	if err := first.QueryRow(ctx, `SELECT pg_backend_pid()`, pgx.QueryExecModeExec).Scan(&serverPID); err != nil {
		return err
	}
	if serverPID == int64(first.Conn().PgConn().PID()) {
		return nil
	}
	// The user's pool may have room for only one connection.
	side, err := b.sidePool(ctx)
	if err != nil {
		return err
	}
	defer side.Close()
	second, err := side.Acquire(ctx)
	if err != nil {
		return err
	}
	defer second.Release()
	for range probeRounds {
		if err := prepareOnEach(ctx, first.Conn().PgConn(), second.Conn().PgConn()); err != nil {
			return err
		}
	}
	return nil
}

// prepareOnEach prepares and runs a statement under one name on each connection. If two
// share a session of the server, the name is taken. If one changes sessions, it is missing.
func prepareOnEach(ctx context.Context, conns ...*pgconn.PgConn) error {
	name := fmt.Sprintf("onceward_probe_%d", newID())
	defer func() {
		for _, conn := range conns {
			_ = conn.Deallocate(ctx, name) // or else it goes with its session
		}
	}()
	for _, conn := range conns {
		if _, err := conn.Prepare(ctx, name, `SELECT`, nil); err != nil {
			return err
		}
		if _, err := conn.ExecPrepared(ctx, name, nil, nil, nil).Close(); err != nil {
			return err
		}
	}
	return nil
}
