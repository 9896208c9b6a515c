package filestore

// The committer is the one way in which rows change, and in which a transaction's edits (see
// tx.go) are written. The invariants:
//
//  1. Swaps wait in one queue, and the holder of one lock takes them a group at a time.
//  2. Each swap is checked once, against the group so far, the overlay and the file. That
//     yields a list of changes, each with its revision, and the head that follows from them.
//  3. The list goes to the log or straight to the file. That is the only branch.
//  4. A change goes straight to the file only with or after the whole overlay, so no frame
//     is ever replayed over a later write.
//  5. A frame is written only once the file holds room for it. Otherwise the log is retired,
//     which gives its space back, and the file decides which changes still fit.
//  6. Nothing is reported, to a writer or a reader, before it is durable.
//  7. A swap's audit entry is an edit in the same list, so it is durable if and only if the swap is.

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/groupcommit"
)

const (
	// maxFileGroupBytes bounds a group that goes straight to the file, where each swap
	// weighs its data and the page that it dirties.
	maxFileGroupBytes = 32 << 20
	// logSwapBytes is what a swap weighs in a group for the log, beside its data. It keeps a
	// group of deletions, which are looked up one by one, to a few tens of milliseconds.
	logSwapBytes = 256
	// renewEvery is how often a log is tried for after the disk had no room for one.
	renewEvery = time.Second

	indexBroken = "onceward: the index is broken, so some keys are refused until a repair; run check"
)

// errNothing rolls back a transaction that has nothing to write, because even an empty
// commit costs two flushes.
var errNothing = errors.New("nothing to write")

type committer struct {
	queue     groupcommit.Queue[submission]
	pins      pins
	txs       transactions
	swapBytes int
	writer    ctxmutex.Mutex
	// head is as of the last change that was acknowledged. Only the holder of writer replaces it.
	head atomic.Pointer[layout.Head]
	// appendingSince is set while a frame is being written.
	appendingSince atomic.Pointer[time.Time]
	// These belong to the holder of writer.
	batch   batch
	renewAt time.Time
}

// submission is what one caller queues: some swaps, or a transaction.
type submission struct {
	swaps []*driver.Swap
	tx    *txWrite
}

// request succeeds or fails as one. It is a swap, or a transaction and its swap if it has one.
type request struct {
	swap *driver.Swap
	tx   *txWrite
}

func (r request) setResult(err error) {
	if r.tx != nil {
		r.tx.err = err
	} else {
		r.swap.Err = err
	}
}

func (s *Store) initCommitter() {
	s.writer, s.batch.latest = ctxmutex.New(), map[driver.ID]layout.Version{}
	s.batch.audited = map[*driver.AuditEntry]int{}
	s.pins.held = map[driver.ID]chan struct{}{}
	s.txs.running, s.txs.edits = ctxmutex.New(), layout.NewEdits()
	s.queue.Flush = s.commitGroup
	s.queue.MaxWeight, s.swapBytes = maxFileGroupBytes, boltfile.PageSize
	if s.config.Journal {
		s.queue.MaxWeight, s.swapBytes = wal.MaxFrameBytes, logSwapBytes
	}
}

// Swap implements driver.Driver. It queues the swaps, in parts that each fit in a group.
func (s *Store) Swap(ctx context.Context, swaps ...*driver.Swap) {
	for len(swaps) > 0 {
		n, weight := 1, s.weigh(swaps[0])
		for n < len(swaps) && weight+s.weigh(swaps[n]) <= s.queue.MaxWeight {
			weight += s.weigh(swaps[n])
			n++
		}
		var err error
		if weight > wal.MaxRowBytes {
			err = s.journal.Shrink(ctx) // so that others do not wait for the whole overlay
		}
		if err == nil {
			err = s.queue.Submit(ctx, submission{swaps: swaps[:n]}, weight)
		}
		if err != nil {
			driver.Fail(swaps[:n], err)
		}
		s.swapAfterPins(ctx, swaps[:n])
		swaps = swaps[n:]
	}
}

