// Package filestore is the driver that keeps rows in a bbolt file, as a rule with a journal
// beside it (see mode.go). It knows nothing of what the rows mean.
//
// A read goes to the journal's overlay, and then to the file. Every write of rows goes
// through the committer in commit.go. Package layout says where things are in the file,
// wal has the journal, and fsck checks, copies and repairs.
package filestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/logonce"
)

// Options is what tests change. The zero value is for everybody else.
type Options struct {
	// Clock is the machine's if it is nil.
	Clock clock.Source
	// Limits and WrapLog are as in wal.Options.
	Limits  wal.Limits
	WrapLog func(wal.Device) wal.Device
	// BundleBytes is as in package packed.
	BundleBytes int
	// MinExpired is the fewest rows that are dropped by range, or zero for the default.
	MinExpired int
	// EagerFilter builds the key filter at Open. Tests seldom miss often enough to earn one.
	EagerFilter bool
}

// Store is an open file. It is safe for concurrent use.
type Store struct {
	*clock.Clock
	config  driver.Config
	opts    Options
	db      *boltfile.File
	readers boltfile.Readers[*layout.Table]
	journal *wal.Journal

	// journalRequired means that Open fails if no log can lie beside the file.
	journalRequired bool
	// stopProgress ends what keepProgress started, if anything.
	stopProgress func()

	committer
	room    room
	filter  filterState
	pending pendingState
	outbox  outboxState
	faults  logonce.Faults

	// savedClock is the reading in the file's last commit.
	savedClock atomic.Pointer[clock.Reading]
	// gap is nil if the file has none.
	gap atomic.Pointer[driver.Gap]
	// superseded is written only during Open.
	superseded map[driver.ID]driver.Row
}

// What a Store can do beside keeping rows.
var _ interface {
	driver.Driver
	driver.Auditor
	driver.Encrypter
	driver.Exclusive
	driver.Limiter
	driver.Expirer
	driver.Housekeeper
	driver.Maintainer
	driver.Outbox
} = (*Store)(nil)

// Open opens the file at path, or creates it, and locks it. A file that it refuses is left as it was.
func Open(path string, config driver.Config, opts Options) (*Store, error) {
	// A log is made after its file, so this order is safe beside another creator.
	orphanLog := wal.Orphan(path + wal.Suffix)
	if orphanLog != nil && missing(path) {
		return nil, orphanLog
	}
	db, err := boltfile.Open(path, boltfile.Options{
		ReadOnly:   config.ReadOnly,
		MustExist:  config.MustExist,
		LockWait:   config.LockWait,
		ReaderWait: config.ReaderWait,
		Salvage:    config.Salvage,
		Init:       layout.Create,
		Verify:     layout.Verify,
		Created:    func(path string) { config.Logger.Info("onceward: created a new file, with no records", "path", path) },
	})
	if err != nil {
		return nil, err
	}
	if opts.Clock == nil {
		opts.Clock = clock.System()
	}
	if config.Keys == nil {
		config.Keys = driver.NoKeys{}
	}
	if opts.Limits == (wal.Limits{}) {
		opts.Limits = limitsFor(config.MaxBytes)
	}
	s := &Store{config: config, opts: opts, db: db, outbox: outboxState{changed: make(chan struct{}, 1)}}
	s.readers.File, s.readers.Prepare = db, func(tx *bbolt.Tx) *layout.Table { return layout.Peek(tx, db) }
	if err := s.chooseMode(); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	s.initCommitter()

	saved, err := s.readSaved()
	if config.Salvage && errors.Is(err, wal.ErrMissing) {
		db.Condemn(err)
	} else if err != nil && !s.Wrecked() {
		return nil, errors.Join(err, db.Close())
	}
	if err := s.acceptKeyring(); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	if err := s.resume(saved); err != nil {
		s.journal.Abandon()
		s.readers.Pause()
		return nil, errors.Join(err, db.Close())
	}
	if s.config.Journal && !s.Wrecked() {
		s.stopProgress = s.keepProgress()
	}
	return s, nil
}

