package onceward

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/pages"
	"github.com/onceward/onceward/internal/storage"
)

// Repair makes the file anew from all that is sound in it, and returns what it had to
// leave out. That is what [Store.Check] reports as lost, less what a journal brings back,
// and with the records counted anew. A retry of a lost record's key runs again, and a lost
// constraint is free. A sound file is left alone.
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
		s.opts.Logger.Warn(bridge.DamageRemoved, "scope", d.Scope, "key", d.Key, "what", d.What)
		s.watchers.wake(d.id())
	}
	s.txs.wakeRelay() // damage may have been holding up a key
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
		if u.store.life.stop(); sv.has(featureJournal) && !sv.logLost {
			return u.replayAfter(sv)
		}
	}
	return sv.lost(), nil
}

// rebuild replaces the file and returns the survey of the old one, or nil if it leaves it alone.
func (u *upkeep) rebuild() (sv *survey, err error) {
	if found, err := u.check(); err != nil || len(found) == 0 {
		return nil, err
	}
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
		sv.recount(r.head.Rows)
		return r.spare(u.store.owners.list())
	})
	if err != nil {
		return nil, err
	}
	return sv, nil
}

func (sv *survey) lost() []Damage {
	return slices.DeleteFunc(slices.Clone(sv.found), func(d Damage) bool { return !d.Lost })
}

// replayAfter brings in the journal of a file that was too broken to take it. A record
// that the journal writes or deletes is no loss. The journal's count is right even where
// the file's, caught in a checkpoint, was not.
func (u *upkeep) replayAfter(first *survey) (removed []Damage, err error) {
	var (
		logged map[storage.ID]bool
		second *survey
	)
	err = u.store.file.db.Close()
	if err == nil {
		err = u.reopened(true, func(s *Store) error {
			return s.viewAll(u.ctx, func(_ *bbolt.Tx, left []*journal.Step) error {
				logged = changedBy(left)
				return nil
			})
		})
	}
	if err == nil {
		err = u.reopened(false, func(s *Store) (err error) {
			second, err = (&upkeep{ctx: u.ctx, store: s}).rebuild()
			return err
		})
	}
	if err != nil || len(logged) == 0 {
		return first.lost(), err
	}

	nameless := -first.named
	if second != nil {
		nameless += second.named + second.nameless
	}
	for _, d := range first.lost() {
		if logged[d.id()] {
			nameless++
		} else if d != namelessRecords(first.nameless) {
			removed = append(removed, d)
		}
	}
	if nameless > 0 {
		removed = append(removed, namelessRecords(nameless))
	}
	return removed, nil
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
	return errors.Join(err, putHeader(r.to.Tx(), headKey, &r.head))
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
	interrupted := later.failure == causeRestart && later.failedAt == later.since && later.resolvedAt < later.since
	ended := earlier.state != StateRunning && earlier.created == later.created && earlier.attempt >= later.attempt
	return !interrupted || !ended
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
