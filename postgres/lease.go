package postgres

// A replica's lease is a row that it renews ten times in its length. The invariants:
//
//   - Other replicas judge it by the server's clock, from when the renewal ran.
//   - The replica itself counts from when it sent that renewal, and gives the lease up
//     after two thirds of its length. So its work is cancelled before anyone else
//     can take it for dead, unless the whole process stands still.
//   - A lease that was given up is never renewed. The replica takes a new one, and
//     whatever is or comes to be running under the old one is interrupted.

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// live is true of a row of leases that has not lapsed. One that was renewed in the
// future has lapsed too, or a clock that is set back would keep the dead alive. The
// expiry is compared with the transaction's start, and the renewal with the current time, so
// that a slow statement never takes a live lease for lapsed.
const live = `renewed + length > now() AND renewed - length < clock_timestamp()`

var (
	errLeaseLost = errors.New("onceward: this replica has lost its lease in the database")
	errLapsed    = fmt.Errorf("%w: it lapsed", errLeaseLost)
	errUnrenewed = fmt.Errorf("%w: it could not be renewed in time", errLeaseLost)
)

type lease struct {
	id    int64
	held  context.Context
	end   context.CancelCauseFunc
	timer *time.Timer
	// until is when the timer fires, since origin. A process that wakes from a pause
	// can get to new work before its timers.
	until atomic.Int64
}

type leases struct {
	// current is nil in a read-only store.
	current atomic.Pointer[lease]
	// failure is why the last round of heartbeatLoop failed, or nil.
	failure atomic.Pointer[error]
	// confirmed is the snapshot of the last commit that took or renewed a lease. The
	// synchronous standbys have all that it includes.
	confirmed atomic.Pointer[snapshot]
}

// check returns why the lease has ended, if it has. A replica that is starting has a nil one.
func (l *lease) check() error {
	if l == nil {
		return errLeaseLost
	}
	if int64(time.Since(origin)) >= l.until.Load() {
		l.end(errUnrenewed)
	}
	return context.Cause(l.held)
}

// extend restarts the timer after a renewal. sent is when that was sent, measured from origin.
func (l *lease) extend(sent, length time.Duration) {
	until := sent + length*2/3
	l.until.Store(int64(until))
	l.timer.Reset(until - time.Since(origin))
}

func (b *backend) Lease() (driver.Lease, error) {
	l := b.leases.current.Load()
	if l == nil {
		return driver.Lease{}, onceward.ErrReadOnly
	}
	if err := l.check(); err != nil {
		if failure := b.leases.failure.Load(); failure != nil {
			err = fmt.Errorf("%w: %w", err, *failure)
		}
		return driver.Lease{}, err
	}
	return driver.Lease{ID: l.id, Held: l.held}, nil
}

// abandonLease ends the lease with this id, if it is still the current one.
func (b *backend) abandonLease(id int64, cause error) {
	if l := b.leases.current.Load(); l != nil && l.id == id {
		l.end(cause)
	}
}

// endLease ends the current lease, if there is one.
func (b *backend) endLease(cause error) {
	if l := b.leases.current.Load(); l != nil {
		l.end(cause)
	}
}

// storeBeat begins a statement that takes or renews the lease $1, whose length in microseconds is $2.
// Its query beat has a row unless the server has changed, or has lost this replica's last beat.
const storeBeat = `
	WITH beat AS (
		UPDATE onceward.replicas SET beat = greatest(beat, $4), renewed = clock_timestamp(),
			length = $2::bigint * interval '1 microsecond', synchronous = ` + waitsForStandby + `
		WHERE id = $3 AND beat >= $5 AND $6 = ` + timelineBase + ` RETURNING length
	)`

const leaseResult = ` SELECT EXISTS (TABLE beat), EXISTS (TABLE held), ` + snapshotColumns

const (
	acquireSQL = storeBeat + `, held AS (
		INSERT INTO onceward.leases SELECT $1::bigint, clock_timestamp(), length FROM beat RETURNING 1)` + leaseResult
	renewSQL = storeBeat + `, held AS (
		UPDATE onceward.leases SET renewed = clock_timestamp() WHERE id = $1 AND ` + live + ` AND EXISTS (TABLE beat) RETURNING 1)` + leaseResult
)

