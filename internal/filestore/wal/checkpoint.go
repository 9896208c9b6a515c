package wal

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// Limits bounds a generation, and a step.
type Limits struct {
	// A larger generation puts more keys on each page of the index that it rewrites,
	// which is most of what a checkpoint costs.
	Memory, Logged int64
	// A writer that is held back waits for one step, and a flush of the log may too.
	StepBytes, StepKeys int
	// BusyAt is the load of a generation that shows a store to be busy.
	BusyAt float64
	// PendingGenerations is how many generations' new keys a busy store keeps in the pending
	// index. With more, keeping them in order costs more than it saves. It saves nothing unless
	// there are LinksPerDrop links for each drop, which rewrites a page of the index anyway.
	PendingGenerations, LinksPerDrop int
}

// DefaultLimits are for all but tests, which use small ones so that a short run has many checkpoints.
func DefaultLimits() Limits {
	return Limits{
		Memory: 58 << 20, Logged: 80 << 20, StepBytes: 8 << 20, StepKeys: 4096,
		BusyAt: startAt, PendingGenerations: 4, LinksPerDrop: 4,
	}
}

const (
	// startAt is the load at which a checkpoint starts.
	startAt = 0.85
	// bothLoads bounds the two generations together, and so the heap.
	bothLoads = 1.55
	// headStart is how much of its room a generation has before the first step is done.
	headStart = 0.2
	// editSteps is how many steps' worth of keys a generation's edits may be, which are one commit.
	editSteps = 8
	// A checkpoint also starts every maxTicks. One after each lull would cost a store that is
	// seldom used several pages for each write.
	tick     = time.Second
	maxTicks = 30
)

// load is 1 for a generation that is full.
func (l Limits) load(g *generation) float64 { return max(l.sizeLoad(g), l.editLoad(g)) }

func (l Limits) sizeLoad(g *generation) float64 {
	return max(float64(g.memory)/float64(l.Memory), float64(g.logged)/float64(l.Logged))
}

func (l Limits) editLoad(g *generation) float64 {
	return float64(g.editCount()) / float64(editSteps*l.StepKeys)
}

// Full reports whether the overlay can take no more until a checkpoint succeeds.
func (j *Journal) Full() bool {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.limits.load(j.active) >= 1
}

// next returns the next step towards applying the frames up to seq, or nil if they
// are applied. The caller holds applying.
func (j *Journal) next(seq uint64) *layout.Step {
	j.mu.Lock()
	if j.applied >= seq || j.empty() {
		j.mu.Unlock()
		return nil
	}
	// A generation that Recover has frozen may be half applied.
	busy := j.frozen == nil && j.limits.load(j.active) >= j.limits.BusyAt
	if j.frozen == nil {
		j.freeze()
		j.epoch++
		j.moved.Broadcast()
	}
	g := j.frozen
	j.mu.Unlock()
	if g.steps == nil {
		steps := j.limits.steps(g, busy)
		j.mu.Lock()
		g.steps = steps
		j.mu.Unlock()
	}
	return g.steps[g.done]
}

// stepped records what became of the step that next returned.
func (j *Journal) stepped(err error) {
	j.mu.Lock()
	was := j.stall
	j.stall = err
	if err == nil {
		g := j.frozen
		g.done++
		if g.done == len(g.steps) {
			j.frozen, j.applied = nil, g.seq
			j.epoch++
		}
	}
	j.moved.Broadcast()
	j.mu.Unlock()
	if was == nil && err != nil {
		j.opts.Logger.Error("onceward: the journal cannot be moved into the file, so new keys are refused", "error", err.Error())
	}
}

func (j *Journal) apply(ctx context.Context, s *layout.Step) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := j.Failed(); err != nil {
		return err
	}
	err := j.file.Apply(s)
	for errors.Is(err, driver.ErrFull) && s.Rows()+len(s.Edits) > 1 {
		s = j.splitNext()
		err = j.file.Apply(s)
	}
	j.stepped(err)
	return err
}

func (j *Journal) lastFrame() uint64 {
	j.mu.RLock()
	defer j.mu.RUnlock()
	return j.active.seq
}

// applyUpTo moves frames into the file. The caller holds applying.
func (j *Journal) applyUpTo(ctx context.Context, seq uint64) error {
	for s := j.next(seq); s != nil; s = j.next(seq) {
		if err := j.apply(ctx, s); err != nil {
			return err
		}
	}
	return nil
}

// Checkpoint moves every write that was acknowledged before the call into the file.
func (j *Journal) Checkpoint(ctx context.Context) error {
	seq := j.lastFrame()
	if err := j.applying.Lock(ctx); err != nil {
		return err
	}
	defer j.applying.Unlock()
	if err := j.Failed(); err != nil {
		return err
	}
	return j.applyUpTo(ctx, seq)
}

