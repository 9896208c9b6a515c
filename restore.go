package onceward

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/onceward/onceward/internal/journal"
)

// RestoreOptions adjusts [Restore]. The zero value is ready to use.
type RestoreOptions struct {
	// DryRun checks the backup and returns the period that would be lost. It changes
	// nothing, and the service may be running, unless the backup is its own file.
	DryRun bool
	// LockWait and Logger are as in [Options].
	LockWait time.Duration
	Logger   *slog.Logger
	// Progress is as for [Store.Check].
	Progress func(done, total int64)
}

// Restored says what a restore gave up.
type Restored struct {
	// Gap is what was accepted. Work that began between Gap.Since and Until runs again if it is retried.
	Gap   Gap
	Until time.Time
	// Kept is the new name of the file that was at the path, whose journal is beside it.
	// If there was only a journal, it names that. It is empty if there was neither.
	Kept string
	// Unknown counts the records that became unknown, because they may have run in that period.
	Unknown int
}

// Restore checks a backup, puts a copy of it at path, and accepts its [Gap] as
// [Store.AcceptGap] does. It fails with [ErrLocked] while a store has either file open,
// and with [ErrDamaged] if the backup is not sound.
//
// What was at path may be damaged or missing. It is kept, with its journal, under a new
// name. The copy gets its mode and owner, and the backup is not changed. A crash leaves the
// old file, or a copy that starts no work until Restore is called again.
//
// If backup is the file at path, Restore accepts its gap in place. A file that does not
// say that it is a backup, such as a copy of a closed store, counts as one that was taken
// at its last write.
func Restore(ctx context.Context, backup, path string, opts RestoreOptions) (Restored, error) {
	switch {
	case backup == "" || path == "":
		return Restored{}, invalid("a path is empty; name the backup, and the file that keeps the records")
	case strings.HasSuffix(path, journal.Suffix):
		return Restored{}, invalid("a name that ends in %q is that of a store's journal; name the store's own file", journal.Suffix)
	}
	storeOpts := Options{MustExist: true, LockWait: opts.LockWait, Logger: opts.Logger, still: true}
	if err := storeOpts.prepare(); err != nil {
		return Restored{}, err
	}
	job := restoration{
		upkeep: upkeep{ctx: ctx, progress: opts.Progress},
		backup: backup, path: path, inPlace: sameFile(backup, path), dryRun: opts.DryRun, opts: storeOpts,
	}
	err := job.place()
	result := Restored{Gap: job.gap, Until: time.Now(), Kept: job.kept}
	if err == nil && !opts.DryRun {
		result.Unknown, err = job.accept()
	}
	if err != nil {
		return result, fmt.Errorf("restoring %q: %w", backup, err)
	}
	return result, nil
}

func sameFile(a, b string) bool {
	first, errFirst := os.Stat(a)
	second, errSecond := os.Stat(b)
	return errFirst == nil && errSecond == nil && os.SameFile(first, second)
}

// accept opens the file that is in place, and accepts its gap.
func (r *restoration) accept() (unknown int, err error) {
	s, err := Open(r.path, r.opts)
	if err != nil {
		return 0, fmt.Errorf("the backup is in place, but its gap is not accepted: %w", err)
	}
	if _, found := s.Gap(); !found && r.inPlace {
		s.gap.set(r.gap)
	}
	unknown, err = s.AcceptGap(r.ctx)
	return unknown, errors.Join(err, s.Close())
}

// checkWithJournal checks a file that is in place, and that has been written to since.
func (r *restoration) checkWithJournal() error {
	opts := r.opts
	opts.ReadOnly = true
	s, err := Open(r.path, opts)
	if err != nil {
		return err
	}
	defer s.Close()
	for damage, err := range s.Check(r.ctx, r.progress) {
		if err != nil {
			return err
		}
		return fmt.Errorf("%w: %v", ErrDamaged, damage)
	}
	return nil
}
