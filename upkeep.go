package onceward

import (
	"context"
	"fmt"
	"strings"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/pages"
)

// upkeep is one job on the whole file.
type upkeep struct {
	ctx      context.Context
	store    *Store
	progress func(done, total int64)
	// logMissing means that the file is open for salvage alone, and has no journal beside it.
	logMissing bool
	// passed counts the pages of the walks that are over.
	passed int64
}

// upkeep runs fn once no other job is under way: one that replaces the file would
// wait, with writers held, for one that reads it. Close cancels the job, and waits for it.
func (s *Store) upkeep(ctx context.Context, progress func(done, total int64), fn func(*upkeep) error) error {
	if s.file == nil {
		return errNotEmbedded
	}
	if err := s.file.outsideTx(ctx); err != nil {
		return err
	}
	if !s.life.hold(false) {
		return ErrClosed
	}
	defer s.life.letGo(false)
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.life.work, func() { cancel(ErrClosed) })()
	select {
	case s.file.tending <- struct{}{}:
		defer func() { <-s.file.tending }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	return fn(&upkeep{ctx: ctx, store: s, progress: progress, logMissing: s.file.wrecked() && s.file.lacksLog()})
}

// walk reads every page. The total that it reports grows if damage calls for another walk.
func (u *upkeep) walk(from pages.Snapshot, v pages.Visitor) error {
	report := func(done int64) error {
		if u.progress != nil {
			u.progress(u.passed+done, u.passed+int64(from.End))
		}
		return context.Cause(u.ctx)
	}
	v.Progress = report
	if err := from.Walk(v); err != nil {
		return err
	}
	defer func() { u.passed += int64(from.End) }()
	return report(int64(from.End))
}

// Backup writes the store, as of one moment, to a new file for [Restore].
// It holds every write that was acknowledged before the call, needs no journal, and has
// no free pages. The store goes on working meanwhile, and its file grows by what is written.
//
// The backup knows when it was taken. [Open] takes it as it is, with a [Gap]: it serves
// replays, and starts no work.
//
// The file gets its name, with mode 0600, only once it is whole and flushed. If path
// exists, the error matches fs.ErrExist. Everything is checked as it is copied, and a
// damaged store gets [ErrDamaged] and no backup. progress is as for [Store.Check].
func (s *Store) Backup(ctx context.Context, path string, progress func(done, total int64)) error {
	if path == "" {
		return invalid("the path is empty; name a new file for the backup")
	}
	if strings.HasSuffix(path, journal.Suffix) {
		return invalid("a name that ends in %q is that of a store's journal; choose another for the backup", journal.Suffix)
	}
	err := s.upkeep(ctx, progress, func(u *upkeep) error {
		gap, _ := s.Gap()
		taken := s.backend.Epoch().Add(time.Duration(s.backend.Now()))
		gap = gap.with(Gap{Since: taken, Backup: true})
		// The snapshot is let go before the flush, which is where a slow disk takes its time.
		return boltfile.Write(path, func(to *boltfile.Draft) error {
			return s.viewAll(u.ctx, func(tx *bbolt.Tx, left []*journal.Step) error {
				return u.copyWithGap(s.file.db.Pages(tx), left, to, gap)
			})
		})
	})
	if err != nil {
		return fmt.Errorf("backing up to %q: %w", path, err)
	}
	return nil
}

// Compact gives the file's free pages back to the disk, and with them the last traces of
// what was deleted. It needs room for a second copy of the data. Writes wait until it
// ends, and replays and other reads do not.
//
// The copy takes the file's name, mode and owner in one step, so a crash or an error
// leaves the old file or the new, whole. A damaged store gets [ErrDamaged], and stays as
// it is. On Windows the error matches errors.ErrUnsupported. progress is as for [Store.Check].
func (s *Store) Compact(ctx context.Context, progress func(done, total int64)) error {
	err := s.upkeep(ctx, progress, func(u *upkeep) error {
		return u.replace(func(from pages.Snapshot, to *boltfile.Draft) error { return u.copy(from, nil, to) })
	})
	if err != nil {
		return fmt.Errorf("compacting: %w", err)
	}
	return nil
}

// copy fills a draft with all that a snapshot holds, if that is sound.
func (u *upkeep) copy(from pages.Snapshot, left []*journal.Step, to *boltfile.Draft) error {
	sv, err := u.survey(from, left, to)
	if err != nil {
		return err
	}
	if err := sv.err(); err != nil {
		return err
	}
	return setFeature(to.Tx(), featureTray, false)
}

// copyWithGap is copy for a file that needs no journal, and that starts no work.
func (u *upkeep) copyWithGap(from pages.Snapshot, left []*journal.Step, to *boltfile.Draft, gap Gap) error {
	if err := u.copy(from, left, to); err != nil {
		return err
	}
	if err := detach(to.Tx(), left); err != nil {
		return err
	}
	return writeGap(to.Tx(), gap)
}

// replace puts the file that fill makes in place of the store's.
func (u *upkeep) replace(fill func(from pages.Snapshot, to *boltfile.Draft) error) error {
	f := u.store.file
	var next head
	write := f.recent.Begin()
	defer write.End()
	f.readers.Pause() // Replace closes the old file
	defer f.readers.Resume()
	return u.store.rebuild(u.ctx, func() error {
		return f.db.Replace(u.ctx, func(from pages.Snapshot, to *boltfile.Draft) error {
			if err := fill(from, to); err != nil {
				return err
			}
			write.TouchAll()
			f.roster.Store(nil)
			f.trayShut.Store(false)
			return getHeader(to.Tx(), headKey, &next)
		}, func() { f.head.Store(&next) })
	})
}
