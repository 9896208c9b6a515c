package onceward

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

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/pages"
	"github.com/onceward/onceward/internal/storage"
	"github.com/onceward/onceward/internal/tray"
)

// place is what a row and the pointer to it must agree on.
type place struct {
	id      storage.ID
	pointer [pointerSize]byte
}

func placeOf(row *storage.Row) place { return place{row.ID, [pointerSize]byte(packPointer(row))} }

func (p place) slot() string { return string(p.pointer[1:]) }
func (sv *survey) sum(p place) *uint64 {
	return &sv.sums[binary.BigEndian.Uint16(p.pointer[pointerSize-2:])%uint16(len(sv.sums))]
}

// soundRow is unpackRow for a row whose record can be decoded too.
func soundRow(slot, value []byte) (storage.Row, bool) {
	row, ok := unpackRow(slot, value)
	return row, ok && new(record).decode(&row) == nil
}

func soundRunningRow(payload []byte) (storage.Row, bool) {
	at, err := runningAt(payload)
	row, ok := soundRow(at.slot, at.value)
	return row, ok && err == nil && row.State == storage.Running
}

func pointerAt(index pages.Path, key, pointer []byte) place {
	at := place{id: storage.ID{Scope: string(index[1]), Key: string(key)}}
	copy(at.pointer[:], pointer)
	return at
}

// pointersIn visits a bundle of the tray, and reports whether it is sound.
func pointersIn(bound, bundle []byte, visit func(place)) bool {
	for e, err := range tray.Entries(bound, bundle) {
		if err != nil {
			return false
		}
		at := place{id: parseName(e.Key)}
		copy(at.pointer[:], e.Value)
		visit(at)
	}
	return true
}

func (sv *survey) pointer(at place) {
	if !sv.pending[at.id] {
		*sv.sum(at) -= maphash.Comparable(sv.seed, at)
	}
}

func (sv *survey) running(key, payload []byte, linked bool) {
	row, ok := soundRunningRow(payload)
	if !ok {
		id, _, _ := cutID(key)
		switch {
		case len(payload) == 0: // left by a checkpoint that could not index the row
			sv.found = append(sv.found, hiddenRecord(id))
			return
		case linked:
			sv.loseRecord(id)
		default:
			sv.suspect(id)
		}
		sv.runningHarmed = true
		return
	}
	if sv.rows[storage.Running]++; !bytes.Equal(key, appendID(nil, row.ID)) {
		sv.found = append(sv.found, hiddenRecord(row.ID))
	}
}

func hiddenRecord(id storage.ID) Damage {
	return Damage{Scope: id.Scope, Key: id.Key, What: "the record is whole, but the way to it is broken"}
}

func namelessRecords(n int64) Damage {
	return Damage{What: fmt.Sprintf("%d records are missing whose keys are not known", n), Lost: true}
}

func (sv *survey) loseRecord(id storage.ID) {
	sv.named++
	sv.found = append(sv.found, missingRecord(id))
}

// suspect is loseRecord for a name that nothing vouches for. An entry with no name may be no
// record at all, and is left to the count.
func (sv *survey) suspect(id storage.ID) {
	if id.Key == "" {
		sv.report("an entry among the records cannot be read")
		return
	}
	sv.loseRecord(id)
	sv.doubtful[id] = true
	sv.found[len(sv.found)-1].What = "a record fails its checksum, and this name for it may be damaged too"
}

// nameRecords finds the rows and pointers that have no partner.
func (u *upkeep) nameRecords(from pages.Snapshot, sv *survey) error {
	// Pointers count down and rows up, so only what has no partner stays.
	odd := map[place]int{}
	count := func(at place, by int) {
		if *sv.sum(at) == 0 || sv.pending[at.id] {
			return
		}
		if odd[at] += by; odd[at] == 0 {
			delete(odd, at)
		}
	}
	err := u.walk(from, pages.Visitor{
		Entry: func(path pages.Path, key, value []byte) error {
			switch partOf(path) {
			case partIndex:
				if e, ok := chain.Parse(key, value); ok {
					count(pointerAt(path, e.Key, e.Payload), -1)
				}
			case partTray:
				if e, ok := chain.Parse(key, value); ok {
					pointersIn(e.Key, e.Payload, func(at place) { count(at, -1) })
				}
			case partRows:
				if _, bad := sv.unsound[string(key)]; !bad {
					if row, ok := unpackRow(key, value); ok {
						count(placeOf(&row), +1)
					}
				}
			}
			return nil
		},
		// A page that nothing points at may be an old one, so a row in it counts only
		// if the index leads to that very revision.
		Stray: func(key, value []byte) error {
			if row, ok := soundRow(key, value); ok && odd[placeOf(&row)] < 0 {
				odd[placeOf(&row)], sv.rescued[placeOf(&row)] = +1, true
				sv.rows[row.State]++
			}
			return nil
		},
	})
	sv.name(odd)
	return err
}

