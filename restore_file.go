package onceward

// This file is the part of Restore that reads the backup and puts it in place.

import (
	"errors"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/journal"
)

// restoration is one call of Restore.
type restoration struct {
	upkeep
	backup, path    string
	inPlace, dryRun bool
	opts            Options

	// gap and kept are set by place.
	gap  Gap
	kept string
}

// place checks the backup and, unless this is a dry run, leaves it at the path with its gap.
// It opens no store, which would refuse a backup that lies beside another file's journal.
func (r *restoration) place() error {
	db, err := boltfile.Open(r.backup, boltfile.Options{ReadOnly: true, LockWait: r.opts.LockWait, Verify: verifyLayout})
	if err != nil {
		return err
	}
	defer db.Close()
	return db.View(func(tx *bbolt.Tx) (err error) {
		var (
			f     format
			saved head
		)
		if err := errors.Join(getHeader(tx, formatKey, &f), getHeader(tx, headKey, &saved)); err != nil {
			return err
		}
		if r.gap, err = readGap(tx); err != nil {
			return err
		}
		if r.gap == (Gap{}) || !r.inPlace && !r.gap.Backup {
			r.gap = r.gap.with(Gap{Since: lastWritten(saved), Backup: true})
		}

		needsJournal := f.Features&featureJournal != 0
		switch {
		case needsJournal && r.inPlace:
			return r.checkWithJournal()
		case needsJournal:
			return invalid("it is no backup, but a store that is not whole without its journal; take a backup of it, and restore that")
		case r.inPlace || r.dryRun:
			return r.check(db, tx, saved)
		}
		r.kept, err = boltfile.Install(r.path, journal.Suffix, r.opts.LockWait, func(to *boltfile.Draft) error {
			return r.copyWithGap(db.Pages(tx), nil, to, r.gap)
		})
		return err
	})
}

// lastWritten is zero if the wall clock was in doubt.
func lastWritten(saved head) time.Time {
	if saved.Clock.Wall == 0 {
		return time.Time{}
	}
	return time.Unix(0, saved.Clock.Wall)
}

// check reads all of a backup. If that was copied over a store by hand, it also moves that
// store's journal aside. The reader's lock keeps every writer out meanwhile.
func (r *restoration) check(db *boltfile.File, tx *bbolt.Tx, saved head) error {
	sv, err := r.survey(db.Pages(tx), nil, nil)
	if err != nil {
		return err
	}
	if err := sv.err(); err != nil || r.dryRun {
		return err
	}
	if _, err = readLog(tx, db.Path(), saved); errors.Is(err, ErrForeignFile) {
		r.kept, err = boltfile.SetAside(db.Path(), journal.Suffix)
	}
	return err
}