// swapAfterPins queues again each swap that met a transaction's row, once that has ended.
func (s *Store) swapAfterPins(ctx context.Context, swaps []*driver.Swap) {
	var again []*driver.Swap
	for _, swap := range swaps {
		if !errors.Is(swap.Err, errPinned) {
			continue
		}
		swap.Err = s.pins.await(ctx, swap.Row.ID)
		if swap.Err == nil {
			again = append(again, swap)
		}
	}
	s.Swap(ctx, again...)
}

func (s *Store) weigh(swap *driver.Swap) int {
	return s.swapBytes + len(swap.Row.Scope) + len(swap.Row.Key) + len(swap.Row.Data) + auditBytes(swap)
}

func (s *Store) commitGroup(submissions []submission) {
	group := make([]request, 0, len(submissions))
	for _, sub := range submissions {
		if sub.tx != nil {
			group = append(group, request{swap: sub.tx.swap, tx: sub.tx})
		}
		for _, swap := range sub.swaps {
			group = append(group, request{swap: swap})
		}
	}
	s.journal.Pace()
	s.writer.LockNoCancel()
	defer s.writer.Unlock()
	group = s.pins.beginGroup(group)
	defer s.pins.endGroup()
	if len(group) > 0 {
		s.commit(group)
	}
	for _, r := range group {
		if r.tx != nil {
			r.tx.finish()
		}
	}
}

// commit gives each request its result. If the group fails and leaves no trace, it is halved
// until the requests at fault are alone, so that a damaged page or a response too large for the
// disk costs nobody else their write. The caller holds s.writer.
func (s *Store) commit(group []request) {
	toLog, noNewWork, err := s.prepare(group)
	if err != nil {
		for _, r := range group {
			r.setResult(err)
		}
		return
	}
	b := &s.batch
	b.reset(*s.head.Load())
	for _, r := range group {
		if r.tx != nil {
			r.tx.err = b.checkTx(r.tx, s.version, noNewWork)
		} else {
			r.swap.Err = b.check(r.swap, s.version, noNewWork)
		}
	}
	if len(b.changes) == 0 && len(b.edits) == 0 {
		return
	}
	if !s.addAuditEdits(b) {
		toLog = false
	}
	if len(b.edits) > 0 {
		b.head.Revision++ // so that recovery can tell whether the file lacks them
	}
	startsWork := len(b.changes) > 0 && b.changes[0].StartsWork()

	switch err := s.flush(b, toLog); {
	case err == nil:
		b.countAudited()
	case len(group) > 1 && !errors.Is(err, boltfile.ErrFailed) && !errors.Is(err, driver.ErrClosed):
		s.commit(group[:len(group)/2])
		s.commit(group[len(group)/2:])
	default:
		if startsWork {
			s.noteRefusal(err)
		}
		for _, r := range group {
			if r.tx != nil {
				r.tx.inDoubt = r.tx.err == nil && errors.Is(err, boltfile.ErrFailed)
			}
			r.setResult(err)
		}
	}
}

// prepare readies the log for a group. It returns whether the group may go there, why no
// work may start if that is so, and an error if nothing at all can be written.
func (s *Store) prepare(group []request) (toLog bool, noNewWork, err error) {
	ctx := context.Background()
	if err := s.journal.Failed(); err != nil {
		return false, nil, err
	}
	// While checkpoints fail, what room is left goes to the rows that are there already.
	stall := s.journal.Stalled(ctx)
	if stall != nil && (!errors.Is(stall, driver.ErrFull) || s.journal.Full()) {
		return false, nil, stall
	}
	if stall == nil && !s.journal.Logging() && time.Now().After(s.renewAt) {
		s.renewAt = time.Now().Add(renewEvery)
		_ = s.renewLog() // the file takes the write meanwhile, or says why it cannot
	}
	if err := s.journal.Displaced(); err != nil {
		return false, err, nil
	}
	if stall == nil && s.journal.Logging() {
		if err := s.holdRoom(0, group); errors.Is(err, driver.ErrFull) {
			stall = s.journal.Retire(ctx)
		} else if err != nil {
			return false, nil, err
		}
	}
	if err := s.journal.Failed(); err != nil {
		return false, nil, err
	}
	toLog = s.journal.Logging() && !slices.ContainsFunc(group, request.skipsLog)
	if stall != nil || !slices.ContainsFunc(group, request.mayStartWork) {
		return toLog, stall, nil
	}
	return toLog, s.db.Displaced(), s.db.Intact()
}

