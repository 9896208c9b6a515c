// Package postgres keeps a store's records in PostgreSQL 13 or later, so that several
// replicas of a service protect the same keys. [Open] returns the same
// [onceward.Store] as a file does.
//
// No lock proves that a replica lives, so each holds a lease. When it lapses, the
// replica's running records become unknown. A replica that cannot renew cancels its
// work first, but one that was paused can wake after a verdict: its write is then
// refused, and its effect cannot be undone. Effects in the same database are free of
// that doubt if they commit with the record: see [DoTx] and [Commit].
//
// # Failover
//
// A promoted standby, a point-in-time recovery and a restored dump can lack commits that were
// acknowledged. After any of these, no record is written until the replicas have looked for their
// own latest commits. If every replica that was in service finds them, work goes on. Otherwise the
// store treats the change as a restore, and holds these as unknown:
//
//   - every record that is running or retryable;
//   - each forgotten key that a surviving replica remembers, which is about its last 8,000;
//   - a request without a record whose FirstSent or Age puts it before the change.
//
// Any other forgotten key looks like a new one, and runs again. Only a synchronous standby rules that out.
package postgres

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/groupcommit"
)

// Options configures a replica. The zero value is safe and durable.
type Options struct {
	// Store is what [onceward.Open] would be given. MustExist and ReadOnly keep the
	// schema from being created. Journal, SingleFile and LockWait have no effect, and MaxBytes
	// is refused.
	Store onceward.Options
	// Schema names the PostgreSQL schema that holds the store. Stores in different schemas share
	// nothing, so give each service its own. The default is "onceward", whatever the search_path.
	// The name is used exactly as it is written, capitals included, and has at most 63 bytes.
	// Another name is another store, which knows none of the keys: to rename one, stop its
	// replicas and run ALTER SCHEMA.
	Schema string
	// Lease is how long after a replica was last heard from its running records become
	// unknown. It cancels its own work after two thirds of that. The default is 15
	// seconds, and the least is 1. A shorter one ends work at each hiccup of the
	// database; a longer one leaves a dead replica's keys in progress for longer.
	Lease time.Duration
	// Timeout is how long a read or write is tried before the store calls it failed,
	// and how long a commit that went unanswered is then looked up. The default is 10
	// seconds. Half of it has to outlast the transfer of the largest response.
	Timeout time.Duration
}

// Open returns a store on the database of pool, and creates its schema there if need be.
// Unless the store is read-only, it upgrades a schema of an older version. Replicas of the older
// release then refuse new keys, and have about half of their Lease to finish their work. With
// MustExist it refuses to upgrade while one of them is in service. A schema that it refuses is left
// as it was: the error matches [onceward.ErrNewerFile], [onceward.ErrForeignFile] or, if
// there is none and none may be created, [io/fs.ErrNotExist]. ctx bounds the opening only.
//
// Reads use pool. Writes and the lease each have one more connection, made with the
// pool's configuration, so that work which takes the whole pool can stall neither.
// Where commits wait for a standby, [DoTx] and [Commit] use up to eight more.
// Close the store before the pool.
//
// Behind a pooler that does not keep prepared statements, such as PgBouncer before 1.21, the store
// does without them. It then uses a copy of pool in place of pool, also for the work of [DoTx].
func Open(ctx context.Context, pool *pgxpool.Pool, opts Options) (*onceward.Store, error) {
	if pool == nil {
		return nil, fmt.Errorf("%w: the pool is nil; make one with pgxpool.New", onceward.ErrInvalid)
	}
	return onceward.OpenDriver(connector(ctx, pool, false, opts), opts.Store)
}

