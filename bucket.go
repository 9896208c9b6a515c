package onceward

// The layout of the file, format version 2. Numbers are big-endian, and each
// crc is a CRC-32C of all that follows it, and of the key that it is under.
//
//	onceward/   format -> crc, version, required features
//	            head   -> crc, last revision, clock mark, count of each state
//	            tally  -> crc, last message number, messages, parked messages
//	            journal -> crc, ID of the log, last frame applied, last being applied
//	            downtime -> crc, the gaps in store time (see internal/clock)
//	            gap    -> crc, start in wall time, causes; only with featureGap (see gap_mark.go)
//	            setting:NAME -> crc, value
//	commit/     empty; its sequence, like that of onceward/, is the commit's number (see internal/boltfile)
//	running/    chain: scope and key -> due, revision, row
//	unknown/    due, revision -> row
//	settled/    due, revision -> row
//	scopes/     a bucket per scope, each a chain: key -> state, due, revision
//	tray/       only with featureTray (see tray.go); chain of bundles: scope and key -> state, due, revision
//	names/      chain: the scopes that have a bucket
//	data/       the application's own
//	unique/     chain: scope, name and fields of a constraint -> crc, holder
//	messages/   chain: number -> crc, created, ID, topic, key, body
//	lanes/      chain: topic and key, number -> crc, due, attempts, parked, error
//	ready/      chain: due, number of each lane's first message, unless it is parked
//
//	row = crc, state, since, scope, key, the record (see codec.go)
//
// A running row lives in running/ alone, which is small and always in memory, so
// a reservation writes no randomly placed page and Open finds it without a scan.
// Every other row lies in order of due time, which keeps large values out of
// the randomly keyed pages, packs them tightly and is the sweeper's index. Its
// scope's bucket points to it. Chains (see internal/chain) prove a key absent.

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/storage"
)

const (
	formatVersion = 2
	// knownFeatures has a bit for each required feature that this code handles.
	knownFeatures = featureJournal | featureTray | featureGap
)

var (
	headerBucket  = boltfile.HeadBucket
	runningBucket = []byte("running")
	unknownBucket = []byte("unknown")
	settledBucket = []byte("settled")
	scopesBucket  = []byte("scopes")
	namesBucket   = []byte("names")

	dataBucket     = []byte("data")
	uniqueBucket   = []byte("unique")
	messagesBucket = []byte("messages")
	lanesBucket    = []byte("lanes")
	readyBucket    = []byte("ready")

	// plainBuckets and chainBuckets are what every file has at its top.
	plainBuckets = [][]byte{headerBucket, unknownBucket, settledBucket, scopesBucket, dataBucket}
	chainBuckets = [][]byte{runningBucket, namesBucket, uniqueBucket, messagesBucket, lanesBucket, readyBucket}

	formatKey = []byte("format")
	headKey   = []byte("head")
	tallyKey  = []byte("tally")

	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

// format keeps its place and shape in every version, so that any release can
// tell that a file is too new for it.
type format struct {
	Version  uint32
	Features uint64
}

// head is rewritten by every commit that changes a record.
type head struct {
	Revision uint64
	Clock    clock.Mark
	Rows     [storage.Unknown + 1]int64
}

func (h *head) total() (rows int64) {
	for _, n := range h.Rows {
		rows += n
	}
	return rows
}

// tally is rewritten by every commit that changes the outbox.
type tally struct {
	Last             uint64
	Messages, Parked int64
}

// createLayout fills a new file.
func createLayout(tx *bbolt.Tx) error {
	for _, name := range slices.Concat(plainBuckets, chainBuckets) {
		if _, err := tx.CreateBucket(name); err != nil {
			return err
		}
	}
	for _, name := range chainBuckets {
		if _, err := chain.Create(tx.Bucket(name), name); err != nil {
			return err
		}
	}
	return errors.Join(
		putHeader(tx, formatKey, &format{Version: formatVersion}),
		putHeader(tx, headKey, &head{}),
		putHeader(tx, tallyKey, &tally{}),
	)
}

// verifyLayout refuses a file that is foreign, newer, or lacks a part.
func verifyLayout(tx *bbolt.Tx) error {
	if tx.Bucket(headerBucket) == nil && (tx.Bucket(settledBucket) == nil || tx.Bucket(scopesBucket) == nil) {
		return fmt.Errorf("%w: it is another program's bbolt database; give Onceward a file of its own", ErrForeignFile)
	}
	var f format
	if err := getHeader(tx, formatKey, &f); err != nil {
		return err
	}
	if f.Version > formatVersion || f.Features&^knownFeatures != 0 {
		return fmt.Errorf("%w: it has format %d with features %#x, and this release reads format %d with %#x; upgrade",
			ErrNewerFile, f.Version, f.Features, formatVersion, knownFeatures)
	}
	for _, name := range slices.Concat(plainBuckets, chainBuckets) {
		if tx.Bucket(name) == nil {
			return storage.Damaged(storage.ID{}, fmt.Sprintf("the bucket %q is missing", name))
		}
	}
	return getHeader(tx, headKey, &head{})
}

// raiseVersion keeps older releases from opening a file whose records they cannot read.
// Format 1 has the same layout, and its records are read as they are.
func raiseVersion(tx *bbolt.Tx) error {
	var f format
	if err := getHeader(tx, formatKey, &f); err != nil || f.Version == formatVersion {
		return err
	}
	f.Version = formatVersion
	return putHeader(tx, formatKey, &f)
}

func setFeature(tx *bbolt.Tx, feature uint64, on bool) error {
	var f format
	if err := getHeader(tx, formatKey, &f); err != nil {
		return err
	}
	if f.Features &^= feature; on {
		f.Features |= feature
	}
	return putHeader(tx, formatKey, &f)
}

func putHeader[T format | head | tally | logMark | gapMark](tx *bbolt.Tx, key []byte, v *T) error {
	value, err := binary.Append(make([]byte, crc32.Size, 128), binary.BigEndian, v)
	if err != nil {
		return err
	}
	return tx.Bucket(headerBucket).Put(key, seal(key, value))
}

func getHeader[T format | head | tally | logMark | gapMark](tx *bbolt.Tx, key []byte, v *T) error {
	if b := tx.Bucket(headerBucket); b != nil && parseHeader(key, b.Get(key), v) {
		return nil
	}
	return storage.Damaged(storage.ID{}, fmt.Sprintf("the file's %s entry is missing or fails its checksum", key))
}

func parseHeader[T format | head | tally | logMark | gapMark](key, value []byte, v *T) bool {
	body, ok := unseal(key, value)
	if ok {
		_, err := binary.Decode(body, binary.BigEndian, v)
		ok = err == nil
	}
	return ok
}

// seal fills in the crc that value has room for at its start.
func seal(key, value []byte) []byte {
	binary.BigEndian.PutUint32(value, checksum(key, value[crc32.Size:]))
	return value
}

// unseal returns what follows the crc, if the crc is right.
func unseal(key, value []byte) ([]byte, bool) {
	if len(value) < crc32.Size || binary.BigEndian.Uint32(value) != checksum(key, value[crc32.Size:]) {
		return nil, false
	}
	return value[crc32.Size:], true
}

func checksum(key, body []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, body)
}

