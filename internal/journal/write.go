package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/storage"
)

const (
	// maxGroupBytes bounds a frame, unless it is that of one larger row.
	maxGroupBytes = 1 << 20
	// maxRowBytes is the most that goes through the log. It is above the store's
	// default limit on a response.
	maxRowBytes = 12 << 20
	// attachEvery is how often a log is tried for after the disk had no room for one.
	attachEvery = time.Second
)

// weigh counts enough for each swap that a group of deletions, which the sequencer
// looks up one by one, takes it no more than a few tens of milliseconds.
func weigh(s *storage.Swap) int { return 256 + len(s.Row.Scope) + len(s.Row.Key) + len(s.Row.Data) }

// Swap returns once the swaps are in the log, or in the base if they are too large for it.
func (j *Journal) Swap(ctx context.Context, swaps ...*storage.Swap) {
	for len(swaps) > 0 {
		n, weight := 1, weigh(swaps[0])
		for ; n < len(swaps) && weight+weigh(swaps[n]) <= maxGroupBytes; n++ {
			weight += weigh(swaps[n])
		}
		part := swaps[:n]
		var err error
		if weight > maxRowBytes {
			err = j.exclusively(ctx, func() error { return j.bypass(part) })
		} else {
			err = j.queue.Submit(ctx, part, weight)
		}
		if err != nil {
			storage.Fail(part, err)
		}
		swaps = swaps[n:]
	}
}

// group is a frame in the making.
type group struct {
	frame
	latest map[storage.ID]*Change
}

func (j *Journal) flush(calls [][]*storage.Swap) {
	j.pace()
	j.sequencer.wait()
	defer j.sequencer.release()
	if err := j.commit(calls); err != nil {
		for _, swaps := range calls {
			storage.Fail(swaps, err)
		}
	}
}

// commit gives each swap its result, or returns one for them all. The caller holds sequencer.
func (j *Journal) commit(calls [][]*storage.Swap) error {
	if err := j.refusal(); err != nil {
		return err
	}
	// While checkpoints fail, what room is left goes to the rows that are there already.
	stall := j.unstall(context.Background())
	if stall != nil && (!errors.Is(stall, boltfile.ErrFull) || j.load() >= 1) {
		return stall
	}
	if j.log.Load() == nil && stall == nil && time.Now().After(j.attachAt) {
		j.attachAt = time.Now().Add(attachEvery)
		_ = j.renew() // the base takes the write meanwhile, or says why it cannot
	}
	if j.Displaced() != nil {
		return j.bypass(slices.Concat(calls...))
	}
	if j.log.Load() != nil && stall == nil {
		if err := j.holdRoom(calls); errors.Is(err, boltfile.ErrFull) {
			stall = j.giveUpLog(context.Background())
		} else if err != nil {
			return err
		}
	}
	if err := j.refusal(); err != nil {
		return err
	}
	l := j.log.Load()
	if l == nil {
		return j.bypass(slices.Concat(calls...))
	}

	g := &j.group
	defer func() {
		for _, c := range g.changes {
			delete(g.latest, c.ID) // clear would cost as much as the largest group ever
		}
		clear(g.changes)
		g.changes = g.changes[:0]
	}()
	j.mu.RLock()
	g.seq, g.head = j.active.seq+1, j.head
	applied := j.applied
	j.mu.RUnlock()
	barred := stall
	if barred == nil && slices.ContainsFunc(calls, mayStart) {
		barred = j.base.Admits()
	}
	if errors.Is(barred, boltfile.ErrFailed) {
		return barred
	}
	for _, swaps := range calls {
		for _, s := range swaps {
			s.Err = j.stage(s, barred)
		}
	}
	if len(g.changes) == 0 {
		return nil
	}

	g.head.Clock = j.base.Mark()
	j.writingSince.Store(new(time.Now()))
	size, err := l.append(&g.frame, applied)
	j.writingSince.Store(nil)
	if errors.Is(err, errNoPlace) {
		return j.bypass(slices.Concat(calls...))
	} else if err != nil {
		err = fmt.Errorf("%w: the journal: %w", boltfile.ErrFailed, err)
		j.refuse(err)
		return err
	}

	write := j.recent.Begin()
	defer write.End()
	for _, c := range g.changes {
		write.Touch(c.ID)
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.add(&g.frame, size)
	if j.head = g.head; j.limits.load(j.active) >= startAt {
		j.nudge()
	}
	return nil
}

// Starts reports whether a change of state adds a key or starts an attempt. Such a change
// is refused sooner than one that follows up on work which has begun.
func Starts(from, to storage.State) bool {
	return from != to && (from == storage.Absent || to == storage.Running)
}

// mayStart is false if no swap can start anything, whatever its row is now.
func mayStart(swaps []*storage.Swap) bool {
	return slices.ContainsFunc(swaps, func(s *storage.Swap) bool { return s.From == 0 || s.Row.State == storage.Running })
}

// stage adds a swap to the group, unless it is stale. If barred is not nil, it is the
// answer to a swap that starts work.
func (j *Journal) stage(s *storage.Swap, barred error) error {
	was, err := j.current(s.Row.ID)
	if err != nil {
		return err
	}
	if was.Revision != s.From {
		return storage.ErrConflict
	}
	if barred != nil && Starts(was.State, s.Row.State) {
		return barred
	}
	g := &j.group
	c := &Change{Row: storage.Row{ID: s.Row.ID}, Was: was}
	if was.State != storage.Absent {
		g.head.Rows[was.State]--
	}
	if s.Row.Revision = 0; s.Row.State != storage.Absent {
		g.head.Rows[s.Row.State]++
		g.head.Revision++
		s.Row.Revision = g.head.Revision
		c.Row = s.Row
	}
	g.changes, g.latest[c.ID] = append(g.changes, c), c
	return nil
}

// current returns a row's version. The caller holds sequencer, so a row that is not
// in the overlay stays as it is in the base.
func (j *Journal) current(id storage.ID) (Version, error) {
	if c := j.group.latest[id]; c != nil {
		return c.version(), nil
	}
	if row := j.recent.Find(id); row != nil {
		return Version{row.State, row.Due, row.Revision}, nil
	}
	j.mu.RLock()
	c := j.find(id)
	j.mu.RUnlock()
	if c != nil {
		return c.version(), nil
	}
	return j.base.Locate(id)
}

// bypass writes straight to the base. The caller holds sequencer.
func (j *Journal) bypass(swaps []*storage.Swap) error {
	if err := j.checkpoint(context.Background()); err != nil {
		return err
	}
	j.base.Swap(context.Background(), swaps...)
	j.follow()
	return nil
}

// follow comes after a write that went past the log, with the overlay empty.
func (j *Journal) follow() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.head = j.base.Head()
}

