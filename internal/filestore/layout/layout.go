// Package layout says where everything is in the bbolt file, and reads and writes it inside
// one transaction. It does no locking and no flushing.
//
// This is format 2. Format 1 lacks values/, audit/ and parked/, has an index that is not packed, and older records.
// Numbers are big-endian.
// Each crc is a CRC-32C of all that follows it, and of the key that it is under.
//
//	onceward/   format -> crc, version, required features
//	            head   -> crc, last revision, clock reading, count of each state
//	            tally  -> crc, last message number, messages, parked messages
//	            journal -> crc, ID of the log, last frame applied, last being applied
//	            progress -> crc, ID of a log, a frame that is durable in it (see progress.go)
//	            expiry -> crc, which rows have expired, how many were dropped (see expiry.go); only with FeatureExpiry
//	            downtime -> crc, the jumps of store time (see internal/clock)
//	            gap    -> crc, start in wall time, causes; only with FeatureGap
//	            keyring -> crc, the store's keyring (see internal/encryption); only with FeatureKeyring
//	            setting:NAME -> crc, value
//	commit/     empty; its sequence, like that of onceward/, is the commit's number (see boltfile)
//	parked/     free pages that are off bbolt's list (see package pages)
//	running/    chain: scope and key -> due, revision, row
//	unknown/    due, revision -> row
//	settled/    due, revision -> row
//	scopes/     a bucket per scope, each a packed map: key -> state, due, revision
//	tray/       the pending index (see pending.go); a packed map: scope and key -> state, due, revision
//	names/      chain: the scopes that have a bucket
//	values/     chain: the application's own data (see package appdata); not in format 1
//	data/       where format 1 has that data; a writable Open moves it to values/
//	unique/     chain: scope, name and fields of a constraint, or their keyed hash -> crc, holder
//	messages/   chain: number -> crc, created, ID, perhaps a trace, topic, key, body
//	lanes/      chain: topic and key, number -> crc, due, attempts, parked, error
//	ready/      chain: due, number of each lane's first message, unless it is parked
//	audit/      chain: wall time, number -> crc, store time, count, the rest (see driver.AuditEntry); not in format 1
//
//	row = crc, state, since, scope, key, the record (see codec.go in the root package)
//
// A running row lives in running/ alone, which is small and always in memory, so
// a reservation writes no randomly placed page and Open finds it without a scan.
// Every other row lies in order of due time, which keeps large values out of
// the randomly keyed pages, packs them tightly and is the sweeper's index. Its
// scope's bucket points to it. Chains, and the packed maps that are built on them,
// prove a key absent.
package layout

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
)

// FormatVersion is what a writable Open raises a file to.
const FormatVersion = 2

// A release refuses a file that has a feature which it does not know.
const (
	// FeatureJournal means that the file is not whole without the log that it names.
	FeatureJournal = 1 << iota
	// FeaturePending means that some rows are found only through the pending index.
	FeaturePending
	// FeatureGap means that the file has a gap. It holds the store even if damage takes the entry away.
	FeatureGap
	// FeatureExpiry means that the file has an expiry entry, without which its index cannot be read.
	FeatureExpiry
	// FeatureKeyring means that the file has a keyring, and that its values may be encrypted.
	FeatureKeyring
	knownFeatures = 1<<iota - 1
)

// The buckets at the top of the file, and the fixed keys of its header bucket.
var (
	HeaderBucket  = boltfile.HeadBucket
	RunningBucket = []byte("running")
	UnknownBucket = []byte("unknown")
	SettledBucket = []byte("settled")
	ScopesBucket  = []byte("scopes")
	NamesBucket   = []byte("names")
	PendingBucket = []byte("tray")

	DataBucket     = []byte("data")
	UniqueBucket   = []byte("unique")
	MessagesBucket = []byte("messages")
	LanesBucket    = []byte("lanes")
	ReadyBucket    = []byte("ready")

	// requiredBuckets are those that every file has.
	requiredBuckets = slices.Concat([][]byte{HeaderBucket, UnknownBucket, SettledBucket, ScopesBucket, DataBucket}, chainBuckets)
	chainBuckets    = [][]byte{RunningBucket, NamesBucket, UniqueBucket, MessagesBucket, LanesBucket, ReadyBucket}

	FormatKey  = []byte("format")
	HeadKey    = []byte("head")
	OutboxKey  = []byte("tally")
	BindingKey = []byte("journal")
	ExpiryKey  = []byte("expiry")
	GapKey     = []byte("gap")
	KeyringKey = []byte("keyring")
	jumpsKey   = []byte("downtime")
)