// skipsLog reports whether the request must go straight to the file.
func (r request) skipsLog() bool {
	if r.tx != nil {
		return r.tx.direct
	}
	return len(r.swap.Row.Data) > wal.MaxRowBytes
}

// mayStartWork is false of a request that starts none, whatever its row is now.
func (r request) mayStartWork() bool {
	if r.tx != nil {
		return r.tx.priority == application
	}
	return r.swap.From == 0 || r.swap.Row.State == driver.Running
}

// renewLog retires the old log, and starts a new one if one is wanted.
func (s *Store) renewLog() error {
	if err := s.journal.Retire(context.Background()); err != nil || !s.config.Journal {
		return err
	}
	// A nearly full disk must not see a log made and retired every second.
	if err := s.holdRoom(wal.FirstSize, nil); err != nil {
		return err
	}
	return s.journal.Start()
}

// batch is a list of changes that have passed their check.
type batch struct {
	changes []*layout.Change
	// edits are those of transactions, in their order, and priority is that of the least urgent.
	edits    []*layout.Edit
	priority priority
	// requests counts the swaps and transactions.
	requests int
	head     layout.Head
	// latest has the version that the changes leave of each row.
	latest map[driver.ID]layout.Version
	// audited counts the changes that each audit entry tells of.
	audited map[*driver.AuditEntry]int
}

func (b *batch) reset(head layout.Head) {
	for _, c := range b.changes {
		delete(b.latest, c.ID) // clear would cost as much as the largest batch ever
	}
	clear(b.changes)
	clear(b.audited)
	b.changes, b.head = b.changes[:0], head
	b.edits, b.priority, b.requests = nil, essential, 0
}

// check adds a swap to the batch and gives it its revision, unless it is stale. stored finds
// a row that the batch has not changed. noNewWork, if set, refuses a swap that starts work.
func (b *batch) check(swap *driver.Swap, stored func(driver.ID) (layout.Version, error), noNewWork error) (err error) {
	c := &layout.Change{Row: driver.Row{ID: swap.Row.ID}}
	if swap.Row.State != driver.Absent {
		c.Row = swap.Row
	}
	was, changed := b.latest[c.ID]
	if !changed {
		if was, err = stored(c.ID); err != nil {
			return err
		}
	}
	c.Was = was
	if was.Revision != swap.From {
		return driver.ErrConflict
	}
	if noNewWork != nil && c.StartsWork() {
		return noNewWork
	}
	b.head.Add(c)
	b.requests++
	if swap.Audit != nil {
		b.audited[swap.Audit]++
	}
	swap.Row.Revision = c.Revision
	b.changes, b.latest[c.ID] = append(b.changes, c), c.Version()
	return nil
}

// version returns a row's version as of the last change that was acknowledged. The caller
// holds s.writer, so a row that is not in the overlay stays as it is in the file.
func (s *Store) version(id driver.ID) (v layout.Version, err error) {
	if c := s.journal.Find(id); c != nil {
		return c.Version(), nil
	}
	if s.filter.definitelyAbsent(id) {
		return v, nil
	}
	err = s.readers.Peek(func(t *layout.Table) (err error) {
		v, err = t.Version(id)
		return err
	})
	return v, err
}

// flush makes a batch durable: in the log if it may and that has a place for it, and otherwise in the file.
func (s *Store) flush(b *batch, toLog bool) error {
	s.filter.add(b.changes)
	var err error
	if toLog {
		err = s.flushToLog(b)
	}
	if !toLog || errors.Is(err, wal.ErrNoPlace) {
		err = s.flushToFile(b)
	}
	if err == nil {
		s.head.Store(new(b.head))
	}
	return err
}

