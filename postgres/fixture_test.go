package postgres

import (
	"context"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/pgtest"
)

func TestMain(m *testing.M) {
	code := m.Run()
	pgtest.CloseShared()
	os.Exit(code)
}

const (
	scope = "acme"
	// patience is how long a test waits for what must happen, and poll how often it looks.
	patience = time.Minute
	poll     = 5 * time.Millisecond
)

var (
	rig      = bridge.Lookup[bridge.Rig[onceward.Store, onceward.Options]]()
	response = onceward.Response{Status: 201, Body: []byte("made")}
)

// database is an empty database, and a pool that no replica uses.
type database struct {
	*require.Assertions
	t     *testing.T
	ctx   context.Context
	url   string
	admin *pgxpool.Pool
}

func newDatabase(t *testing.T) *database { return databaseAt(t, pgtest.Database(t)) }

func databaseAt(t *testing.T, url string) *database {
	d := &database{Assertions: require.New(t), t: t, ctx: t.Context(), url: url}
	d.admin = d.pool(url)
	return d
}

func (d *database) pool(url string, adjust ...func(*pgxpool.Config)) *pgxpool.Pool {
	config, err := pgxpool.ParseConfig(url)
	d.NoError(err)
	for _, f := range adjust {
		f(config)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	d.NoError(err)
	d.t.Cleanup(pool.Close)
	return pool
}

func (d *database) exec(sql string, args ...any) {
	d.t.Helper()
	_, err := d.admin.Exec(d.ctx, sql, args...)
	d.NoError(err)
}

func (d *database) count(from string, args ...any) (n int) {
	d.t.Helper()
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT count(*) FROM `+from, args...).Scan(&n))
	return n
}

type replica struct {
	*onceward.Store
	backend *backend
}

// replica opens a store whose lease outlasts any test, and that works in the
// background only in tick.
func (d *database) replica(opts Options) replica { return d.replicaOn(d.pool(d.url), still(opts)) }

func still(opts Options) Options {
	rig.Still(&opts.Store)
	if opts.Lease == 0 {
		opts.Lease = time.Hour
	}
	return opts
}

func (d *database) replicaOn(pool *pgxpool.Pool, opts Options) replica {
	d.t.Helper()
	if opts.Store.Logger == nil {
		opts.Store.Logger = slog.New(slog.DiscardHandler)
	}
	s, err := Open(d.ctx, pool, opts)
	d.NoError(err)
	d.t.Cleanup(func() { d.NoError(s.Close()) })
	return replica{s, replicas.Backend(s).(*backend)}
}

func (r replica) tick() { rig.Tick(r.Store) }

// lapse makes a replica's lease look as it would after a long pause, which the
// replica has yet to notice.
func (d *database) lapse(r replica) {
	d.exec(`UPDATE onceward.leases SET renewed = renewed - length WHERE id = $1`, r.backend.leases.current.Load().id)
}

// advance moves store time, and has the replicas notice.
func (d *database) advance(by time.Duration, all ...replica) {
	d.exec(`UPDATE onceward.store SET clock_offset = clock_offset + $1`, int64(by))
	for _, r := range all {
		d.NoError(r.backend.keepClock(d.ctx))
	}
}

func request(key string) onceward.Request {
	return onceward.Request{Scope: scope, Key: key, Fingerprint: onceward.FingerprintBytes([]byte("pay 10"))}
}

func (d *database) reserve(r replica, req onceward.Request) *onceward.Claim {
	d.t.Helper()
	claim, _, err := r.Reserve(d.ctx, req)
	d.NoError(err)
	d.NotNil(claim)
	return claim
}

func (d *database) refused(r replica, req onceward.Request, want error) {
	d.t.Helper()
	claim, _, err := r.Reserve(d.ctx, req)
	d.Nil(claim, "the work would have run")
	d.ErrorIs(err, want)
}

func (d *database) is(r replica, key string, want onceward.State) *onceward.Record {
	d.t.Helper()
	rec, err := r.Get(d.ctx, scope, key)
	d.NoError(err)
	d.Equal(want.String(), rec.State.String())
	return rec
}

func (d *database) resolve(r replica, key string, state onceward.State) {
	d.t.Helper()
	_, err := r.Resolve(d.ctx, onceward.Resolution{Scope: scope, Key: key, Verdict: onceward.Verdict{State: state, Reason: "asked the bank"}})
	d.NoError(err)
}
