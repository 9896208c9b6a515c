package filestore

// A transaction's function reads a snapshot of the file under the edits that are not there yet, and
// writes only edits of its own. Those go to the committer, as swaps do. The invariants:
//
//  1. One function runs at a time, and sees the edits of all before it, durable or not.
//  2. Transactions reach the committer in the order in which their functions ran.
//  3. If one is not written, neither is any that has seen its edits. To keep that rare, its row is
//     pinned, and the next function waits for the result of one that the disk may have no room for.
//  4. A transaction that writes nothing, or is rolled back, ends only when all that it has seen is durable.
//  5. View sees only what is durable.
//  6. One that meets a damaged page goes straight to the file, where it fails alone. In the log it
//     would stop every checkpoint, and so every write.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/ctxmutex"
	"github.com/onceward/onceward/internal/filestore/appdata"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/uuid"
)

// maxSkipped is how many deleted keys a search may pass before it asks for the checkpoint that removes them.
const maxSkipped = 128

// Bucket is a bucket of the application's data.
type Bucket = appdata.Bucket

// Cursor moves over a Bucket.
type Cursor = appdata.Cursor

type transactions struct {
	// unmigrated means that the file may have data where format 1 keeps it.
	unmigrated atomic.Bool
	// running is held while a function runs, and guards the rest.
	running ctxmutex.Mutex
	// queued has the transactions that were not durable at the last look, in order. edits and
	// bytes are theirs together.
	queued []*txWrite
	edits  *layout.Edits
	bytes  int64
}

// txWrite is what a transaction gives the committer.
type txWrite struct {
	edits []*layout.Edit
	// swap is nil if it changes no row. mayExpire means that the row which it replaces may be dropped meanwhile.
	swap      *driver.Swap
	mayExpire bool
	// bytes is the size of the edits.
	bytes    int64
	deletes  bool
	priority priority
	// direct means that it goes straight to the file.
	direct bool
	// after is the last transaction whose edits it has seen before they were durable, or nil.
	after *txWrite

	// err and inDoubt are final once done is closed.
	err     error
	inDoubt bool
	done    chan struct{}
}

func (w *txWrite) finish() {
	w.after = nil // or each would keep all before it alive
	close(w.done)
}

func (w *txWrite) finished() bool {
	select {
	case <-w.done:
		return true
	default:
		return false
	}
}

// earlierFailure returns an error if the transaction has seen edits that were not written.
func (w *txWrite) earlierFailure() error {
	if w.after == nil || w.after.err == nil {
		return nil
	}
	if _, explained := errors.AsType[earlierError](w.after.err); explained {
		return w.after.err
	}
	return earlierError{w.after.err}
}

type earlierError struct{ cause error }

func (e earlierError) Error() string {
	return "nothing was written, because an earlier transaction's commit failed: " + e.cause.Error()
}

func (e earlierError) Unwrap() error { return e.cause }

// add lets later functions see a transaction.
func (t *transactions) add(w *txWrite) {
	t.queued = append(t.queued, w)
	t.bytes += w.bytes
	for _, e := range w.edits {
		t.edits.ReplaceOrInsert(e)
	}
}

// prune forgets the transactions that are durable or doomed, and returns the last of the others, or nil.
func (t *transactions) prune() *txWrite {
	n := 0
	for ; n < len(t.queued) && t.queued[n].finished(); n++ {
		w := t.queued[n]
		if w.err != nil {
			t.queued, t.edits, t.bytes = nil, layout.NewEdits(), 0
			return nil
		}
		t.bytes -= w.bytes
		for _, e := range w.edits {
			if last, _ := t.edits.Get(e); last == e {
				t.edits.Delete(e)
			}
		}
	}
	t.queued = slices.Delete(t.queued, 0, n)
	if len(t.queued) == 0 {
		return nil
	}
	return t.queued[len(t.queued)-1]
}

// holdTransactions waits for those that are under way, and lets no function run until resume is called.
func (s *Store) holdTransactions(ctx context.Context) (resume func(), err error) {
	if err := s.txs.running.Lock(ctx); err != nil {
		return nil, err
	}
	if last := s.txs.prune(); last != nil {
		<-last.done
	}
	return s.txs.running.Unlock, nil
}

