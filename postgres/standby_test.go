package postgres

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

// privateDatabase is on a server of its own, which sends its clients no warnings unless they ask.
func privateDatabase(t *testing.T) (*database, *pgtest.Server) {
	server := pgtest.Private(t, pgtest.Options{Settings: map[string]string{"fsync": "off", "client_min_messages": "error"}})
	return databaseAt(t, server.URL()), server
}

// selfCancelling names the sessions that cancel their own waits.
const selfCancelling = "self-cancelling"

// cancelWaits cancels every other session's wait for a standby until stop is called, and counts them.
func (d *database) cancelWaits() (cancelled *atomic.Int64, stop func()) {
	cancelled = new(atomic.Int64)
	conn := d.pool(d.url)
	ctx, cancel := context.WithCancel(d.ctx)
	var loop sync.WaitGroup
	loop.Go(func() {
		for sleep(ctx, poll) {
			tag, _ := conn.Exec(d.ctx, `SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND application_name <> $1`, selfCancelling)
			cancelled.Add(tag.RowsAffected())
		}
	})
	stop = func() { cancel(); loop.Wait() }
	d.t.Cleanup(stop)
	return cancelled, stop
}

// requireStandby makes commits wait for a standby, and returns once one has had to.
func (d *database) requireStandby() {
	d.exec(`CREATE TABLE nudges ()`)
	d.exec(`ALTER SYSTEM SET synchronous_standby_names = '*'`)
	d.exec(`SELECT pg_reload_conf()`)
	// The replicas' last commits must not wait for a standby that has gone.
	own := d.pool(d.url)
	d.t.Cleanup(func() {
		for _, sql := range []string{`ALTER SYSTEM RESET synchronous_standby_names`, `SELECT pg_reload_conf()`} {
			_, err := own.Exec(context.Background(), sql)
			d.NoError(err)
		}
	})
	cancelled, stop := d.cancelWaits()
	defer stop()
	for cancelled.Load() == 0 {
		d.exec(`INSERT INTO nudges DEFAULT VALUES`)
	}
}

func TestACommitWhoseWaitForTheStandbyIsCancelledIsInDoubt(t *testing.T) {
	t.Parallel()
	d, primary := privateDatabase(t)
	var notices atomic.Int64
	ownHandler := func(c *pgxpool.Config) {
		c.BeforeConnect = func(_ context.Context, c *pgx.ConnConfig) error {
			c.OnNotice = func(*pgconn.PgConn, *pgconn.Notice) { notices.Add(1) }
			return nil
		}
	}
	cancelOnTimeout := func(c *pgxpool.Config) {
		c.ConnConfig.RuntimeParams["application_name"] = selfCancelling
		c.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
			return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: patience}
		}
	}
	patient, hasty := d.replica(Options{Timeout: patience}), d.replica(Options{Timeout: patience})
	d.NoError(d.reserve(patient, request("old")).Complete(d.ctx, response))
	d.NoError(hasty.backend.heartbeat())
	pendingClaim, pendingTx := d.reserve(patient, request("pending")), d.reserve(patient, request("pending tx"))

	// Each check makes one kind of commit, and expects it not to count.
	checksOn := func(name string, adjust func(*pgxpool.Config)) (checks []func()) {
		open := func() replica { return d.replicaOn(d.pool(d.url, adjust), Options{Timeout: patience}) }
		reserving, settling := open(), open()
		claim, txClaim := d.reserve(settling, request(name+" outcome")), d.reserve(settling, request(name+" tx"))
		reserving.backend.opts.Timeout, settling.backend.opts.Timeout = time.Second, time.Second
		held := settling.backend.leases.current.Load()
		until := held.until.Load()
		check := assert.New(t)
		return []func(){
			func() {
				_, err := reserving.Run(d.ctx, request(name+" work"), func(context.Context, *onceward.Claim) error {
					t.Error("the work ran on a reservation that a failover would forget")
					return nil
				})
				check.ErrorIs(err, onceward.ErrUnavailable)
				check.ErrorIs(err, driver.ErrInDoubt)
			},
			func() { check.ErrorIs(claim.Complete(d.ctx, response), onceward.ErrNotRecorded) },
			func() {
				tx, err := settling.backend.pool.Begin(d.ctx)
				if check.NoError(err) {
					check.ErrorIs(Commit(d.ctx, tx, txClaim, response), onceward.ErrNotRecorded)
				}
			},
			func() { check.Error(settling.backend.SetSetting(d.ctx, name, "value")) },
			func() {
				ctx, cancel := context.WithTimeout(d.ctx, time.Second)
				defer cancel()
				check.Error(settling.backend.renew(ctx, held))
				check.Equal(until, held.until.Load())
			},
			func() {
				ctx, cancel := context.WithTimeout(d.ctx, time.Second)
				defer cancel()
				started, err := Open(ctx, settling.backend.pool, Options{Lease: time.Hour})
				if !check.Error(err, "a replica started under a lease that a failover would forget") {
					go started.Close() // it waits for the standby
				}
			},
		}
	}
	byDriver, byOperator := checksOn("driver", cancelOnTimeout), checksOn("operator", ownHandler)
	d.requireStandby()
	_, stop := d.cancelWaits()
	var checks sync.WaitGroup
	defer checks.Wait()
	for _, check := range slices.Concat(byDriver, byOperator) {
		checks.Go(check)
	}
	var pending errgroup.Group
	pending.Go(func() error { return pendingClaim.Complete(d.ctx, response) })
	tx, err := d.admin.Begin(d.ctx)
	d.NoError(err)
	pending.Go(func() error { return Commit(d.ctx, tx, pendingTx, response) })
	d.Eventually(func() bool { return d.count(`onceward.records WHERE key = 'operator tx' AND state = 2`) == 1 }, patience, poll)
	hasty.backend.opts.Timeout = time.Second
	_, _, err = hasty.Reserve(d.ctx, request("operator tx"))
	d.ErrorIs(err, onceward.ErrUnavailable, "a retry was told of an effect that a failover would undo")
	checks.Wait()
	d.Equal(1, d.count(`onceward.records WHERE key = 'driver tx' AND state = 2`))
	hasty.backend.opts.Timeout = patience
	d.is(hasty, "old", onceward.StateCompleted)
	stop()
	d.Positive(notices.Load(), "the pool's own handler is still called")

	// A look-up that the standby confirms also confirms the commit that it asks about.
	standby := databaseAt(t, pgtest.Standby(t, primary).URL())
	d.NoError(pending.Wait())
	d.Eventually(func() bool { return standby.count(`onceward.records WHERE key LIKE 'pending%' AND state = 2`) == 2 }, patience, poll)
	_, _, err = DoTx(d.ctx, patient.Store, request("later"), func(context.Context, pgx.Tx, *onceward.Claim) (int, error) { return 1, nil })
	d.NoError(err)
	d.is(patient, "driver tx", onceward.StateCompleted)
	patient.crowd()
	d.is(patient, "later", onceward.StateCompleted)
}

func TestASnapshotIncludesOnlyEndedTransactionsAcrossAWraparound(t *testing.T) {
	const epoch = 1 << 32
	seen := snapshot{xmax: epoch + 10, active: []int64{epoch - 2, epoch + 7}}
	for xid, want := range map[uint32]bool{epoch - 3: true, epoch - 2: false, 6: true, 7: false, 9: true, 10: false, 11: false} {
		assert.Equal(t, want, seen.includes(xid), xid)
	}
}
