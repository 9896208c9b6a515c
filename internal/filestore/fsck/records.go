package fsck

// Rows and the pointers to them lie in different orders. To compare the two in one
// walk and in constant memory, each row adds a digest to one of a few thousand sums
// and each pointer takes the same digest off. Only if some sum is not zero does a
// second walk collect what falls in that sum, to name the records.

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/packed"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// place is what a row and the pointer to it must agree on.
type place struct {
	id      driver.ID
	pointer [layout.PointerSize]byte
}

func placeOf(row *driver.Row) place {
	return place{row.ID, [layout.PointerSize]byte(layout.PackPointer(row))}
}

func (p place) slot() string { return string(p.pointer[1:]) }
func (c *checker) sum(p place) *uint64 {
	return &c.sums[binary.BigEndian.Uint16(p.pointer[layout.PointerSize-2:])%uint16(len(c.sums))]
}

// soundRow is layout.UnpackRow for a row whose record can be decoded too.
func (c *checker) soundRow(slot, value []byte) (driver.Row, bool) {
	row, ok := layout.UnpackRow(slot, value)
	return row, ok && c.records.Valid(&row)
}

func (c *checker) soundRunningRow(payload []byte) (driver.Row, bool) {
	if len(payload) < layout.SlotSize {
		return driver.Row{}, false
	}
	row, ok := c.soundRow(payload[:layout.SlotSize], payload[layout.SlotSize:])
	return row, ok && row.State == driver.Running
}

func pointerAt(scope string, key, pointer []byte) place {
	at := place{id: driver.ID{Scope: scope, Key: string(key)}}
	copy(at.pointer[:], pointer)
	return at
}

// pointersIn visits the pointers of a bundle that are not stale, and reports whether it is sound.
func (c *checker) pointersIn(index pages.Path, bound, bundle []byte, visit func(place)) bool {
	scope := string(index[len(index)-1])
	for e, err := range packed.Entries(bound, bundle) {
		if err != nil {
			return false
		}
		if c.expiry.CoversPointer(e.Value) {
			continue
		}
		at := pointerAt(scope, e.Key, e.Value)
		if len(index) == 1 {
			at.id = layout.ParsePendingKey(e.Key)
		}
		visit(at)
	}
	return true
}

func (c *checker) row(row *driver.Row) {
	c.rows[row.State]++
	if !c.unapplied[row.ID] && !c.expiry.Covers(row) {
		at := placeOf(row)
		*c.sum(at) += maphash.Comparable(c.seed, at)
	}
}

func (c *checker) pointer(at place) {
	if !c.unapplied[at.id] {
		*c.sum(at) -= maphash.Comparable(c.seed, at)
	}
}

func (c *checker) running(key, payload []byte, linked bool) {
	row, ok := c.soundRunningRow(payload)
	if !ok {
		id, _, _ := layout.CutID(key)
		switch {
		case len(payload) == 0: // left by a checkpoint that could not index the row
			c.found = append(c.found, hiddenRecord(id))
			return
		case linked:
			c.loseRecord(id)
		default:
			c.suspect(id)
		}
		c.runningHarmed = true
		return
	}
	c.rows[driver.Running]++
	if !bytes.Equal(key, layout.AppendID(nil, row.ID)) {
		c.found = append(c.found, hiddenRecord(row.ID))
	}
}

func hiddenRecord(id driver.ID) driver.Damage {
	return driver.Damage{Scope: id.Scope, Key: id.Key, What: "the record is whole, but the way to it is broken"}
}

func namelessRecords(n int64) driver.Damage {
	return driver.Damage{What: fmt.Sprintf("%d records are missing whose keys are not known", n), Lost: true}
}

func (c *checker) loseRecord(id driver.ID) {
	c.named++
	c.found = append(c.found, driver.MissingRecord(id))
}

// suspect is loseRecord for a name that nothing vouches for. An entry with no name may be no
// record at all, and is left to the count.
func (c *checker) suspect(id driver.ID) {
	if id.Key == "" {
		c.addRepairable("an entry among the records cannot be read")
		return
	}
	c.loseRecord(id)
	c.doubtful[id] = true
	c.found[len(c.found)-1].What = "a record fails its checksum, and this name for it may be damaged too"
}

// nameRecords finds the rows and pointers that have no partner.
func (j *Job) nameRecords(from pages.Snapshot, c *checker) error {
	// Pointers count down and rows up, so only what has no partner stays.
	odd := map[place]int{}
	filled := map[string]bool{} // the slots of sound rows
	count := func(at place, by int) {
		if *c.sum(at) == 0 || c.unapplied[at.id] {
			return
		}
		if by > 0 {
			filled[at.slot()] = true
		}
		odd[at] += by
		if odd[at] == 0 {
			delete(odd, at)
		}
	}
	err := j.walk(from, pages.Visitor{
		Entry: func(path pages.Path, key, value []byte) error {
			switch partOf(path) {
			case partIndex, partPending:
				if e, ok := chain.Parse(key, value); ok {
					c.pointersIn(path, e.Key, e.Payload, func(at place) { count(at, -1) })
				}
			case partRows:
				if _, bad := c.unsound[string(key)]; !bad {
					if row, ok := layout.UnpackRow(key, value); ok && !c.expiry.Covers(&row) {
						count(placeOf(&row), +1)
					}
				}
			}
			return nil
		},
		// A page that nothing points at may be an old one, so a row in it counts only
		// if the index leads to that very revision.
		Stray: func(key, value []byte) error {
			if row, ok := c.soundRow(key, value); ok && odd[placeOf(&row)] < 0 {
				odd[placeOf(&row)], c.rescued[placeOf(&row)] = +1, true
				c.rows[row.State]++
			}
			return nil
		},
	})
	c.name(odd, filled)
	return err
}

