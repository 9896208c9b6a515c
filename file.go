package onceward

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/commit"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/recent"
	"github.com/onceward/onceward/internal/storage"
)

const (
	// A group holds at most maxGroupBytes, where a swap weighs its data and the
	// page that it dirties.
	maxGroupBytes = 32 << 20

	indexBroken = "onceward: the index is broken, so some keys are refused until a repair; run check"
)

// errNothing rolls back a transaction that has nothing to write, because even
// an empty commit costs two flushes.
var errNothing = errors.New("nothing to write")

// file fills the storage seam with a bbolt file.
type file struct {
	*clock.Clock
	db      *boltfile.File
	readers boltfile.Readers[*table]
	recent  *recent.Cache
	logger  *slog.Logger
	queue   commit.Queue[[]*storage.Swap]
	head    atomic.Pointer[head] // as of the last durable commit
	room    room
	// journal stands in front of the file, unless it is nil. It is set only by openFile.
	journal *journal.Journal
	// roster is put in place only while the writer's lock is held. misses counts the journal's
	// look-ups that found nothing, since one was last made.
	roster atomic.Pointer[roster]
	misses atomic.Int64
	// filing is where checkpoints go on in the tray, and belongs to the writer. trayShut
	// means that they have met damage, and leave it alone.
	filing   []byte
	trayShut atomic.Bool
	// tending is held for the length of a check, backup, compaction or repair.
	tending chan struct{}

	resident boltfile.ResidentSet
}

func openFile(path string, opts Options, source clock.Source) (*file, error) {
	if err := refuseOrphanLog(path); err != nil {
		return nil, err
	}
	db, err := boltfile.Open(path, boltfile.Options{
		ReadOnly:  opts.ReadOnly,
		MustExist: opts.MustExist,
		LockWait:  opts.LockWait,
		Salvage:   opts.Salvage,
		Init:      createLayout,
		Verify:    verifyLayout,
		Created:   func(path string) { opts.Logger.Info("onceward: created a new file, with no records", "path", path) },
	})
	if err != nil {
		return nil, err
	}
	f := &file{db: db, recent: recent.New(), logger: opts.Logger, tending: make(chan struct{}, 1)}
	f.readers.File, f.readers.Prepare = db, func(tx *bbolt.Tx) *table { return &table{tx: tx} }
	f.queue.Flush, f.queue.MaxWeight = f.flush, maxGroupBytes
	if !f.wrecked() {
		if doubt := db.Doubt(); doubt != "" {
			opts.Logger.Error("onceward: damage found", "path", path, "error", doubt)
		}
		switch err := f.resume(opts, source); {
		case err == nil:
			return f, nil
		case !opts.Salvage || !errors.Is(err, journal.ErrMissing):
			return nil, errors.Join(err, db.Close())
		default:
			db.Condemn(err)
		}
	}
	f.Clock = clock.Resume(clock.Mark{}, nil, source, opts.Logger)
	f.head.Store(&head{})
	return f, nil
}

// wrecked means that only Options.Salvage let the file be opened. It refuses every transaction.
func (f *file) wrecked() bool {
	_, wrecked := f.db.Wreck()
	return wrecked
}

// resume goes on from where the file and its log were left.
func (f *file) resume(opts Options, source clock.Source) error {
	var (
		saved  head
		gaps   []clock.Gap
		replay *journal.Replay
	)
	err := f.db.View(func(tx *bbolt.Tx) (err error) {
		if err = getHeader(tx, headKey, &saved); err != nil {
			return err
		}
		if gaps, err = getGaps(tx); err != nil {
			return err
		}
		replay, err = readLog(tx, f.db.Path(), saved)
		return err
	})
	if err != nil {
		return err
	}
	mark := laterMark(saved.Clock, replay.Head.Clock)
	f.Clock = clock.Resume(mark, gaps, source, opts.Logger)
	f.head.Store(&saved)
	if !opts.ReadOnly {
		// A process that was killed may have left its last commit unflushed. This
		// one flushes it before any of it is replayed. On a full disk the store opens
		// all the same, to recover when there is room.
		if err = f.saveClock(context.Background()); errors.Is(err, boltfile.ErrFull) {
			err = f.db.Sync()
			if f.Downtime(mark.Store).Uncounted > 0 {
				// A journal could save the later time without its gap, so the downtime is dropped.
				f.Clock = clock.Resume(clock.Mark{Store: mark.Store}, gaps, source, opts.Logger)
			}
		}
		if err != nil {
			return err
		}
	}
	if f.journal, err = openJournal(f, replay, opts); journalEverywhere {
		_ = f.makeRoster(context.Background()) // which few tests would earn
	}
	return err
}

// update runs fn on the table in a transaction of its own, and commits it with
// the head unless fn fails.
func (f *file) update(ctx context.Context, fn func(*table) error) error {
	return f.writing(func(write recent.Write) error { return f.transact(ctx, write, fn) })
}

// writing keeps the rows that change touches out of the cache until it returns. By then
// no read may find them as they were, in the file or in the journal.
func (f *file) writing(change func(recent.Write) error) error {
	write := f.recent.Begin()
	err := change(write)
	if !errors.Is(err, boltfile.ErrFailed) {
		write.End()
	}
	return err
}

