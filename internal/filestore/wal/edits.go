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

// steps divides a frozen generation. Its edits all go in the first step, so that the file has
// whole transactions even if the log is lost. Only a disk that has no room for that splits them.
func (l Limits) steps(g *generation, busy bool) []*layout.Step {
	steps := l.plan(g, busy)
	steps[0].Edits = layout.List(g.edits)
	return steps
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
