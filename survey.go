package onceward

// A survey checks a snapshot against the layout in bucket.go. It reads through
// internal/pages alone, so no damage can crash or hang it.

import (
	"bytes"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/journal"
	"github.com/onceward/onceward/internal/pages"
	"github.com/onceward/onceward/internal/storage"
)

type survey struct {
	found []Damage
	// hopeless is the first damage that Repair must not paper over.
	hopeless *Damage
	// runningHarmed means that a running record may be among what is lost.
	runningHarmed bool

	seed    maphash.Seed
	buckets map[string]bool
	// links follows the chain that the walk is in, if it is in one. broken means
	// that a gap in it has been reported.
	links  *chain.Reader
	broken bool
	header map[string][]byte

	// pending holds the records that a journal has yet to put right.
	pending map[storage.ID]bool
	// rows counts the sound ones by state, and counts is what the file says.
	rows, counts [storage.Unknown + 1]int64
	sums         [1 << 12]uint64
	scopes       uint64 // the same for scopes and their names
	// unsound holds, by its slot, the name that each unreadable row seems to have.
	unsound map[string]storage.ID
	// unlinked holds the pointers whose keys neither of their links vouches for.
	// latest is one of them, until the walk has followed the link from it.
	unlinked map[place]bool
	latest   *place
	// named and nameless count the records that found has as lost.
	named, nameless int64
	// doubtful holds the names of lost records that may themselves be damaged.
	doubtful map[storage.ID]bool
	// longestKept is the longest retention among the completed records that a repair has kept.
	longestKept time.Duration
	// rescued holds the rows that only the index still vouches for.
	rescued map[place]bool

	outbox outboxSurvey
	// logLost means that the file needs a journal and has none.
	logLost bool
}

func (sv *survey) has(feature uint64) bool {
	var f format
	return parseHeader(formatKey, sv.header[string(formatKey)], &f) && f.Features&feature != 0
}

func changedBy(steps []*journal.Step) map[storage.ID]bool {
	ids := map[storage.ID]bool{}
	for _, step := range steps {
		for _, c := range slices.Concat(step.Put, step.Link) {
			ids[c.ID] = true
		}
	}
	return ids
}

// survey checks a snapshot. If to is not nil, it also copies it there, up to the first
// damage. The copy has no tray, whose bounds are traces of deleted keys.
func (u *upkeep) survey(from pages.Snapshot, left []*journal.Step, to *boltfile.Draft) (*survey, error) {
	sv := &survey{
		seed: maphash.MakeSeed(), buckets: map[string]bool{}, header: map[string][]byte{},
		pending: changedBy(left), unsound: map[string]storage.ID{}, unlinked: map[place]bool{}, rescued: map[place]bool{},
		doubtful: map[storage.ID]bool{},
	}
	err := u.walk(from, pages.Visitor{
		Enter: func(path pages.Path, sequence uint64) error {
			if sv.enter(path); to == nil {
				return nil
			} else if err := sv.err(); err != nil {
				return err
			} else if partOf(path) == partTray {
				return nil
			}
			return to.Enter(path, sequence)
		},
		Entry: func(path pages.Path, key, value []byte) error {
			if sv.entry(path, key, value); to == nil {
				return nil
			} else if err := sv.err(); err != nil {
				return err
			} else if partOf(path) == partTray {
				return fileInto(to, key, value)
			}
			return to.Put(path, key, value)
		},
		Leave: func(path pages.Path) error {
			if partOf(path).chained() {
				sv.follow(path, nil, nil)
			}
			return nil
		},
		Fault: func(f pages.Fault) error {
			sv.fault(f)
			return nil
		},
	})
	if err == nil && (len(sv.unsound) > 0 || sv.sums != [len(sv.sums)]uint64{}) {
		err = u.nameRecords(from, sv)
	}
	if err != nil {
		return nil, err
	}
	sv.conclude(len(left) == 0)
	if sv.logLost = u.logMissing && sv.has(featureJournal); sv.logLost {
		sv.lose("the journal is missing, and with it the latest writes, whose keys are not known")
	}
	return sv, nil
}

// part is what a bucket is for.
type part uint8

const (
	partOther part = iota // the application's, or a later release's
	partTop
	partHeader
	partRows
	partScopes
	partMisplaced // a bucket where ours have none
	// The rest are chains.
	partIndex
	partTray
	partRunning
	partNames
	partUnique
	partMessages
	partLanes
	partReady
)

var topParts = map[string]part{
	string(headerBucket): partHeader, string(settledBucket): partRows, string(unknownBucket): partRows,
	string(scopesBucket): partScopes, string(runningBucket): partRunning, string(namesBucket): partNames,
	string(uniqueBucket): partUnique, string(messagesBucket): partMessages, string(lanesBucket): partLanes,
	string(readyBucket): partReady, string(trayBucket): partTray,
}

func partOf(path pages.Path) part {
	if len(path) == 0 {
		return partTop
	}
	switch p := topParts[string(path[0])]; {
	case len(path) == 1 || p == partOther:
		return p
	case len(path) == 2 && p == partScopes:
		return partIndex
	}
	return partMisplaced
}

func (p part) chained() bool { return p >= partIndex }

func (sv *survey) err() error {
	if len(sv.found) == 0 {
		return nil
	}
	return storage.Damaged(sv.found[0].id(), sv.found[0].What)
}

// report adds damage that Repair puts right, lose damage that it cannot, and
// despair damage that stops it.
func (sv *survey) report(format string, args ...any) {
	sv.found = append(sv.found, Damage{What: fmt.Sprintf(format, args...)})
}

func (sv *survey) lose(format string, args ...any) {
	sv.found = append(sv.found, Damage{What: fmt.Sprintf(format, args...), Lost: true})
}

