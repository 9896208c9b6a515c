package onceward

import (
	"bytes"
	"errors"
	"fmt"
	"slices"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/pages"
	"github.com/onceward/onceward/internal/storage"
)

// rebuild replaces the file and returns the survey of the old one, or nil if it leaves it alone.
func (u *upkeep) rebuild() (sv *survey, err error) {
	if found, err := u.check(); err != nil || len(found) == 0 {
		return nil, err
	}
	s := u.store
	before, _ := s.Gap()
	err = u.replace(func(from pages.Snapshot, to *boltfile.Draft) (err error) {
		if sv, err = u.survey(from, nil, nil); err != nil {
			return err
		} else if sv.hopeless != nil {
			return fmt.Errorf("%w: %v; restore a backup", ErrDamaged, sv.hopeless)
		}
		r := &repair{survey: sv, to: to, tried: map[string]standing{}}
		if err := r.run(u, from); err != nil {
			return err
		}
		if err := r.countLosses(); err != nil {
			return err
		}
		if err := r.spare(s.owners.list()); err != nil {
			return err
		}
		gap, _ := sv.gap()
		gap = gap.with(sv.gapOf(sv.lost()))
		if u.replayFollows(sv) {
			// The journal's revisions must follow from the file's, so stand-ins have to wait
			// for the replay. Until they are written, a gap keeps their keys from running.
			gap = gap.with(Gap{LostRecords: len(sv.lost()) > 0})
		} else {
			// The clock of a file that is open for salvage alone starts from zero.
			now := max(s.backend.Now(), r.head.Clock.Store)
			if err := r.putStandIns(s.standIn(sv, now)); err != nil {
				return err
			}
		}
		s.gap.set(gap) // before any request can read the new file
		return errors.Join(putHeader(to.Tx(), headKey, &r.head), writeGap(to.Tx(), gap))
	})
	if err != nil {
		if s.file.db.Failed() == nil { // otherwise the new file may be in place
			s.gap.set(before)
		}
		return nil, err
	}
	return sv, nil
}

func (sv *survey) lost() []Damage {
	return slices.DeleteFunc(slices.Clone(sv.found), func(d Damage) bool { return !d.Lost })
}

// gapOf returns the gap that these losses leave, which is none if each record among them is named for sure.
func (sv *survey) gapOf(lost []Damage) Gap {
	doubtful := slices.ContainsFunc(lost, func(d Damage) bool { return sv.doubtful[d.id()] })
	return Gap{LostJournal: sv.logLost, LostRecords: doubtful || sv.nameless > 0}
}

// replayFollows reports whether the file has a journal that it was too broken to take.
func (u *upkeep) replayFollows(sv *survey) bool {
	return u.store.file.wrecked() && sv.has(featureJournal) && !sv.logLost
}

// repair fills a draft with each entry that passes its checksum, and with new indexes.
type repair struct {
	*survey
	to   *boltfile.Draft
	head head
	// tried holds the standing of each message that has failed. Lanes are walked before messages.
	// It goes by the whole key, since a stale page may bring another bucket's entries.
	tried map[string]standing
}

func (r *repair) run(u *upkeep, from pages.Snapshot) error {
	if err := createLayout(r.to.Tx()); err != nil {
		return err
	}
	var f format
	parseHeader(formatKey, r.header[string(formatKey)], &f)
	f.Version = formatVersion
	f.Features &^= featureTray
	if err := putHeader(r.to.Tx(), formatKey, &f); err != nil {
		return err
	}
	parseHeader(headKey, r.header[string(headKey)], &r.head)
	clear(r.head.Rows[:])
	err := u.walk(from, pages.Visitor{
		Enter: func(path pages.Path, sequence uint64) error {
			if partOf(path) != partOther {
				return nil
			}
			return r.to.Enter(path, sequence)
		},
		Entry: r.keep,
		Stray: func(key, value []byte) error {
			if row, ok := soundRow(key, value); ok && r.rescued[placeOf(&row)] {
				return r.keepRow(row)
			}
			return nil
		},
	})
	if err != nil {
		return err
	}
	err = openSpool(r.to.Tx()).count(func(t *tally) { t.Last, t.Messages = r.outbox.seen.Last, r.outbox.seen.Messages })
	if r.logLost {
		r.head.Revision += journal.MaxRevisions
		err = errors.Join(err, detach(r.to.Tx(), nil))
	}
	return err
}