// writeLease runs acquireSQL or renewSQL.
func (b *backend) writeLease(ctx context.Context, sql string, id int64) error {
	var (
		unchanged, held bool
		seen            snapshot
	)
	w := &b.timeline.witness
	beat := w.nextBeat()
	err := b.send(ctx, b.leasePool, statement{
		sql: sql, args: []any{id, b.opts.Lease.Microseconds(), b.receipts.writer, beat, w.confirmedBeat, b.timeline.base},
		rows: into(&unchanged, &held, &seen.xmax, &seen.active),
	})
	if err != nil {
		return err
	}
	if !unchanged {
		return errServerChanged
	}
	w.confirmRenewal(beat)
	if !held {
		return errLapsed
	}
	b.leases.confirmed.Store(&seen)
	return nil
}

func (b *backend) acquireLease(ctx context.Context) error {
	l, sent := &lease{id: newID()}, time.Since(origin)
	if err := b.writeLease(ctx, acquireSQL, l.id); err != nil {
		return err
	}
	l.held, l.end = context.WithCancelCause(b.open)
	l.timer = time.AfterFunc(b.opts.Lease, func() { l.end(errUnrenewed) })
	l.extend(sent, b.opts.Lease)
	if old := b.leases.current.Swap(l); old != nil {
		old.timer.Stop()
		b.log.Warn("onceward: this replica takes work again, under a new lease", "after", context.Cause(old.held).Error())
	}
	return nil
}

func (b *backend) renew(ctx context.Context, l *lease) error {
	sent := time.Since(origin)
	err := b.writeLease(ctx, renewSQL, l.id)
	switch {
	case err == nil:
		l.extend(sent, b.opts.Lease)
	case errors.Is(err, errLapsed):
		l.end(errLapsed)
	}
	return err
}

// holdLease renews the lease, or takes a new one if it has ended.
func (b *backend) holdLease(ctx context.Context) error {
	if l := b.leases.current.Load(); l.check() == nil {
		return b.renew(ctx, l)
	}
	return b.acquireLease(ctx)
}

// holdLeaseOnAnyServer is holdLease, after dealing with a change of the server if there has been one.
func (b *backend) holdLeaseOnAnyServer(ctx context.Context) error {
	if err := b.holdLease(ctx); !errors.Is(err, errServerChanged) {
		return err
	}
	if err := b.followTimeline(ctx); err != nil {
		return err
	}
	return b.holdLease(ctx)
}

// takeFirstLease waits for a change of the server to be concluded, if one is pending.
func (b *backend) takeFirstLease(ctx context.Context) error {
	b.timeline.base, b.timeline.recheck = noBase, make(chan struct{}, 1)
	for wait, logged := backoff(0), false; ; logged = true {
		err := b.holdLeaseOnAnyServer(ctx)
		if !errors.Is(err, errServerChanged) {
			return b.explainSchema(err)
		}
		if !logged {
			b.log.Warn("onceward: waiting for the other replicas to check the database, which has failed over or been restored")
		}
		if !wait.next(ctx) {
			return fmt.Errorf("%w: %w", ctx.Err(), err)
		}
	}
}

func (b *backend) heartbeatInterval() time.Duration { return b.opts.Lease / 10 }

// heartbeatTimeout leaves time for a second round after one whose connection has gone silent.
func (b *backend) heartbeatTimeout() time.Duration { return b.opts.Lease / 3 }

// heartbeat reads the clock, and then renews the lease or takes a new one.
func (b *backend) heartbeat() error {
	ctx, cancel := context.WithTimeout(b.open, b.heartbeatTimeout())
	defer cancel()
	if err := b.syncClock(ctx); err != nil || b.opts.Store.ReadOnly {
		return err
	}
	return b.holdLeaseOnAnyServer(ctx)
}

func (b *backend) heartbeatLoop() {
	for wait := b.heartbeatInterval(); ; {
		select {
		case <-time.After(wait):
		case <-b.timeline.recheck:
		case <-b.open.Done():
			return
		}
		err := b.heartbeat()
		if err == nil {
			wait = b.heartbeatInterval()
			b.leases.failure.Store(nil)
			continue
		}
		wait = min(b.heartbeatInterval(), longestBackoff)
		// A failure that follows the wait for other replicas is news, and keeps them all from writing.
		last := b.leases.failure.Swap(&err)
		isNew := last == nil || errors.Is(*last, errAwaitsReports)
		if isNew && !errors.Is(err, errAwaitsReports) && b.open.Err() == nil {
			b.log.Error("onceward: the lease could not be renewed; work is cancelled if this lasts", "error", err.Error())
		}
	}
}

func (b *backend) InService(ctx context.Context) (serving bool, err error) {
	if err := b.checkConcluded(ctx); err != nil {
		return false, err
	}
	err = b.fetch(ctx, statement{sql: `SELECT EXISTS (SELECT FROM onceward.leases WHERE ` + live + `)`, rows: into(&serving)})
	return serving, err
}
