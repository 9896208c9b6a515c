// Package clock keeps store time for a file, so that retention is a minimum
// whatever the wall clock does.
//
// While the file is open, store time advances with the monotonic clock alone.
// The file keeps a Reading, and Resume credits the time for which it was closed
// only if the wall clock can be believed on both sides. A long downtime becomes a
// [Jump], which counts towards retention only once the wall clock has run on for a
// day. Every doubt is decided towards less credit, which keeps records longer.
package clock

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
)

// plausible is before this code was written: an earlier wall clock is unset.
var plausible = time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)

// step is the least change of the wall clock that is taken for a correction.
const step = time.Second

// Source reads a monotonic clock and the wall clock at one instant.
type Source func() (monotonic time.Duration, wall time.Time)

// System returns the machine's clocks.
func System() Source {
	start := time.Now()
	return func() (time.Duration, time.Time) {
		now := time.Now()
		return now.Sub(start), now.Round(0)
	}
}

// Reading pairs a store time with the wall time of the same instant.
type Reading struct {
	Store driver.Time
	// Wall is in Unix nanoseconds, or zero if the wall clock was in doubt.
	Wall int64
}

// Clock is safe for concurrent use.
type Clock struct {
	source Source
	logger *slog.Logger
	base   driver.Time // store time at monotonic zero

	mu sync.Mutex
	// latest is the latest epoch seen. Readings use it, so that a wall clock that is
	// set back for a while does not lengthen the next downtime.
	latest time.Time
	// floor is the epoch of a resumed reading that the wall clock was behind. One of
	// the two is wrong, so readings have no wall time until the clock catches up.
	floor time.Time
	// shown is read without mu, which every replay would otherwise take.
	shown atomic.Pointer[time.Time]
	// jumps is replaced under mu, and read without it.
	jumps atomic.Pointer[[]Jump]
}

// Resume continues from a saved reading and its jumps. The zero Reading starts a new store.
func Resume(saved Reading, jumps []Jump, source Source, logger *slog.Logger) *Clock {
	monotonic, wall := source()
	now := max(saved.Store, 1)
	savedWall := time.Unix(0, saved.Wall)
	c := &Clock{source: source, logger: logger}
	if closed := wall.Sub(savedWall); savedWall.After(plausible) && closed > 0 && now.Add(closed) < driver.Never/2 {
		now = now.Add(closed)
		if closed > trustedDowntime {
			jumps = withJump(jumps, Jump{End: now, Length: closed, Epoch: wall.Add(-time.Duration(now)).UnixNano()})
			logger.Info("onceward: by the wall clock the store was closed for a long time, which counts towards retention once that clock has run on for a day",
				"downtime", closed.Round(time.Second).String())
		}
	}
	c.base = now - driver.Time(monotonic)
	c.jumps.Store(&jumps)

	// A wall clock that is behind the saved one may be explained by a jump that never
	// happened, and reading it then brings latest back to it.
	if savedWall.After(plausible) {
		c.latest = savedWall.Add(-time.Duration(saved.Store))
	}
	_, epoch := c.observe()
	if c.latest.Sub(epoch) >= step {
		c.floor = c.latest
	}
	c.latest = epoch
	c.shown.Store(&epoch)
	return c
}

// Now returns store time.
func (c *Clock) Now() driver.Time {
	monotonic, _ := c.source()
	return c.base + driver.Time(monotonic)
}

// observe returns store time and the epoch that the wall clock now implies.
// The caller holds c.mu.
func (c *Clock) observe() (driver.Time, time.Time) {
	monotonic, wall := c.source()
	now := c.base + driver.Time(monotonic)
	epoch := wall.Add(-time.Duration(now))
	if wall.After(plausible) {
		c.reviewJumps(now, epoch)
	}
	if epoch.After(c.latest) {
		c.latest = epoch
	}
	return now, epoch
}

// Epoch returns the wall time at which store time was zero. It moves only when
// the wall clock is corrected, so a record shows the same times on each read.
func (c *Clock) Epoch() time.Time {
	monotonic, wall := c.source()
	if shown := *c.shown.Load(); (wall.Sub(shown) - time.Duration(c.base) - monotonic).Abs() < step {
		return shown
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, epoch := c.observe(); epoch.Sub(*c.shown.Load()).Abs() >= step {
		c.shown.Store(&epoch)
	}
	return *c.shown.Load()
}

// Read returns the pair to save.
func (c *Clock) Read() Reading {
	c.mu.Lock()
	defer c.mu.Unlock()
	now, _ := c.observe()
	wall := c.latest.Add(time.Duration(now))
	if !wall.After(plausible) || wall.Year() > 2200 || !c.floor.IsZero() && c.floor.Sub(c.latest) >= step {
		return Reading{Store: now}
	}
	return Reading{Store: now, Wall: wall.UnixNano()}
}

// Outdates reports whether r should be saved in place of an earlier reading even
// though there is nothing else to write: the wall clock was corrected, or so
// much store time has passed that a crash should not lose it.
func (r Reading) Outdates(saved Reading) bool {
	passed := r.Store.Sub(saved.Store)
	if r.Wall == 0 {
		return saved.Wall != 0 || passed >= time.Hour
	}
	return (time.Duration(r.Wall-saved.Wall)-passed).Abs() >= step || passed >= time.Hour
}