// name reports each record once, though one flipped bit can give it two names or two slots.
// Damage can also give it another record's name, so a name is believed only if a checksum or
// a link vouches for it, or a pointer and a row agree on it. What has no name is left to the count.
func (c *checker) name(odd map[place]int, filled map[string]bool) {
	first := len(c.found)
	// If all else is sound and each live pointer has its row, no other row can be live.
	allLiveFound := first == 0 && len(odd) == 0
	whole, explained := map[driver.ID]bool{}, map[string]bool{}
	c.dropOldRetryables(odd)
	for at, n := range odd {
		if n > 0 && !whole[at.id] {
			whole[at.id], c.found = true, append(c.found, hiddenRecord(at.id))
		}
	}
	// A lost record with nothing in its slot may be an unsound row whose slot is damaged.
	lost, strayed := map[driver.ID]bool{}, map[driver.ID]bool{}
	for at, n := range odd {
		seems, unsound := c.unsound[at.slot()]
		// A pointer to a slot that another record fills is from another scope's index, and names no loss.
		if n > 0 || filled[at.slot()] || whole[at.id] || c.unlinked[at] && seems != at.id {
			continue
		}
		if !lost[at.id] {
			c.loseRecord(at.id)
		}
		if c.unlinked[at] {
			c.doubtful[at.id] = true // the row agrees, but no checksum does
		}
		lost[at.id], explained[at.slot()], strayed[at.id] = true, true, strayed[at.id] || !unsound
	}
	for slot, seems := range c.unsound {
		switch {
		case allLiveFound && c.expiry.CoversSlot([]byte(slot)):
			c.spoiltExpired++
			c.addRepairable("a record that has expired fails its checksum")
		case !explained[slot] && !strayed[seems]:
			c.suspect(seems)
		}
	}
	slices.SortFunc(c.found[first:], func(a, b driver.Damage) int { return a.ID().Compare(b.ID()) })
}

// dropOldRetryables removes from odd each retryable row whose key leads to a later version
// that is missing, as after a dropped write. The record is then named as lost. Damage to a
// pointer does not give it both another due time and a later revision that was given out.
func (c *checker) dropOldRetryables(odd map[place]int) {
	var h layout.Head
	layout.ParseHeader(layout.HeadKey, c.header[string(layout.HeadKey)], &h)
	dangling := map[driver.ID]place{}
	for at, n := range odd {
		if n < 0 && !c.unlinked[at] {
			dangling[at.id] = at
		}
	}
	for row, n := range odd {
		pointer, found := dangling[row.id]
		state, _ := layout.UnpackState(row.pointer[0])
		if n < 0 || !found || state != driver.Retryable {
			continue
		}
		due, revision := layout.ParseSlot([]byte(row.slot()))
		laterDue, later := layout.ParseSlot([]byte(pointer.slot()))
		if due != laterDue && revision < later && later <= h.Revision {
			delete(odd, row)
		}
	}
}

// lostKeys returns the records that are named as lost.
func lostKeys(found []driver.Damage) (ids []driver.ID) {
	for _, d := range found {
		if d.Lost && d.ID().Valid() {
			ids = append(ids, d.ID())
		}
	}
	return ids
}

// recount goes by the rows that a repair has kept. A walk counts an old copy of a record too.
func (c *checker) recount(kept [driver.Unknown + 1]int64) {
	c.found = slices.DeleteFunc(c.found, func(d driver.Damage) bool { return d == namelessRecords(c.nameless) })
	c.rows = kept
	c.countRecords()
}

// countInDoubt reports whether a record may be lost though the count adds up. Its row and its pointer
// may both be gone, and an old page may have brought back another row or name in their place.
func (c *checker) countInDoubt() bool { return c.rowsHarmed && c.indexHarmed }

// countRecords reports the records that the file counts, and that were neither met nor named.
func (c *checker) countRecords() {
	var missing int64
	for state, n := range c.counts {
		missing += n - c.rows[state]
	}
	c.nameless = max(missing-c.named-c.spoiltExpired, 0)
	if c.nameless > 0 {
		c.found = append(c.found, namelessRecords(c.nameless))
	} else if c.counts != c.rows && len(c.found) == 0 {
		c.addRepairable("the file's counts of records are wrong")
	}
}
