package onceward

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
)

// ErrGap means that the store may have forgotten work that ran, so it starts none: see [Gap].
var ErrGap = errors.New("onceward: the store may have forgotten work that ran")

// Gap is work that a store may have forgotten, and whose keys it does not know. A backup
// has one, and [Store.Repair] leaves one if it cannot name all that is lost.
//
// A store with a gap serves replays. It starts no work, asks no reconciler and delivers
// no message, and [Store.Health] fails with [ErrGap], until [Store.AcceptGap] or [Restore].
type Gap struct {
	// Since is when the forgotten period begins. It is zero if the work may be of any age.
	Since time.Time
	// Backup means that the file is a backup, LostJournal that a repair gave up its
	// journal, and LostRecords that a repair lost records without their keys.
	Backup, LostJournal, LostRecords bool
}

// String says what is forgotten, and why.
func (g Gap) String() string {
	what := "it has lost records whose keys are not known"
	switch {
	case g.Backup:
		what = "it is a backup"
	case g.LostJournal:
		what = "it has lost its journal"
	}
	if g.Since.IsZero() {
		return what + ", and may lack work of any age"
	}
	return what + ", and lacks all work since " + g.Since.UTC().Format(time.RFC3339)
}

// gapGuard holds a store's gap, or nil if it has none.
type gapGuard struct{ atomic.Pointer[Gap] }

// err returns why no work may start, or nil.
func (g *gapGuard) err() error {
	gap := g.Load()
	if gap == nil {
		return nil
	}
	return fmt.Errorf("%w: %v; to accept that retries of that work run again, "+
		"stop the service and run 'onceward restore FILE --db FILE --yes', or call Store.AcceptGap", ErrGap, gap)
}
