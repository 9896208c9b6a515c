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
	// sweep removes expired records, and returns how many went since the last sweep.
	sweep(ctx context.Context) (int, error)
	close() error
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
	// open makes an empty store in dir, for up to that many callers at once. It is nil for the disk's limit.
	open func(ctx context.Context, dir string, callers int) (store, error)
	// server is set if the records live in another process, whose memory is then what is reported.
	server bool
	// ours marks Onceward, and reference a row that is no durable store and so cannot win.
	ours, reference bool
}

// contenders are in the report's order. A row here is measured, charted and tested; goals.go refers to it by name.
var contenders = []contender{
	{name: "onceward", label: "Onceward", open: openOnceward(onceward.Options{}), ours: true},
	{name: "journal", label: "Onceward, with the journal", open: openOnceward(onceward.Options{Journal: true}), ours: true},
	{name: "onceward-postgres", label: "Onceward on PostgreSQL", open: openOncewardPostgres, server: true, ours: true},
	{name: "bbolt", label: "bbolt, an Update per step", open: openBolt(0)},
	{name: "batch", label: "bbolt, Batch", open: openBolt(10 * time.Millisecond)},
	{name: "batch-tuned", label: "bbolt, Batch with a 1 ms delay", open: openBolt(time.Millisecond)},
	{name: "sqlite", label: "SQLite, WAL, synchronous=FULL", open: openSQLite},
	{name: "pebble", label: "Pebble, synced", open: openPebble},
	{name: "postgres", label: "PostgreSQL, hand-written SQL", open: openPostgres, server: true},
	{name: "redis", label: "Redis, appendfsync always, pooled", open: redisOptions{durable: true}.open, server: true},
	{name: "redis-pipelined", label: "Redis, appendfsync always, pipelined", open: redisOptions{durable: true, pipelined: true}.open, server: true},
	{name: "redis-volatile", label: "Redis, no persistence (not durable)", open: redisOptions{pipelined: true}.open, server: true, reference: true},
	{name: "disk", label: "The disk's limit (two flushes)", reference: true},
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
