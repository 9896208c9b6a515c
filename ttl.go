package onceward

import (
	"context"
	"errors"

	"github.com/onceward/onceward/internal/storage"
)

// A batch of the sweep shares a commit with callers' writes, so it is kept small.
// It grows with the records made since the last one, and so keeps up with any traffic.
const (
	minSweepBatch = 256
	maxSweepBatch = 16384
)

// Sweep removes the records that have expired, and the responses of those that
// only keep a reference, and returns how many it changed. The store does this by
// itself every second, and an expired record is absent whether or not it has been
// swept. The cost follows what has expired, and not what is stored.
//
// A damaged record is logged, counted and passed over.
func (s *Store) Sweep(ctx context.Context) (int, error) {
	if err := s.file.outsideTx(ctx); err != nil {
		return 0, err
	}
	select {
	case s.sweeping <- struct{}{}:
		defer func() { <-s.sweeping }()
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	total := 0
	for _, set := range []storage.Set{storage.UnknownByDue, storage.SettledByDue} {
		q := storage.Query{Set: set, DueBy: s.backend.Now(), Limit: minSweepBatch}
		for {
			made := s.meter.firstRuns.Load()
			page, err := s.backend.Scan(ctx, q)
			if err != nil {
				return total, err
			}
			n, err := s.sweepBatch(ctx, page.Rows)
			if total += n; err != nil {
				return total, err
			}
			storage.Meter(ctx)(len(page.Rows))
			if q.After = page.Next; q.After == nil {
				break
			}
			q.Limit = int(min(max(2*(s.meter.firstRuns.Load()-made), minSweepBatch), maxSweepBatch))
		}
	}
	return total, nil
}

// sweepBatch writes each row as retention leaves it. The write is on the revision
// that was judged, so a key that has been reserved again meanwhile is not touched.
//
// A row can be due before its record: after downtime that does not count yet, or if an
// earlier release gave it a shorter retention. Writing it gives it the later time.
func (s *Store) sweepBatch(ctx context.Context, rows []storage.Row) (swept int, err error) {
	now := s.backend.Now()
	var before, after []*record
	for _, row := range rows {
		if rec, err := s.decode(row); err == nil && rec.state != StateRunning && row.Due <= now {
			before, after = append(before, &rec), append(after, new(rec.at(now)))
		}
	}
	err = s.rewrite(ctx, before, after, func(was *record) {
		if was.due() <= now {
			swept++
		}
	})
	s.meter.swept.Add(uint64(swept))
	return swept, err
}

// rewrite writes records in one commit, and calls wrote with what each was before. Those
// that have changed or are damaged are passed over.
func (s *Store) rewrite(ctx context.Context, before, after []*record, wrote func(was *record)) (err error) {
	if len(after) == 0 {
		return nil
	}
	for i, swap := range s.writeAll(ctx, after...) {
		switch {
		case swap.Err == nil:
			wrote(before[i])
			if after[i].absent() {
				s.dropped(before[i])
			}
		case errors.Is(swap.Err, ErrDamaged):
			s.reportDamage(swap.Err)
		case !errors.Is(swap.Err, storage.ErrConflict):
			err = swap.Err
		}
	}
	return err
}

// dropped follows the removal of a record. For an unknown one, that is the last
// chance to say that its effect was never accounted for.
func (s *Store) dropped(rec *record) {
	if rec.state == StateUnknown {
		s.meter.unknownDropped.Add(1)
		s.opts.Logger.Warn("onceward: an unknown record was dropped without a verdict", rec.attrs("cause", rec.failure)...)
	}
}

func (s *Store) sweepInBackground(ctx context.Context) {
	var swept error
	_, err := s.inTurn(ctx, sweepTurn, storage.Never, func(ctx context.Context) { _, swept = s.Sweep(ctx) })
	if err = errors.Join(err, swept); err != nil {
		s.choreFailed(ctx, "sweeping", err)
	}
}
