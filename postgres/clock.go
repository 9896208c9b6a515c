package postgres

// Store time is the server's clock plus an offset that all replicas share. A replica
// reads it with each renewal, and counts on from there with its own monotonic clock.
// Its wall clock plays no part.
//
// A record must be kept for at least its retention, so a replica errs towards an earlier
// time, and a step of the server's clock is cancelled out by moving the offset.

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// serverTime is in Unix nanoseconds.
	serverTime = `(extract(epoch FROM clock_timestamp()) * 1000000)::bigint * 1000`
	// minClockStep is the least jump of the server's clock that is not put down to drift.
	minClockStep = 2 * time.Second
)

// origin is the zero of this process's monotonic clock.
var origin = time.Now()

// clock is store time in this process. Only one goroutine at a time adjusts it.
type clock struct {
	base   atomic.Int64 // store time at origin
	offset atomic.Int64
}

func (c *clock) Now() driver.Time { return driver.Time(c.base.Load() + int64(time.Since(origin))) }

func (c *clock) Epoch() time.Time { return time.Unix(0, -c.offset.Load()) }

// reading is the result of one query of the server's clock. The query takes time, so it
// only shows that the clock's base lies between least and most.
type reading struct{ least, most, offset int64 }

// step returns how far the reading is ahead of the clock, or behind it.
func (c *clock) step(r reading) time.Duration {
	base := c.base.Load()
	return time.Duration(min(max(base, r.least), r.most) - base)
}

// follow leaves the clock alone if it is within the reading's bounds. Otherwise it sets it to the
// lower bound, so that the clock is never ahead of the server.
func (c *clock) follow(r reading) {
	if c.step(r) != 0 {
		c.base.Store(r.least)
	}
	c.offset.Store(r.offset)
}

func (b *backend) readClock(ctx context.Context) (r reading, err error) {
	var now int64
	var version int
	asked := time.Since(origin)
	err = b.send(ctx, b.leasePool, statement{
		sql:  `SELECT ` + serverTime + ` + clock_offset, clock_offset, version FROM onceward.store`,
		rows: into(&now, &r.offset, &version),
	})
	if err != nil {
		return r, err
	}
	r.least, r.most = now-int64(time.Since(origin)), now-int64(asked)
	return r, checkVersion(version)
}

// setClock takes the best of a few readings, since the first has a statement to prepare.
func (b *backend) setClock(ctx context.Context) error {
	for range 3 {
		r, err := b.readClock(ctx)
		if err != nil {
			return err
		}
		b.follow(r)
	}
	return nil
}

// syncClock follows store time, after taking out a step of the server's clock.
//
// A replica whose own machine was suspended sees a step too. A real one lapses every
// lease, so the step is believed only if no other replica is alive. Believing wrongly
// sets store time back, which keeps records longer.
func (b *backend) syncClock(ctx context.Context) error {
	r, err := b.readClock(ctx)
	if err != nil {
		return err
	}
	if step := b.step(r); step.Abs() >= minClockStep && r.offset == b.offset.Load() && !b.opts.Store.ReadOnly {
		var undone bool
		err = b.send(ctx, b.leasePool, statement{sql: `
			UPDATE onceward.store SET clock_offset = clock_offset - $2
			WHERE clock_offset = $1 AND NOT EXISTS (SELECT FROM onceward.leases WHERE id <> $3 AND ` + live + `)
			RETURNING true`,
			args: []any{r.offset, int64(step), b.leases.current.Load().id}, rows: into(&undone)})
		if err != nil {
			return err
		}
		b.log.Warn("onceward: the database's clock jumped, or this machine was suspended", "by", step, "left_out_of_store_time", undone)
		if r, err = b.readClock(ctx); err != nil {
			return err
		}
	}
	b.follow(r)
	return nil
}
