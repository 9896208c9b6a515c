package filestore

// A store has a journal unless it is told to keep to one file, or no journal can safely lie
// beside that file. Whatever its mode, it replays a log that it finds.

import (
	"errors"
	"fmt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/internal/mount"
)

// errMountedAlone is the usual mistake with a container, whose own folders are thrown away with it.
var errMountedAlone = errors.New("the file is mounted alone, and its folder may not last")

// chooseMode sets config.Journal, which from here on says whether the store keeps a log.
func (s *Store) chooseMode() error {
	s.journalRequired = s.config.Journal
	s.config.Journal = !s.config.SingleFile && !s.config.ReadOnly
	if s.config.Journal && mount.Alone(s.db.Path()) {
		return s.doWithoutJournal(errMountedAlone)
	}
	return nil
}

// startJournal goes on with a recovered log that holds much. Otherwise it moves what was recovered into
// the file, and starts a new log if the store keeps one. On a full disk it leaves that to a later write.
func (s *Store) startJournal(recovered *wal.Recovery) error {
	if s.config.Journal && s.journal.Continue(recovered) {
		return nil
	}
	err := s.renewLog()
	if errors.Is(err, driver.ErrFull) {
		return nil
	}
	if !s.config.Journal || !wal.Forbidden(err) || s.db.Failed() != nil {
		return err
	}
	if err := s.doWithoutJournal(err); err != nil {
		return err
	}
	s.initCommitter() // the size of a group depends on where it goes
	return nil
}

// doWithoutJournal has writes go straight to the file, unless a journal is required.
func (s *Store) doWithoutJournal(cause error) error {
	if s.journalRequired {
		return fmt.Errorf("%w: a journal is required, and none can lie beside the file (%w); keep the file in a folder that the store "+
			"may write to, and mount that whole folder, or leave out Journal (--journal) to write straight to the file", driver.ErrInvalid, cause)
	}
	s.config.Journal = false
	s.config.Logger.Warn("onceward: no journal can lie beside the file, so writes go straight to it, which is as durable but slower; "+
		"mount its whole folder, writable, or set SingleFile (--single-file)", "path", s.db.Path(), "cause", cause.Error())
	return nil
}

// minGeneration keeps the checkpoints of a store with a tiny quota from following each other without a pause.
const minGeneration = 4 << 20

// limitsFor keeps the log and the overlay in proportion to the quota. A small quota is the
// sign of a small disk or a small address space.
func limitsFor(quota int64) wal.Limits {
	limits := wal.DefaultLimits()
	limits.Logged = min(limits.Logged, max(quota/8, minGeneration))
	limits.Memory = min(limits.Memory, max(quota/16, minGeneration))
	return limits
}
