package filestore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/fsck"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/redact"
)

// Restore is the part of a restore that checks a backup and puts it in place, with its gap.
type Restore struct {
	Backup, Path string
	DryRun       bool
	Config       driver.Config
	Progress     driver.Progress

	// Gap is what the backup lacks, and Kept the new name of what was at Path. Run sets them.
	Gap  driver.Gap
	Kept string

	// lastRevision is the last that the file at Path gave out, or zero if that cannot be read.
	lastRevision uint64
}

// Run opens no store, which would refuse a backup that lies beside another file's journal.
func (r *Restore) Run(ctx context.Context) error {
	if err := checkName(r.Path); err != nil {
		return err
	}
	db, err := boltfile.Open(r.Backup, boltfile.Options{ReadOnly: true, LockWait: r.Config.LockWait, Verify: layout.Verify})
	if err != nil {
		return err
	}
	defer db.Close()
	inPlace := sameFile(r.Backup, r.Path)
	return db.View(func(tx *bbolt.Tx) error {
		binding, err := layout.ReadBinding(tx)
		if err != nil {
			return err
		}
		keyring, err := layout.ReadKeyring(tx)
		if err != nil {
			return err
		}
		if err := r.Config.Keys.Accept(keyring); err != nil {
			return err
		}
		job := &fsck.Job{Context: ctx, Progress: r.Progress, Records: r.Config.Records, Cipher: r.Config.Keys.Cipher()}
		if err := r.readGap(tx, inPlace); err != nil {
			return err
		}
		switch {
		case binding.Needed && inPlace:
			return r.checkWithJournal(ctx)
		case binding.Needed:
			return fmt.Errorf("%w: it is no backup, but a store that is not whole without its journal; take a backup of it, and restore that", driver.ErrInvalid)
		case !inPlace && !r.DryRun:
			entries, err := r.auditEntries(ctx, tx)
			if err != nil {
				return err
			}
			r.Kept, err = boltfile.Install(r.Path, wal.Suffix, r.Config.LockWait, func(to *boltfile.Draft) error {
				if err := job.Backup(db.Pages(tx), nil, to, r.Gap); err != nil {
					return err
				}
				if err := skipRevisions(to.Tx(), r.lastRevision); err != nil {
					return err
				}
				return addToDraft(to, entries)
			})
			return err
		}
		if err := job.Copy(db.Pages(tx), nil, nil); err != nil || r.DryRun {
			return err
		}
		// A backup that was copied over a store by hand lies beside that store's journal. The
		// reader's lock keeps every writer out while the journal is moved aside.
		_, _, err = recoverLog(tx, db.Path())
		if errors.Is(err, driver.ErrForeignFile) {
			r.Kept, err = boltfile.SetAside(db.Path(), wal.Suffix)
		}
		return err
	})
}

// auditEntries returns what a restore adds to the backup's trail: the entries that only the file at
// Path has, so that a restore does not erase who did what, and then its own.
func (r *Restore) auditEntries(ctx context.Context, backup *bbolt.Tx) ([]driver.AuditEntry, error) {
	now, err := storeTimeOf(backup, clock.System())
	if err != nil {
		return nil, err
	}
	entries, whole, err := r.laterEntries(ctx, layout.NewView(backup))
	if errors.Is(err, driver.ErrLocked) || ctx.Err() != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	own := driver.NewAuditEntry(ctx, driver.AuditRestore, time.Now(), 0)
	own.Detail = fmt.Sprintf("from %q; %v", r.Backup, r.Gap)
	if len(entries) > 0 {
		own.Detail += fmt.Sprintf("; the later entries of the replaced file are kept (%d), and their effects are undone", len(entries))
	}
	if !whole {
		own.Detail += "; entries of the replaced file may be missing, because it could not be read in full"
	}
	own.Detail = redact.Clip(own.Detail)
	entries = append(entries, *observed(*own))
	for i := range entries {
		entries[i].Since = now
		entries[i] = *entries[i].Encrypt(r.Config.Keys.Cipher())
	}
	return entries, nil
}