// Tx is a transaction on the application's data, its constraints, the outbox and one row.
type Tx struct {
	store *Store
	view  *layout.View
	// cipher is from before the view was taken, so it accepts all that the view shows.
	cipher     driver.Cipher
	unmigrated bool
	data       *Bucket
	row        driver.Row
	// write is nil in a transaction that only reads.
	write    *txWrite
	enqueued bool
}

// Update runs fn once, in a write transaction that sees every earlier one, and commits it unless fn
// fails. id names the row that fn may change, or is zero. settles means that work has run and that
// this records its outcome. ctx bounds only the wait for fn's turn. If the commit may or may not be on
// the disk, the error matches driver.ErrInDoubt. A panic in fn is taken for damage.
func (s *Store) Update(ctx context.Context, id driver.ID, settles bool, fn func(*Tx) error) error {
	tx := Tx{store: s, write: &txWrite{priority: application}}
	if settles {
		tx.write.priority = ordinary
	} else if err := s.displaced(); err != nil {
		return err
	}
	if id != (driver.ID{}) {
		if err := s.pins.pin(ctx, id); err != nil {
			return err
		}
		defer s.pins.unpin(id)
		row, err := s.Get(ctx, id)
		if err != nil {
			return err
		}
		tx.row = row
	}
	if s.txs.unmigrated.Load() {
		resume, err := s.holdTransactions(ctx)
		if err != nil {
			return err
		}
		err = s.migrateData(ctx)
		resume()
		if err != nil {
			return err
		}
	}
	err := s.transact(ctx, &tx, fn)
	if err == nil && tx.enqueued {
		s.WakeRelay()
	}
	return err
}

// transact runs fn in its turn, and commits what it wrote.
func (s *Store) transact(ctx context.Context, tx *Tx, fn func(*Tx) error) (err error) {
	if err := s.txs.running.Lock(ctx); err != nil {
		return err
	}
	w, endTurn, submitted := tx.write, sync.OnceFunc(s.txs.running.Unlock), false
	w.after = s.txs.prune()
	defer func() { // also after runtime.Goexit
		endTurn()
		if submitted || w.after == nil {
			return
		}
		<-w.after.done
		if failure := w.earlierFailure(); failure != nil {
			err = failure
		}
	}()
	if err := s.journal.Failed(); err != nil {
		return err
	}
	tx.cipher = s.cipher()
	err = s.withView(s.txs.edits, func(view *layout.View) error {
		tx.view = view
		if err := fn(tx); err != nil {
			return err
		}
		w.edits = view.Edits()
		w.direct = s.config.Journal && !layout.CanApply(view.Tx, w.edits)
		return nil
	})
	if err != nil {
		return err
	}
	if len(w.edits) == 0 && w.swap == nil {
		return nil
	}
	submitted = true
	s.submit(w, endTurn)
	if w.inDoubt {
		return fmt.Errorf("%w: %w", driver.ErrInDoubt, w.err)
	}
	return w.err
}

// submit returns when w has its result. It may call endTurn before that, to let the next function run.
func (s *Store) submit(w *txWrite, endTurn func()) {
	for _, e := range w.edits {
		w.bytes += int64(e.Size())
		w.deletes = w.deletes || e.Deleted
	}
	size, weight := w.bytes, int(w.bytes)+len(w.edits)*s.swapBytes
	if w.swap != nil {
		size += wal.StoredSize(&w.swap.Row)
		weight += s.weigh(w.swap)
	}
	// Past the quota a deletion must count at once, and it does only in the file.
	w.direct = w.direct || size > wal.MaxRowBytes || w.deletes && s.used() >= s.config.MaxBytes
	w.done = make(chan struct{})
	if w.direct || !s.hasRoomFor(s.txs.bytes+size) {
		// The turn lasts until the result is known, so no other function sees these edits before.
		if w.direct {
			_ = s.journal.Shrink(context.Background()) // so that others do not wait for the whole overlay; the commit reports a failure
		}
		s.queue.SubmitThen(submission{tx: w}, weight, func() {})
		return
	}
	s.txs.add(w)
	s.queue.SubmitThen(submission{tx: w}, weight, endTurn)
}

// errRowMoved is no driver.ErrConflict, after which the caller would run the function again.
var errRowMoved = errors.New("a repair has changed the record meanwhile")

