package onceward

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

// ErrGap means that the store may have forgotten work that ran, so it starts none: see [Gap].
var ErrGap = errors.New("onceward: the store may have forgotten work that ran")

// Gap is work that a store may have forgotten, and whose keys it does not know. A backup
// has one, and [Store.Repair] leaves one if it cannot name all that is lost.
//
// A store with a gap serves replays. It starts no work, asks no reconciler and delivers
// no message, and [Store.Health] fails with [ErrGap], until [Store.AcceptGap] or [Restore].
type Gap struct {
	// Since is when the forgotten period begins. It is zero if that is not known.
	Since time.Time
	// Backup means that the file is a backup, LostJournal that a repair gave up its
	// journal, and LostRecords that a repair lost records without their keys.
	Backup, LostJournal, LostRecords bool
}

// String says what is forgotten, and why.
func (g Gap) String() string {
	switch {
	case g.Backup && !g.Since.IsZero():
		return "it is a backup, and lacks all work since " + g.Since.UTC().Format(time.RFC3339)
	case g.LostRecords:
		return "it has lost records whose keys are not known, and which may be of any age"
	case g.LostJournal:
		return "it has lost its journal, and with it the latest work"
	}
	return "it is a backup, and lacks all work since it was taken"
}

// with returns the gap that covers both. Either may be the zero Gap, which is none.
func (g Gap) with(other Gap) Gap {
	if g == (Gap{}) || other != (Gap{}) && other.Since.Before(g.Since) {
		g.Since = other.Since
	}
	g.Backup = g.Backup || other.Backup
	g.LostJournal = g.LostJournal || other.LostJournal
	g.LostRecords = g.LostRecords || other.LostRecords
	return g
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
		"run 'onceward restore FILE --db FILE --yes', or call Store.AcceptGap", ErrGap, gap)
}

// set takes the zero Gap for none.
func (g *gapGuard) set(gap Gap) {
	if gap == (Gap{}) {
		g.Store(nil)
	} else {
		g.Store(&gap)
	}
}

// Gap returns the store's gap, if it has one.
func (s *Store) Gap() (Gap, bool) {
	if gap := s.gap.Load(); gap != nil {
		return *gap, true
	}
	return Gap{}, false
}

func (s *Store) logGap() {
	if err := s.gap.err(); err != nil {
		s.opts.Logger.Error("onceward: the store serves replays, and starts no work", "error", err.Error())
	}
}

// AcceptGap lets a store that has a [Gap] start work again. The caller accepts that a
// retry of forgotten work runs again, so a program must not call it at every start.
//
// What the store does know stays protected. In a backup, or after a lost journal, a retryable
// record may have run since, so it becomes unknown; AcceptGap returns how many did. The quiet
// period of each unknown record starts anew. After an error the gap remains.
func (s *Store) AcceptGap(ctx context.Context) (unknown int, err error) {
	if s.gap.Load() == nil {
		return 0, nil
	}
	err = s.upkeep(ctx, nil, func(u *upkeep) (err error) {
		gap, found := s.Gap()
		if !found {
			return nil
		}
		if gap.Backup || gap.LostJournal {
			if unknown, err = s.doubtUnfinished(u.ctx); err != nil {
				return err
			}
		}
		if err := s.saveGap(u.ctx, Gap{}); err != nil {
			return err
		}
		s.opts.Logger.Info("onceward: a gap was accepted, and the store starts work again", "gap", gap.String(), "unknown", unknown)
		return nil
	})
	if err != nil {
		return unknown, fmt.Errorf("accepting the gap: %w", err)
	}
	s.lookups.fresh.Store(true)
	s.txs.wakeRelay()
	return unknown, nil
}

// doubtUnfinished makes every record that is not final unknown as of now, and returns how
// many were not unknown before. No work may be running.
func (s *Store) doubtUnfinished(ctx context.Context) (unknown int, err error) {
	last := s.file.revision()
	for _, set := range []storage.Set{storage.AllRunning, storage.UnknownByDue, storage.SettledByDue} {
		for q := (storage.Query{Set: set, Limit: pageRows}); ; {
			page, err := s.backend.Scan(ctx, q)
			if err != nil {
				return unknown, err
			}
			n, err := s.doubtRows(ctx, page.Rows, last)
			unknown += n
			if err != nil {
				return unknown, err
			}
			if q.After = page.Next; q.After == nil {
				break
			}
		}
	}
	return unknown, nil
}

// doubtRows passes over rows that were written after the revision last.
func (s *Store) doubtRows(ctx context.Context, rows []storage.Row, last uint64) (unknown int, err error) {
	var doubted []*record
	for _, row := range rows {
		rec, err := s.decode(row)
		if err != nil {
			return 0, fmt.Errorf("%w; repair the store first", err)
		}
		if rec.final() || rec.revision > last {
			continue
		}
		if rec.state != StateUnknown {
			unknown++
		}
		doubted = append(doubted, new(rec.outdated(s.backend.Now())))
	}
	if len(doubted) == 0 {
		return 0, nil
	}
	for _, swap := range s.writeAll(ctx, doubted...) {
		// A conflict means that the record has just been resolved, purged or swept.
		if swap.Err != nil && !errors.Is(swap.Err, storage.ErrConflict) {
			return 0, swap.Err
		}
	}
	return unknown, nil
}

// outdated returns what is known of a record that is not final, if its later versions are
// lost: the work may have run, under the same operation ID, at any time until now.
func (r record) outdated(now storage.Time) record {
	cause := "the store lost the record's later history, in which the work may have run"
	if r.state == StateUnknown {
		cause = r.failure
	}
	r.fence = 0
	return r.marked().interrupt(r.response, r.gone, cause, now)
}
