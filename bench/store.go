package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"iter"
	"time"

	"github.com/onceward/onceward"
)

// A store is one implementation of the protocol that is measured.
type store interface {
	// reserve durably claims the key and returns the step that durably completes it. If the key is
	// completed and unexpired it returns the stored body instead, or errInProgress or errMismatch.
	reserve(ctx context.Context, req request) (completer, []byte, error)
	// load adds completed records as fast as the store can. It need not be durable, but later steps are.
	load(ctx context.Context, reqs iter.Seq[request]) error
	// settle finishes the housekeeping that a large load leaves behind.
	settle(ctx context.Context) error
	close() error
}

// A sweptStore leaves expiry to its application.
type sweptStore interface {
	// sweep removes expired records, and returns how many. It may stop at sweepBatch.
	sweep(ctx context.Context) (int, error)
}

const sweepBatch = 5000

// An expiringStore removes expired records by itself. Every store is this or a sweptStore.
type expiringStore interface {
	// removed counts them, from when the store was opened.
	removed(ctx context.Context) (int, error)
}

// A rewritingStore counts its compactions, log rewrites or vacuums, which shows whether a run was long enough to meet some.
type rewritingStore interface {
	rewrites(ctx context.Context) (int, error)
}

// A vacuumedStore keeps its records in PostgreSQL.
type vacuumedStore interface {
	// vacuumPromptly has autovacuum look for work every second, and not every minute. A table's
	// thresholds then decide when it runs, as they do for a store that turns over in hours.
	vacuumPromptly(ctx context.Context) error
	// tableBytes is the size of all the tables and their indexes. It leaves out the write-ahead
	// log, whose size follows the server's settings and not the number of records.
	tableBytes(ctx context.Context) (int64, error)
}

// A versioned store is one whose version go.mod does not fix.
type versioned interface {
	version(ctx context.Context) (string, error)
}

type completer func(ctx context.Context, body []byte) error

var (
	errInProgress = errors.New("the key is in progress")
	errMismatch   = errors.New("the key has another fingerprint")
)

// A contender is a row of the report.
type contender struct {
	name, label string
	// open opens the store in dir, for up to that many callers at once.
	open func(ctx context.Context, dir string, callers int) (store, error)
	// baseline is set instead of open for a row that keeps no records, and so cannot win.
	baseline func(dir string) (baseline, error)
	// server is set if the records live in another process, whose memory is then what is reported.
	server bool
	// ours marks Onceward.
	ours bool
	// main marks the stores that the goals compare. They run more cases, and for longer.
	main bool
	// extra marks a store that runs only if -stores names it.
	extra bool
}

// A baseline is the bare cost of one request, with no record kept.
type baseline interface {
	write(req request) error
	close() error
}

// The contenders that cases and goals refer to.
const (
	ourStore      = "onceward"
	encryptedName = "encrypted"
	redisName     = "redis"
	pebbleName    = "pebble"
	postgresName  = "postgres"
	ourPostgres   = "onceward-postgres"
	diskName      = "disk"
	plainBoltName = "update"
)

// contenders run in this order. Redis is first because its top rate sets the offered rate, and
// Onceward runs between its nearest peers because a machine's speed drifts.
var contenders = []contender{
	{name: redisName, label: "Redis, appendfsync always, pipelined", open: redisOptions{pipelined: true}.open, server: true, main: true},
	{name: diskName, label: "The disk's limit (two flushes)", baseline: openDisk},
	{name: ourStore, label: "Onceward", open: openOnceward(onceward.Options{}), ours: true, main: true},
	{name: encryptedName, label: "Onceward, with Keys", open: openOnceward(onceward.Options{Keys: benchKeys}), ours: true, extra: true},
	{name: plainBoltName, label: "A plain bbolt Update, with no record", baseline: openPlainBolt},
	{name: pebbleName, label: "Pebble, synced", open: openPebble, main: true},
	{name: "single-file", label: "Onceward, SingleFile", open: openOnceward(onceward.Options{SingleFile: true}), ours: true},
	{name: "sqlite", label: "SQLite, WAL, synchronous=FULL", open: openSQLite},
	{name: "bbolt", label: "bbolt, an Update per step", open: openBolt(0)},
	{name: postgresName, label: "PostgreSQL, hand-written SQL", open: openPostgres, server: true},
	{name: ourPostgres, label: "Onceward on PostgreSQL", open: openOncewardPostgres, server: true, ours: true, extra: true},
	{name: "batch", label: "bbolt, Batch with a 1 ms delay", open: openBolt(time.Millisecond), extra: true},
	{name: "redis-pooled", label: "Redis, appendfsync always, pooled", open: redisOptions{}.open, server: true, extra: true},
}

type fingerprint = [sha256.Size]byte

// entry is a record as the key-value peers keep it: fingerprint, expiry in Unix nanoseconds, body.
// It has no body while its work is running.
type entry []byte

const entryHeader = sha256.Size + 8

func newEntry(fp fingerprint, expires time.Time, body []byte) entry {
	e := append(make([]byte, 0, entryHeader+len(body)), fp[:]...)
	return append(binary.BigEndian.AppendUint64(e, uint64(expires.UnixNano())), body...)
}

func (e entry) expiry() []byte { return e[sha256.Size:entryHeader] }

// live reports whether the record exists and has not expired.
func (e entry) live() bool { return e != nil && !due(e.expiry()) }

func (e entry) replay(fp fingerprint) ([]byte, error) {
	return replay(fp, e[:sha256.Size], e[entryHeader:])
}

// indexKey sorts by expiry, so that a sweep reads only what is due.
func (e entry) indexKey(key string) []byte {
	return append(append(make([]byte, 0, 8+len(key)), e.expiry()...), key...)
}

// due reports whether the expiry with which an index key begins has passed.
func due(indexKey []byte) bool {
	return int64(binary.BigEndian.Uint64(indexKey)) <= time.Now().UnixNano()
}

// replay is every peer's answer to a request for a live record.
func replay(fp fingerprint, stored, body []byte) ([]byte, error) {
	switch {
	case string(stored) != string(fp[:]):
		return nil, errMismatch
	case len(body) == 0:
		return nil, errInProgress
	}
	return body, nil
}