// checkTx is check for a transaction.
func (b *batch) checkTx(w *txWrite, stored func(driver.ID) (layout.Version, error), noNewWork error) error {
	if err := w.earlierFailure(); err != nil {
		return err
	}
	makesRoom := w.deletes && w.swap == nil && errors.Is(noNewWork, driver.ErrFull)
	if noNewWork != nil && w.priority == application && !makesRoom {
		return noNewWork
	}
	if w.swap == nil {
		b.requests++
	} else {
		err := b.check(w.swap, stored, nil)
		if errors.Is(err, driver.ErrConflict) && w.mayExpire {
			w.swap.From = 0
			err = b.check(w.swap, stored, nil)
		}
		if errors.Is(err, driver.ErrConflict) {
			return errRowMoved
		}
		if err != nil {
			return err
		}
	}
	b.edits = append(b.edits, w.edits...)
	b.priority = max(b.priority, w.priority)
	return nil
}

var errMoved = errors.New("a checkpoint began or ended")

// withView runs fn on the file under the journal's edits, and under queued. If that is nil, all
// that fn sees is durable.
func (s *Store) withView(queued *layout.Edits, fn func(*layout.View) error) error {
	for {
		layers, moved := s.journal.Edits()
		if queued != nil && queued.Len() > 0 {
			layers = slices.Insert(layers, 0, queued)
		}
		err := s.db.Peek(func(tx *bbolt.Tx) error {
			if moved() {
				return errMoved
			}
			if queued == nil {
				if err := s.db.AwaitDurable(tx); err != nil {
					return err
				}
			}
			if s.txs.unmigrated.Load() && tx.Bucket(layout.DataBucket) == nil {
				return driver.Damaged(driver.ID{}, "the bucket of the application's data is missing")
			}
			view := layout.NewView(tx, layers...)
			err := fn(view)
			if view.Skipped > maxSkipped {
				s.journal.WantCheckpoint()
			}
			return err
		})
		if !errors.Is(err, errMoved) {
			return err
		}
	}
}

// View runs fn on a durable snapshot.
func (s *Store) View(ctx context.Context, fn func(*Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	unmigrated := s.txs.unmigrated.Load() // before the snapshot, which may be older than the migration's end
	c := s.cipher()
	return s.withView(nil, func(view *layout.View) error { return fn(&Tx{store: s, view: view, cipher: c, unmigrated: unmigrated}) })
}

// Writable is false under View.
func (tx *Tx) Writable() bool { return tx.write != nil }

// Data returns the application's bucket.
func (tx *Tx) Data() *Bucket {
	if tx.data == nil {
		tx.data = appdata.Root(tx.view, tx.cipher, tx.unmigrated)
	}
	return tx.data
}

// Row returns the row that Update was given the ID of.
func (tx *Tx) Row() driver.Row { return tx.row }

// Swap sets what that row becomes. The commit gives the swap its revision.
func (tx *Tx) Swap(swap *driver.Swap) error {
	if swap.Row.ID != tx.row.ID || swap.From != tx.row.Revision {
		return driver.ErrConflict
	}
	tx.write.swap, tx.write.mayExpire = swap, layout.Indexed(tx.row.State) && tx.row.Due != driver.Never
	return nil
}

// Discard rolls back the data, constraints and messages that were written so far.
func (tx *Tx) Discard() { tx.view.Discard() }

// Enqueue puts a message last in its lane, and returns its ID.
func (tx *Tx) Enqueue(topic, key, trace string, body []byte) (string, error) {
	m := layout.Message{Created: tx.store.Now(), ID: uuid.New(), Lane: driver.ID{Scope: topic, Key: key}, Trace: trace, Body: body}
	if err := tx.addMessage(&m, layout.DeliveryState{Due: m.Created}); err != nil {
		return "", err
	}
	return m.PublicID(), nil
}

// addMessage is the one way in which a message enters the outbox.
func (tx *Tx) addMessage(m *layout.Message, st layout.DeliveryState) error {
	m.Encrypt(tx.cipher, &st)
	if err := tx.view.Outbox().Add(m, st); err != nil {
		return layout.AsDamage(err, "the outbox, at topic %q and key %q", m.Lane.Scope, m.Lane.Key)
	}
	tx.enqueued = true
	return nil
}
