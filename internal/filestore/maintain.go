package filestore

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/fsck"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/redact"
)

func (s *Store) newJob(ctx context.Context, progress driver.Progress) *fsck.Job {
	logMissing := s.Wrecked() && missing(s.db.Path()+wal.Suffix)
	return &fsck.Job{Context: ctx, Progress: progress, Records: s.config.Records, Cipher: s.cipher(), LogMissing: logMissing}
}

// Wrecked implements driver.Maintainer. A wrecked file refuses every transaction.
func (s *Store) Wrecked() bool {
	_, wrecked := s.db.Wreck()
	return wrecked
}

// pin returns a commit of the file with every acknowledged write. If the journal cannot be moved into
// the file, as in a store that is read-only or has no room, unapplied is what that commit lacks.
func (s *Store) pin(ctx context.Context) (_ boltfile.Pin, unapplied []*layout.Step, _ error) {
	unapplied, resume, err := s.journal.Pause(ctx)
	if err != nil {
		return boltfile.Pin{}, nil, err
	}
	defer resume()
	pin, err := s.db.Pin()
	return pin, unapplied, err
}

// snapshot runs fn on what pin returns.
func (s *Store) snapshot(ctx context.Context, fn func(from pages.Snapshot, unapplied []*layout.Step) error) error {
	pin, unapplied, err := s.pin(ctx)
	if err != nil {
		return err
	}
	defer pin.Release()
	return fn(pin.Snapshot, unapplied)
}

// replace holds back every write, and puts the file that fill makes in place of the store's.
// The log is made anew, so what it held is gone from it too.
func (s *Store) replace(ctx context.Context, fill func(from pages.Snapshot, to *boltfile.Draft) error) error {
	s.readers.Pause() // Replace closes the old file
	defer s.readers.Resume()
	return s.exclusively(ctx, func() error {
		if err := s.journal.Retire(ctx); err != nil {
			return err
		}
		s.renewAt = time.Time{} // the next write starts a log
		var head layout.Head
		before := s.Gap()
		err := s.db.Replace(ctx, func(from pages.Snapshot, to *boltfile.Draft) error {
			if err := fill(from, to); err != nil {
				return err
			}
			gap, err := layout.ReadGap(to.Tx())
			if err != nil {
				return err
			}
			// These come before any request can read the new file.
			s.setGap(gap)
			s.filter.drop()
			s.pending.broken.Store(false)
			return layout.GetHeader(to.Tx(), layout.HeadKey, &head)
		}, func() { s.head.Store(&head) })
		if err != nil && s.db.Failed() == nil { // after a failure the new file may be in place
			s.setGap(before)
		}
		if running := head.Rows[driver.Running]; err == nil && running > 0 && !s.Wrecked() {
			// The new file has no room to spare. What is held for responses starts small again, or
			// one large response would be held for each of them. If this fails, the next write reports it.
			s.room.usualRow.Store(0)
			_ = s.db.Hold(ctx, s.roomForResponses(running))
		}
		return s.adviseOnRoom(err)
	})
}

// Check implements driver.Maintainer.
func (s *Store) Check(ctx context.Context, progress driver.Progress) ([]driver.Damage, error) {
	return s.check(s.newJob(ctx, progress))
}

func (s *Store) check(job *fsck.Job) (found []driver.Damage, err error) {
	if doubt := s.db.Doubt(); doubt != "" {
		found = append(found, driver.Damage{What: doubt})
	}
	check := func(from pages.Snapshot, unapplied []*layout.Step) error {
		more, err := job.Check(from, unapplied)
		found = append(found, more...)
		return err
	}
	if wreck, ok := s.db.Wreck(); ok {
		err = check(wreck, nil)
	} else {
		err = s.snapshot(job.Context, check)
	}
	return found, err
}

func checkName(path string) error {
	if strings.HasSuffix(path, wal.Suffix) {
		return fmt.Errorf("%w: a name that ends in %q is that of a store's journal; choose another", driver.ErrInvalid, wal.Suffix)
	}
	return nil
}

// Backup implements driver.Maintainer.
func (s *Store) Backup(ctx context.Context, path string, progress driver.Progress) error {
	if err := checkName(path); err != nil {
		return err
	}
	// A store that cannot write is still backed up, and its expired rows are as absent in the copy.
	if !s.config.ReadOnly && !s.Wrecked() {
		_ = s.eraseExpired(ctx)
	}
	gap := s.Gap().With(driver.Gap{Since: s.Epoch().Add(time.Duration(s.Now())), Backup: true})
	// The snapshot is let go before the flush, which is where a slow disk takes its time.
	return boltfile.Write(path, func(to *boltfile.Draft) error {
		return s.snapshot(ctx, func(from pages.Snapshot, unapplied []*layout.Step) error {
			return s.newJob(ctx, progress).Backup(from, unapplied, to, gap)
		})
	})
}