func missing(path string) bool {
	_, err := os.Stat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// savedState is what the file and its log hold beside rows.
type savedState struct {
	head     layout.Head
	jumps    []clock.Jump
	gap      driver.Gap
	recovery *wal.Recovery
}

// readSaved returns the zero savedState with an error.
func (s *Store) readSaved() (saved savedState, err error) {
	err = s.db.View(func(tx *bbolt.Tx) (err error) {
		if doubt := s.db.Doubt(); doubt != "" {
			s.config.Logger.Error("onceward: damage found", "path", s.db.Path(), "error", doubt)
		}
		saved.jumps, err = layout.ReadJumps(tx)
		if err != nil && !s.config.Salvage {
			return err
		}
		if saved.gap, err = layout.ReadGap(tx); err != nil {
			return err
		}
		saved.head, saved.recovery, err = recoverLog(tx, s.db.Path())
		return err
	})
	if err != nil {
		return savedState{}, err
	}
	return saved, nil
}

// recoverLog returns the file's head, and what its log adds to it.
func recoverLog(tx *bbolt.Tx, path string) (head layout.Head, r *wal.Recovery, err error) {
	if err := layout.GetHeader(tx, layout.HeadKey, &head); err != nil {
		return head, nil, err
	}
	binding, err := layout.ReadBinding(tx)
	if err != nil {
		return head, nil, err
	}
	r, err = wal.Recover(path+wal.Suffix, binding, head)
	if err == nil && binding.Needed {
		err = r.Require(path+wal.Suffix, layout.ReadProgress(tx, binding.ID))
	}
	return head, r, err
}

// resume goes on from where the file and its log were left.
func (s *Store) resume(saved savedState) error {
	head, reading := saved.head, saved.head.Clock
	if saved.recovery != nil {
		head = saved.recovery.Head
	}
	if head.Clock.Store > reading.Store { // a crash must not set store time back
		reading = head.Clock
	}
	s.Clock = clock.Resume(reading, saved.jumps, s.opts.Clock, s.config.Logger)
	s.head.Store(&head)
	s.savedClock.Store(&saved.head.Clock)
	s.setGap(saved.gap)
	s.journal = wal.New(journalFile{s}, saved.recovery, wal.Options{
		Path: s.db.Path() + wal.Suffix, Logger: s.config.Logger, Limits: s.opts.Limits, WrapDevice: s.opts.WrapLog,
	})
	if s.Wrecked() {
		return nil
	}
	s.openData()
	if s.config.ReadOnly {
		return s.findSuperseded()
	}

	// A process that was killed may have left its last commit unflushed. This one flushes it
	// before any of it is replayed. On a full disk the store opens all the same.
	err := s.saveClock(context.Background())
	if errors.Is(err, driver.ErrFull) {
		err = s.db.Sync()
		if s.Downtime(reading.Store).Uncounted > 0 {
			// The journal could save the later time without its jump, so the downtime is dropped.
			s.Clock = clock.Resume(clock.Reading{Store: reading.Store}, saved.jumps, s.opts.Clock, s.config.Logger)
		}
	}
	if err != nil {
		return err
	}
	if err := s.journal.Resume(saved.recovery); err != nil {
		return err
	}
	if err := s.startJournal(saved.recovery); err != nil {
		return err
	}
	if err := s.findSuperseded(); err != nil {
		return err
	}
	if s.opts.EagerFilter {
		_ = s.buildFilter(context.Background()) // a damaged file does without
	}
	return nil
}

// findSuperseded looks for running rows whose keys have a later row. A disk that dropped a
// write can show an attempt as running after it has ended, and so hide its outcome.
func (s *Store) findSuperseded() error {
	ctx := context.Background()
	s.superseded = map[driver.ID]driver.Row{}
	for row, err := range driver.Rows(ctx, s, driver.Query{Set: driver.AllRunning, Limit: driver.PageRows}) {
		if err == nil && row.Damage == nil {
			err = s.readers.Peek(func(t *layout.Table) error {
				if later := t.Superseding(&row); later.State != driver.Absent {
					s.superseded[row.ID] = later
				}
				return nil
			})
		}
		if err != nil {
			return err
		}
	}
	if len(s.superseded) == 0 || s.config.ReadOnly {
		return nil
	}
	err := s.writeRows(ctx, func(w *writeTx) error {
		for id := range s.superseded {
			if err := w.DeleteRunningCopy(id); err != nil {
				return err
			}
		}
		return nil
	})
	if s.config.Salvage {
		return nil // what is left is for the repair
	}
	return err
}

// Superseded implements driver.Exclusive.
func (s *Store) Superseded() map[driver.ID]driver.Row { return s.superseded }

// Path implements driver.Exclusive.
func (s *Store) Path() string { return s.db.Path() }

// Revision implements driver.Exclusive.
func (s *Store) Revision() uint64 { return s.head.Load().Revision }

// Get implements driver.Driver.
func (s *Store) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	return s.journal.Get(ctx, id)
}

// Scan implements driver.Driver.
func (s *Store) Scan(ctx context.Context, q driver.Query) (driver.Page, error) {
	return s.journal.Scan(ctx, q)
}

// Usage implements driver.Driver.
func (s *Store) Usage(context.Context) (u driver.Usage, err error) {
	_, live := s.expiry()
	u.Rows, u.UsedBytes, u.QuotaBytes = live.Rows, s.used(), s.config.MaxBytes
	if u.Bytes, err = s.db.Size(); err != nil {
		return u, err
	}
	if info, err := os.Stat(s.db.Path() + wal.Suffix); err == nil {
		u.Bytes += info.Size()
	}
	u.Backlog, err = s.journal.Backlog(s.Now())
	return u, err
}

