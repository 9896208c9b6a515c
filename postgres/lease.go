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

	"github.com/jackc/pgx/v5"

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

// check returns why the lease has ended, if it has.
func (l *lease) check() error {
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
	if l := b.leases.current.Load(); l.id == id {
		l.end(cause)
	}
}

func (b *backend) acquireLease(ctx context.Context) error {
	l, sent := &lease{id: newID()}, time.Since(origin)
	var seen snapshot
	if err := b.send(ctx, b.leasePool, statement{
		sql:  `INSERT INTO onceward.leases VALUES ($1, clock_timestamp(), $2::bigint * interval '1 microsecond') RETURNING ` + snapshotColumns,
		args: []any{l.id, b.opts.Lease.Microseconds()}, rows: into(&seen.xmax, &seen.active),
	}); err != nil {
		return err
	}
	b.leases.confirmed.Store(&seen)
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
	var renewed bool
	var seen snapshot
	sent := time.Since(origin)
	if err := b.send(ctx, b.leasePool, statement{
		sql:  `UPDATE onceward.leases SET renewed = clock_timestamp() WHERE id = $1 AND ` + live + ` RETURNING true, ` + snapshotColumns,
		args: []any{l.id}, rows: into(&renewed, &seen.xmax, &seen.active),
	}); err != nil {
		return err
	}
	if !renewed {
		l.end(errLapsed)
		return errLapsed
	}
	b.leases.confirmed.Store(&seen)
	l.extend(sent, b.opts.Lease)
	return nil
}

// heartbeatTimeout leaves time for a second round after one whose connection has gone silent.
func (b *backend) heartbeatTimeout() time.Duration { return b.opts.Lease / 3 }

// heartbeat reads the clock, and then renews the lease or takes a new one.
func (b *backend) heartbeat() error {
	ctx, cancel := context.WithTimeout(b.open, b.heartbeatTimeout())
	defer cancel()
	if err := b.syncClock(ctx); err != nil {
		return err
	}
	switch l := b.leases.current.Load(); {
	case l == nil:
		return nil
	case l.check() != nil:
		return b.acquireLease(ctx)
	default:
		return b.renew(ctx, l)
	}
}

func (b *backend) heartbeatLoop() {
	interval := b.opts.Lease / 10
	for wait := interval; sleep(b.open, wait); {
		err := b.heartbeat()
		if err == nil {
			wait = interval
			b.leases.failure.Store(nil)
			continue
		}
		wait = min(interval, longestBackoff)
		if b.leases.failure.Swap(&err) == nil && b.open.Err() == nil {
			b.log.Error("onceward: the lease could not be renewed; work is cancelled if this lasts", "error", err.Error())
		}
	}
}

func (b *backend) RunningUnder(ctx context.Context, lease int64) (revisions map[driver.ID]uint64, err error) {
	err = b.fetch(ctx, statement{
		sql:  `SELECT scope, key, revision FROM onceward.records WHERE ` + running + ` AND lease = $1`,
		args: []any{lease},
		rows: func(rows pgx.Rows) error {
			revisions = map[driver.ID]uint64{}
			var scope, key []byte
			var revision int64
			_, err := pgx.ForEachRow(rows, []any{&scope, &key, &revision}, func() error {
				revisions[driver.ID{Scope: string(scope), Key: string(key)}] = uint64(revision)
				return nil
			})
			return err
		},
	})
	return revisions, err
}

func (b *backend) InService(ctx context.Context) (serving bool, err error) {
	err = b.fetch(ctx, statement{sql: `SELECT EXISTS (SELECT FROM onceward.leases WHERE ` + live + `)`, rows: into(&serving)})
	return serving, err
}