// Pause is Checkpoint that then holds back others until resume is called, so that a
// snapshot of the file is whole. If it cannot move them, as in a store that is read-only or has no room, it
// returns the steps that would do so in a copy of that snapshot.
func (j *Journal) Pause(ctx context.Context) (left []*layout.Step, resume func(), err error) {
	if err := j.applying.Lock(ctx); err != nil {
		return nil, nil, err
	}
	if j.applyUpTo(ctx, j.lastFrame()) == nil {
		return nil, j.applying.Unlock, nil
	}
	if err := ctx.Err(); err != nil {
		j.applying.Unlock()
		return nil, nil, err
	}
	j.mu.RLock()
	defer j.mu.RUnlock()
	for _, g := range j.generations() {
		if !g.empty() {
			copied := *g // active goes on changing its head
			left = append(left, j.limits.steps(&copied, false)...)
		}
	}
	return left, j.applying.Unlock, nil
}

// Stalled tries the last checkpoint again if it failed, and returns why it still does.
func (j *Journal) Stalled(ctx context.Context) error {
	j.mu.RLock()
	stall := j.stall
	j.mu.RUnlock()
	if stall == nil {
		return nil
	}
	// One step shows that there is room again, and the rest can follow in the background.
	if err := j.applying.Lock(ctx); err != nil {
		return err
	}
	defer j.applying.Unlock()
	defer j.wakeCheckpointer()
	if s := j.next(j.lastFrame()); s != nil {
		return j.apply(ctx, s)
	}
	return nil
}

// small reports whether the overlay is a small part of one step.
func (j *Journal) small() bool {
	j.mu.RLock()
	defer j.mu.RUnlock()
	rows := 0
	for _, g := range j.generations() {
		rows += len(g.changes) + g.editCount()
	}
	return rows <= j.limits.StepKeys/8
}

// Shrink runs checkpoints until the overlay is small. Writers go on meanwhile, though ever more slowly.
func (j *Journal) Shrink(ctx context.Context) error {
	if j.small() {
		return nil
	}
	hurry := func(by int) {
		j.mu.Lock()
		defer j.mu.Unlock()
		j.hurried += by
		j.moved.Broadcast()
	}
	hurry(1)
	defer hurry(-1)
	for round := 0; round < 4 && !j.small(); round++ {
		if err := j.Checkpoint(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Pace holds writers back while they are ahead of the checkpoint. Each step makes
// room for more, so they wait for one step and not for the whole.
func (j *Journal) Pace() {
	j.mu.RLock()
	defer j.mu.RUnlock()
	for j.stall == nil && j.failure == nil && j.file.Failed() == nil && j.ahead() {
		j.wakeCheckpointer()
		j.moved.Wait()
	}
}

// ahead reports whether the active generation has more than it may by now. Edits are moved in one
// step, so their number is not paced. The caller holds mu.
func (j *Journal) ahead() bool {
	return j.limits.sizeLoad(j.active) > j.room() || j.limits.editLoad(j.active) > 1
}

// room is the load by size that the active generation may have by now. The caller holds mu.
func (j *Journal) room() float64 {
	g := j.frozen
	if g == nil {
		return 1
	}
	room := min(max(bothLoads-j.limits.sizeLoad(g), bothLoads-1), 1)
	if j.hurried > 0 {
		room = j.limits.sizeLoad(g) / 4
	}
	room *= headStart + (1-headStart)*float64(g.done)/float64(max(len(g.steps), 1))
	return min(j.active.recovered+room, 1)
}

func (j *Journal) wakeCheckpointer() {
	select {
	case j.wake <- struct{}{}:
	default:
	}
}

// run does the checkpoints that nobody waits for.
func (j *Journal) run(ctx context.Context) {
	ticker := time.NewTicker(tick)
	defer ticker.Stop()
	for ticks := 0; ; {
		due := false
		select {
		case <-ctx.Done():
			return
		case <-j.wake:
		case <-ticker.C:
			ticks++
			due = ticks >= maxTicks
		}
		due = j.wanted.Swap(false) || due
		for j.background(ctx, due) {
			due, ticks = false, 0
		}
	}
}

// background finishes the checkpoint that is under way, or does one that is called
// for, and reports whether it did. A failure shows in Stalled or Failed.
func (j *Journal) background(ctx context.Context, due bool) bool {
	if j.applying.Lock(ctx) != nil {
		return false
	}
	defer j.applying.Unlock()
	j.mu.RLock()
	oldest := j.generations()[0]
	seq := oldest.seq
	due = !oldest.empty() && (due || j.frozen != nil || j.limits.load(oldest) >= startAt)
	j.mu.RUnlock()
	if !due {
		return false
	}
	if err := j.applyUpTo(ctx, seq); err != nil {
		if err := j.Failed(); err != nil {
			j.fail(err) // wakes the writers that are held back
		}
		return false
	}
	return true
}

// splitNext replaces the next step by its halves, and returns the first. A commit copies
// every page that it changes, so a smaller one needs less room. The caller holds applying.
func (j *Journal) splitNext() *layout.Step {
	j.mu.Lock()
	defer j.mu.Unlock()
	g := j.frozen
	first, second := split(g.steps[g.done])
	g.steps = slices.Replace(g.steps, g.done, g.done+1, first, second)
	return first
}
