package onceward

import (
	"context"
	"errors"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/storage"
)

// Health tries a write if there is any doubt that one would work, since a service that
// is reported unhealthy may be sent no more, and one that is idle makes none.
func (f *file) Health(ctx context.Context) error {
	if err := f.db.Health(); err != nil {
		return err
	}
	needed := f.room.forResponses(f.head.Load().Rows[storage.Running]+1) + resumeRoom
	if !f.room.refusing.Load() && !f.room.suspect.Load() && f.db.Holds(needed) {
		return nil
	}
	err := f.update(ctx, (*table).probe)
	f.refusedWork(err)
	return err
}

// probe rewrites the pages that a reservation and its outcome would, and leaves them as they were.
func (t *table) probe() error {
	t.lower(probing)
	// No record has an empty scope, or revision zero.
	key := appendID(nil, storage.ID{})
	if err := t.running().Put(key, nil); err != nil {
		return damageOf(storage.ID{}, err)
	}
	if err := t.running().Delete(key); err != nil {
		return damageOf(storage.ID{}, err)
	}
	settled, slot := t.byDue(storage.Completed), appendSlot(nil, storage.Never, 0)
	return errors.Join(settled.Put(slot, nil), settled.Delete(slot))
}

// displaced returns an error if the next Open would not find what is written now. Running
// work still records its outcome, because a file that was only renamed can be put back.
func (f *file) displaced() error {
	if err := f.db.Displaced(); err != nil || f.journal == nil {
		return err
	}
	return f.journal.Displaced()
}

func (b journalBase) Admits() error {
	if err := b.db.Intact(); err != nil {
		return err
	}
	return b.db.Displaced()
}

// watchFile logs a file that was removed or overwritten, or whose disk has failed. Writes
// look for themselves, so this is only for the operator, and for the reads of an idle store.
func (s *Store) watchFile(context.Context) {
	err := s.file.db.Intact()
	if !errors.Is(err, boltfile.ErrFailed) {
		err = s.file.displaced()
	}
	if err != nil && s.logged.first(err.Error(), s.backend.Now()) {
		s.opts.Logger.Error("onceward: the file cannot protect work, so new work is refused", "path", s.file.db.Path(), "error", err.Error())
	}
}
