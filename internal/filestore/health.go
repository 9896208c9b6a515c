package filestore

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
)

// stuckAfter is how long one frame may take before Health reports it.
const stuckAfter = 30 * time.Second

// Health implements driver.Driver. It tries a write if there is any doubt that one would work,
// since a service that is reported unhealthy may be sent no more, and one that is idle makes none.
func (s *Store) Health(ctx context.Context) error {
	if err := s.journal.Failed(); err != nil {
		return err
	}
	if since := s.appendingSince.Load(); since != nil && time.Since(*since) > stuckAfter {
		return fmt.Errorf("one write has taken %s so far", time.Since(*since).Round(time.Second))
	}
	if err := s.journal.Displaced(); err != nil {
		return err
	}
	if err := s.journal.Stalled(ctx); err != nil {
		return err
	}
	if err := s.db.Health(); err != nil {
		return err
	}
	needed := s.roomForResponses(s.head.Load().Rows[driver.Running]+1) + resumeRoom
	if !s.room.refusing.Load() && !s.room.suspect.Load() && s.db.Holds(needed) {
		return nil
	}
	err := s.write(ctx, func(w *writeTx) error {
		w.lower(probing)
		return w.Probe()
	})
	s.noteRefusal(err)
	return err
}

// displaced returns an error if the next Open would not find what is written now. Running
// work still records its outcome, because a file that was only renamed can be put back.
func (s *Store) displaced() error {
	if err := s.db.Displaced(); err != nil {
		return err
	}
	return s.journal.Displaced()
}

// watchFile logs a file that was removed or overwritten, or whose disk has failed. Writes
// look for themselves, so this is only for the operator, and for the reads of an idle store.
func (s *Store) watchFile(context.Context) {
	err := s.db.Intact()
	if !errors.Is(err, boltfile.ErrFailed) {
		err = s.displaced()
	}
	if err != nil && s.faults.IsNew(err.Error(), s.Now()) {
		s.config.Logger.Error("onceward: the file cannot protect work, so new work is refused", "path", s.db.Path(), "error", err.Error())
	}
}