// name reports each record once, though one flipped bit can give it two names or two slots.
// Damage can also give it another record's name, so a name is believed only if a checksum or
// a link vouches for it, or a pointer and a row agree on it. What has no name is left to the count.
func (sv *survey) name(odd map[place]int) {
	first := len(sv.found)
	whole, explained := map[storage.ID]bool{}, map[string]bool{}
	sv.dropOldRetryables(odd)
	for at, n := range odd {
		if n > 0 && !whole[at.id] {
			whole[at.id], sv.found = true, append(sv.found, hiddenRecord(at.id))
		}
	}
	// A lost record with nothing in its slot may be an unsound row whose slot is damaged.
	lost, strayed := map[storage.ID]bool{}, map[storage.ID]bool{}
	for at, n := range odd {
		seems, unsound := sv.unsound[at.slot()]
		if n > 0 || whole[at.id] || sv.unlinked[at] && seems != at.id {
			continue
		}
		if !lost[at.id] {
			sv.loseRecord(at.id)
		}
		if sv.unlinked[at] {
			sv.doubtful[at.id] = true // the row agrees, but no checksum does
		}
		lost[at.id], explained[at.slot()], strayed[at.id] = true, true, strayed[at.id] || !unsound
	}
	for slot, seems := range sv.unsound {
		if !explained[slot] && !strayed[seems] {
			sv.suspect(seems)
		}
	}
	slices.SortFunc(sv.found[first:], func(a, b Damage) int { return compareIDs(a.id(), b.id()) })
}

// dropOldRetryables removes from odd each retryable row whose key leads to a later version
// that is missing, as after a dropped write. The record is then named as lost. Damage to a
// pointer does not give it both another due time and a later revision that was given out.
func (sv *survey) dropOldRetryables(odd map[place]int) {
	var h head
	parseHeader(headKey, sv.header[string(headKey)], &h)
	dangling := map[storage.ID]place{}
	for at, n := range odd {
		if n < 0 && !sv.unlinked[at] {
			dangling[at.id] = at
		}
	}
	for row, n := range odd {
		pointer, found := dangling[row.id]
		if n < 0 || !found || storage.State(row.pointer[0]) != storage.Retryable {
			continue
		}
		due, revision := parseSlot([]byte(row.slot()))
		laterDue, later := parseSlot([]byte(pointer.slot()))
		if due != laterDue && revision < later && later <= h.Revision {
			delete(odd, row)
		}
	}
}

// lostKeys returns the records that are named as lost.
func lostKeys(found []Damage) (ids []storage.ID) {
	for _, d := range found {
		if d.Lost && checkID(d.id()) == nil {
			ids = append(ids, d.id())
		}
	}
	return ids
}

// recount goes by the rows that a repair has kept. A walk counts an old copy of a record too.
func (sv *survey) recount(kept [storage.Unknown + 1]int64) {
	sv.found = slices.DeleteFunc(sv.found, func(d Damage) bool { return d == namelessRecords(sv.nameless) })
	sv.rows = kept
	sv.countRecords()
}

// countRecords reports the records that the file counts, and that were neither met nor named.
func (sv *survey) countRecords() {
	var missing int64
	for state, n := range sv.counts {
		missing += n - sv.rows[state]
	}
	if sv.nameless = max(missing-sv.named, 0); sv.nameless > 0 {
		sv.found = append(sv.found, namelessRecords(sv.nameless))
	} else if sv.counts != sv.rows && len(sv.found) == 0 {
		sv.report("the file's counts of records are wrong")
	}
}
