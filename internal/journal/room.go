package journal

import (
	"context"
	"errors"
	"slices"

	"github.com/onceward/onceward/internal/storage"
)

// spareForLog is the room that the base must have before a log is started, so that a
// nearly full disk does not see one made and retired every second.
const spareForLog = firstLength

// holdRoom has the base hold room for the overlay and for calls. The caller holds sequencer.
func (j *Journal) holdRoom(calls [][]*storage.Swap) error {
	j.mu.RLock()
	bytes, running := j.active.stored, j.head.Rows[storage.Running]
	if g := j.frozen; g != nil {
		// The steps that add rows come before those that index them, so this errs on the high side.
		steps := int64(max(len(g.steps), 1))
		bytes += g.stored * (steps - int64(g.done)) / steps
	}
	j.mu.RUnlock()
	var largest int64
	for _, swaps := range calls {
		for _, s := range swaps {
			size := storedOf(&Change{Row: s.Row})
			bytes += size
			largest = max(largest, size)
			if s.Row.State == storage.Running {
				running++
			}
		}
	}
	return j.base.Hold(bytes, largest, running)
}

// giveUpLog moves the overlay into the base and removes the log. The caller holds sequencer.
func (j *Journal) giveUpLog(ctx context.Context) error {
	if err := j.checkpoint(ctx); err != nil {
		return err
	}
	return errors.Join(j.closeLog(), j.retire())
}

// Rows counts the changes in the step.
func (s *Step) Rows() int { return len(s.Drop) + len(s.Put) + len(s.Link) }

// halves returns two steps that together do what s does, in the same order.
func (s *Step) halves() (first, second *Step) {
	n := s.Rows() / 2
	drops := min(n, len(s.Drop))
	puts := min(n-drops, len(s.Put))
	links := n - drops - puts
	first = &Step{Drop: s.Drop[:drops], Put: s.Put[:puts], Link: s.Link[:links], Postpone: s.Postpone, Seq: s.Seq}
	second = &Step{Drop: s.Drop[drops:], Put: s.Put[puts:], Link: s.Link[links:], Postpone: s.Postpone, Seq: s.Seq, Head: s.Head}
	return first, second
}

// splitNext replaces the next step by its halves, and returns the first. A commit copies
// every page that it changes, so a smaller one needs less room. The caller holds applying.
func (j *Journal) splitNext() *Step {
	j.mu.Lock()
	defer j.mu.Unlock()
	g := j.frozen
	first, second := g.steps[g.done].halves()
	g.steps = slices.Replace(g.steps, g.done, g.done+1, first, second)
	return first
}
