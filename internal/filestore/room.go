package filestore

// A full disk must not cost work that has run its outcome. So the file holds room for
// every running record (see package boltfile), and writes are refused in order of priority
// as room runs out: first new work, then responses, and last of all outcomes and deletions.

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

const (
	// bareOutcome is the most that an essential outcome adds to its row: the longest cause, or a small response.
	bareOutcome = 5 << 10
	// outcomeRoom is held for that in each running record, beside a page for the leaf that it may split.
	outcomeRoom = bareOutcome + 1<<10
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
func (w *writeTx) lower(p priority) { w.priority = max(w.priority, p) }

// rank lowers the commit's priority to that of a change which is about to be written.
func (w *writeTx) rank(c *layout.Change) {
	w.largestRow = max(w.largestRow, int64(len(c.Data)))
	switch {
	case c.StartsWork():
		w.lower(newWork)
	case w.priority > essential, c.State == driver.Absent:
	case c.Was.State == driver.Completed || c.Was.State == driver.Failed: // it loses its response
	case c.Was.State == driver.Running && w.growth(c) <= bareOutcome:
	default:
		w.lower(ordinary)
	}
}

// growth returns how much larger a change makes its row.
func (w *writeTx) growth(c *layout.Change) int {
	old, _ := w.Get(c.ID) // one that cannot be read counts as empty
	return len(c.Data) - len(old.Data)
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

// roomForOutcomes returns the room that an ordinary commit must leave.
func (s *Store) roomForOutcomes(running int64) int64 {
	return (max(running, 0) + 1) * (outcomeRoom + s.db.PageSize())
}

// roomForResponses returns the room that new work must leave. A row may take twice its size in
// pages, and its commit copies up to four others that share its leaf.
func (s *Store) roomForResponses(running int64) int64 {
	usual := s.room.usualRow.Load()
	each := min(max(2*usual, minResponseRoom), maxResponseRoom)
	return s.roomForOutcomes(running) + max(running, 0)*each + 4*usual + spareRoom
}

// reserveRoom comes last in every write, and refuses one that may not be made.
func (s *Store) reserveRoom(w *writeTx) error {
	running := w.Head.Rows[driver.Running]
	var leave boltfile.Leave
	switch w.priority {
	case essential:
	case ordinary:
		leave.Bytes = s.roomForOutcomes(running)
	case application:
		leave = boltfile.Leave{Bytes: s.roomForResponses(running), IfDeleting: s.roomForOutcomes(running)}
	case newWork:
		leave.Bytes = s.roomForResponses(running)
		if s.room.refusing.Load() {
			leave.Bytes += resumeRoom
		}
	case probing:
		leave.Bytes = s.roomForResponses(running+1) + resumeRoom
	}
	leave.Entry = s.room.usualRow.Load()
	return s.db.Reserve(w.Tx, leave)
}

// noteCommit follows every durable write.
func (s *Store) noteCommit(w *writeTx) {
	s.room.observe(w.largestRow)
	if w.priority >= newWork && s.room.refusing.Swap(false) {
		s.config.Logger.Info("onceward: the disk has room again", "path", s.db.Path())
	}
}

// noteRefusal follows the refusal of new work that shared its commit with no other.
func (s *Store) noteRefusal(err error) {
	if errors.Is(err, driver.ErrFull) && !s.room.refusing.Swap(true) {
		s.config.Logger.Error("onceward: the disk is full, so new keys are refused", "path", s.db.Path(), "error", err.Error())
	}
}

// holdRoom has the file hold room for the overlay, for a group that is about to join it, and for
// extra bytes more. It asks for twice the rows' size, since they may leave their pages half empty.
func (s *Store) holdRoom(extra int64, group []request) error {
	if s.room.refusing.Load() {
		return driver.ErrFull // only a commit of the file ends the refusals
	}
	bytes, running := s.journal.Pending()+extra, s.head.Load().Rows[driver.Running]
	var largest int64
	for _, r := range group {
		if r.tx != nil {
			bytes += r.tx.bytes
		}
		swap := r.swap
		if swap == nil {
			continue
		}
		size := wal.StoredSize(&swap.Row)
		bytes += size
		largest = max(largest, size)
		if swap.Row.State == driver.Running {
			running++
		}
	}
	if err := s.db.Hold(context.Background(), 2*(bytes+largest)+s.roomForResponses(running)); err != nil {
		return err
	}
	s.room.observe(largest)
	return nil
}

// hasRoomFor reports whether the file holds room already for so many bytes beside the overlay.
func (s *Store) hasRoomFor(bytes int64) bool {
	running := s.head.Load().Rows[driver.Running]
	return !s.room.refusing.Load() && s.db.Holds(2*(s.journal.Pending()+bytes)+s.roomForResponses(running))
}
