package boltfile

// Compact copies a pinned commit while writes go on. It then catches the copy up in rounds:
// each pins the newest commit, and applies its difference from the one before. Only the last
// round holds the writer. The invariants:
//
//  1. After each round the copy has the same buckets and entries as the pinned commit. So it needs
//     no knowledge of what was written, and the switch changes nothing that a reader could see.
//  2. A commit stays pinned until it has been compared with the next.
//  3. What the copy has yet to learn lies in the old file, and not in memory.
//  4. If the rounds do not shrink, commits are paced until they do.
//  5. The copy holds the room that was promised in the old file before it takes its place.

import (
	"context"
	"runtime"
	"sync"
	"time"
)

const (
	// lastRoundPages is how far the copy may be behind for the next round to be the last.
	lastRoundPages = 512
	// A paced writer may write one page for each paceRatio that the round has read.
	paceRatio = 4
	// A commit that has lasted longCommit is a step of a checkpoint or the like. While it runs, the copy
	// rests for copyRest each time that it yields, and so works for about a fifth of the time.
	longCommit, copyRest = 3 * time.Millisecond, time.Millisecond
)

// Compaction is what Compact needs of its caller.
type Compaction struct {
	// From is a commit of the file. Compact releases it as soon as it can.
	From Pin
	// Copy fills the draft with every bucket and entry of From, unchanged.
	Copy func(to *Draft) error
	// Room returns the bytes that the new file must hold for later commits.
	Room func() int64
	// Switched is called once the new file is in use. The old one is then closed, which waits
	// for its readers, and then closed is called.
	Switched func() (closed func())
}

// Compact puts a copy with no free pages in the file's place. A crash leaves either, whole
// and with every commit. Only one Compact or Replace may run at a time.
func (f *File) Compact(ctx context.Context, c Compaction) error {
	old := Linger(f.target)
	defer old.Close()
	err := f.compact(ctx, c)
	if err == nil {
		old.Free(ctx)
	}
	return err
}

func (f *File) compact(ctx context.Context, c Compaction) error {
	run := &catchUp{file: f, old: f.current.Load(), base: c.From}
	closed := func() {}
	defer func() {
		run.end()
		closed()
	}()
	if err := canReplace(); err != nil {
		return err
	}
	draft, err := f.buildSuccessor(func(to *Draft) error {
		to.flushes, to.yield = true, run.yield
		if err := c.Copy(to); err != nil {
			return err
		}
		return run.rounds(ctx, to)
	})
	if err != nil {
		return err
	}
	defer draft.remove()
	if err := f.Intact(); err != nil {
		return err
	}
	// From here on Hold waits for the writer, so it promises no more of the old file's room.
	f.switching.Store(true)
	defer f.switching.Store(false)
	return f.switchTo(draft, max(c.Room(), f.promised.Load()), func() { closed = c.Switched() })
}

// catchUp is the state of one Compact.
type catchUp struct {
	file *File
	old  *volume
	// base is the commit that the copy equals.
	base Pin
	// writing means that the last round has begun, and holds the file's writer.
	writing bool
}

func (c *catchUp) end() {
	c.base.Release()
	c.file.pacer.Swap(nil).stop()
	if c.writing {
		c.file.endReplace(c.old)
	}
}

// yield keeps the copy from working hard beside a long commit. On a small machine the two together
// would leave callers neither a core nor the disk.
func (c *catchUp) yield() {
	if since := c.file.writingSince.Load(); !c.writing && since != nil && time.Since(*since) > longCommit {
		time.Sleep(copyRest)
	} else {
		runtime.Gosched()
	}
}

// rounds returns nil with the writer held, and the copy equal to the last commit.
func (c *catchUp) rounds(ctx context.Context, to *Draft) error {
	f := c.file
	var (
		// lastBehind is zero in the first round, which follows a copy of the whole file.
		lastBehind int64
		paced      bool
	)
	for !c.writing {
		// The last round is to flush nothing but its own pages.
		if err := to.commit(); err != nil {
			return err
		}
		if _, err := f.beginWrite(ctx); err != nil {
			return err
		}
		next, err := f.Pin()
		if err != nil {
			f.endWrite()
			return err
		}
		behind := next.written - c.base.written
		shrinking := lastBehind == 0 || behind <= lastBehind/2
		// Paced rounds stop shrinking only when they are down to a commit or two.
		c.writing = behind <= lastRoundPages || paced && !shrinking
		paced, lastBehind = paced || !shrinking, behind
		var pace *pacer
		if paced && !c.writing {
			pace = &pacer{volume: c.old, allowed: next.written * paceRatio, raised: make(chan struct{})}
		}
		f.pacer.Swap(pace).stop()
		if !c.writing {
			f.endWrite()
		}

		err = next.Diff(c.base.Snapshot, to, func(pages int64) error {
			pace.allow(pages)
			return context.Cause(ctx)
		})
		c.base.Release()
		c.base = next
		if err != nil {
			return err
		}
	}
	return nil
}

// pagesWritten counts the pages that commits have written since the volume was opened.
func (v *volume) pagesWritten() int64 {
	stats := v.db.Stats()
	return stats.TxStats.GetPageCount()
}

// pacer holds commits back during one round. A nil pacer holds none.
type pacer struct {
	volume *volume

	mu sync.Mutex
	// allowed is paceRatio times the count of written pages up to which a commit may begin.
	allowed int64
	stopped bool
	// raised is closed, and replaced, when a waiter should look again.
	raised chan struct{}
}

func (p *pacer) allow(pagesRead int64) {
	p.change(func() { p.allowed += pagesRead })
}

func (p *pacer) stop() {
	p.change(func() { p.stopped = true })
}

func (p *pacer) change(fn func()) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	fn()
	close(p.raised)
	p.raised = make(chan struct{})
}

// wait returns when a commit may begin.
func (p *pacer) wait(ctx context.Context) error {
	for p != nil {
		p.mu.Lock()
		free, raised := p.stopped || p.volume.pagesWritten()*paceRatio <= p.allowed, p.raised
		p.mu.Unlock()
		if free {
			break
		}
		select {
		case <-raised:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}