// prepare fills in the defaults, and checks the options.
func (o *Options) prepare() error {
	o.Lease = cmp.Or(o.Lease, 15*time.Second)
	o.Timeout = cmp.Or(o.Timeout, 10*time.Second)
	switch {
	case o.Lease < time.Second || o.Lease > time.Hour:
		return fmt.Errorf("%w: Lease is %v; give from a second to an hour, or leave it zero", onceward.ErrInvalid, o.Lease)
	case o.Store.MaxBytes != 0:
		return fmt.Errorf("%w: MaxBytes limits a file, and would not be kept here; leave it zero, and watch the database's disk", onceward.ErrInvalid)
	case o.Timeout < 0:
		return fmt.Errorf("%w: Timeout is negative (%v); leave it zero for the default", onceward.ErrInvalid, o.Timeout)
	}
	return nil
}

func connector(ctx context.Context, pool *pgxpool.Pool, ownsPool bool, opts Options) driver.Connector {
	return func(config driver.Config) (driver.Driver, error) {
		b, err := newBackend(config, pool, ownsPool, opts)
		if err != nil {
			return nil, err
		}
		if err := b.start(ctx); err != nil {
			return nil, errors.Join(fmt.Errorf("opening the store in PostgreSQL: %w", err), b.Close())
		}
		return b, nil
	}
}

// newBackend returns a driver that has yet to start.
func newBackend(config driver.Config, pool *pgxpool.Pool, ownsPool bool, opts Options) (*backend, error) {
	if err := opts.prepare(); err != nil {
		return nil, err
	}
	schema, err := newSchemaName(opts.Schema)
	if err != nil {
		return nil, err
	}
	if err := refuseSchemaParameter(pool); err != nil {
		return nil, err
	}
	b := &backend{
		opts: opts, schema: schema, log: config.Logger, records: config.Records, keys: config.Keys,
		pool: pool, ownsPool: ownsPool, reads: make(chan *read, maxReadRows),
	}
	b.open, b.stop = context.WithCancelCause(context.Background())
	b.writes.Flush, b.writes.MaxWeight = b.flush, maxGroupBytes
	b.sessionsMayBeReset = hasHooksBetweenUses(pool.Config())
	b.receipts.writer = newID()
	b.locks.held = map[int64]struct{}{}
	b.outbox.records, b.outbox.changed = config.Records, make(chan struct{}, 1)
	return b, nil
}

// backend is the driver. It keeps rows in the tables of schema.sql.
type backend struct {
	opts    Options
	schema  *schemaName
	log     *slog.Logger
	records driver.Records
	keys    driver.Keys
	// pool is the user's, or a copy of it. The others are the store's own: writer for records, leasePool
	// for the lease, and confirmPool to look up commits of the user's transactions.
	// A read-only store has none of its own, and its leasePool is pool.
	pool, writer, leasePool, confirmPool *pgxpool.Pool
	ownsPool                             bool
	// madePools are the side pools that Close closes.
	madePools []*pgxpool.Pool
	// unprepared means that a pooler may lose prepared statements.
	unprepared bool
	// sessionsMayBeReset means that the pool has hooks that run between two uses of a connection.
	sessionsMayBeReset bool
	// id tells this store from one in another database or schema.
	id string

	// open ends at Close.
	open      context.Context
	stop      context.CancelCauseFunc
	loops     sync.WaitGroup
	closeOnce sync.Once

	clock
	reading  atomic.Int64 // calls of Get under way
	reads    chan *read
	newKeys  atomic.Int64 // keys in a row that were absent
	writes   groupcommit.Queue[[]*driver.Swap]
	receipts receipts
	leases   leases
	locks    locks
	outbox   outboxState
	timeline timeline
}

var _ interface {
	driver.Driver
	driver.Shared
	driver.Auditor
	driver.Expirer
	driver.Guesser
	driver.Housekeeper
	driver.Encrypter
	driver.KeyReporter
} = (*backend)(nil)

// ownDriver is a backend, or a driver that embeds one.
type ownDriver interface{ unwrap() *backend }

func (b *backend) unwrap() *backend { return b }

// backendOf returns a store's driver, or why this package cannot work with the store.
func backendOf(s *onceward.Store) (*backend, error) {
	own, ok := s.Driver().(ownDriver)
	if !ok {
		return nil, cmp.Or(s.Require(onceward.PostgresTransactions), fmt.Errorf("onceward: the store is not from postgres.Open: %w", errors.ErrUnsupported))
	}
	return own.unwrap(), nil
}