// Repair implements driver.Maintainer.
func (s *Store) Repair(ctx context.Context, progress driver.Progress) ([]driver.Damage, error) {
	entry := driver.NewAuditEntry(ctx, driver.AuditRepair, s.Epoch(), s.Now())
	repaired, err := s.rebuild(s.newJob(ctx, progress), entry)
	if repaired == nil {
		return nil, err
	}
	s.WakeRelay() // damage may have been holding up a lane
	if repaired.NeedsReplay {
		err = s.replayAfterRepair(ctx, repaired, entry)
	}
	return repaired.Lost(), err
}

// describeRepair makes the audit entry of a repair say what is lost.
func describeRepair(entry *driver.AuditEntry, repaired *fsck.Repaired) {
	lost := repaired.Lost()
	losses := make([]string, len(lost))
	for i, d := range lost {
		losses[i] = d.What
		if d.ID() != (driver.ID{}) {
			losses[i] = fmt.Sprintf("the record in scope %q with key %q", d.Scope, d.Key)
		}
	}
	entry.Count, entry.Detail = int64(len(lost)), "nothing was lost"
	if len(lost) > 0 {
		entry.Detail = redact.Clip("lost: " + strings.Join(losses, "; "))
	}
}

// rebuild replaces the file by all that is sound in it, and by entry unless that is nil. It returns
// nil if it leaves the file alone.
func (s *Store) rebuild(job *fsck.Job, entry *driver.AuditEntry) (repaired *fsck.Repaired, err error) {
	if found, err := s.check(job); err != nil || len(found) == 0 {
		return nil, err
	}
	resume, err := s.holdTransactions(job.Context) // their edits rest on what the repair may change
	if err != nil {
		return nil, err
	}
	defer resume()
	err = s.replace(job.Context, func(from pages.Snapshot, to *boltfile.Draft) (err error) {
		repaired, err = job.Repair(from, to, s.Wrecked(), s.Now())
		if err != nil || entry == nil {
			return err
		}
		if s.Wrecked() { // its clock has started from zero
			if entry.Since, err = storeTimeOf(to.Tx(), s.opts.Clock); err != nil {
				return err
			}
		}
		describeRepair(entry, repaired)
		return s.putAudit(to.Tx(), entry)
	})
	if err != nil {
		return nil, err
	}
	return repaired, nil
}

// replayAfterRepair brings in the journal of a file that was too broken to take it, and then
// writes the stand-ins, the gap and the audit entry for what is still lost.
func (s *Store) replayAfterRepair(ctx context.Context, first *fsck.Repaired, entry *driver.AuditEntry) error {
	if err := s.db.Close(); err != nil {
		return err
	}
	var logged map[driver.ID]bool
	err := s.reopen(true, func(again *Store) error {
		return again.snapshot(ctx, func(_ pages.Snapshot, unapplied []*layout.Step) error {
			logged = fsck.ChangedBy(unapplied)
			return nil
		})
	})
	if err != nil {
		return err
	}
	return s.reopen(false, func(again *Store) error {
		second, err := again.rebuild(again.newJob(ctx, nil), nil)
		if err != nil {
			return err
		}
		if len(logged) > 0 {
			first.Replayed(logged, second)
		}
		get := func(id driver.ID) (driver.Row, error) { return again.Get(ctx, id) }
		err = first.StandIns(again.Now(), get, func(kept, standIn driver.Row) error {
			swap := driver.Swap{Row: standIn, From: kept.Revision}
			again.Swap(ctx, &swap)
			return swap.Err
		})
		if err != nil {
			return err
		}
		s.setGap(first.Gap())
		describeRepair(entry, first)
		return again.saveGap(ctx, first.Gap(), entry)
	})
}

// reopen runs fn on another store, of the file that a repair has put in place.
func (s *Store) reopen(readOnly bool, fn func(*Store) error) error {
	config := s.config
	config.ReadOnly, config.Salvage, config.MustExist = readOnly, false, true
	again, err := Open(s.db.Path(), config, s.opts)
	if err != nil {
		return err
	}
	return errors.Join(fn(again), again.Close())
}

// Gap implements driver.Maintainer.
func (s *Store) Gap() driver.Gap {
	if gap := s.gap.Load(); gap != nil {
		return *gap
	}
	return driver.Gap{}
}

func (s *Store) setGap(gap driver.Gap) {
	if gap == (driver.Gap{}) {
		s.gap.Store(nil)
	} else {
		s.gap.Store(&gap)
	}
}

// ClearGap implements driver.Maintainer.
func (s *Store) ClearGap(ctx context.Context, entry *driver.AuditEntry) error {
	defer s.WakeRelay()
	return s.saveGap(ctx, driver.Gap{}, entry)
}

func (s *Store) saveGap(ctx context.Context, gap driver.Gap, entry *driver.AuditEntry) error {
	// The rows go into the file first, so that a journal that is lost cannot undo them alone.
	err := s.writeRows(ctx, func(w *writeTx) error {
		if err := layout.WriteGap(w.Tx, gap); err != nil || entry == nil {
			return err
		}
		return s.putAudit(w.Tx, entry)
	})
	if err == nil {
		s.setGap(gap)
	}
	return err
}
