package postgres

// Store time is the server's clock plus an offset that all replicas share. A replica
// reads it with each renewal, and counts on from there with its own monotonic clock.
// Its wall clock plays no part.
//
// Retention is a minimum, so a replica never supposes the time later than it knows it
// to be, and a step of the server's clock is taken out by moving the offset.

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// serverTime is in Unix nanoseconds.
	serverTime = `(extract(epoch FROM clock_timestamp()) * 1000000)::bigint * 1000`
	// leastStep is the least jump of the server's clock that is not put down to drift.
	leastStep = 2 * time.Second
)

// origin is the zero of this process's monotonic clock.
var origin = time.Now()

// clock has one writer.
type clock struct {
	base   atomic.Int64 // store time at origin
	offset atomic.Int64
}

func (c *clock) Now() driver.Time { return driver.Time(c.base.Load() + int64(time.Since(origin))) }

func (c *clock) Epoch() time.Time { return time.Unix(0, -c.offset.Load()) }

// reading is what one look at the server's clock proves: base is from least to most.
type reading struct{ least, most, offset int64 }

// step returns how far the reading is ahead of the clock, or behind it.
func (c *clock) step(r reading) time.Duration {
	base := c.base.Load()
	return time.Duration(min(max(base, r.least), r.most) - base)
}

// follow moves the clock as little as agrees with the reading. One that is ahead
// goes back to what is certain.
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
	err = send(ctx, b.keeper, statement{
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

// keepClock follows store time, after taking out a step of the server's clock.
//
// A replica whose own machine was suspended sees a step too. A real one lapses every
// lease, so the step is believed only if no other replica is alive. Believing wrongly
// sets store time back, which keeps records longer.
func (b *backend) keepClock(ctx context.Context) error {
	r, err := b.readClock(ctx)
	if err != nil {
		return err
	}
	if step := b.step(r); step.Abs() >= leastStep && r.offset == b.offset.Load() && !b.opts.Store.ReadOnly {
		var undone bool
		err = send(ctx, b.keeper, statement{sql: `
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
