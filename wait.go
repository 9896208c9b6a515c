package onceward

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

// watchers wakes duplicates that wait for a running record.
type watchers struct {
	mu    sync.Mutex
	byID  map[storage.ID]map[*waiter]struct{}
	count int
}

// waiter is one such duplicate.
type waiter struct {
	store   *Store
	id      storage.ID
	changed chan struct{}
	limit   *time.Timer
	holds   bool
}

// watch starts to collect changes to a record, for at most limit.
func (s *Store) watch(id storage.ID, limit time.Duration) (*waiter, error) {
	ws := &s.watchers
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if ws.count >= s.opts.MaxRunning {
		return nil, fmt.Errorf("%w: %d duplicates are waiting; wait less, or raise MaxRunning", ErrBusy, ws.count)
	}
	// Holding the store open lets the waiter read the outcome of the last work
	// that Shutdown waited for.
	w := &waiter{store: s, id: id, changed: make(chan struct{}, 1), limit: time.NewTimer(limit), holds: s.life.hold(false)}
	if ws.byID == nil {
		ws.byID = map[storage.ID]map[*waiter]struct{}{}
	}
	if ws.byID[id] == nil {
		ws.byID[id] = map[*waiter]struct{}{}
	}
	ws.byID[id][w] = struct{}{}
	ws.count++
	s.watching()
	return w, nil
}

func (ws *watchers) list() []storage.ID {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	return slices.Collect(maps.Keys(ws.byID))
}

func (ws *watchers) wake(id storage.ID) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	for w := range ws.byID[id] {
		select {
		case w.changed <- struct{}{}:
		default:
		}
	}
}

// next blocks until the record may have changed, or reports that the wait is over.
func (w *waiter) next(ctx context.Context) bool {
	select {
	case <-w.changed:
		return true
	case <-w.limit.C:
	case <-ctx.Done():
	case <-w.store.life.work.Done():
	}
	return false
}

// stop may be called on a nil waiter.
func (w *waiter) stop() {
	if w == nil {
		return
	}
	w.limit.Stop()
	ws := &w.store.watchers
	ws.mu.Lock()
	defer ws.mu.Unlock()
	if delete(ws.byID[w.id], w); len(ws.byID[w.id]) == 0 {
		delete(ws.byID, w.id)
	}
	if ws.count--; w.holds {
		w.store.life.letGo(false)
	}
}
