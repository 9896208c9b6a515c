package onceward

import (
	"cmp"
	"context"
	"errors"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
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
// swept. The cost follows what has expired, and not what is stored. It also drops
// the audit entries that have expired, and does not count those.
//
// A damaged record is logged, counted and passed over.
func (s *Store) Sweep(ctx context.Context) (int, error) {
	if err := s.outsideTx(ctx); err != nil {
		return 0, err
	}
	if err := s.sweeping.Lock(ctx); err != nil {
		return 0, err
	}
	defer s.sweeping.Unlock()
	// Rows that fall due meanwhile are left for the next sweep, which removes them in bulk.
	now, total := s.driver.Now(), 0
	var bulkErr error
	if expirer, ok := s.driver.(driver.Expirer); ok && !s.opts.ReadOnly {
		total, bulkErr = expirer.Expire(ctx, now)
		s.noteExpired(ctx, total)
	}
	for _, set := range []driver.Set{driver.UnknownByDue, driver.SettledByDue} {
		q := driver.Query{Set: set, DueBy: now, Limit: minSweepBatch}
		for {
			made := s.count(EventStarted)
			page, err := s.driver.Scan(ctx, q)
			if err != nil {
				return total, err
			}
			n, err := s.sweepBatch(ctx, page.Rows)
			total += n
			if err != nil {
				return total, err
			}
			driver.Meter(ctx)(len(page.Rows))
			if page.Next == nil {
				break
			}
			q.After = page.Next
			q.Limit = int(min(max(2*(s.count(EventStarted)-made), minSweepBatch), maxSweepBatch))
		}
	}
	return total, errors.Join(bulkErr, s.sweepArchives(ctx), s.sweepAudit(ctx, now))
}

// sweepBatch writes each row as retention leaves it. The write is on the revision
// that was judged, so a key that has been reserved again meanwhile is not touched.
//
// A row can be due before its record: after downtime that does not count yet, or if an
// earlier release gave it a shorter retention. Writing it gives it the later time.
func (s *Store) sweepBatch(ctx context.Context, rows []driver.Row) (swept int, err error) {
	now := s.driver.Now()
	var before, after []*record
	for _, row := range rows {
		if rec, err := s.decode(&row); err == nil && rec.state != StateRunning && row.Due <= now {
			before, after = append(before, &rec), append(after, new(rec.at(now)))
		}
	}
	err = s.rewrite(ctx, nil, before, after, func(was *record) {
		if was.due() <= now {
			swept++
			s.notify(ctx, EventExpired, was, nil)
		}
	})
	return swept, err
}

// rewrite writes records in one commit, and calls wrote with what each was before. Those
// that have changed or are damaged are passed over. entry may be nil.
func (s *Store) rewrite(ctx context.Context, entry *driver.AuditEntry, before, after []*record, wrote func(was *record)) (err error) {
	for i, swap := range s.writeAudited(ctx, entry, after...) {
		switch {
		case swap.Err == nil:
			wrote(before[i])
			if after[i].absent() && before[i].state == StateUnknown {
				s.noteDropped(ctx, before[i])
			}
		case errors.Is(swap.Err, ErrDamaged):
			s.reportDamage(swap.Err)
		case !errors.Is(swap.Err, driver.ErrConflict):
			err = swap.Err
		}
	}
	return err
}

// sweepTask has no scope, so it is no record's.
var sweepTask = driver.ID{Key: "sweep"}

func (s *Store) sweepInBackground(ctx context.Context) {
	var sweepErr error
	_, lockErr := s.withLock(ctx, sweepTask, driver.Never, func(ctx context.Context) { _, sweepErr = s.Sweep(ctx) })
	if err := errors.Join(lockErr, sweepErr); err != nil {
		s.taskFailed(ctx, "sweeping", err)
	}
}

// Purged counts the records that matched a purge.
type Purged struct {
	Deleted int
	// Kept were running, or changed while the purge went on.
	Kept int
}

// Purge deletes the records that match, including any that have expired and are not
// yet swept. A retry of a purged key runs again. Running records are never deleted.
//
// The zero Filter gets [ErrInvalid], because it is what a scope that was left empty by
// mistake would give. To delete every record, set Until.
//
// It works in batches, so an error leaves some deleted. Each has an entry in [Store.Audit], with
// the filter and a count. Damaged records are passed over, and reported as an [ErrDamaged] at the end.
func (s *Store) Purge(ctx context.Context, f Filter) (Purged, error) {
	if f == (Filter{}) {
		return Purged{}, invalid("the filter is empty, and would purge every record; if that is meant, set Until")
	}
	var (
		result        Purged
		before, after []*record
		damage        error
	)
	flush := func() error {
		n := 0
		entry := s.newAuditEntry(ctx, AuditPurge)
		entry.Scope, entry.Key, entry.Kind, entry.Detail = f.Scope, f.Key, redact.Clip(f.Kind), f.describe()
		err := s.rewrite(ctx, entry, before, after, func(*record) { n++ })
		result.Deleted += n
		if err == nil {
			result.Kept += len(after) - n
		}
		before, after = before[:0], after[:0]
		return err
	}
	for rec, err := range s.candidates(ctx, &f) {
		switch {
		case unreadable(err):
			damage = cmp.Or(damage, err)
		case err != nil:
			return result, err
		case !f.matches(s.export(&rec)):
		default:
			rec.response = Response{}
			if purged, err := rec.purge(); err != nil {
				result.Kept++
			} else {
				before, after = append(before, &rec), append(after, &purged)
			}
		}
		if len(after) == driver.PageRows {
			if err := flush(); err != nil {
				return result, err
			}
		}
	}
	if err := flush(); err != nil {
		return result, err
	}
	if err := s.dropStaleArchives(ctx); err != nil {
		return result, err
	}
	return result, damage
}
