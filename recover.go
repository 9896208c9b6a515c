package onceward

import (
	"context"
	"errors"
	"slices"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/storage"
)

// pageRows is how many rows a scan holds at a time.
const pageRows = 512

// recover ends every attempt that the file holds as running: the lock proves that
// its owner has gone. It reads no other record, unless it finds damage.
//
// Nothing else has been written since lastRevision, and the order is fixed, so a
// read-only store can tell which revision each record will get.
func (s *Store) recover(lastRevision uint64) error {
	ctx := context.Background()
	if err := s.loadGap(ctx); err != nil {
		return err
	}
	s.rehearsed = map[storage.ID]record{}
	var orphans []*record
	for row, err := range storage.Rows(ctx, s.backend, storage.Query{Set: storage.AllRunning, Limit: pageRows}) {
		if err != nil {
			return err
		}
		// A damaged record is reported, and its key is refused from then on.
		if rec, err := s.decode(row); err == nil {
			orphans = append(orphans, new(rec.recover(s.backend.Now())))
		}
	}
	orphans, err := s.dropEnded(ctx, orphans)
	if err != nil || len(orphans) == 0 {
		return err
	}

	if s.opts.ReadOnly {
		for _, rec := range orphans {
			lastRevision++
			rec.revision = lastRevision
			s.rehearsed[rec.id] = *rec
		}
		return nil
	}

	unknown := 0
	for batch := range slices.Chunk(orphans, 8*pageRows) {
		for i, swap := range s.writeAll(ctx, batch...) {
			rec := batch[i]
			if rec.state == StateUnknown {
				unknown++
			}
			// Nobody else writes yet, so a conflict is damage too.
			if errors.Is(swap.Err, boltfile.ErrFull) || errors.Is(swap.Err, ErrDamaged) || errors.Is(swap.Err, storage.ErrConflict) {
				s.owners.lose(rec.id, loss{rec.fence, causeRestart})
			} else if swap.Err != nil {
				return swap.Err
			}
		}
	}
	message := "onceward: work was running when the store last stopped"
	if unknown > 0 {
		message += "; 'onceward list --state unknown' shows what awaits a verdict"
	}
	s.opts.Logger.Warn(message, "unknown", unknown, "retryable", len(orphans)-unknown)
	return nil
}

// dropEnded returns the orphans whose keys have no later record. A disk that dropped a write
// can show an attempt as running after it has ended. Recovering it would hide its outcome,
// and could let the work run again.
func (s *Store) dropEnded(ctx context.Context, orphans []*record) ([]*record, error) {
	if len(orphans) == 0 {
		return nil, nil
	}
	running := make(map[storage.ID]uint64, len(orphans))
	for _, rec := range orphans {
		running[rec.id] = rec.revision
	}
	later, err := s.laterRows(ctx, running)
	if err != nil || len(later) == 0 {
		return orphans, err
	}
	for id, row := range later {
		s.reportDamage(storage.Damaged(id, "an attempt that had ended was shown as running, so the disk has dropped a write; run check"))
		if s.opts.ReadOnly {
			if rec, err := s.decode(row); err == nil {
				s.rehearsed[id] = rec
			}
		}
	}
	if !s.opts.ReadOnly {
		// A store that is opened for a repair can leave them to it.
		if err := s.removeRunningCopies(ctx, later); err != nil && !s.opts.Salvage {
			return nil, err
		}
	}
	return slices.DeleteFunc(orphans, func(rec *record) bool {
		_, ended := later[rec.id]
		return ended
	}), nil
}