// laterEntries returns the sound entries of the file at Path that the backup lacks, also with an error.
// That file is often damaged, or it would not be replaced. It also sets r.lastRevision.
func (r *Restore) laterEntries(ctx context.Context, backup *layout.View) (entries []driver.AuditEntry, whole bool, err error) {
	if missing(r.Path) {
		return nil, true, nil
	}
	config := r.Config
	config.ReadOnly, config.Salvage, config.Logger = true, true, slog.New(slog.DiscardHandler)
	config.Keys = driver.NoKeys{} // the backup's keyring stays in use
	old, err := Open(r.Path, config, Options{})
	if err != nil {
		return nil, false, err
	}
	defer old.Close()
	if head := old.head.Load(); head != nil {
		// A reader has shown each running record as interrupted, at a revision of its own.
		r.lastRevision = head.Revision + uint64(head.Rows[driver.Running])
	}
	later, readable := map[driver.AuditID]driver.AuditEntry{}, true
	salvage := func(from pages.Snapshot, unapplied []*layout.Step) (err error) {
		whole, err = old.newJob(ctx, nil).SalvageAudit(from, unapplied, func(e driver.AuditEntry) {
			// The restore refuses a backup in which this can fail.
			if _, found, _ := backup.Get(layout.SpaceAudit, e.ID[:]); found {
				return
			}
			cipher := r.Config.Keys.Cipher()
			exposed := e.Ciphertext != "" && !cipher.Encrypts() // the backup is from before the encryption
			if e = e.Decrypt(cipher); e.Damage != nil || exposed {
				readable = false // it stays in the file that is kept
				return
			}
			later[e.ID] = e
		})
		return err
	}
	if wreck, ok := old.db.Wreck(); ok {
		err = salvage(wreck, nil)
		whole = false // its journal cannot be read
	} else {
		err = old.snapshot(ctx, salvage)
	}
	entries = slices.SortedFunc(maps.Values(later), func(a, b driver.AuditEntry) int { return a.ID.Compare(b.ID) })
	return entries, whole && readable && err == nil, err
}

// skipRevisions keeps a restored file from giving out the revisions up to last a second time. A
// verdict on a record as it was listed before the restore would otherwise apply to it afterwards.
func skipRevisions(tx *bbolt.Tx, last uint64) error {
	t, err := layout.OpenForWrite(tx, nil)
	if err != nil {
		return err
	}
	t.Head.Revision = max(t.Head.Revision, last)
	return t.Save()
}

func addToDraft(to *boltfile.Draft, entries []driver.AuditEntry) error {
	for _, e := range entries {
		size, err := layout.PutAudit(to.Tx(), &e)
		if err != nil {
			return err
		}
		if err := to.Wrote(size); err != nil {
			return err
		}
	}
	return nil
}

// readGap takes a file that does not say that it is a backup for one taken at its last write.
func (r *Restore) readGap(tx *bbolt.Tx, inPlace bool) (err error) {
	var head layout.Head
	if err := layout.GetHeader(tx, layout.HeadKey, &head); err != nil {
		return err
	}
	r.Gap, err = layout.ReadGap(tx)
	if err != nil || r.Gap.Backup || inPlace && r.Gap != (driver.Gap{}) {
		return err
	}
	unmarked := driver.Gap{Backup: true}
	if head.Clock.Wall != 0 {
		unmarked.Since = time.Unix(0, head.Clock.Wall)
	}
	r.Gap = r.Gap.With(unmarked)
	return nil
}

// checkWithJournal checks a file that is in place, and that has been written to since.
func (r *Restore) checkWithJournal(ctx context.Context) error {
	config := r.Config
	config.ReadOnly = true
	s, err := Open(r.Path, config, Options{})
	if err != nil {
		return err
	}
	defer s.Close()
	found, err := s.Check(ctx, r.Progress)
	if len(found) > 0 {
		return driver.Damaged(found[0].ID(), found[0].What)
	}
	return err
}

func sameFile(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	return errFirst == nil && errSecond == nil && os.SameFile(first, second)
}
