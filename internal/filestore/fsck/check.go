package fsck

import (
	"bytes"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/appdata"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/packed"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// checker holds a snapshot against the layout, in one walk over its pages.
type checker struct {
	records driver.Records
	cipher  driver.Cipher
	found   []driver.Damage
	// fatal is the first damage that keeps a repair from going on.
	fatal *driver.Damage
	// runningHarmed means that a running record may be among what is lost.
	runningHarmed bool
	// rowsHarmed and indexHarmed mean that some of their entries may not have been reached.
	rowsHarmed, indexHarmed bool

	seed    maphash.Seed
	buckets map[string]bool
	// links follows the chain that the walk is in, if it is in one. broken means
	// that a gap in it has been reported.
	links  *chain.Reader
	broken bool
	header map[string][]byte
	// expiry is known before the walk comes to any row or pointer.
	expiry layout.Expiry

	// unapplied holds the records that a journal has yet to put right.
	unapplied map[driver.ID]bool
	// rows counts the sound ones by state, and counts is what the file says.
	rows, counts [driver.Unknown + 1]int64
	sums         [1 << 12]uint64
	scopes       uint64 // the same for scopes and their names
	// unsound holds, by its slot, the name that each unreadable row seems to have.
	unsound map[string]driver.ID
	// unlinked holds the pointers whose keys neither of their links vouches for.
	// latest is one of them, until the walk has followed the link from it.
	unlinked map[place]bool
	latest   *place
	// named and nameless count the records that found has as lost.
	named, nameless int64
	// spoiltExpired counts the unreadable rows that had expired, which are no loss.
	spoiltExpired int64
	// doubtful holds the names of lost records that may themselves be damaged.
	doubtful map[driver.ID]bool
	// longestKept is the longest retention among the completed records that a repair has kept.
	longestTTL time.Duration
	// rescued holds the rows that only the index still vouches for.
	rescued map[place]bool

	outbox outboxChecker
	// logLost means that the file needs a journal and has none.
	logLost bool
}

func (c *checker) has(feature uint64) bool {
	var f layout.Format
	return layout.ParseHeader(layout.FormatKey, c.header[string(layout.FormatKey)], &f) && f.Features&feature != 0
}

// ChangedBy returns the keys that the steps write or delete.
func ChangedBy(steps []*layout.Step) map[driver.ID]bool {
	ids := map[driver.ID]bool{}
	for _, step := range steps {
		for _, change := range slices.Concat(step.Put, step.Link) {
			ids[change.ID] = true
		}
	}
	return ids
}

// check checks a snapshot. If to is not nil, it also copies it there, up to the first
// damage. The copy has no pending index, whose bounds are traces of deleted keys.
func (j *Job) check(from pages.Snapshot, left []*layout.Step, to *boltfile.Draft) (*checker, error) {
	c := &checker{
		records: j.Records, cipher: j.Cipher, seed: maphash.MakeSeed(), buckets: map[string]bool{}, header: map[string][]byte{},
		unapplied: ChangedBy(left), unsound: map[string]driver.ID{}, unlinked: map[place]bool{}, rescued: map[place]bool{},
		doubtful: map[driver.ID]bool{},
	}
	err := j.walk(from, pages.Visitor{
		Enter: func(path pages.Path, sequence uint64) error {
			c.enter(path)
			switch {
			case to == nil:
				return nil
			case len(c.found) > 0 || partOf(path) == partPending && !j.verbatim:
				return c.err()
			}
			return to.Enter(path, sequence)
		},
		Entry: func(path pages.Path, key, value []byte) error {
			c.entry(path, key, value)
			switch {
			case to == nil:
				return nil
			case len(c.found) > 0:
				return c.err()
			case partOf(path) == partPending && !j.verbatim: // the copy has every scope's bucket by now
				keys, err := layout.Open(to.Tx()).MergeBundle(key, value)
				return errors.Join(err, to.Wrote(keys*indexWeight))
			}
			return to.Put(path, key, value)
		},
		Leave: func(path pages.Path) error {
			if partOf(path).chained() {
				c.follow(path, nil, nil)
			}
			return nil
		},
		Fault: func(f pages.Fault) error {
			c.fault(f)
			return nil
		},
	})
	if err == nil && (len(c.unsound) > 0 || c.sums != [len(c.sums)]uint64{}) {
		err = j.nameRecords(from, c)
	}
	if err != nil {
		return nil, err
	}
	c.outbox.halfEdited = slices.ContainsFunc(left, func(s *layout.Step) bool { return len(s.Edits) > 0 })
	c.conclude(len(left) == 0)
	c.logLost = j.LogMissing && c.has(layout.FeatureJournal)
	if c.logLost {
		c.addLoss("the journal is missing, and with it the latest writes, whose keys are not known")
	}
	return c, nil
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
	partPending
	partRunning
	partNames
	partUnique
	partMessages
	partLanes
	partReady
	partValues
	partAudit
)

var topParts = map[string]part{
	string(layout.HeaderBucket): partHeader, string(layout.SettledBucket): partRows, string(layout.UnknownBucket): partRows,
	string(layout.ScopesBucket): partScopes, string(layout.RunningBucket): partRunning, string(layout.NamesBucket): partNames,
	string(layout.UniqueBucket): partUnique, string(layout.MessagesBucket): partMessages, string(layout.LanesBucket): partLanes,
	string(layout.ReadyBucket): partReady, string(layout.PendingBucket): partPending, string(layout.ValuesBucket): partValues,
	string(layout.AuditBucket): partAudit,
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

func (c *checker) err() error {
	if len(c.found) == 0 {
		return nil
	}
	return driver.Damaged(c.found[0].ID(), c.found[0].What)
}

// addRepairable adds damage that a repair puts right, addLoss damage that costs data, and
// addFatal damage that stops a repair.
func (c *checker) addRepairable(format string, args ...any) {
	c.found = append(c.found, driver.Damage{What: fmt.Sprintf(format, args...)})
}

func (c *checker) addLoss(format string, args ...any) {
	c.found = append(c.found, driver.Damage{What: fmt.Sprintf(format, args...), Lost: true})
}

func (c *checker) addFatal(format string, args ...any) {
	d := driver.Damage{What: fmt.Sprintf(format, args...), Lost: true, Irreparable: true}
	c.found = append(c.found, d)
	if c.fatal == nil {
		c.fatal = &d
	}
}

func (c *checker) fault(f pages.Fault) {
	switch p := partOf(f.Bucket); {
	case !f.InTree:
		c.addRepairable("%s", f.What)
	case p == partOther || p == partValues:
		c.addFatal("in the application's data, at %.64q, %s", f.Bucket, f.What)
	case p == partTop || p == partHeader:
		c.addFatal("in the list of buckets, %s", f.What)
	default:
		c.runningHarmed = c.runningHarmed || p == partRunning
		c.rowsHarmed = c.rowsHarmed || p == partRows
		c.indexHarmed = c.indexHarmed || p == partScopes || p == partIndex || p == partPending
		c.addRepairable("in %.64q, %s", f.Bucket, f.What)
	}
}

func (c *checker) enter(path pages.Path) {
	name, p := path[len(path)-1], partOf(path)
	if len(path) == 1 {
		c.buckets[string(name)] = true
	}
	if p.chained() {
		c.links, c.broken = chain.NewReader(name), false
	}
	switch p {
	case partIndex:
		c.scopes += maphash.Bytes(c.seed, name)
	case partMisplaced:
		c.addRepairable("%.64q is a bucket where there should be none", path)
	}
}

// follow takes the next step of a chain, and returns it if it is an entry.
func (c *checker) follow(path pages.Path, key, value []byte) (chain.Entry, bool) {
	e, ok := c.links.Next(key, value)
	if c.latest != nil && !e.Gap {
		delete(c.unlinked, *c.latest)
	}
	c.latest = nil
	if e.Gap && !c.broken {
		c.broken = true
		c.indexHarmed = c.indexHarmed || partOf(path) == partIndex || partOf(path) == partPending
		switch partOf(path) {
		case partIndex:
			c.addRepairable("the index of scope %.1024q is broken", path[1])
		case partValues:
			c.addFatal("the application's data is broken, so some entries may be missing")
		case partUnique:
			// Nothing else counts them.
			c.addLoss("the index of constraints is broken, so some may be missing")
		case partAudit:
			c.addLoss("the audit trail is broken, so some entries may be missing")
		default:
			c.runningHarmed = c.runningHarmed || partOf(path) == partRunning
			c.outbox.gap = c.outbox.gap || partOf(path) == partMessages
			c.addRepairable("the index %q is broken", path[0])
		}
	}
	return e, ok && key != nil
}

func (c *checker) entry(path pages.Path, key, value []byte) {
	p, linked := partOf(path), false
	if p.chained() {
		e, ok := c.follow(path, key, value)
		if !ok {
			return
		}
		key, value, linked = e.Key, e.Payload, !e.Gap
	}
	switch p {
	case partTop, partScopes:
		c.addRepairable("%.64q in %q should be a bucket, and is not", key, path)
	case partHeader:
		c.headerEntry(key, value)
	case partRows:
		if row, ok := c.soundRow(key, value); !ok || !bytes.Equal(layout.BucketOf(row.State), path[0]) || row.State == driver.Running {
			c.unsound[string(key)] = row.ID
		} else {
			c.row(&row)
		}
	case partIndex:
		if packed.Single(value) && !linked {
			at := pointerAt(string(path[1]), key, value)
			c.unlinked[at], c.latest = true, &at
		}
		if !c.pointersIn(path, key, value, c.pointer) {
			c.addRepairable("a part of the index of scope %.1024q fails its checksum", path[1])
		}
	case partPending:
		if !c.pointersIn(path, key, value, c.pointer) {
			c.addRepairable("a part of the index %q fails its checksum", path[0])
		}
	case partRunning:
		c.running(key, value, linked)
	case partNames:
		c.scopes -= maphash.Bytes(c.seed, key)
	case partUnique:
		if _, ok := c.soundHolder(key, value); !ok {
			id, _, _ := layout.CutID(key)
			c.addLoss("a constraint fails its checksum; it seems to be %.255q in scope %.1024q", id.Key, id.Scope)
		}
	case partValues:
		if name, sound := appdata.Check(c.cipher, key, value); !sound {
			c.addFatal("an entry of the application's data fails its checksum; it seems to have the key %.255q", name)
		}
	case partAudit:
		if e, ok := c.soundAudit(key, value); !ok {
			c.found = append(c.found, driver.DamagedAuditEntry(e.ID))
		}
	case partMessages:
		c.message(key, value)
	case partLanes:
		c.lane(key, value)
	case partReady:
		c.outbox.ready -= maphash.Bytes(c.seed, key)
	}
}

// headerEntry keeps an entry of the header bucket for conclude, and checks those that
// conclude does not.
func (c *checker) headerEntry(key, value []byte) {
	c.header[string(key)] = bytes.Clone(value)
	switch string(key) {
	case string(layout.FormatKey), string(layout.HeadKey), string(layout.OutboxKey), string(layout.GapKey), string(layout.KeyringKey):
	case string(layout.ExpiryKey):
		if !layout.ParseHeader(key, value, &c.expiry) {
			c.addFatal("the file's expiry entry fails its checksum")
		}
	case "probe": // blank, and left by a crash in a test for room on the disk
	default:
		if _, ok := layout.Unseal(key, value); !ok {
			c.addLoss("the file's entry %.255q fails its checksum", key)
		}
	}
}

// gap returns the gap that the file has, and whether its entry is sound.
func (c *checker) gap() (driver.Gap, bool) {
	return layout.ParseGap(c.has(layout.FeatureGap), c.header[string(layout.GapKey)])
}

func (c *checker) keyring() ([]byte, error) {
	return layout.ParseKeyring(c.has(layout.FeatureKeyring), c.header[string(layout.KeyringKey)])
}

// conclude compares what the walk met with what the file says that it holds.
func (c *checker) conclude(counted bool) {
	var f layout.Format
	formatSound := layout.ParseHeader(layout.FormatKey, c.header[string(layout.FormatKey)], &f)
	for _, name := range f.Buckets() {
		if !c.buckets[string(name)] {
			c.addFatal("the bucket %q is missing", name)
		}
	}
	if c.scopes != 0 {
		c.addRepairable("the list of scopes does not match their indexes")
	}
	if c.has(layout.FeaturePending) != c.buckets[string(layout.PendingBucket)] {
		c.addRepairable("the index %q does not match the file's features", layout.PendingBucket)
	}
	if _, sound := c.gap(); !sound {
		c.addRepairable("the file's gap entry is missing or fails its checksum")
	}
	if c.has(layout.FeatureExpiry) && c.header[string(layout.ExpiryKey)] == nil {
		c.addFatal("the file's expiry entry is missing")
	}
	if _, err := c.keyring(); err != nil {
		c.addFatal("the file's keyring is missing or fails its checksum")
	}
	var h layout.Head
	if !formatSound || !layout.ParseHeader(layout.HeadKey, c.header[string(layout.HeadKey)], &h) {
		c.addFatal("the file's format or head entry is missing or fails its checksum")
	} else if counted {
		c.counts = c.expiry.Live(&h).Rows
		c.countRecords()
	}
	if c.countInDoubt() {
		c.addLoss("both the records and their index are damaged, so some records may be missing")
	}
	c.concludeOutbox()
}