func (s *Store) flushToLog(b *batch) error {
	b.head.Clock = s.Read()
	s.appendingSince.Store(new(time.Now()))
	defer s.appendingSince.Store(nil)
	return s.journal.Append(b.changes, b.edits, b.head)
}

func (s *Store) flushToFile(b *batch) error {
	if err := s.journal.Checkpoint(context.Background()); err != nil {
		return err
	}
	return s.write(context.Background(), func(w *writeTx) error { return w.writeBatch(b) })
}

// writeTx is a write transaction on the file.
type writeTx struct {
	*layout.Table
	// priority and largestRow describe the changes so far, for the room that they may use.
	priority   priority
	largestRow int64
}

func (w *writeTx) writeBatch(b *batch) error {
	w.lower(b.priority)
	if b.requests > 1 {
		w.lower(ordinary) // the last of the room goes to one request at a time
	}
	if b.requests > 1 && b.priority == application {
		w.lower(newWork) // or it could take the room that another's deletion may
	}
	if err := w.ApplyEdits(b.edits); err != nil {
		return err
	}
	for _, c := range b.changes {
		w.rank(c)
		if err := w.Write(c); err != nil {
			return err
		}
	}
	w.Head = b.head
	return nil
}

// write runs fn in a transaction, and commits it with the head unless fn fails. Every change
// to what the file holds goes through here. One that changes rows needs the committer's lock,
// unless it is a checkpoint's.
func (s *Store) write(ctx context.Context, fn func(*writeTx) error) error {
	if err := s.journal.Failed(); err != nil {
		return err
	}
	if s.db.RemapsOften() {
		s.readers.Pause()
		defer s.readers.Resume()
	} else {
		s.readers.Release()
	}
	var (
		w          writeTx
		committing bool
	)
	err := s.db.Update(ctx, func(tx *bbolt.Tx) (err error) {
		if w.Table, err = layout.OpenForWrite(tx, s.db); err != nil {
			return err
		}
		if err := fn(&w); err != nil {
			return err
		}
		w.Head.Clock = s.Read()
		if err := errors.Join(w.Save(), layout.WriteJumps(tx, s.Jumps()), layout.RaiseVersion(tx)); err != nil {
			return err
		}
		committing = true
		return s.reserveRoom(&w)
	}, func() {
		s.savedClock.Store(new(w.Head.Clock))
		s.noteCommit(&w)
		if w.Barred > 0 {
			s.filter.drop()
			s.config.Logger.Error(indexBroken, "keys", w.Barred)
		}
	})
	if committing || errors.Is(err, driver.ErrDamaged) {
		s.room.suspect.Store(err != nil)
	}
	return err
}

// exclusively runs fn as the committer, with little or nothing left in the overlay.
func (s *Store) exclusively(ctx context.Context, fn func() error) error {
	if err := s.journal.Shrink(ctx); err != nil {
		return err
	}
	if err := s.writer.Lock(ctx); err != nil {
		return err
	}
	defer s.writer.Unlock()
	if err := s.journal.Failed(); err != nil {
		return err
	}
	return fn()
}

// writeRows is write for a transaction that sees every acknowledged row, and may change rows.
func (s *Store) writeRows(ctx context.Context, fn func(*writeTx) error) error {
	return s.exclusively(ctx, func() error {
		if err := s.journal.Checkpoint(ctx); err != nil {
			return err
		}
		var head layout.Head
		err := s.write(ctx, func(w *writeTx) error {
			err := fn(w)
			head = w.Head
			return err
		})
		if err == nil {
			s.head.Store(&head)
		}
		return err
	})
}

// EditFile is writeRows for the tests of other packages, which arrange what a file holds.
func (s *Store) EditFile(ctx context.Context, fn func(*layout.Table) error) error {
	return s.writeRows(ctx, func(w *writeTx) error { return fn(w.Table) })
}
