package boltfile

// bbolt grows a file by holes, so a commit learns of a full disk only as it writes. Room
// is therefore held ahead of use: the blocks after the last page are allocated, and no
// other program can take them. Each commit says how much of that it must leave to others.

import (
	"context"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
)

const (
	// workingPages covers those that three small commits in a row copy. A page is
	// free for reuse only after the commit that follows its own.
	workingPages = 48
	// The file grows by an eighth, within these bounds, because each growth costs a flush.
	minGrowth, maxGrowth = 128 << 10, 16 << 20
	// largePromise is room for so much that the commits which write it take long.
	largePromise = 4 << 20
	// minRunPages is the shortest run of free pages that counts as room.
	minRunPages = 4
)

// Leave is the room that a commit must leave for later ones. The zero value lets it use all there is.
type Leave struct {
	Bytes int64
	// IfDeleting, unless it is zero, takes the place of Bytes for a commit that deletes an entry.
	IfDeleting int64
	// Entry is the size of the entries that the room is for. A leaf cannot be spread out, so
	// free pages count only in runs that take a leaf of them.
	Entry int64
}

// Reserve finds room for the changes made in tx, and comes last in a function given to
// Update. It returns driver.ErrFull if they would not leave enough.
func (f *File) Reserve(tx *bbolt.Tx, leave Leave) error {
	v := f.current.Load()
	cost := v.costOf(tx)
	if cost.deletes && leave.IfDeleting > 0 {
		leave.Bytes = leave.IfDeleting
	}
	v.nextLargest = max(v.largest.Load(), cost.largest)
	keep := leave.Bytes + v.workingRoom(v.nextLargest)
	// Small entries go into any free page, and large ones may all go at the end.
	free := (int64(v.db.Stats().FreePageN) + v.parkedPages) * v.opened.PageSize
	growth := cost.large + max(cost.small-free, 0)

	extent := v.extent.Load()
	want := extent + growth + keep
	if want > v.end() {
		// A damaged length inflates the cost, so the pages are checked before the file grows.
		if err := v.vetRewrites(tx.Cursor().Bucket()); err != nil {
			return err
		}
	}
	refusal := v.hold(want)
	if refusal != nil && !errors.Is(refusal, driver.ErrFull) {
		return f.fail(refusal)
	}
	if refusal == nil {
		if err := v.growAhead(want, f.promised.Load()); err != nil {
			return f.fail(err)
		}
	}
	if v.grown {
		// As in bbolt, the new length is durable before any page depends on it.
		if err := v.handle.Sync(); err != nil {
			return f.fail(err)
		}
		v.grown = false
	}
	if refusal == nil {
		return nil
	}

	if err := v.unparkAll(tx); err != nil {
		return err
	}
	if leave.Bytes == 0 {
		keep = 0
	} else {
		lacking := extent + cost.large + keep - v.end()
		runPages := max(maxUnsplit*leave.Entry/v.opened.PageSize+2, minRunPages)
		if !v.free.has(lacking+cost.small, lacking, runPages) {
			return refusal
		}
	}
	// The end of the file is the only room that fits any entry, so what is kept stays there.
	v.db.MaxSize = int(max(v.end()-keep, extent))
	return nil
}

// growAhead holds more than a large promise that is changing, if the disk has it. Hold then
// seldom has to grow the file, for which it would wait for a long commit to end.
func (v *volume) growAhead(from, promise int64) error {
	changing := promise != v.lastPromise
	v.lastPromise = promise
	if !changing || promise < largePromise {
		return nil
	}
	if err := v.hold(from + promise + promise/4); !errors.Is(err, driver.ErrFull) {
		return err
	}
	return nil
}

// Hold makes sure of room for bytes more, which later commits will write. It returns
// driver.ErrFull if the disk lacks it. It waits for the writer only if the file must grow.
func (f *File) Hold(ctx context.Context, bytes int64) error {
	f.promised.Store(bytes)
	if !f.switching.Load() && f.Holds(bytes) {
		return nil
	}
	v, err := f.beginWrite(ctx)
	if err != nil {
		return err
	}
	defer f.endWrite()
	if err := v.anchor(); err != nil {
		return f.conclude(v, err)
	}
	err = v.hold(v.extent.Load() + bytes + v.workingRoom(v.largest.Load()))
	if err != nil && !errors.Is(err, driver.ErrFull) {
		return f.fail(err)
	}
	return err
}

// Unpromise says that the room which Hold was asked for has been used, so that Compact need not keep it.
func (f *File) Unpromise() { f.promised.Store(0) }

// Holds reports whether room for bytes more is held already.
func (f *File) Holds(bytes int64) bool {
	v := f.current.Load()
	return v.extent.Load()+bytes+v.workingRoom(v.largest.Load()) <= v.end()
}

// workingRoom is what commits need that add nothing. Each writes the free list anew, at
// 8 bytes for a page, and copies the large entries that share a leaf with a changed one.
func (v *volume) workingRoom(largest int64) int64 {
	freeList := v.extent.Load() / v.opened.PageSize * 8
	return workingPages*v.opened.PageSize + 3*freeList + 2*largest
}

// end returns the offset up to which a write is sure of room.
func (v *volume) end() int64 { return min(v.held.Load(), fileSizeLimit()) }

// hold allocates the file up to want and somewhat more, or else as far as it can. The
// caller is the writer, and has anchored the file.
func (v *volume) hold(want int64) error {
	if want <= v.end() {
		return nil
	}
	info, err := v.handle.Stat()
	if err != nil {
		return err
	}
	// The first time, the file may have room from an earlier run, or holes.
	target := info.Size()
	if want > target {
		target = want + min(max(want/8, minGrowth), maxGrowth)
	}
	var cause error
	if limit := fileSizeLimit(); target > limit {
		target, cause = limit, errors.New("the process may write no larger file (ulimit -f)")
	}
	if limit := v.mappable(target); target > limit {
		target, cause = limit, errors.New("the process has no address space for a larger file (ulimit -v)")
	}
	if err := v.allocateUpTo(target / PageSize * PageSize); IsNoRoom(err) {
		cause = err
	} else if err != nil {
		return err
	}
	if want <= v.end() {
		return nil
	}
	if cause == nil {
		cause = errors.New("the file cannot grow")
	}
	return fmt.Errorf("%w: %w; %s", driver.ErrFull, cause, fullAdvice)
}

const fullAdvice = "free some room or raise the limit, and the store goes on by itself"

// allocateUpTo takes smaller steps after a refusal, so that it gets what there is.
func (v *volume) allocateUpTo(target int64) error {
	for step := target; v.held.Load() < target; {
		from := v.held.Load()
		step = min(step, target-from)
		switch err := allocate(v.handle, from, step); {
		case err == nil:
			v.held.Store(from + step)
			v.grown = true
			step *= 2
		case IsNoRoom(err) && step > PageSize:
			step = PageSize
		default:
			return err
		}
	}
	return nil
}
