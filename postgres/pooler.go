package postgres

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// adaptToPooler has the store do without prepared statements if a pooler could lose them.
// pgx chooses that for a whole pool, so the store then works on a copy of the user's.
func (b *backend) adaptToPooler(ctx context.Context) error {
	err := b.pool.AcquireFunc(ctx, func(conn *pgxpool.Conn) error {
		kept, err := keepsStatements(ctx, conn.Conn().PgConn())
		b.unprepared = !kept
		return err
	})
	config := b.pool.Config()
	if err != nil || !b.unprepared || !needsOneSession(config.ConnConfig.DefaultQueryExecMode) {
		return err
	}
	// This mode encodes arguments as the default does, which matters to the work of DoTx.
	config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	config.ConnConfig.DescriptionCacheCapacity = max(config.ConnConfig.DescriptionCacheCapacity, minDescriptions)
	copied, err := pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
	if err != nil {
		return err
	}
	if b.ownsPool {
		b.pool.Close()
	}
	b.pool, b.ownsPool = copied, true
	return nil
}

// minDescriptions is room for the descriptions of all the store's statements.
const minDescriptions = 64

// needsOneSession reports whether a mode leaves a statement in the session between two round trips.
func needsOneSession(mode pgx.QueryExecMode) bool {
	return mode == pgx.QueryExecModeCacheStatement || mode == pgx.QueryExecModeDescribeExec
}

// withExecMode returns the arguments for a statement on a connection that is not the store's own.
func (b *backend) withExecMode(args []any) []any {
	if !b.unprepared {
		return args
	}
	return append([]any{pgx.QueryExecModeExec}, args...)
}

// isDirect reports whether conn has a session of the server to itself. A pooler greets its
// clients with a process ID that it has made up.
func isDirect(ctx context.Context, conn *pgconn.PgConn) (bool, error) {
	return ask(ctx, conn, fmt.Sprintf(`SELECT pg_backend_pid() = %d`, conn.PID()))
}

// keepsStatements reports whether a statement that is prepared on conn is sure to stay so.
//
// A pooler that keeps them for its clients prepares them on the server under names of its own.
// Any other passes the name on. That may be one which never changes a client's session, but no
// test can show it: a pooler that does change them can always keep to one by chance.
func keepsStatements(ctx context.Context, conn *pgconn.PgConn) (bool, error) {
	if direct, err := isDirect(ctx, conn); direct || err != nil {
		return direct, err
	}
	// The transaction holds one session. After an error, the pool drops the connection.
	if err := conn.Exec(ctx, `BEGIN`).Close(); err != nil {
		return false, err
	}
	name := fmt.Sprintf("onceward_probe_%d", newID())
	if _, err := conn.Prepare(ctx, name, `SELECT`, nil); err != nil {
		return false, err
	}
	renamed, err := ask(ctx, conn, `SELECT NOT EXISTS (SELECT FROM pg_prepared_statements WHERE name = '`+name+`')`)
	if err != nil {
		return false, err
	}
	if err := conn.Deallocate(ctx, name); err != nil {
		return false, err
	}
	return renamed, conn.Exec(ctx, `ROLLBACK`).Close()
}

// ask runs a query of one boolean, and prepares nothing.
func ask(ctx context.Context, conn *pgconn.PgConn, sql string) (bool, error) {
	results, err := conn.Exec(ctx, sql).ReadAll()
	if err != nil {
		return false, err
	}
	return string(results[0].Rows[0][0]) == "t", nil
}
