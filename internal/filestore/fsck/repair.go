package fsck

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// Repaired is what a repair found and left out.
type Repaired struct {
	c *checker
	// NeedsReplay means that the new file has a journal which the old one was too broken to
	// take. The file then has a gap until the caller has replayed it and written the stand-ins.
	NeedsReplay bool
}

// Repair fills a draft with all that is sound in a snapshot. wrecked means that the file is
// open for salvage alone, and now is its store time.
func (j *Job) Repair(from pages.Snapshot, to *boltfile.Draft, wrecked bool, now driver.Time) (*Repaired, error) {
	c, err := j.check(from, nil, nil)
	if err != nil {
		return nil, err
	}
	if c.fatal != nil {
		return nil, fmt.Errorf("%w: %s; restore a backup", driver.ErrDamaged, c.fatal.What)
	}
	r := &repair{checker: c, to: to, tried: map[string]layout.DeliveryState{}}
	if err := r.run(j, from); err != nil {
		return nil, err
	}
	if err := r.countLosses(); err != nil {
		return nil, err
	}
	if err := r.saveExpiry(); err != nil {
		return nil, err
	}
	if err := r.checkLive(); err != nil {
		return nil, err
	}
	result := &Repaired{c: c, NeedsReplay: wrecked && c.has(layout.FeatureJournal) && !c.logLost}
	gap := result.Gap()
	if result.NeedsReplay {
		// The journal's revisions must follow from the file's, so stand-ins have to wait.
		gap = gap.With(driver.Gap{LostRecords: len(result.Lost()) > 0})
	} else {
		// The clock of a file that is open for salvage alone starts from zero.
		err = result.StandIns(max(now, r.head.Clock.Store), r.get, r.put)
	}
	return result, errors.Join(err, layout.PutHeader(to.Tx(), layout.HeadKey, &r.head), layout.WriteGap(to.Tx(), gap))
}

// Lost returns what the new file lacks.
func (r *Repaired) Lost() []driver.Damage {
	return slices.DeleteFunc(slices.Clone(r.c.found), func(d driver.Damage) bool { return !d.Lost })
}

// Gap returns the old file's gap together with the one that the losses leave, which is none
// if each lost record is named for sure.
func (r *Repaired) Gap() driver.Gap {
	doubtful := slices.ContainsFunc(r.Lost(), func(d driver.Damage) bool { return r.c.doubtful[d.ID()] })
	old, _ := r.c.gap()
	return old.With(driver.Gap{LostJournal: r.c.logLost, LostRecords: doubtful || r.c.nameless > 0 || r.c.countInDoubt()})
}

// StandIns calls put with a row for each lost record whose work could otherwise run again.
func (r *Repaired) StandIns(now driver.Time, get func(driver.ID) (driver.Row, error), put func(kept, standIn driver.Row) error) error {
	seen := map[driver.ID]bool{}
	for _, id := range lostKeys(r.c.found) {
		kept, err := get(id)
		if err != nil {
			return err
		}
		// A doubtful name may be that of another record, which is whole.
		if seen[id] || r.c.doubtful[id] && kept.State != driver.Absent {
			continue
		}
		seen[id] = true
		if standIn, needed := r.c.records.StandIn(kept, r.c.longestTTL, now); needed {
			if err := put(kept, standIn); err != nil {
				return err
			}
		}
	}
	return nil
}

// Replayed counts the losses again after the journal was replayed. logged has the keys that
// it wrote or deleted, which are no loss. second is the repair after that, or nil if the file was
// sound: the journal's count is right even where the file's, caught in a checkpoint, was not.
func (r *Repaired) Replayed(logged map[driver.ID]bool, second *Repaired) {
	c := r.c
	nameless := -c.named
	if second != nil {
		nameless += second.c.named + second.c.nameless
	}
	c.found = slices.DeleteFunc(r.Lost(), func(d driver.Damage) bool {
		if logged[d.ID()] {
			nameless++
		}
		return logged[d.ID()] || d == namelessRecords(c.nameless)
	})
	c.nameless = max(nameless, 0)
	if c.nameless > 0 {
		c.found = append(c.found, namelessRecords(c.nameless))
	}
}

// repair fills a draft with each entry that passes its checksum, and with new indexes.
type repair struct {
	*checker
	to   *boltfile.Draft
	head layout.Head
	// tried holds the delivery state of each message that has failed. Lanes are walked before messages.
	// It goes by the whole key, since a stale page may bring another bucket's entries.
	tried map[string]layout.DeliveryState
}

