package onceward

// This file is the part of a repair that knows what records mean. repair.go moves the rows.

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/storage"
)

// Repair makes the file anew from all that is sound in it, and returns what it had to
// leave out. That is what [Store.Check] reports as lost, less what a journal brings back,
// and with the records counted anew. A sound file is left alone.
//
// A lost record becomes unknown, so that its retry waits for a verdict. If the key of any
// lost record is not known for sure, or the journal is lost, the store is left with a [Gap],
// and starts no work until that is accepted. A lost constraint is free.
//
// It replaces the file as [Store.Compact] does. It changes nothing if work that is still
// running would lose its record ([ErrInProgress]), or if the damage is in the application's
// data ([ErrDamaged]), of which it cannot tell what is missing.
//
// If only Options.Salvage let the file be opened, Repair shuts the store down. Close it,
// and open the file again.
func (s *Store) Repair(ctx context.Context, progress func(done, total int64)) (removed []Damage, err error) {
	err = s.upkeep(ctx, progress, func(u *upkeep) (err error) {
		if s.opts.ReadOnly {
			return ErrReadOnly
		}
		removed, err = u.repair()
		return err
	})
	for _, d := range removed {
		s.opts.Logger.Info("onceward: damaged data was removed", "scope", d.Scope, "key", d.Key, "what", d.What)
		s.watchers.wake(d.id())
	}
	if len(removed) > 0 {
		s.logGap()
	}
	s.lookups.fresh.Store(true) // damage may have hidden an unknown record
	s.txs.wakeRelay()           // or held up a key
	if err != nil {
		return removed, fmt.Errorf("repairing: %w", err)
	}
	return removed, nil
}

func (u *upkeep) repair() (removed []Damage, err error) {
	sv, err := u.rebuild()
	if sv == nil {
		return nil, err
	}
	if u.store.file.wrecked() {
		u.store.life.stop()
	}
	if u.replayFollows(sv) {
		return u.replayAfter(sv)
	}
	return sv.lost(), nil
}

// standInFunc takes what a repair has kept under the key of a lost record: nothing, or an
// old copy. It returns the row that keeps the work from running again, if one is needed.
type standInFunc func(kept storage.Row) (row storage.Row, needed bool)

func (s *Store) standIn(sv *survey, now storage.Time) standInFunc {
	// A command that repairs a closed file does not know the service's retention.
	ttl := max(s.opts.TTL, sv.longestKept)
	return func(kept storage.Row) (storage.Row, bool) {
		var rec record
		_ = rec.decode(&kept) // a repair keeps only rows that can be decoded
		switch {
		case rec.absent():
			rec = lostRecord(kept.ID, ttl, now)
		case rec.final() || sv.doubtful[kept.ID]:
			return storage.Row{}, false
		case rec.state == StateRunning:
			rec = rec.marked() // it may still have an owner, and becomes unknown if not
		default:
			rec = rec.outdated(now)
		}
		return rec.row(), true
	}
}

// outranks chooses between two sound rows of one key. The later one wins, unless it is what
// Open made of an attempt that had already ended, and that an old page showed as running.
func outranks(row, other *storage.Row) bool {
	switch {
	case other.State == storage.Absent:
		return true
	case row.Revision == other.Revision:
		return false
	case row.Revision < other.Revision:
		return !outranks(other, row)
	}
	var later, earlier record
	_, _ = later.decode(row), earlier.decode(other)
	ended := earlier.state != StateRunning && earlier.created == later.created && earlier.attempt >= later.attempt
	return !later.recovered || !ended
}

// replayAfter brings in the journal of a file that was too broken to take it, and then
// writes the stand-ins and the gap for what is still lost.
func (u *upkeep) replayAfter(first *survey) (removed []Damage, err error) {
	removed = first.lost()
	if err := u.store.file.db.Close(); err != nil {
		return removed, err
	}
	var logged map[storage.ID]bool
	err = u.reopened(true, func(s *Store) error {
		return s.viewAll(u.ctx, func(_ *bbolt.Tx, left []*journal.Step) error {
			logged = changedBy(left)
			return nil
		})
	})
	if err != nil {
		return removed, err
	}
	err = u.reopened(false, func(s *Store) error {
		second, err := (&upkeep{ctx: u.ctx, store: s}).rebuild()
		if err != nil {
			return err
		}
		if len(logged) > 0 {
			removed = first.lostAfterReplay(logged, second)
		}
		if err := s.writeStandIns(u.ctx, lostKeys(removed), s.standIn(first, s.backend.Now())); err != nil {
			return err
		}
		gap, _ := first.gap()
		gap = gap.with(first.gapOf(removed))
		if err := s.saveGap(u.ctx, gap); err != nil {
			return err
		}
		u.store.gap.set(gap)
		return nil
	})
	return removed, err
}

// lostAfterReplay counts the losses again, given the survey after the replay, which is nil
// if the file was sound. A record that the journal writes or deletes is no loss. The
// journal's count is right even where the file's, caught in a checkpoint, was not.
func (sv *survey) lostAfterReplay(logged map[storage.ID]bool, second *survey) (removed []Damage) {
	nameless := -sv.named
	if second != nil {
		nameless += second.named + second.nameless
	}
	for _, d := range sv.lost() {
		if logged[d.id()] {
			nameless++
		} else if d != namelessRecords(sv.nameless) {
			removed = append(removed, d)
		}
	}
	if sv.nameless = max(nameless, 0); sv.nameless > 0 {
		removed = append(removed, namelessRecords(sv.nameless))
	}
	return removed
}

// writeStandIns needs a store that nobody else writes to.
func (s *Store) writeStandIns(ctx context.Context, ids []storage.ID, standIn standInFunc) error {
	var swaps []*storage.Swap
	seen := map[storage.ID]bool{}
	for _, id := range ids {
		kept, err := s.backend.Get(ctx, id)
		if err != nil {
			return err
		}
		if row, needed := standIn(kept); needed && !seen[id] {
			swaps = append(swaps, &storage.Swap{Row: row, From: kept.Revision})
		}
		seen[id] = true
	}
	if len(swaps) > 0 {
		s.backend.Swap(ctx, swaps...)
	}
	for _, swap := range swaps {
		if swap.Err != nil {
			return swap.Err
		}
	}
	return nil
}

// reopened runs fn on another store, of the file that a repair has put in place.
func (u *upkeep) reopened(readOnly bool, fn func(*Store) error) error {
	opts := u.store.opts
	opts.ReadOnly, opts.Salvage, opts.MustExist, opts.Reconcilers = readOnly, false, true, nil
	s, err := Open(u.store.file.db.Path(), opts)
	if err != nil {
		return err
	}
	return errors.Join(fn(s), s.Close())
}
