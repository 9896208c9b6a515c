package clock

import (
	"slices"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

const (
	// trustedDowntime is the longest downtime that counts towards retention at once.
	trustedDowntime = time.Hour
	// confirmAfter is how long the wall clock must run on before a longer one counts.
	confirmAfter = 24 * time.Hour
	// maxGaps bounds the list of gaps. Past it the two oldest become one.
	maxGaps = 32
)

// A Gap is a stretch of store time that passed while the file was closed, and that does
// not count towards retention. Only the wall clock says that it passed, and a start with
// a wrong wall clock would otherwise expire every record. The fields are a stored format.
type Gap struct {
	// End is the store time at which the file was opened again.
	End    storage.Time
	Length time.Duration
	// Disproved is the part of Length by which the wall clock has since stepped back.
	// That part never counts.
	Disproved time.Duration
	// Epoch is the wall time of store time zero, in Unix nanoseconds, as the wall clock had
	// it at End. It is zero once the gap is decided, and Length is then what was disproved.
	Epoch int64
}

func (g Gap) decided() bool { return g.Epoch == 0 }

// Gaps returns the gaps, oldest first. The caller must not change them.
func (c *Clock) Gaps() []Gap { return *c.gaps.Load() }

// Downtime returns what has passed since a store time without counting towards retention.
func (c *Clock) Downtime(since storage.Time) (d storage.Downtime) {
	for _, gap := range c.Gaps() {
		if since < gap.End {
			d.Uncounted += gap.Length
			d.Disproved += gap.Disproved
		}
	}
	return d
}

// withGap returns gaps with one more. Merging two only ever keeps records longer.
func withGap(gaps []Gap, gap Gap) []Gap {
	gaps = append(slices.Clone(gaps), gap)
	if len(gaps) <= maxGaps {
		return gaps
	}
	gaps[1].Length += gaps[0].Length
	gaps[1].Disproved += gaps[0].Disproved
	gaps[1].Epoch = max(gaps[0].Epoch, gaps[1].Epoch)
	return gaps[1:]
}

// reviewGaps holds the undecided gaps against the wall clock, which now implies epoch.
// The caller holds c.mu.
func (c *Clock) reviewGaps(now storage.Time, epoch time.Time) {
	if !slices.ContainsFunc(c.Gaps(), func(g Gap) bool { return !g.decided() }) {
		return
	}
	gaps := slices.Clone(c.Gaps())
	// A step back is put down to the latest gap first.
	var explained time.Duration
	for i := len(gaps) - 1; i >= 0; i-- {
		if !gaps[i].decided() {
			steppedBack := time.Unix(0, gaps[i].Epoch).Sub(epoch) - explained
			c.reviewGap(&gaps[i], steppedBack, now)
		}
		explained += gaps[i].Disproved
	}
	gaps = slices.DeleteFunc(gaps, func(g Gap) bool { return g.Length == 0 })
	c.gaps.Store(&gaps)
}

func (c *Clock) reviewGap(gap *Gap, steppedBack time.Duration, now storage.Time) {
	if more := min(steppedBack, gap.Length) - gap.Disproved; more >= step {
		gap.Disproved += more
		c.latest = c.latest.Add(-more)
		c.logger.Warn("onceward: the wall clock has stepped back, so part of the last downtime never happened and will not count towards retention",
			"part", more.Round(time.Second).String())
	}
	if now < gap.End.Add(confirmAfter) {
		return
	}
	if counted := gap.Length - gap.Disproved; counted >= step {
		c.logger.Info("onceward: the wall clock has run on for a day, so an earlier downtime now counts towards retention",
			"downtime", counted.Round(time.Second).String())
	}
	gap.Length, gap.Epoch = gap.Disproved, 0
}
