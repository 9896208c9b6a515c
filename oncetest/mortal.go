package oncetest

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/rig"
)

type crashPoint int32

const (
	nowhere crashPoint = iota
	beforeWork
	afterWork
)

// mortal is a driver that can be closed under its store, which then can write
// nothing more. Closing a driver settles no record, so the next Open finds what
// it would after a kill.
type mortal struct {
	*rig.File
	armed *atomic.Int32
	dead  atomic.Bool
	close func() error

	mu sync.Mutex
	// running holds the revision of each record that this store has left running.
	running map[driver.ID]uint64
}

func newMortal(f *rig.File, armed *atomic.Int32) *mortal {
	return &mortal{File: f, armed: armed, close: sync.OnceValue(f.Close), running: map[driver.ID]uint64{}}
}

func (m *mortal) Close() error {
	m.dead.Store(true)
	return m.close()
}

func (m *mortal) Swap(ctx context.Context, swaps ...*driver.Swap) {
	// Work writes one record at a time.
	point := m.pointOf(swaps[0])
	if m.dead.Load() || point == afterWork && m.crashesAt(point) {
		driver.Fail(swaps, driver.ErrClosed)
		return
	}
	m.File.Swap(ctx, swaps...)
	if point == beforeWork && swaps[0].Err == nil && m.crashesAt(point) {
		driver.Fail(swaps, driver.ErrClosed)
	}

	m.mu.Lock()
	defer m.mu.Unlock()
	for _, s := range swaps {
		switch {
		case s.Err != nil:
		case s.Row.State == driver.Running:
			m.running[s.Row.ID] = s.Row.Revision
		case m.running[s.Row.ID] == s.From:
			delete(m.running, s.Row.ID)
		}
	}
}

// pointOf says whether a write begins an attempt, ends one, or does neither.
func (m *mortal) pointOf(s *driver.Swap) crashPoint {
	m.mu.Lock()
	defer m.mu.Unlock()
	was, is := s.From != 0 && m.running[s.Row.ID] == s.From, s.Row.State == driver.Running
	switch {
	case is && !was:
		return beforeWork
	case was && !is:
		return afterWork
	}
	return nowhere
}

func (m *mortal) crashesAt(point crashPoint) bool {
	if !m.armed.CompareAndSwap(int32(point), int32(nowhere)) {
		return false
	}
	_ = m.Close() // a process that is killed reports nothing
	return true
}
