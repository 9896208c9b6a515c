package postgres

import (
	"context"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// workThrough uses two replicas in every way, with nothing special in the pooler's URL. It returns one of them.
func (d *database) workThrough(pooler string) replica {
	d.exec(`CREATE TABLE orders (details jsonb)`)
	pool := d.pool(pooler)
	all := []replica{d.replicaOn(pool, Options{Schema: "shop"}), d.replicaOn(d.pool(pooler), Options{Schema: "shop"})}
	const keys = 12
	var callers errgroup.Group
	for i := range 2 * keys {
		callers.Go(func() error {
			req := request(strconv.Itoa(i / 2))
			req.Wait = patience
			_, _, err := DoTx(d.ctx, all[i%2].Store, req, func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (int, error) {
				// Only a mode that asks the server for the types can encode a map.
				_, err := tx.Exec(ctx, `INSERT INTO orders VALUES ($1)`, map[string]int{"n": i})
				return i, err
			})
			return err
		})
	}
	d.NoError(callers.Wait())
	d.Equal(keys, d.count(`orders`))

	a := all[0]
	for i := range 4 {
		claim := d.reserve(a, request("own transaction "+strconv.Itoa(i)))
		tx, err := pool.Begin(d.ctx)
		d.NoError(err)
		d.NoError(Commit(d.ctx, tx, claim, response))
	}
	d.NoError(d.reserve(a, request("k")).Abandon(d.ctx, onceward.Response{}, nil))
	d.resolve(a, "k", onceward.StateCompleted)
	for _, r := range all {
		r.tick()
		d.NoError(r.backend.heartbeat())
		stats, err := r.Stats(d.ctx)
		d.NoError(err)
		d.EqualValues(keys+5, stats.Completed)
	}

	// The application's next transaction may get any of the server's sessions.
	for range 8 {
		var setting string
		d.NoError(pool.QueryRow(d.ctx, `SHOW enable_seqscan`, pgx.QueryExecModeExec).Scan(&setting))
		d.Equal("on", setting, "the store has changed a session that it shares")
	}
	return a
}

func TestTheStoreWorksThroughAPoolerThatLosesPreparedStatements(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	pooler := pgtest.Pooler(t, d.url, "pool_mode = transaction", "server_round_robin = 1", "default_pool_size = 4")
	a := d.workThrough(pooler)
	d.True(a.backend.unprepared)

	reader, err := Connect(d.ctx, pooler+"&schema=shop", Options{Store: onceward.Options{ReadOnly: true}})
	d.NoError(err)
	d.is(replica{Store: reader}, "k", onceward.StateCompleted)
	d.NoError(reader.Close())
}

func TestAPoolerThatKeepsPreparedStatementsIsGivenThem(t *testing.T) {
	t.Parallel()
	if !pgtest.PoolerKeepsStatements(t) {
		t.Skip("this needs PgBouncer 1.21 or later; scripts/postgres-versions runs it")
	}
	d := newDatabase(t)
	pooler := pgtest.Pooler(t, d.url, "pool_mode = transaction", "server_round_robin = 1", "default_pool_size = 4", "max_prepared_statements = 200")
	d.False(d.workThrough(pooler).backend.unprepared)
}

func TestAPoolerThatKeepsSessionsIsAccepted(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replicaOn(d.pool(pgtest.Pooler(t, d.url, "pool_mode = session")+"&pool_max_conns=1"), Options{})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
}

func TestADirectConnectionKeepsItsPoolAndPreparedStatements(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.Same(d.admin, a.backend.pool)
	d.False(a.backend.unprepared)
}
