package operator

import (
	"context"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
)

// countAfter is how long a scan runs before it is worth finding its total.
const countAfter = 250 * time.Millisecond

// metered returns a context under which one goroutine's scans report their progress.
// countRows tells how many rows they will come to, or zero if that is not known.
func metered(ctx context.Context, s *onceward.Store, progress func(done, total int64), countRows func(*onceward.Stats) int64) context.Context {
	var done, total int64
	start, counted := time.Now(), false
	return driver.WithMeter(ctx, func(rows int) {
		if !counted && time.Since(start) >= countAfter {
			st, _ := s.Stats(ctx) // the scan meets the same failures
			total, counted = countRows(&st), true
		}
		done += int64(rows)
		progress(done, total)
	})
}

// rowsToScan follows the choice of index in [onceward.Store.List]. No count is kept by scope.
func rowsToScan(f onceward.Filter) func(*onceward.Stats) int64 {
	return func(st *onceward.Stats) int64 {
		switch {
		case f.State == onceward.StateRunning || f.Overdue:
			return st.Running
		case f.State == onceward.StateUnknown:
			return st.Running + st.Unknown
		case f.Unfinished:
			return st.Running + st.Unfinished
		case f.Scope != "":
			return 0
		}
		return st.Running + st.Completed + st.Failed + st.Retryable + st.Unknown
	}
}