// Format keeps its place and shape in every version, so that any release can
// tell that a file is too new for it.
type Format struct {
	Version  uint32
	Features uint64
}

// Buckets returns those that a file of this format must have.
func (f Format) Buckets() [][]byte {
	if f.Version > 1 {
		return slices.Concat(requiredBuckets, chainsOfFormat2)
	}
	return requiredBuckets
}

// Head is rewritten by every commit that changes a record.
type Head struct {
	Revision uint64
	Clock    clock.Reading
	Rows     [driver.Unknown + 1]int64
}

// Total counts the rows.
func (h *Head) Total() (rows int64) {
	for _, n := range h.Rows {
		rows += n
	}
	return rows
}

// OutboxCounts is rewritten by every commit that changes the outbox.
type OutboxCounts struct {
	Last             uint64
	Messages, Parked int64
}

// Create fills a new file.
func Create(tx *bbolt.Tx) error {
	for _, name := range requiredBuckets {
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
		createChainsOfFormat2(tx),
		PutHeader(tx, FormatKey, &Format{Version: FormatVersion}),
		PutHeader(tx, HeadKey, &Head{}),
		PutHeader(tx, OutboxKey, &OutboxCounts{}),
	)
}

// Verify refuses a file that is foreign, newer, or lacks a part.
func Verify(tx *bbolt.Tx) error {
	if tx.Bucket(HeaderBucket) == nil && (tx.Bucket(SettledBucket) == nil || tx.Bucket(ScopesBucket) == nil) {
		return fmt.Errorf("%w: it is another program's bbolt database; give Onceward a file of its own", driver.ErrForeignFile)
	}
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil {
		return err
	}
	if f.Version > FormatVersion || f.Features&^knownFeatures != 0 {
		return fmt.Errorf("%w: it has format %d with features %#x, and this release reads format %d with %#x; upgrade",
			driver.ErrNewerFile, f.Version, f.Features, FormatVersion, knownFeatures)
	}
	for _, name := range f.Buckets() {
		if tx.Bucket(name) == nil {
			return driver.Damaged(driver.ID{}, fmt.Sprintf("the bucket %q is missing", name))
		}
	}
	if _, err := ReadExpiry(tx); err != nil {
		return err
	}
	return GetHeader(tx, HeadKey, &Head{})
}

// RaiseVersion keeps older releases from opening a file whose records they cannot read.
func RaiseVersion(tx *bbolt.Tx) error {
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil || f.Version == FormatVersion {
		return err
	}
	f.Version = FormatVersion
	return errors.Join(createChainsOfFormat2(tx), PutHeader(tx, FormatKey, &f))
}

// SetFeature sets or clears a required feature.
func SetFeature(tx *bbolt.Tx, feature uint64, on bool) error {
	var f Format
	if err := GetHeader(tx, FormatKey, &f); err != nil {
		return err
	}
	f.Features &^= feature
	if on {
		f.Features |= feature
	}
	return PutHeader(tx, FormatKey, &f)
}

// header is an entry of the header bucket that has a fixed size.
type header interface {
	Format | Head | OutboxCounts | Expiry | bindingEntry | gapEntry
}

// PutHeader writes an entry of the header bucket.
func PutHeader[T header](tx *bbolt.Tx, key []byte, v *T) error {
	value, err := binary.Append(make([]byte, crc32.Size, 128), binary.BigEndian, v)
	if err != nil {
		return err
	}
	return tx.Bucket(HeaderBucket).Put(key, seal(key, value))
}

// GetHeader reads an entry of the header bucket that must be there.
func GetHeader[T header](tx *bbolt.Tx, key []byte, v *T) error {
	if b := tx.Bucket(HeaderBucket); b != nil && ParseHeader(key, b.Get(key), v) {
		return nil
	}
	return driver.Damaged(driver.ID{}, fmt.Sprintf("the file's %s entry is missing or fails its checksum", key))
}

// ParseHeader reports whether an entry of the header bucket is sound.
func ParseHeader[T header](key, value []byte, v *T) bool {
	body, ok := Unseal(key, value)
	if ok {
		_, err := binary.Decode(body, binary.BigEndian, v)
		ok = err == nil
	}
	return ok
}
