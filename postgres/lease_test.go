package postgres

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

func TestWorkOfALiveReplicaIsLeftAloneAndThatOfALapsedOneBecomesUnknown(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.reserve(a, request("k"))
	b := d.replica(Options{})
	d.reserve(b, request("b's"))
	b.tick()
	d.refused(b, request("k"), onceward.ErrInProgress)

	d.lapse(a)
	b.tick()
	d.Equal(1, d.count(`onceward.records WHERE state = 5`), "without anybody asking for the key")
	d.refused(b, request("k"), onceward.ErrOutcomeUnknown)
	d.is(b, "b's", onceward.StateRunning)
}

func TestAPausedOwnerIsFencedAfterAVerdictButMaySettleBeforeOne(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	replaced, late := d.begin(a, "replaced"), d.begin(a, "late")
	d.lapse(a)
	b.tick()
	d.resolve(b, "replaced", onceward.StateRetryable)
	second := d.reserve(b, request("replaced"))

	d.ErrorIs(replaced.end(), onceward.ErrClaimLost)
	d.Equal(2, d.is(b, "replaced", onceward.StateRunning).Attempt)
	d.NoError(second.Complete(d.ctx, response))
	stats, err := a.Stats(d.ctx)
	d.NoError(err)
	d.EqualValues(1, stats.Discrepancies)

	d.NoError(late.end())
	d.is(b, "late", onceward.StateCompleted)
}

func TestNoWorkStartsUnderALapsedLeaseAndItIsNeverRenewed(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	starting, renewing := d.begin(a, "a's"), d.begin(b, "b's")
	d.lapse(a)
	d.lapse(b)

	d.refused(a, request("k"), onceward.ErrUnavailable)
	d.Zero(d.count(`onceward.records WHERE key = 'k'`))
	<-starting.ctx.Done()
	d.ErrorIs(b.backend.heartbeat(), errLapsed)
	<-renewing.ctx.Done()

	d.NoError(b.backend.heartbeat())
	d.reserve(b, request("k"))
	d.is(a, "k", onceward.StateRunning)
	d.is(a, "b's", onceward.StateUnknown)
}

func TestAReplicaThatCannotRenewCancelsItsWorkBeforeOthersSeeTheLapse(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	const length = 3 * time.Second
	a, relay := d.relayed(Options{Lease: length})
	j, first := d.begin(a, "k"), a.backend.leases.current.Load()
	relay.SetDown(true)

	<-j.ctx.Done()
	d.ErrorIs(context.Cause(j.ctx), errLeaseLost)
	// The deadline is compared, because a busy machine can be late with any timer.
	var lapses time.Time
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT renewed + length FROM onceward.leases WHERE id = $1`, first.id).Scan(&lapses))
	gaveUp := a.backend.Epoch().Add(time.Duration(a.backend.base.Load() + first.until.Load()))
	d.Greater(lapses.Sub(gaveUp), length/4)
	d.ErrorIs(a.Health(d.ctx), errLeaseLost)
	d.refused(a, request("new"), onceward.ErrUnavailable)

	relay.SetDown(false)
	d.Eventually(func() bool { return a.Health(d.ctx) == nil }, patience, poll)
	d.NoError(j.end())
	d.is(a, "k", onceward.StateCompleted)
}

func TestRenewalGetsPastAConnectionThatHasGoneSilent(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	const length = 3 * time.Second
	a, relay := d.relayed(Options{Lease: length})
	relay.Silence()
	var silenced time.Time
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT now() + '1s'`).Scan(&silenced))
	d.Eventually(func() bool { return d.count(`onceward.leases WHERE renewed > $1`, silenced) > 0 }, patience, 10*poll)
	d.Less(length/10+a.backend.heartbeatTimeout()+longestBackoff, length*2/3, "the second try must begin before the lease is given up")
}

func TestAPoolThatIsAllTakenStallsNeitherRenewingNorSettling(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	pool := d.pool(d.url, func(c *pgxpool.Config) { c.MaxConns = 1 })
	a := d.replicaOn(pool, Options{})
	claim := d.reserve(a, request("k"))
	taken, err := pool.Acquire(d.ctx)
	d.NoError(err)
	defer taken.Release()

	var before time.Time
	d.NoError(d.admin.QueryRow(d.ctx, `SELECT renewed FROM onceward.leases`).Scan(&before))
	d.NoError(a.backend.heartbeat())
	d.Equal(1, d.count(`onceward.leases WHERE renewed > $1`, before))
	d.NoError(claim.Complete(d.ctx, response))

	a.backend.opts.Timeout = poll
	for range 2 {
		_, err = a.Get(d.ctx, scope, "k")
		d.ErrorContains(err, "the pool has no free connection")
		a.crowd()
	}
}

func TestAJumpOfTheServersClockExpiresNothing(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a := d.replica(Options{})
	d.NoError(d.reserve(a, request("k")).Complete(d.ctx, response))
	// This is how things stand after a jump: all that went before is a year behind.
	const year = int64(365 * 24 * time.Hour)
	d.exec(`UPDATE onceward.records SET since = since - $1, due = due - $1`, year)
	a.backend.base.Add(-year)

	d.NoError(a.backend.syncClock(d.ctx))
	a.tick()
	d.is(a, "k", onceward.StateCompleted)
	d.is(d.replica(Options{}), "k", onceward.StateCompleted)
}

func TestAReplicaThatWasSuspendedStoresAFullRetention(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	claim := d.reserve(a, request("k"))
	d.advance(48*time.Hour, b)
	d.NoError(claim.Complete(d.ctx, response))
	d.is(b, "k", onceward.StateCompleted)
}

func TestARecordThatKeepsChangingIsNotTriedForEver(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	a, b := d.replica(Options{}), d.replica(Options{})
	d.reserve(a, request("k"))
	d.lapse(a)
	flush := b.backend.writes.Flush
	b.backend.writes.Flush = func(group [][]*driver.Swap) {
		d.exec(`UPDATE onceward.records SET revision = nextval('onceward.revisions')`)
		flush(group)
	}
	ctx, cancel := context.WithTimeout(d.ctx, patience)
	defer cancel()
	_, err := b.Get(ctx, scope, "k")
	d.ErrorIs(err, onceward.ErrBusy)
}
