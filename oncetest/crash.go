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
	noCrash crashPoint = iota
	beforeWork
	afterWork
)

// crashDriver is a driver that can be closed under its store, which then can write
// nothing more. Closing a driver settles no record, so the next Open finds what
// it would after a kill.
type crashDriver struct {
	*rig.File
	armed   *atomic.Int32
	crashed atomic.Bool
	close   func() error

	mu sync.Mutex
	// running holds the revision of each record that this store has left running.
	running map[driver.ID]uint64
}

func newCrashDriver(f *rig.File, armed *atomic.Int32) *crashDriver {
	return &crashDriver{File: f, armed: armed, close: sync.OnceValue(f.Close), running: map[driver.ID]uint64{}}
}

func (m *crashDriver) Close() error {
	m.crashed.Store(true)
	return m.close()
}

func (m *crashDriver) Swap(ctx context.Context, swaps ...*driver.Swap) {
	// Work writes one record at a time.
	point := m.pointOf(swaps[0])
	if m.crashed.Load() || point == afterWork && m.crashesAt(point) {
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
func (m *crashDriver) pointOf(s *driver.Swap) crashPoint {
	m.mu.Lock()
	defer m.mu.Unlock()
	wasRunning := s.From != 0 && m.running[s.Row.ID] == s.From
	isRunning := s.Row.State == driver.Running
	switch {
	case isRunning && !wasRunning:
		return beforeWork
	case wasRunning && !isRunning:
		return afterWork
	}
	return noCrash
}

func (m *crashDriver) crashesAt(point crashPoint) bool {
	if !m.armed.CompareAndSwap(int32(point), int32(noCrash)) {
		return false
	}
	_ = m.Close() // a process that is killed reports nothing
	return true
}