// Downtime is always zero, because the server's clock is the store's.
func (*backend) Downtime(driver.Time) driver.Downtime { return driver.Downtime{} }

func (b *backend) start(ctx context.Context) error {
	if err := b.adaptToPooler(ctx); err != nil {
		return withRemedy(err)
	}
	if err := b.ensureSchema(ctx); err != nil {
		return withRemedy(err)
	}
	if b.opts.Store.ReadOnly {
		b.leasePool = b.pool
	} else if err := b.makeSidePools(ctx); err != nil {
		return err
	}
	if err := b.send(ctx, b.leasePool, statement{sql: `SELECT id::text FROM onceward.store`, rows: into(&b.id)}); err != nil {
		return b.explainSchema(err)
	}
	if err := b.acceptKeyring(ctx); err != nil {
		return err
	}
	if err := b.setClock(ctx); err != nil {
		return err
	}
	if !b.opts.Store.ReadOnly {
		if err := b.takeFirstLease(ctx); err != nil {
			return err
		}
		b.loops.Go(b.cleanupLoop)
	}
	b.loops.Go(b.heartbeatLoop)
	for range readers {
		b.loops.Go(b.readLoop)
	}
	return nil
}

// makeSidePools connects the writer, so that a lack of connections shows at the start.
// The leasePool connects right afterwards, and the confirmPool may never be needed.
func (b *backend) makeSidePools(ctx context.Context) (err error) {
	for _, pool := range []**pgxpool.Pool{&b.leasePool, &b.writer, &b.confirmPool} {
		if *pool != nil {
			continue // a test has lent it
		}
		if *pool, err = b.sidePool(ctx); err != nil {
			return err
		}
		b.madePools = append(b.madePools, *pool)
	}
	return b.writer.Ping(ctx)
}

// sidePool returns a pool of the store's own, which connects when it is used. It has room for
// several connections even if it has one user, because pgx can take many seconds to discard a
// broken one.
func (b *backend) sidePool(ctx context.Context) (*pgxpool.Pool, error) {
	config := b.pool.Config()
	config.MaxConns, config.MinConns, config.MinIdleConns = 8, 0, 0
	config.ConnConfig.ConnectTimeout = cmp.Or(config.ConnConfig.ConnectTimeout, b.opts.Timeout)
	watchCancelledWaits(config)
	return pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
}

// newID returns a number above zero that no other replica has. It is random because
// a sequence can go back in a failover.
func newID() int64 { return rand.Int64N(1<<63-1) + 1 }

func (b *backend) Health(ctx context.Context) error {
	if _, err := b.Lease(); err != nil {
		return err
	}
	if failure := b.leases.failure.Load(); failure != nil {
		return fmt.Errorf("onceward: the lease could not be renewed: %w", *failure)
	}
	return b.fetch(ctx, statement{sql: `SELECT`})
}

// Close gives up the lease, so that what is still running becomes unknown at once.
// If the database cannot be reached, the lease lapses instead.
func (b *backend) Close() error {
	b.closeOnce.Do(func() {
		b.stop(onceward.ErrClosed)
		b.loops.Wait()
		if held := b.leases.current.Load(); held != nil {
			held.timer.Stop()
			ctx, cancel := context.WithTimeout(context.Background(), b.heartbeatTimeout())
			defer cancel()
			_ = b.send(ctx, b.leasePool, statement{sql: `
				WITH given_up AS (DELETE FROM onceward.leases WHERE id = $1)
				DELETE FROM onceward.receipts WHERE writer = $2 AND number = ANY($3)`,
				args: []any{held.id, b.receipts.writer, b.receipts.takeSpent()}})
			_ = b.leaveTimeline(ctx) // after a failure, the others take this replica for one that has died
		}
		for _, pool := range b.madePools {
			pool.Close()
		}
		if b.ownsPool {
			b.pool.Close()
		}
	})
	return nil
}