// countLosses counts the lost records anew, by what is kept.
func (r *repair) countLosses() error {
	for _, id := range lostKeys(r.found) {
		kept, err := (&table{tx: r.to.Tx()}).get(id)
		if err != nil {
			return err
		}
		if kept.State != storage.Absent && !r.doubtful[id] {
			r.named-- // an old copy takes its place in the count
		}
	}
	r.recount(r.head.Rows)
	return nil
}

// putStandIns gives each lost record's key the row that standIn makes of what is kept there.
func (r *repair) putStandIns(standIn standInFunc) error {
	for _, id := range lostKeys(r.found) {
		t := table{tx: r.to.Tx(), head: r.head}
		at, err := t.locate(id)
		if err != nil {
			return err
		}
		kept, err := t.read(id, at)
		if err != nil {
			return err
		}
		row, needed := standIn(kept)
		if !needed {
			continue
		}
		t.head.Revision++
		row.Revision = t.head.Revision
		err = t.replace(at, &row)
		r.head = t.head
		if err := r.wrote(len(row.Data), err); err != nil {
			return err
		}
	}
	return nil
}

func (r *repair) keep(path pages.Path, key, value []byte) error {
	p := partOf(path)
	if p.chained() {
		e, _ := chain.Parse(key, value)
		key, value = e.Key, e.Payload
	}
	switch p {
	case partOther:
		return r.to.Put(path, key, value)
	case partHeader:
		if _, ok := unseal(key, value); ok && !bytes.Equal(key, tallyKey) && !bytes.Equal(key, formatKey) {
			return r.to.Put(path, key, value)
		}
	case partRows:
		if row, ok := soundRow(key, value); ok {
			return r.keepRow(row)
		}
	case partRunning:
		if row, ok := soundRunningRow(value); ok {
			return r.keepRow(row)
		}
	case partUnique:
		if _, ok := unseal(key, value); ok {
			return r.wrote(len(key)+len(value), (&table{tx: r.to.Tx()}).chain(uniqueBucket).Put(key, value))
		}
	case partLanes:
		if st, err := unpackStanding(key, value); err == nil && (st.attempts > 0 || st.parked) {
			r.tried[string(key)] = st
		}
	case partMessages:
		if m, err := unpackMessage(key, value); err == nil {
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

func (r *repair) keepRow(row storage.Row) error {
	r.head.Revision = max(r.head.Revision, row.Revision)
	if row.State == storage.Completed {
		r.longestKept = max(r.longestKept, row.Due.Sub(row.Since))
	}
	t := table{tx: r.to.Tx(), head: r.head}
	at, err := t.locate(row.ID)
	if err != nil {
		return err
	}
	if kept, err := t.read(row.ID, at); err != nil || !outranks(&row, &kept) {
		return err
	}
	err = t.replace(at, &row)
	r.head = t.head
	return r.wrote(len(row.Data), err)
}

func (r *repair) keepMessage(m *message) error {
	st, tried := r.tried[string(m.laneKey())]
	if !tried {
		st = standing{due: m.created}
	}
	sp := openSpool(r.to.Tx())
	if err := sp.messages.Put(numberKey(m.number), m.pack()); err != nil {
		return err
	}
	return r.wrote(len(m.body), sp.set(m, st))
}

// spare refuses to free the key of work that is still running.
func (r *repair) spare(claims []*Claim) error {
	if !r.runningHarmed {
		return nil
	}
	for _, c := range claims {
		if c.deadline.Load() == 0 {
			continue // its reservation is not written yet
		}
		if at, err := (&table{tx: r.to.Tx()}).locate(c.id); err != nil || at.state == storage.Absent {
			return fmt.Errorf("%w under scope %q, key %q, whose record is damaged; try again when it has ended", ErrInProgress, c.id.Scope, c.id.Key)
		}
	}
	return nil
}