// used returns what counts towards the quota.
func (s *Store) used() int64 { return s.db.Used() + s.journal.Pending() }

// Admit implements driver.Limiter.
func (s *Store) Admit(newKey bool) error {
	if gap := s.gap.Load(); gap != nil {
		return fmt.Errorf("%w: %v; to accept that retries of that work run again, "+
			"run 'onceward restore FILE --db FILE --yes', or call Store.AcceptGap", driver.ErrGap, gap)
	}
	if newKey && s.used() >= s.config.MaxBytes {
		return fmt.Errorf("%w of %d bytes; raise MaxBytes, shorten the retention or purge", driver.ErrQuota, s.config.MaxBytes)
	}
	return nil
}

// Setting implements driver.Driver.
func (s *Store) Setting(_ context.Context, name string) (value string, err error) {
	err = s.withView(nil, func(view *layout.View) (err error) {
		value, err = view.ReadSetting(name)
		return err
	})
	return value, err
}

// SetSetting implements driver.Driver.
func (s *Store) SetSetting(ctx context.Context, name, value string) error {
	return s.write(ctx, func(w *writeTx) error { return layout.WriteSetting(w.Tx, name, value) })
}

// Tasks implements driver.Housekeeper.
func (s *Store) Tasks() []func(context.Context) {
	return []func(context.Context){s.keepClock, s.watchFile, s.keepFilter}
}

func (s *Store) saveClock(ctx context.Context) error {
	return s.write(ctx, func(*writeTx) error { return nil })
}

// keepClock saves the clock of an idle file, if the saved reading has gone stale.
func (s *Store) keepClock(ctx context.Context) {
	if s.Read().Outdates(*s.savedClock.Load()) {
		_ = s.saveClock(ctx) // tried again on the next tick, and Health reports the cause
	}
}

// Close implements driver.Driver.
func (s *Store) Close() error {
	// A function that is running may still record its outcome.
	resume, err := s.holdTransactions(context.Background())
	if err != nil {
		return err
	}
	defer resume()
	s.writer.LockNoCancel()
	defer s.writer.Unlock()
	if s.stopProgress != nil {
		s.stopProgress()
	}
	if errors.Is(s.journal.Failed(), driver.ErrClosed) {
		return nil
	}
	// Store time that is not saved only makes records last longer, so a failure is ignored.
	if saved := s.savedClock.Load(); s.Now().Sub(saved.Store) >= time.Second || s.Read().Outdates(*saved) {
		_ = s.saveClock(context.Background())
	}
	err = s.journal.Close()
	s.readers.Pause()
	return errors.Join(err, s.db.Close())
}

// journalFile is the bbolt file as the journal sees it, without the overlay.
type journalFile struct{ *Store }

func (f journalFile) Named() error { return f.db.Named() }

func (f journalFile) Failed() error {
	if f.config.ReadOnly {
		return driver.ErrReadOnly
	}
	return f.db.Failed()
}

func (f journalFile) Get(ctx context.Context, id driver.ID) (row driver.Row, err error) {
	if f.filter.definitelyAbsent(id) {
		return driver.Row{ID: id}, nil
	}
	err = f.readers.Peek(func(t *layout.Table) error {
		found, err := t.Get(id)
		if err != nil {
			return err
		}
		f.db.Resident.Touched(t.Tx, len(found.Data))
		if err := driver.CheckRowSize(ctx, len(found.Data)); err != nil {
			return err
		}
		row = found
		row.Data = bytes.Clone(found.Data)
		// Only a row of the commit in flight waits for its flush. A row that this commit deletes
		// may be reported absent early: whatever is done about that is a write, and comes after it.
		if row.Revision > f.Revision() {
			return f.db.AwaitDurable(t.Tx)
		}
		return nil
	})
	if err == nil && row.State == driver.Absent {
		f.filter.misses.Add(1)
	}
	return row, err
}

func (f journalFile) Scan(ctx context.Context, q driver.Query) (page driver.Page, err error) {
	if err := ctx.Err(); err != nil {
		return page, err
	}
	err = f.db.View(func(tx *bbolt.Tx) error {
		page = layout.Open(tx).Scan(q)
		return nil
	})
	return page, err
}

func (f journalFile) Backlog(now driver.Time, hidden func(driver.ID) bool) (n int64, err error) {
	err = f.db.Peek(func(tx *bbolt.Tx) error {
		n = layout.Open(tx).Backlog(now, hidden)
		return nil
	})
	return n, err
}
