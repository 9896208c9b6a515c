package onceward

// A full disk must not cost work that has run its outcome. So the file holds room for
// every running record (see internal/boltfile), and writes are refused in order of priority
// as room runs out: first new work, then responses, and last of all outcomes and deletions.

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/storage"
)

const (
	// outcomeRoom is held for each running record. It covers an outcome that adds half as much: the longest cause, or a small response.
	outcomeRoom = 10 << 10
	// The room held for each running record's response follows the rows written lately, within these bounds.
	minResponseRoom, maxResponseRoom = 4 << 10, 2 << 20
	// spareRoom is for what nobody reserved: a larger response than usual, a note, a verdict.
	spareRoom = 128 << 10
	// resumeRoom is needed beside all that before refusals end, so that they do not come and go.
	resumeRoom = 128 << 10
)

// priority says how much of the held room a commit may use. A commit has that of its least urgent change.
type priority uint8

const (
	// essential may use all of it. It is for one bare outcome or deletion, and for the file's own upkeep.
	essential priority = iota
	// ordinary leaves room for the bare outcome of each running record.
	ordinary
	// application is for Store.Update. It leaves room for their responses too, unless it deletes.
	application
	// newWork leaves room for their responses too.
	newWork
	// probing is for Health, which must fail no later than new work does.
	probing
)

// lower gives the commit priority p, unless it has a less urgent one.
func (t *table) lower(p priority) { t.priority = max(t.priority, p) }

// weigh sets the commit's priority for the replacement of the row at old.
func (t *table) weigh(old location, row *storage.Row) {
	t.largestRow = max(t.largestRow, int64(len(row.Data)))
	switch {
	case journal.Starts(old.state, row.State):
		t.lower(newWork)
	case row.State == storage.Absent:
	case old.state == storage.Completed || old.state == storage.Failed: // it loses its response
	case old.state == storage.Running && len(row.Data) <= len(old.value)+outcomeRoom/2:
	default:
		t.lower(ordinary)
	}
}

// room is what a file remembers of its need for space.
type room struct {
	// usualRow follows the size of rows: up at once, and down slowly.
	usualRow atomic.Int64
	// refusing means that new work was refused for lack of room, and none was taken since.
	refusing atomic.Bool
	// suspect means that the last write failed, and not because its caller rolled it back.
	suspect atomic.Bool
}

// observe follows a write whose largest row had so many bytes.
func (r *room) observe(row int64) {
	usual := r.usualRow.Load()
	r.usualRow.Store(max(min(row, maxResponseRoom), usual-usual/256))
}

// forOutcomes returns the room that an ordinary commit must leave.
func (r *room) forOutcomes(running int64) int64 { return (max(running, 0) + 1) * outcomeRoom }

// forResponses returns the room that new work must leave. A row may take twice its size in
// pages, and its commit copies up to four others that share its leaf.
func (r *room) forResponses(running int64) int64 {
	usual := r.usualRow.Load()
	each := min(max(2*usual, minResponseRoom), maxResponseRoom)
	return r.forOutcomes(running) + max(running, 0)*each + 4*usual + spareRoom
}

// reserve comes last in every write, and refuses one that may not be made.
func (f *file) reserve(t *table) error {
	running := t.head.Rows[storage.Running]
	var leave boltfile.Leave
	switch t.priority {
	case essential:
	case ordinary:
		leave.Bytes = f.room.forOutcomes(running)
	case application:
		leave = boltfile.Leave{Bytes: f.room.forResponses(running), IfDeleting: f.room.forOutcomes(running)}
	case newWork:
		leave.Bytes = f.room.forResponses(running)
		if f.room.refusing.Load() {
			leave.Bytes += resumeRoom
		}
	case probing:
		leave.Bytes = f.room.forResponses(running+1) + resumeRoom
	}
	leave.Entry = f.room.usualRow.Load()
	return f.db.Reserve(t.tx, leave)
}

// committed follows every durable write.
func (f *file) committed(t *table) {
	f.room.observe(t.largestRow)
	if t.priority >= newWork && f.room.refusing.Swap(false) {
		f.logger.Info("onceward: the disk has room again", "path", f.db.Path())
	}
}

// refusedWork follows the refusal of new work that shared its commit with no other.
func (f *file) refusedWork(err error) {
	if errors.Is(err, boltfile.ErrFull) && !f.room.refusing.Swap(true) {
		f.logger.Error("onceward: the disk is full, so new keys are refused", "path", f.db.Path(), "error", err.Error())
	}
}

// holdForRunning holds room for the outcomes of running work at once. The next write holds the rest.
func (f *file) holdForRunning(ctx context.Context) {
	if running := f.head.Load().Rows[storage.Running]; running > 0 && !f.wrecked() {
		_ = f.db.Hold(ctx, f.room.forOutcomes(running)) // the next write tries again, and reports it
	}
}

// Hold asks for twice the rows' size, since they may leave their pages half empty.
func (b journalBase) Hold(bytes, largestRow, running int64) error {
	if b.room.refusing.Load() {
		return boltfile.ErrFull // the file itself decides when refusals end
	}
	needed := 2*(bytes+largestRow) + b.room.forResponses(running)
	if err := b.db.Hold(context.Background(), needed); err != nil {
		return err
	}
	b.room.observe(largestRow)
	return nil
}

// lacksRoom reports whether a write failed for lack of room, and left no trace.
func lacksRoom(err error) bool { return errors.Is(err, boltfile.ErrFull) }
