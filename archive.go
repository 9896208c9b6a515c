package onceward

// Each step rewrites its record, so a record that held all its steps would cost their square.
// Finished steps and the input stay the same, and once they are large they move to an archive:
// a list of rows in a scope of the store's own, of which the record names the newest.
//
// A row is durable before a record names it, and has a random key, so no writer can replace
// another's. It is deleted once its operation is final or gone. If one is missing before
// that, the operation is damaged and does not resume.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

const (
	archiveScope = "\x00onceward/archive"
	// archiveBytes is how much that could be archived a record may hold.
	archiveBytes = 8 << 10
	// stepBytes is roughly what a step takes, apart from its name, value and error.
	stepBytes = 32
	// archiveSweepEvery is how often the sweep looks for rows that a crash has left.
	archiveSweepEvery = time.Hour
)

// archives says when the sweep next looks at the archives.
type archives struct {
	// stale is set when an operation that has an archive ends.
	stale atomic.Bool
	// These belong to the holder of Store.sweeping.
	next    driver.Time
	restsTo time.Time
}

// archiveIfLarge moves what it can out of a large record. If that fails, the record stays as it
// is and its writes cost more. The caller has locked the claim.
func (c *Claim) archiveIfLarge(ctx context.Context) {
	size := len(c.rec.input)
	for _, s := range c.rec.steps {
		if s.finished() {
			size += stepBytes + len(s.name) + len(s.value) + len(s.failure)
		}
	}
	if size <= archiveBytes {
		return
	}
	row := c.rec.archiving(uuid.New().String(), c.store.driver.Now())
	if c.store.write(ctx, &row) != nil {
		return
	}
	// The record may come to name the row even if this write reports an error.
	for _, s := range row.steps {
		if !slices.ContainsFunc(c.archived, func(other step) bool { return other.name == s.name }) {
			c.archived = append(c.archived, s)
		}
	}
	_ = c.update(ctx, func(rec record, _ driver.Time) (record, error) { return rec.archivedTo(c.fence, &row) })
}

// loadWhole is load with the record's archive read.
func (s *Store) loadWhole(ctx context.Context, id driver.ID) (record, error) {
	rec, err := s.load(ctx, id)
	if err != nil {
		return rec, err
	}
	return s.readArchive(ctx, rec)
}

// readArchive returns the record with its archive read. If the operation has ended meanwhile, and
// taken its archive with it, that is the record as it is now.
func (s *Store) readArchive(ctx context.Context, rec record) (record, error) {
	for range maxConflicts {
		var err error
		if rec.archived, rec.archivedInput, err = s.readArchiveRows(ctx, &rec); !errors.Is(err, driver.ErrConflict) {
			return rec, err
		}
		if rec, err = s.load(ctx, rec.id); err != nil {
			return rec, err
		}
	}
	return rec, errContended
}

// readArchiveRows returns what a record's archive holds. If a row is gone because the record
// has changed, the error is driver.ErrConflict.
func (s *Store) readArchiveRows(ctx context.Context, rec *record) (steps []step, input []byte, err error) {
	key := rec.archive.last
	for range rec.archive.rows {
		row, err := s.read(ctx, driver.ID{Scope: archiveScope, Key: key})
		if err != nil {
			return nil, nil, err
		}
		if row.absent() {
			return nil, nil, s.explainMissingArchive(ctx, rec)
		}
		if len(input) == 0 { // the newest counts
			input = row.input
		}
		slices.Reverse(row.steps)
		steps, key = append(steps, row.steps...), row.archive.last
	}
	slices.Reverse(steps)
	return steps, input, nil
}

func (s *Store) explainMissingArchive(ctx context.Context, rec *record) error {
	stored, err := s.read(ctx, rec.id)
	if err != nil {
		return err
	}
	if stored.revision != rec.revision {
		return driver.ErrConflict
	}
	err = driver.Damaged(rec.id, "some of its steps are lost, so it cannot resume; finish it by hand, and resolve it as completed or failed")
	s.reportDamage(err)
	return err
}

// sweepArchives is dropStaleArchives when there is reason to. It takes a twentieth of the time at most.
func (s *Store) sweepArchives(ctx context.Context) error {
	a, start := &s.archives, time.Now()
	if s.opts.ReadOnly || start.Before(a.restsTo) || !a.stale.Swap(false) && s.driver.Now() < a.next {
		return nil
	}
	if err := s.dropStaleArchives(ctx); err != nil {
		a.stale.Store(true)
		return err
	}
	a.next = s.driver.Now().Add(archiveSweepEvery)
	if took := time.Since(start); took > time.Second {
		a.restsTo = start.Add(20 * took)
	}
	return nil
}

// dropStaleArchives deletes the rows whose operation is final or gone.
func (s *Store) dropStaleArchives(ctx context.Context) error {
	var stale []*record
	drop := func() error {
		err := s.rewrite(ctx, nil, stale, stale, func(*record) {})
		stale = stale[:0]
		return err
	}
	for stored, err := range driver.Rows(ctx, s.driver, driver.Query{Set: driver.RestByKey, Scope: archiveScope, Limit: driver.PageRows}) {
		if err != nil {
			return err
		}
		var row record
		if row.decode(&stored) != nil {
			continue // for Check to report
		}
		owner, err := s.read(ctx, driver.ID{Scope: row.notes["scope"], Key: row.notes["key"]})
		if err != nil && !unreadable(err) {
			return err
		}
		if err == nil && (owner.absent() || owner.final() || owner.operationID != row.operationID) {
			stale = append(stale, new(row.removed()))
		}
		if len(stale) == driver.PageRows {
			if err := drop(); err != nil {
				return err
			}
		}
	}
	return drop()
}
