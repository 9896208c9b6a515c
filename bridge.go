package onceward

import "github.com/onceward/onceward/internal/bridge"

func init() {
	bridge.Provide(bridge.Rig[Store, Options]{Open: open, Tick: (*Store).tickNow, Still: func(o *Options) { o.still = true }})
	bridge.Provide(bridge.Checks{Name: func(field, value string) error { return checkSize(field, value, maxNameBytes) }, Notes: checkNotes})
}

// tickNow does what the next tick would.
func (s *Store) tickNow() {
	s.tend(s.life.chores)
	s.patrol(s.life.chores)
	s.sweepInBackground(s.life.chores)
	s.reconcileInBackground(s.life.chores)
	s.txs.wakeRelay() // its timer knows nothing of a clock that was moved
}
