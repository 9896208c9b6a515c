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
// its owner has gone. It reads no other record.
//
// Nothing else has been written since lastRevision, and the order is fixed, so a
// read-only store can tell which revision each record will get.
func (s *Store) recover(lastRevision uint64) error {
	ctx := context.Background()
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
	if len(orphans) == 0 {
		return nil
	}

	if s.opts.ReadOnly {
		s.rehearsed = make(map[storage.ID]record, len(orphans))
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
