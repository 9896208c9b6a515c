package boltfile

// Each commit writes bbolt's whole list of free pages, and each allocation searches it. So the
// list holds only about what the next commits need, and other free pages are parked (see
// pages.ParkedBucket). The invariants:
//
//   - A page is parked only if bbolt could have allocated it, so no reader needs it.
//   - A page moves between the two lists within one commit. If that is rolled back, so is the move.
//   - While the disk has no room for the file to grow, nothing is parked, so bbolt can use every free page.

import (
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

const (
	// sparePages are left on the list beyond what a commit needs.
	sparePages = 512
	// surplusPages more than that must be on it before any are parked.
	surplusPages = 1536
)

// parking belongs to the writer.
type parking struct {
	// parked is as of the last commit, and has parkedPages members.
	parked      pages.Set
	parkedPages int64
	// move is what the commit under way has changed, or nil.
	move *move
	// full means that the commit under way could not get the room that it asked for.
	full bool
}

type move struct {
	parked pages.Set
	// listed is what the free list held before.
	listed []uint64
}

// fitFreeList parks or fetches pages, if the list is too long or too short for the changes made in tx.
func (v *volume) fitFreeList(tx *bbolt.Tx) error {
	if v.full || v.parkedPages == 0 && v.free.len() <= sparePages+surplusPages {
		return nil
	}
	c, pageSize := v.costOf(tx), v.opened.PageSize
	// The list of parked pages may be written whole. It has a bit for each page, in leaves that may be half empty.
	c.small += tx.Size() / pageSize / 4
	// The cost is doubled, since a split can leave pages a third full, and a run half used.
	small, large := 2*c.small/pageSize, 2*c.large/pageSize
	runPages := c.largest/pageSize + 1
	tooLong := int64(v.free.len()) > 2*(small+large)+sparePages+surplusPages
	tooShort := v.parkedPages > 0 && !v.free.has((small+large)*pageSize, large*pageSize, runPages)
	if !tooLong && !tooShort {
		return nil
	}
	return v.repark(tx, func(free pages.Set) []uint64 {
		// bbolt takes the lowest pages that fit, so small entries leave the runs alone.
		listed, _ := takeRuns(nil, free, small+sparePages, 1)
		// The longest run is only an estimate, so shorter ones may do.
		for enough := large == 0; !enough; runPages = (runPages + 1) / 2 {
			listed, enough = takeRuns(listed, free, large+runPages, runPages)
			enough = enough || runPages == 1
		}
		return listed
	})
}

// unparkAll puts every free page on the list, and keeps this commit from parking any.
func (v *volume) unparkAll(tx *bbolt.Tx) error {
	v.full = true
	if v.parkedPages == 0 {
		return nil
	}
	return v.repark(tx, func(free pages.Set) []uint64 {
		listed, _ := takeRuns(nil, free, free.Len(), 1)
		return listed
	})
}

// takeRuns moves about count pages from free to ids, in whole runs of runPages and lowest
// first. It reports whether there were so many.
func takeRuns(ids []uint64, free pages.Set, count, runPages int64) (_ []uint64, enough bool) {
	for start, length := range free.Runs() {
		taken := min(int64(length), count+runPages-1) / runPages * runPages
		for id := start; id < start+uint64(taken); id++ {
			free.Remove(id)
			ids = append(ids, id)
		}
		count -= taken
		if count <= 0 {
			break
		}
	}
	return ids, count <= 0
}

// repark lists the pages that take removes from the set of all free ones, and parks the rest.
func (v *volume) repark(tx *bbolt.Tx, take func(free pages.Set) []uint64) error {
	m := &move{parked: pages.NewSet(uint64(tx.Size() / v.opened.PageSize)), listed: v.free.pages()}
	copy(m.parked, v.parked)
	for _, id := range m.listed {
		m.parked.Add(id)
	}
	listed := take(m.parked)
	slices.Sort(listed)
	v.move = m
	v.free.setPages(listed)

	bucket, err := tx.CreateBucketIfNotExists(pages.ParkedBucket)
	if err != nil {
		return err
	}
	for key, value := range pages.ParkedChanges(v.parked, m.parked) {
		if value == nil {
			err = bucket.Delete(key)
		} else {
			err = bucket.Put(key, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// undoMove comes before the rollback of a transaction that has not begun to commit. After a
// panic or a failed commit, bbolt reads its list from the file again.
func (v *volume) undoMove() {
	if v.move != nil {
		v.free.setPages(v.move.listed)
	}
}

// keepMove follows a commit.
func (v *volume) keepMove() {
	if v.move != nil {
		v.parked, v.parkedPages = v.move.parked, v.move.parked.Len()
	}
}

// loadParked readies a volume that has just been opened for writing.
func (v *volume) loadParked() (err error) {
	if v.free, err = freeListOf(v.db, v.opened.PageSize); err != nil {
		return err
	}
	if v.parked, err = (pages.Snapshot{File: v.handle, Meta: v.opened}).Parked(); err != nil {
		return damagedPages(err.Error())
	}
	v.parkedPages = v.parked.Len()
	return nil
}

// countUsed brings the count of bytes in use up to date. The caller is the writer.
func (v *volume) countUsed() {
	stats := v.db.Stats()
	v.used.Store(v.extent.Load() - (int64(stats.FreePageN+stats.PendingPageN)+v.parkedPages)*v.opened.PageSize)
}
