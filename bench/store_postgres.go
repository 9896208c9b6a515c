package main

import (
	"context"
	"errors"
	"iter"
	"strconv"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

// The expiry is fixed by the reservation, so that completing changes no indexed column and can stay on its page.
const (
	postgresSchema = `CREATE TABLE records (
			key text COLLATE "C" PRIMARY KEY, fingerprint bytea NOT NULL, expires timestamptz NOT NULL, body bytea)
			WITH (fillfactor = 90);
		CREATE INDEX ON records (expires)`
	// One round trip either reserves or reads, and a replay writes nothing. The insert is not visible to
	// the SELECT, so no row at all means an expired record, or one that appeared meanwhile.
	postgresReserve = `WITH claimed AS (
			INSERT INTO records VALUES ($1, $2, $3) ON CONFLICT (key) DO NOTHING RETURNING true)
		SELECT true, NULL::bytea, NULL::bytea FROM claimed
		UNION ALL SELECT false, fingerprint, body FROM records WHERE key = $1 AND expires > now()
		LIMIT 1`
	postgresComplete = `UPDATE records SET body = $2 WHERE key = $1`
)

// postgresServer is a private server and a pool on it.
type postgresServer struct {
	server *pgtest.Server
	pool   *pgxpool.Pool
}

// startPostgres starts a server that keeps the default, durable commit settings, with a connection for each caller.
func startPostgres(ctx context.Context, dir string, callers int) (*postgresServer, error) {
	conns := callers + 4 // some for sweeping
	server, err := pgtest.Start(ctx, pgtest.Options{Dir: dir, Settings: map[string]string{
		"shared_buffers": "1GB", "max_wal_size": "4GB", "random_page_cost": "1.1", "jit": "off",
		"max_connections": strconv.Itoa(conns + 10),
	}})
	if err != nil {
		return nil, err
	}
	pool, err := pgxpool.New(ctx, server.URL()+"&pool_max_conns="+strconv.Itoa(conns))
	if err != nil {
		return nil, errors.Join(err, server.Close())
	}
	p := &postgresServer{server, pool}
	// Connecting is slow, so it is done before anything is timed.
	for range conns {
		conn, err := pool.Acquire(ctx)
		if err != nil {
			return nil, errors.Join(err, server.Close())
		}
		defer conn.Release()
	}
	return p, nil
}

// settle does now what autovacuum and the checkpointer would otherwise do during a run.
func (p *postgresServer) settle(ctx context.Context) error {
	if _, err := p.pool.Exec(ctx, "VACUUM (ANALYZE)"); err != nil {
		return err
	}
	_, err := p.pool.Exec(ctx, "CHECKPOINT")
	return err
}

func (p *postgresServer) vacuumPromptly(ctx context.Context) error {
	if _, err := p.pool.Exec(ctx, "ALTER SYSTEM SET autovacuum_naptime = '1s'"); err != nil {
		return err
	}
	_, err := p.pool.Exec(ctx, "SELECT pg_reload_conf()")
	return err
}

func (p *postgresServer) tableBytes(ctx context.Context) (size int64, err error) {
	err = p.pool.QueryRow(ctx, "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables").Scan(&size)
	return size, err
}

func (p *postgresServer) rewrites(ctx context.Context) (vacuums int, err error) {
	err = p.pool.QueryRow(ctx, "SELECT autovacuum_count FROM pg_stat_user_tables WHERE relname = 'records'").Scan(&vacuums)
	return vacuums, err
}

func (p *postgresServer) version(ctx context.Context) (version string, err error) {
	err = p.pool.QueryRow(ctx, "SELECT 'PostgreSQL ' || split_part(version(), ' ', 2)").Scan(&version)
	return version, err
}

func (p *postgresServer) close() error {
	p.pool.Close()
	return p.server.Close()
}

type postgresStore struct{ *postgresServer }

func openPostgres(ctx context.Context, dir string, callers int) (store, error) {
	p, err := startPostgres(ctx, dir, callers)
	if err != nil {
		return nil, err
	}
	if _, err := p.pool.Exec(ctx, postgresSchema); err != nil {
		return nil, errors.Join(err, p.close())
	}
	return postgresStore{p}, nil
}

func (s postgresStore) reserve(ctx context.Context, req request) (completer, []byte, error) {
	fp := req.fingerprint()
	for {
		var claimed bool
		var stored, body []byte
		err := s.pool.QueryRow(ctx, postgresReserve, req.key, fp[:], req.due).Scan(&claimed, &stored, &body)
		switch {
		case errors.Is(err, pgx.ErrNoRows):
			if _, err := s.pool.Exec(ctx, "DELETE FROM records WHERE key = $1 AND expires <= now()", req.key); err != nil {
				return nil, nil, err
			}
		case err != nil:
			return nil, nil, err
		case claimed:
			return func(ctx context.Context, body []byte) error {
				_, err := s.pool.Exec(ctx, postgresComplete, req.key, body)
				return err
			}, nil, nil
		default:
			body, err = replay(fp, stored, body)
			return nil, body, err
		}
	}
}

func (s postgresStore) load(ctx context.Context, reqs iter.Seq[request]) error {
	return inBatches(reqs, 50_000, func(batch []request) error {
		_, err := s.pool.CopyFrom(ctx, pgx.Identifier{"records"}, []string{"key", "fingerprint", "expires", "body"},
			pgx.CopyFromSlice(len(batch), func(i int) ([]any, error) {
				req := batch[i]
				fp := req.fingerprint()
				return []any{req.key, fp[:], req.due, req.body}, nil
			}))
		return err
	})
}

func (s postgresStore) sweep(ctx context.Context) (int, error) {
	tag, err := s.pool.Exec(ctx, "DELETE FROM records WHERE expires <= now()")
	return int(tag.RowsAffected()), err
}
