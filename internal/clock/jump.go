package clock

import (
	"slices"
	"time"

	"github.com/onceward/onceward/driver"
)

const (
	// trustedDowntime is the longest downtime that counts towards retention at once.
	trustedDowntime = time.Hour
	// confirmAfter is how long the wall clock must run on before a longer one counts.
	confirmAfter = 24 * time.Hour
	// maxJumps bounds the list of jumps. Past it the two oldest become one.
	maxJumps = 32
)

// A Jump is a stretch of store time that passed while the file was closed, and that does
// not count towards retention. Only the wall clock says that it passed, and a start with
// a wrong wall clock would otherwise expire every record. The fields are a stored format.
type Jump struct {
	// End is the store time at which the file was opened again.
	End    driver.Time
	Length time.Duration
	// Disproved is the part of Length by which the wall clock has since stepped back.
	// That part never counts.
	Disproved time.Duration
	// Epoch is the wall time of store time zero, in Unix nanoseconds, as the wall clock had
	// it at End. It is zero once the jump is decided, and Length is then what was disproved.
	Epoch int64
}

func (j Jump) decided() bool { return j.Epoch == 0 }

// Jumps returns the jumps, oldest first. The caller must not change them.
func (c *Clock) Jumps() []Jump { return *c.jumps.Load() }

// Downtime returns what has passed since a store time without counting towards retention.
func (c *Clock) Downtime(since driver.Time) (d driver.Downtime) {
	for _, jump := range c.Jumps() {
		if since < jump.End {
			d.Uncounted += jump.Length
			d.Disproved += jump.Disproved
		}
	}
	return d
}

// withJump returns jumps with one more. Merging two only ever keeps records longer.
func withJump(jumps []Jump, jump Jump) []Jump {
	jumps = append(slices.Clone(jumps), jump)
	if len(jumps) <= maxJumps {
		return jumps
	}
	jumps[1].Length += jumps[0].Length
	jumps[1].Disproved += jumps[0].Disproved
	jumps[1].Epoch = max(jumps[0].Epoch, jumps[1].Epoch)
	return jumps[1:]
}

// reviewJumps holds the undecided jumps against the wall clock, which now implies epoch.
// The caller holds c.mu.
func (c *Clock) reviewJumps(now driver.Time, epoch time.Time) {
	if !slices.ContainsFunc(c.Jumps(), func(j Jump) bool { return !j.decided() }) {
		return
	}
	jumps := slices.Clone(c.Jumps())
	// A step back is put down to the latest jump first.
	var explained time.Duration
	for i := len(jumps) - 1; i >= 0; i-- {
		if !jumps[i].decided() {
			steppedBack := time.Unix(0, jumps[i].Epoch).Sub(epoch) - explained
			c.reviewJump(&jumps[i], steppedBack, now)
		}
		explained += jumps[i].Disproved
	}
	jumps = slices.DeleteFunc(jumps, func(j Jump) bool { return j.Length == 0 })
	c.jumps.Store(&jumps)
}

func (c *Clock) reviewJump(jump *Jump, steppedBack time.Duration, now driver.Time) {
	if more := min(steppedBack, jump.Length) - jump.Disproved; more >= step {
		jump.Disproved += more
		c.latest = c.latest.Add(-more)
		c.logger.Warn("onceward: the wall clock has stepped back, so part of the last downtime never happened and will not count towards retention",
			"part", more.Round(time.Second).String())
	}
	if now < jump.End.Add(confirmAfter) {
		return
	}
	if counted := jump.Length - jump.Disproved; counted >= step {
		c.logger.Info("onceward: the wall clock has run on for a day, so an earlier downtime now counts towards retention",
			"downtime", counted.Round(time.Second).String())
	}
	jump.Length, jump.Epoch = jump.Disproved, 0
}