// A slot is a row's key in the order of due times.
const slotSize = 16

func appendSlot(dst []byte, due storage.Time, revision uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(dst, uint64(due)), revision)
}

func parseSlot(slot []byte) (due storage.Time, revision uint64) {
	return storage.Time(binary.BigEndian.Uint64(slot)), binary.BigEndian.Uint64(slot[8:])
}

// appendID is also the key of a running row.
func appendID(dst []byte, id storage.ID) []byte {
	dst = slices.Grow(dst, 2+len(id.Scope)+len(id.Key))
	for _, part := range [...]string{id.Scope, id.Key} {
		dst = append(binary.AppendUvarint(dst, uint64(len(part))), part...)
	}
	return dst
}

func cutID(b []byte) (id storage.ID, rest []byte, ok bool) {
	var parts [2]string
	for i := range parts {
		size, n := binary.Uvarint(b)
		if n <= 0 || size > uint64(len(b)-n) {
			return storage.ID{}, nil, false
		}
		parts[i], b = string(b[n:n+int(size)]), b[n+int(size):]
	}
	return storage.ID{Scope: parts[0], Key: parts[1]}, b, true
}

// packRow returns a row's slot followed by its value.
func packRow(row *storage.Row) []byte {
	b := make([]byte, 0, slotSize+crc32.Size+1+3*binary.MaxVarintLen64+len(row.Scope)+len(row.Key)+len(row.Data))
	b = appendSlot(b, row.Due, row.Revision)
	b = append(b, 0, 0, 0, 0, byte(row.State))
	b = binary.AppendUvarint(b, uint64(row.Since))
	b = append(appendID(b, row.ID), row.Data...)
	seal(b[:slotSize], b[slotSize:])
	return b
}

// unpackRow reads a row, whose Data points into value. If ok is false the row
// holds only what its ID seems to be, to name it in a report.
func unpackRow(slot, value []byte) (row storage.Row, ok bool) {
	if len(slot) != slotSize || len(value) <= crc32.Size {
		return storage.Row{}, false
	}
	since, n := binary.Uvarint(value[crc32.Size+1:])
	if n <= 0 {
		return storage.Row{}, false
	}
	rest := value[crc32.Size+1+n:]
	// Lengths are believed only so far, until the crc has been checked.
	id, tail, ok := cutID(rest[:min(len(rest), maxPackedID)])
	state := storage.State(value[crc32.Size])
	if !ok || state == storage.Absent || state > storage.Unknown {
		return storage.Row{ID: id}, false
	}
	if _, ok := unseal(slot, value); !ok {
		return storage.Row{ID: id}, false
	}
	row = storage.Row{ID: id, State: state, Since: storage.Time(since), Data: rest[min(len(rest), maxPackedID)-len(tail):]}
	row.Due, row.Revision = parseSlot(slot)
	return row, true
}

const maxPackedID = MaxScopeBytes + MaxKeyBytes + 2*binary.MaxVarintLen16

// A pointer is what a scope's bucket holds: a state, then a slot. It needs no
// crc, because the row that it leads to has one and names its own scope and key.
const pointerSize = 1 + slotSize

func packPointer(row *storage.Row) []byte { return appendPointer(make([]byte, 0, pointerSize), row) }

func appendPointer(dst []byte, row *storage.Row) []byte {
	return appendSlot(append(dst, byte(row.State)), row.Due, row.Revision)
}

// bucketOf names the bucket that holds rows in a state other than running.
func bucketOf(state storage.State) []byte {
	if state == storage.Unknown {
		return unknownBucket
	}
	return settledBucket
}
