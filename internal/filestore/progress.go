package filestore

// A log cannot show by itself that its end is missing: without its last frames it looks like
// one in which they were never written. So the file records how far the log has come, and Open
// refuses a log that falls short of that, be it zeroed, cut short or an older copy.
//
// A frame is recorded only after its flush, and by an atomic commit, so no power cut leaves
// the record ahead of the log. No write waits for the record, and an idle store makes none.

import (
	"context"
	"sync"
	"time"

	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/wal"
)

// progressEvery leaves a quarter of a second for the commit, so that a frame is recorded within a second.
const progressEvery = 750 * time.Millisecond

// keepProgress records the log's progress in the background, until stop is called.
func (s *Store) keepProgress() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var loop sync.WaitGroup
	loop.Go(func() {
		ticker := time.NewTicker(progressEvery)
		defer ticker.Stop()
		var recorded wal.Progress
		for {
			select {
			case <-ctx.Done():
				return
			case <-ticker.C:
			}
			progress, unapplied := s.journal.Progress()
			if !unapplied || progress == recorded {
				continue
			}
			err := s.write(ctx, func(w *writeTx) error { return layout.WriteProgress(w.Tx, progress.Log, progress.Frame) })
			if err == nil { // otherwise the next tick tries again, and Health reports the cause
				recorded = progress
			}
		}
	})
	return func() {
		cancel()
		loop.Wait()
	}
}