func (r *repair) run(j *Job, from pages.Snapshot) error {
	if err := layout.Create(r.to.Tx()); err != nil {
		return err
	}
	var f layout.Format
	layout.ParseHeader(layout.FormatKey, r.header[string(layout.FormatKey)], &f)
	f.Version = layout.FormatVersion
	f.Features &^= layout.FeaturePending
	if err := layout.PutHeader(r.to.Tx(), layout.FormatKey, &f); err != nil {
		return err
	}
	layout.ParseHeader(layout.HeadKey, r.header[string(layout.HeadKey)], &r.head)
	clear(r.head.Rows[:])
	err := j.walk(from, pages.Visitor{
		Enter: func(path pages.Path, sequence uint64) error {
			if partOf(path) != partOther {
				return nil
			}
			return r.to.Enter(path, sequence)
		},
		Entry: r.keep,
		Stray: func(key, value []byte) error {
			if row, ok := r.soundRow(key, value); ok && r.rescued[placeOf(&row)] {
				return r.keepRow(row)
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	err = layout.OpenOutbox(r.to.Tx()).Count(func(t *layout.OutboxCounts) { t.Last, t.Messages = r.outbox.seen.Last, r.outbox.seen.Messages })
	if r.logLost {
		r.head.Revision += wal.MaxRevisions
		err = errors.Join(err, detach(r.to.Tx(), nil))
	}
	return err
}

// countLosses counts the lost records anew, by what is kept.
func (r *repair) countLosses() error {
	for _, id := range lostKeys(r.found) {
		kept, err := r.get(id)
		if err != nil {
			return err
		}
		if kept.State != driver.Absent && !r.doubtful[id] {
			r.named-- // an old copy takes its place in the count
		}
	}
	r.recount(r.head.Rows)
	return nil
}

// saveExpiry makes the head go on counting the rows that were dropped, as the frames of its journal do.
func (r *repair) saveExpiry() error {
	e := r.expiry
	if e == (layout.Expiry{}) {
		return nil
	}
	e.Stale = 0
	for state, n := range e.Dropped {
		r.head.Rows[state] += n
	}
	return layout.PutHeader(r.to.Tx(), layout.ExpiryKey, &e)
}

func (r *repair) keep(path pages.Path, key, value []byte) error {
	p := partOf(path)
	if p == partValues { // any damage there has stopped the repair
		return r.to.Put(path, key, value)
	}
	if p.chained() {
		e, _ := chain.Parse(key, value)
		key, value = e.Key, e.Payload
	}
	switch p {
	case partOther:
		return r.to.Put(path, key, value)
	case partHeader:
		if _, ok := layout.Unseal(key, value); ok && !bytes.Equal(key, layout.OutboxKey) && !bytes.Equal(key, layout.FormatKey) {
			return r.to.Put(path, key, value)
		}
	case partRows:
		if row, ok := r.soundRow(key, value); ok {
			return r.keepRow(row)
		}
	case partRunning:
		if row, ok := r.soundRunningRow(value); ok {
			return r.keepRow(row)
		}
	case partUnique:
		if holder, ok := r.soundHolder(key, value); ok && len(holder) > 0 {
			return r.wrote(len(key)+len(value), layout.Open(r.to.Tx()).SetHolder(key, string(holder)))
		}
	case partAudit:
		if e, ok := r.soundAudit(key, value); ok {
			return r.wrote(layout.PutAudit(r.to.Tx(), &e))
		}
	case partLanes:
		if st, err := layout.UnpackDeliveryState(key, value); err == nil && (st.Attempts > 0 || st.Parked) {
			r.tried[string(key)] = st
		}
	case partMessages:
		if m, ok := r.soundMessage(key, value); ok {
			return r.keepMessage(&m)
		}
	}
	return nil
}

// indexWeight is what a draft is charged for a key that dirties a page of an index at random.
const indexWeight = boltfile.PageSize / 8

func (r *repair) wrote(n int, err error) error {
	if err != nil {
		return err
	}
	return r.to.Wrote(n + indexWeight)
}

func (r *repair) get(id driver.ID) (driver.Row, error) { return layout.Open(r.to.Tx()).Get(id) }

// put writes row in place of kept. A row with no revision gets the next one.
func (r *repair) put(kept, row driver.Row) error {
	c := layout.Change{Row: row, Was: layout.Version{State: kept.State, Due: kept.Due, Revision: kept.Revision}}
	last := r.head.Revision
	r.head.Add(&c)
	if row.Revision != 0 {
		c.Revision, r.head.Revision = row.Revision, last
	}
	return r.wrote(len(row.Data), layout.Open(r.to.Tx()).Write(&c))
}

func (r *repair) keepRow(row driver.Row) error {
	r.head.Revision = max(r.head.Revision, row.Revision)
	if r.expiry.Covers(&row) {
		return r.keepExpired(&row)
	}
	if row.State == driver.Completed {
		r.longestTTL = max(r.longestTTL, row.Due.Sub(row.Since))
	}
	kept, err := r.get(row.ID)
	if err != nil || kept.State != driver.Absent && !r.records.Later(&row, &kept) {
		return err
	}
	return r.put(kept, row)
}

// keepExpired keeps a row without a pointer, for the next sweep to drop. It cannot be counted as
// dropped here, because the journal may hold a change that has replaced it.
func (r *repair) keepExpired(row *driver.Row) error {
	rows, stored := r.to.Tx().Bucket(layout.BucketOf(row.State)), layout.PackRow(row)
	slot, value := stored[:layout.SlotSize], stored[layout.SlotSize:]
	if rows.Get(slot) != nil {
		return nil
	}
	r.head.Rows[row.State]++
	return r.wrote(len(stored), rows.Put(slot, value))
}

func (r *repair) keepMessage(m *layout.Message) error {
	st, tried := r.tried[string(m.LaneKey())]
	if !tried {
		st = layout.DeliveryState{Due: m.Created}
	}
	if r.forgedFailure(m, st.Failure) {
		st.Failure = ""
	}
	return r.wrote(len(m.Body), layout.OpenOutbox(r.to.Tx()).Put(m, st))
}

// checkLive refuses a repair that would take the record of work that is still running.
func (r *repair) checkLive() error {
	if !r.runningHarmed {
		return nil
	}
	for _, id := range r.records.Live() {
		if row, err := r.get(id); err != nil || row.State == driver.Absent {
			return fmt.Errorf("%w under scope %q, key %q, whose record is damaged; try again when it has ended", driver.ErrInProgress, id.Scope, id.Key)
		}
	}
	return nil
}
