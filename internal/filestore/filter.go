package filestore

// Most requests bring a new key, and proving one absent reads a random page of the index. So
// a busy store keeps a Bloom filter of its keys. The filter never lacks one of them:
//
//   - Its building begins under the committer's lock. From then on the committer adds each key
//     that it writes, before the write can be seen.
//   - It is asked only after all earlier writes have reached the file, and a walk over the
//     file has then added its keys and found no link broken.
//   - It is dropped before a repaired file takes the place of this one. A compacted one has the same keys.
//
// It is also dropped when a write finds the index broken, so that new keys at that place
// are refused before their work runs.

import (
	"context"
	"sync"
	"sync/atomic"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/bloom"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	// A look-up costs as much as a walk over several dozen keys. So a filter is built once
	// the look-ups that it would have spared have cost more than it does, and built again
	// when it has grown so full that the same is true.
	keysPerMiss = 16
	minMisses   = 1024
	// walkPageKeys is how many keys one read transaction of the walk takes.
	walkPageKeys = 4096
)

type filterState struct {
	// current is nil while there is no filter, and every key is then looked up. It goes on
	// answering while the next one is being built.
	current, building atomic.Pointer[bloom.Filter]
	// replacing is held to change either.
	replacing sync.Mutex
	// misses counts the look-ups that found nothing, since a filter was last built.
	misses atomic.Int64
}

func (f *filterState) drop() {
	f.replacing.Lock()
	defer f.replacing.Unlock()
	f.current.Store(nil)
	f.building.Store(nil)
}

// finish ends the building of a filter, and puts it in use if it is complete and was not dropped.
func (f *filterState) finish(filter *bloom.Filter, complete bool) {
	f.replacing.Lock()
	defer f.replacing.Unlock()
	if complete && f.building.Load() == filter {
		f.current.Store(filter)
	}
	f.building.CompareAndSwap(filter, nil)
}

func (f *filterState) add(changes []*layout.Change) {
	// In this order, a filter that is being put in use is met once at least.
	for _, filter := range [...]*bloom.Filter{f.building.Load(), f.current.Load()} {
		for i := 0; filter != nil && i < len(changes); i++ {
			filter.Add(changes[i].ID)
		}
	}
}

func (f *filterState) definitelyAbsent(id driver.ID) bool {
	filter := f.current.Load()
	return filter != nil && filter.Lacks(id)
}

// keepFilter builds a filter if that pays.
func (s *Store) keepFilter(ctx context.Context) {
	if _, live := s.expiry(); s.filter.misses.Load() >= minMisses+live.Total()/keysPerMiss {
		_ = s.buildFilter(ctx) // a damaged file does without
		s.filter.misses.Store(0)
	}
}

func (s *Store) buildFilter(ctx context.Context) (err error) {
	filter, err := s.beginFilter(ctx)
	defer func() { s.filter.finish(filter, err == nil) }()
	if err != nil {
		return err
	}
	walk := layout.KeyWalk{Visit: filter.AddKey}
	for !walk.Done() {
		if err := ctx.Err(); err != nil {
			return err
		}
		// The walk leaves out expired keys, so the commit that says which they are must be durable.
		if err := s.db.View(func(tx *bbolt.Tx) error { return walk.Next(layout.Open(tx), walkPageKeys) }); err != nil {
			return err
		}
	}
	return nil
}

// beginFilter returns a filter that lacks only keys which are in the file.
func (s *Store) beginFilter(ctx context.Context) (*bloom.Filter, error) {
	_, live := s.expiry()
	filter := bloom.New(live.Total())
	if err := s.writer.Lock(ctx); err != nil {
		return nil, err
	}
	s.filter.building.Store(filter)
	s.writer.Unlock()
	return filter, s.journal.Checkpoint(ctx)
}
