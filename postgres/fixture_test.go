package postgres

import (
	"context"
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

const (
	scope = "acme"
	// patience is how long a test waits for what must happen, and poll how often it looks.
	patience = time.Minute
	poll     = 5 * time.Millisecond
)

var response = onceward.Response{Status: 201, Body: []byte("made")}

// database is an empty database, and a pool on it. Replicas share that unless they are
// given their own, because new connections are most of what these tests cost.
type database struct {
	*require.Assertions
	t     *testing.T
	ctx   context.Context
	url   string
	admin *pgxpool.Pool
	// alwaysGuesses has replicas take every key for new, so that each request goes both ways.
	alwaysGuesses bool
	// sidePool, if not nil, is lent to replicas in place of the pools that each would make for itself.
	sidePool *pgxpool.Pool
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
	// tick does one round of the store's background work.
	tick func()
}

// manualBackend is a driver whose store does no background work by itself.
type manualBackend struct {
	*backend
	rig.Manual
	alwaysGuesses bool
}

// ExpectsNewKey implements driver.Guesser.
func (m *manualBackend) ExpectsNewKey() bool { return m.alwaysGuesses || m.backend.ExpectsNewKey() }

// replica opens a store whose lease outlasts any test, and that works in the
// background only in tick.
func (d *database) replica(opts Options) replica { return d.replicaOn(d.admin, opts) }

func (d *database) replicaOn(pool *pgxpool.Pool, opts Options) replica {
	d.t.Helper()
	if opts.Store.Logger == nil {
		opts.Store.Logger = slog.New(slog.DiscardHandler)
	}
	if opts.Lease == 0 {
		opts.Lease = time.Hour
	}
	manual := &manualBackend{alwaysGuesses: d.alwaysGuesses}
	s, err := onceward.OpenDriver(func(config driver.Config) (driver.Driver, error) {
		b, err := newBackend(config, pool, false, opts)
		if err != nil {
			return nil, err
		}
		b.writer, b.leasePool, b.confirmPool = d.sidePool, d.sidePool, d.sidePool
		if err := b.start(d.ctx); err != nil {
			return nil, errors.Join(err, b.Close())
		}
		manual.backend = b
		return manual, nil
	}, opts.Store)
	d.NoError(err)
	d.t.Cleanup(func() {
		d.NoError(s.Close())
		// A store with work under way closes its driver later. By then the database may be another
		// test's, and this replica would report to it that its commits are lost.
		d.NoError(manual.Close())
	})
	return replica{s, manual.backend, manual.Tick}
}

// crowd makes every later read go as one of many does.
func (r replica) crowd() { r.backend.reading.Add(1) }

// lapse makes a replica's lease look as it would after a long pause, which the
// replica has yet to notice.
func (d *database) lapse(r replica) {
	d.exec(`UPDATE onceward.leases SET renewed = renewed - length WHERE id = $1`, r.backend.leases.current.Load().id)
}

// advance moves store time, and has the replicas notice.
func (d *database) advance(by time.Duration, all ...replica) {
	d.exec(`UPDATE onceward.store SET clock_offset = clock_offset + $1`, int64(by))
	for _, r := range all {
		d.NoError(r.backend.syncClock(d.ctx))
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

// relayed opens a replica that reaches the database through a relay.
func (d *database) relayed(opts Options) (replica, *pgtest.Relay) {
	relay := pgtest.NewRelay(d.t, d.url)
	r := d.replicaOn(d.pool(relay.URL), opts)
	d.t.Cleanup(relay.Cut) // so that nothing waits for a connection that has gone silent
	return r, relay
}

// background runs fn, and returns the way to wait for its error.
func background(fn func() error) (wait func() error) {
	done := make(chan error, 1)
	go func() { done <- fn() }()
	return func() error { return <-done }
}

// job is work under Run that ignores its context, and goes on until end is called.
type job struct {
	ctx context.Context
	end func() error
}

func (d *database) begin(r replica, key string) job {
	d.t.Helper()
	started := make(chan context.Context, 1)
	finished, finish := context.WithCancel(d.ctx)
	wait := background(func() error {
		defer close(started)
		_, err := r.Run(d.ctx, request(key), func(ctx context.Context, _ *onceward.Claim) error {
			started <- ctx
			<-finished.Done()
			return nil
		})
		return err
	})
	j := job{ctx: <-started, end: func() error { finish(); return wait() }}
	if j.ctx == nil {
		d.FailNow("the work did not start", "%v", wait())
	}
	return j
}

// lockRow holds a record's row, as a session at a SQL prompt might.
func (d *database) lockRow(key string) (unlock func()) {
	tx, err := d.admin.Begin(d.ctx)
	d.NoError(err)
	unlock = func() { _ = tx.Rollback(context.Background()) }
	d.t.Cleanup(unlock)
	_, err = tx.Exec(d.ctx, `SELECT FROM onceward.records WHERE key = $1 FOR UPDATE`, []byte(key))
	d.NoError(err)
	return unlock
}
