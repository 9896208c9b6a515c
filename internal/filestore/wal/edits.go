package wal

import (
	"slices"

	"github.com/onceward/onceward/internal/filestore/layout"
)

// Edits returns the overlay's edits, the newest first. Laid over a snapshot of the file that is
// taken next, they show one moment, unless moved is true after that.
func (j *Journal) Edits() (layers []*layout.Edits, moved func() bool) {
	j.mu.RLock()
	defer j.mu.RUnlock()
	for _, g := range [...]*generation{j.active, j.frozen} {
		if g != nil && g.edits != nil {
			layers = append(layers, g.edits)
		}
	}
	seen := j.epoch
	return layers, func() bool { return j.movedSince(seen) }
}

// WantCheckpoint starts one in the background.
func (j *Journal) WantCheckpoint() {
	j.wanted.Store(true)
	j.wakeCheckpointer()
}

// withEdits puts a generation's edits before the steps that move its rows. The last of them join the first
// of those, which saves a commit. The outbox's stay together, so that the file's counts match its messages.
func (l Limits) withEdits(g *generation, rowSteps []*layout.Step) []*layout.Step {
	var steps []*layout.Step
	edits, start, used := layout.List(g.edits), 0, 0
	for i, e := range edits {
		if used >= l.StepBytes && edits[i-1].Space < layout.SpaceMessages {
			steps = append(steps, &layout.Step{Edits: edits[start:i], Seq: g.seq})
			start, used = i, 0
		}
		used += max(e.Size(), l.StepBytes/l.StepKeys)
	}
	rowSteps[0].Edits = edits[start:]
	return append(steps, rowSteps...)
}

// split returns two steps that together do what s does, in the same order.
func split(s *layout.Step) (first, second *layout.Step) {
	if len(s.Edits) == 0 {
		return halves(s)
	}
	n := len(s.Edits)
	if s.Rows() == 0 {
		n /= 2
	}
	second = new(*s)
	second.Edits = s.Edits[n:]
	return &layout.Step{Edits: slices.Clip(s.Edits[:n]), Seq: s.Seq}, second
}