// transact is update as part of a write. Every write to the file goes through here.
func (f *file) transact(ctx context.Context, write recent.Write, fn func(*table) error) error {
	if f.db.RemapsOften() {
		f.readers.Pause()
		defer f.readers.Resume()
	} else {
		f.readers.Release()
	}
	var (
		t          *table
		committing bool
	)
	err := f.db.Update(ctx, func(tx *bbolt.Tx) (err error) {
		if t, err = writeTable(tx); err != nil {
			return err
		}
		t.db, t.write, t.roster = f.db, write, f.roster.Load()
		if err := fn(t); err != nil {
			return err
		}
		t.head.Clock = f.Mark()
		if err := errors.Join(t.save(), putGaps(tx, f.Gaps()), raiseVersion(tx)); err != nil {
			return err
		}
		committing = true
		return f.reserve(t)
	}, func() {
		if f.head.Store(&t.head); t.barred > 0 {
			f.roster.Store(nil)
		}
	})
	if err == nil && t.barred > 0 {
		f.logger.Error(indexBroken, "keys", t.barred)
	}
	if committing || errors.Is(err, ErrDamaged) {
		f.room.suspect.Store(err != nil)
	}
	if err == nil {
		f.committed(t)
	}
	return err
}

func (f *file) saveClock(ctx context.Context) error {
	return f.update(ctx, func(*table) error { return nil })
}

// keepClock saves the clock if an idle file's mark has gone stale.
func (f *file) keepClock(ctx context.Context) error {
	if !f.Mark().Outdates(f.head.Load().Clock) {
		return nil
	}
	return f.saveClock(ctx)
}

func (f *file) Get(ctx context.Context, id storage.ID) (row storage.Row, err error) {
	err = f.readers.Peek(func(t *table) (err error) {
		if row, err = t.get(id); err != nil {
			return err
		}
		f.resident.Touched(t.tx, len(row.Data))
		if err := storage.CheckRowSize(ctx, len(row.Data)); err != nil {
			row = storage.Row{}
			return err
		}
		row.Data = bytes.Clone(row.Data)
		// Only a row of the commit in flight waits for its flush. A row that this
		// commit deletes may be reported absent early: whatever is done about
		// that is a write, and comes after it.
		if row.Revision > f.head.Load().Revision {
			return f.db.AwaitDurable(t.tx)
		}
		return nil
	})
	return row, err
}

func (f *file) Swap(ctx context.Context, swaps ...*storage.Swap) {
	weight := 0
	for _, s := range swaps {
		weight += len(s.Row.Data) + boltfile.PageSize
	}
	if err := f.queue.Submit(ctx, swaps, weight); err != nil {
		storage.Fail(swaps, err)
	}
}

func (f *file) flush(group [][]*storage.Swap) {
	f.commit(slices.Concat(group...))
}

// commit applies swaps in one transaction. If that fails and leaves no trace, it
// halves them until it has the ones at fault, so that a damaged record or a
// response too large for the disk costs nobody else their write.
func (f *file) commit(swaps []*storage.Swap) {
	var urgency priority
	err := f.update(context.Background(), func(t *table) error {
		if len(swaps) > 1 {
			t.lower(ordinary) // the last of the room goes to one at a time
		}
		t.admits = sync.OnceValue(f.displaced)
		changed := false
		for _, s := range swaps {
			if err := t.swap(s); err != nil {
				return err
			}
			f.resident.Touched(t.tx, len(s.Row.Data))
			changed = changed || s.Err == nil
		}
		if !changed {
			return errNothing
		}
		urgency = t.priority
		return nil
	})
	switch {
	case err == nil, errors.Is(err, errNothing):
	case len(swaps) > 1 && !errors.Is(err, boltfile.ErrFailed) && !errors.Is(err, ErrClosed):
		f.commit(swaps[:len(swaps)/2])
		f.commit(swaps[len(swaps)/2:])
	default:
		if urgency == newWork {
			f.refusedWork(err)
		}
		storage.Fail(swaps, err)
	}
}

func (f *file) Scan(ctx context.Context, q storage.Query) (page storage.Page, err error) {
	if err := ctx.Err(); err != nil {
		return page, err
	}
	err = f.db.View(func(tx *bbolt.Tx) error {
		page = (&table{tx: tx}).scan(q)
		return nil
	})
	return page, err
}

func (f *file) Census(context.Context) (c storage.Census, err error) {
	c.Rows, c.UsedBytes = f.head.Load().Rows, f.db.Used()
	if c.Bytes, err = f.db.Size(); err != nil {
		return c, err
	}
	err = f.db.Peek(func(tx *bbolt.Tx) error {
		c.Backlog = (&table{tx: tx}).backlog(f.Now())
		return nil
	})
	return c, err
}

func (f *file) Close() error {
	f.emptyTray()
	// Store time that is not saved only makes records last longer, so a failure
	// here is no failure of Close.
	if f.Now().Sub(f.head.Load().Clock.Store) >= time.Second || f.Mark().Outdates(f.head.Load().Clock) {
		_ = f.saveClock(context.Background())
	}
	f.readers.Pause()
	err := f.db.Close()
	f.recent.Begin().TouchAll() // never ended, so that every read gets ErrClosed
	return err
}