func (sv *survey) despair(format string, args ...any) {
	d := Damage{What: fmt.Sprintf(format, args...), Lost: true, Irreparable: true}
	sv.found = append(sv.found, d)
	if sv.hopeless == nil {
		sv.hopeless = &d
	}
}

func (sv *survey) fault(f pages.Fault) {
	switch p := partOf(f.Bucket); {
	case !f.InTree:
		sv.report("%s", f.What)
	case p == partOther:
		sv.despair("in the application's data, at %.64q, %s", f.Bucket, f.What)
	case p == partTop || p == partHeader:
		sv.despair("in the list of buckets, %s", f.What)
	default:
		sv.runningHarmed = sv.runningHarmed || p == partRunning
		sv.report("in %.64q, %s", f.Bucket, f.What)
	}
}

func (sv *survey) enter(path pages.Path) {
	name, p := path[len(path)-1], partOf(path)
	if len(path) == 1 {
		sv.buckets[string(name)] = true
	}
	if p.chained() {
		sv.links, sv.broken = chain.NewReader(name), false
	}
	switch p {
	case partIndex:
		sv.scopes += maphash.Bytes(sv.seed, name)
	case partMisplaced:
		sv.report("%.64q is a bucket where there should be none", path)
	}
}

// follow takes the next step of a chain, and returns it if it is an entry.
func (sv *survey) follow(path pages.Path, key, value []byte) (chain.Entry, bool) {
	e, ok := sv.links.Next(key, value)
	if sv.latest != nil && !e.Gap {
		delete(sv.unlinked, *sv.latest)
	}
	if sv.latest = nil; e.Gap && !sv.broken {
		switch sv.broken = true; partOf(path) {
		case partIndex:
			sv.report("the index of scope %.1024q is broken", path[1])
		case partUnique:
			// Nothing else counts them.
			sv.lose("the index of constraints is broken, so some may be missing")
		default:
			sv.runningHarmed = sv.runningHarmed || partOf(path) == partRunning
			sv.outbox.gap = sv.outbox.gap || partOf(path) == partMessages
			sv.report("the index %q is broken", path[0])
		}
	}
	return e, ok && key != nil
}

func (sv *survey) entry(path pages.Path, key, value []byte) {
	p, linked := partOf(path), false
	if p.chained() {
		e, ok := sv.follow(path, key, value)
		if !ok {
			return
		}
		key, value, linked = e.Key, e.Payload, !e.Gap
	}
	switch p {
	case partTop, partScopes:
		sv.report("%.64q in %q should be a bucket, and is not", key, path)
	case partHeader:
		sv.headerEntry(key, value)
	case partRows:
		if row, ok := soundRow(key, value); !ok || !bytes.Equal(bucketOf(row.State), path[0]) || row.State == storage.Running {
			sv.unsound[string(key)] = row.ID
		} else if sv.rows[row.State]++; !sv.pending[row.ID] {
			at := placeOf(&row)
			*sv.sum(at) += maphash.Comparable(sv.seed, at)
		}
	case partIndex:
		at := pointerAt(path, key, value)
		if sv.pointer(at); !linked {
			sv.unlinked[at], sv.latest = true, new(at)
		}
		if len(value) != pointerSize {
			sv.report("the index of scope %.1024q has an entry of the wrong size", path[1])
		}
	case partTray:
		if !pointersIn(key, value, sv.pointer) {
			sv.report("a part of the index %q fails its checksum", path[0])
		}
	case partRunning:
		sv.running(key, value, linked)
	case partNames:
		sv.scopes -= maphash.Bytes(sv.seed, key)
	case partUnique:
		if _, ok := unseal(key, value); !ok {
			id, _, _ := cutID(key)
			sv.lose("a constraint fails its checksum; it seems to be %.255q in scope %.1024q", id.Key, id.Scope)
		}
	case partMessages:
		sv.message(key, value)
	case partLanes:
		sv.lane(key, value)
	case partReady:
		sv.outbox.ready -= maphash.Bytes(sv.seed, key)
	}
}

// headerEntry keeps an entry of the header bucket for conclude, and checks those that
// conclude does not.
func (sv *survey) headerEntry(key, value []byte) {
	sv.header[string(key)] = bytes.Clone(value)
	switch string(key) {
	case string(formatKey), string(headKey), string(tallyKey), string(gapMarkKey):
	case "probe": // blank, and left by a crash in a test for room on the disk
	default:
		if _, ok := unseal(key, value); !ok {
			sv.lose("the file's entry %.255q fails its checksum", key)
		}
	}
}

// gap returns the gap that the file has, and whether its entry is sound.
func (sv *survey) gap() (Gap, bool) {
	return parseGap(sv.has(featureGap), sv.header[string(gapMarkKey)])
}

// conclude compares what the walk met with what the file says that it holds.
func (sv *survey) conclude(counted bool) {
	for _, name := range slices.Concat(plainBuckets, chainBuckets) {
		if !sv.buckets[string(name)] {
			sv.despair("the bucket %q is missing", name)
		}
	}
	if sv.scopes != 0 {
		sv.report("the list of scopes does not match their indexes")
	}
	if sv.has(featureTray) != sv.buckets[string(trayBucket)] {
		sv.report("the index %q does not match the file's features", trayBucket)
	}
	if _, sound := sv.gap(); !sound {
		sv.report("the file's gap entry is missing or fails its checksum")
	}
	var h head
	if !parseHeader(formatKey, sv.header[string(formatKey)], &format{}) || !parseHeader(headKey, sv.header[string(headKey)], &h) {
		sv.despair("the file's format or head entry is missing or fails its checksum")
	} else if sv.counts = h.Rows; counted {
		sv.countRecords()
	}
	sv.concludeOutbox()
}
