package onceward

import (
	"context"

	"github.com/onceward/onceward/internal/bridge"
)

func init() {
	bridge.Provide(bridge.Attendant[Store]{Attend: (*Store).attend})
}

// attend ties the admin socket's life to the lock's, so that a process that is
// stopping can never remove the socket of its successor.
func (s *Store) attend(begin func(path string) (func(context.Context), error)) error {
	switch {
	case s.file == nil:
		return errNotEmbedded
	case s.opts.ReadOnly:
		return ErrReadOnly
	case !s.life.hold(false):
		return ErrClosed
	}
	defer s.life.letGo(false)
	run, err := begin(s.file.db.Path())
	if err == nil {
		s.life.loops.Go(func() { run(s.life.chores) })
	}
	return err
}
