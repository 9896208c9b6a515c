package filestore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// maxDrainRounds bounds the checkpoints that run to empty the overlay while writers keep their pace.
const maxDrainRounds = 8

// Compact implements driver.Maintainer. The copy ends up with the same entries as the file, the
// log's binding among them, so the log and all that is in memory go on as they are.
func (s *Store) Compact(ctx context.Context, progress driver.Progress) (err error) {
	// The room held for responses starts small again, or one large response would undo the compaction.
	usualRow := s.room.usualRow.Swap(0)
	defer func() {
		if err != nil {
			s.room.observe(usualRow)
		}
	}()
	if err := s.discardLog(ctx); err != nil {
		return s.adviseOnRoom(err)
	}
	if err := s.eraseExpired(ctx); err != nil {
		return s.adviseOnRoom(err)
	}
	from, unapplied, err := s.pin(ctx)
	if err != nil {
		return err
	}
	err = s.db.Compact(ctx, boltfile.Compaction{
		From: from,
		Copy: func(to *boltfile.Draft) error { return s.newJob(ctx, progress).Clone(from.Snapshot, unapplied, to) },
		Room: s.roomOwed,
		Switched: func() (closed func()) {
			s.readers.Pause()
			return s.readers.Resume
		},
	})
	return s.adviseOnRoom(err)
}

// discardLog moves the log into the file and removes it, and with it the traces of what was erased.
// A busy store starts another at once, and an idle one with its next write.
func (s *Store) discardLog(ctx context.Context) error {
	// Each checkpoint leaves only what was written during it, so that writers wait for a small last one.
	for range maxDrainRounds {
		pending := s.journal.Pending()
		if err := s.journal.Checkpoint(ctx); err != nil {
			return err
		}
		if s.journal.Pending() >= pending {
			break
		}
	}
	busy := s.journal.Pending() > 0
	log := boltfile.Linger(s.db.Path() + wal.Suffix)
	defer log.Close()
	err := s.exclusively(ctx, func() error {
		s.renewAt = time.Time{}
		if err := s.journal.Retire(ctx); err != nil {
			return err
		}
		s.db.Unpromise()
		if busy {
			// Its flushes would otherwise wait behind those that free the old one.
			_ = s.renewLog() // the next write tries again
		}
		return nil
	})
	if err == nil {
		log.Free(ctx)
	}
	return err
}

// roomOwed returns the room that the file must hold for the overlay and for running work.
func (s *Store) roomOwed() int64 {
	pending, running := s.journal.Pending(), s.head.Load().Rows[driver.Running]
	if pending == 0 && running == 0 {
		return 0
	}
	return 2*pending + s.roomForResponses(running)
}

// adviseOnRoom says what to do if err means that a second copy of the file does not fit.
func (s *Store) adviseOnRoom(err error) error {
	noRoom := boltfile.IsNoRoom(err) || errors.Is(err, driver.ErrFull)
	if !noRoom || errors.Is(err, boltfile.ErrFailed) {
		return err
	}
	return fmt.Errorf("%w; the file is as it was, and reuses its free pages; to rebuild it, free about %d MiB beside it, "+
		"or move it to a larger disk and do that there", err, s.db.Used()>>20+1)
}