// exclusively runs fn as the sequencer, with little or nothing left in the overlay.
// Writers go on while most of it is moved, though ever more slowly.
func (j *Journal) exclusively(ctx context.Context, fn func() error) error {
	if err := j.shrink(ctx); err != nil {
		return err
	}
	if err := j.sequencer.take(ctx); err != nil {
		return err
	}
	defer j.sequencer.release()
	if err := j.refusal(); err != nil {
		return err
	}
	return fn()
}

// Direct holds back every other write while commit writes to the base. In the same
// transaction, commit must first apply rest, the last of the overlay, unless it is
// nil. It returns nil if and only if it committed. Until Direct returns, a read may
// still find the overlay's version of a row that commit has replaced.
func (j *Journal) Direct(ctx context.Context, commit func(rest *Step) error) error {
	return j.exclusively(ctx, func() error {
		if err := j.applying.take(ctx); err != nil {
			return err
		}
		defer j.applying.release()
		if err := j.holdRoom(nil); errors.Is(err, boltfile.ErrFull) {
			// A step can be halved until it fits only in a commit of its own.
			if err := j.applyUpTo(ctx, j.lastFrame()); err != nil {
				return err
			}
		}
		rest, err := j.applyAllButLast(ctx)
		if err != nil {
			return err
		}
		if err := commit(rest); err != nil {
			if rest != nil {
				j.nudge()
			}
			return err
		}
		if rest != nil {
			j.stepped(nil)
		}
		j.follow()
		return nil
	})
}

// Rewrite holds back every write while fn changes or replaces the base, which is
// self-contained meanwhile. The log is made anew, so what it held is gone from it.
func (j *Journal) Rewrite(ctx context.Context, fn func() error) error {
	return j.exclusively(ctx, func() error {
		if err := j.giveUpLog(ctx); err != nil {
			return err
		}
		err := fn()
		j.follow()
		j.attachAt = time.Time{} // the next write starts a log
		return err
	})
}
