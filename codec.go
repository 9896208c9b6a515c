package onceward

// A record's data is a run of msgpack values, in the order that row writes them.
// It may stop early, and what is missing is zero, so a plain completed record
// pays nothing for the rest. Times are stored as distances from the row's own,
// so that the data means the same in another store. Strings are written as
// they are, valid UTF-8 or not.
//
// A record can grow. A release adds a field at the end, or takes the next flag. An earlier
// release of the same format keeps both as they are when it rewrites the record. A flag from
// bit 32 up says that it cannot do even that: the key is refused with ErrNewerFile, and no
// sweep, purge or repair removes the record.

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

// The bits of a record's first value.
const (
	flagResponseDropped = 1 << iota
	flagLeased
	flagBeforeNoReturn
	flagEverUnknown
	flagPackedID // the operation ID is a UUID, stored as its 16 bytes
	flagFormat2  // set in every record since format 1
	flagRecovered
	flagLost
	flagsKnown = 1<<iota - 1
	// flagsRequired are for what a later release stores and this one must not ignore.
	flagsRequired = -1 << 32
)

// encoder writes to memory, which cannot fail, so msgpack's errors are dropped.
type encoder struct {
	buf  bytes.Buffer
	pack *msgpack.Encoder
	// end is where the last value that was not zero ends.
	end int
	// scratch holds small values, which would otherwise escape to the heap through msgpack.
	scratch [64]byte
}

var encoders = sync.Pool{New: func() any {
	e := &encoder{}
	e.pack = msgpack.NewEncoder(&e.buf)
	return e
}}

func (e *encoder) wrote(zero bool) {
	if !zero {
		e.end = e.buf.Len()
	}
}

func (e *encoder) int(n int64) {
	_ = e.pack.EncodeInt(n)
	e.wrote(n == 0)
}

func (e *encoder) string(s string) {
	_ = e.pack.EncodeString(s)
	e.wrote(s == "")
}

func (e *encoder) bytes(b []byte) {
	_ = e.pack.EncodeBytes(b)
	e.wrote(b == nil)
}

// time writes zero for no time, and otherwise one more than how long before since it was.
func (e *encoder) time(t, since driver.Time) {
	if t == 0 {
		e.int(0)
		return
	}
	e.int(int64(max(since.Sub(t), 0)) + 1)
}

func encodeMap[V string | []string](e *encoder, m map[string]V, value func(V)) {
	_ = e.pack.EncodeMapLen(len(m))
	if len(m) == 0 {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(m)) {
		e.string(name)
		value(m[name])
	}
	e.wrote(false)
}

func (e *encoder) strings(values []string) {
	_ = e.pack.EncodeArrayLen(len(values))
	for _, v := range values {
		e.string(v)
	}
}

// row returns the record as a driver takes it.
func (r *record) row() driver.Row {
	if r.absent() {
		return driver.Row{ID: r.id}
	}
	e := encoders.Get().(*encoder)
	e.buf.Reset()
	e.end = 0

	packedID, isUUID := uuid.Parse(r.operationID)
	flags := r.laterFlags
	for bit, set := range [...]bool{r.responseDropped, r.leased, r.beforeNoReturn, r.everUnknown, isUUID, true, r.recovered, r.lost} {
		if set {
			flags |= 1 << bit
		}
	}
	e.int(flags)
	e.string(r.kind)
	e.bytes(r.fingerprint.appendStored(e.scratch[:0]))
	if isUUID {
		e.bytes(append(e.scratch[:0], packedID[:]...))
	} else {
		e.string(r.operationID)
	}
	e.int(int64(r.attempt))
	e.int(int64(r.ttl))
	e.time(r.created, r.since)
	e.int(int64(r.response.Status))
	encodeMap(e, r.response.Header, e.strings)
	e.bytes(r.response.Body)
	encodeMap(e, r.response.Trailer, e.strings)
	encodeMap(e, r.notes, e.string)
	e.int(int64(r.referenceTTL))
	e.int(int64(r.unknownTTL))
	e.int(int64(r.fence))
	e.string(r.failure)
	e.time(r.failedAt, r.since)
	e.string(r.resolvedBy)
	e.string(r.reason)
	e.time(r.resolvedAt, r.since)
	e.int(int64(r.timeLimit))
	e.string(r.shape)
	e.int(r.destination)

	e.buf.WriteString(r.laterFields)
	e.wrote(r.laterFields == "")

	data := e.buf.Bytes()[:e.end]
	if e.buf.Cap() <= 64<<10 {
		data = bytes.Clone(data)
		encoders.Put(e)
	}
	return driver.Row{ID: r.id, State: driver.State(r.state), Since: r.since, Due: r.due(), Expires: r.endsWhenDue(), Data: data}
}

// decoder keeps its first error. It reads lengths with msgpack and the contents
// itself, so that no length is believed beyond the end of the input.
type decoder struct {
	data   []byte
	in     bytes.Reader
	unpack *msgpack.Decoder
	err    error
}

var decoders = sync.Pool{New: func() any {
	d := &decoder{}
	d.unpack = msgpack.NewDecoder(&d.in)
	return d
}}

var errMalformed = errors.New("a value is out of range")

// more is false after an error, and at the end of the data.
func (d *decoder) more() bool { return d.err == nil && d.in.Len() > 0 }

func (d *decoder) signed() (n int64) {
	if d.more() {
		n, d.err = d.unpack.DecodeInt64()
	}
	return n
}

func (d *decoder) int() int64 {
	n := d.signed()
	if n < 0 {
		d.err = errMalformed
	}
	return n
}

// length reads the length of something whose every element takes a byte or more.
// It is -1 for nil.
func (d *decoder) length(read func() (int, error)) (n int) {
	if !d.more() {
		return -1
	}
	n, d.err = read()
	if n > d.in.Len() {
		d.err = io.ErrUnexpectedEOF
	}
	if d.err != nil {
		return -1
	}
	return n
}

// bytes returns a part of the input.
func (d *decoder) bytes() []byte {
	n := d.length(d.unpack.DecodeBytesLen)
	if n < 0 {
		return nil
	}
	start := len(d.data) - d.in.Len()
	_, d.err = d.in.Seek(int64(n), io.SeekCurrent)
	return d.data[start : start+n : start+n]
}

func (d *decoder) string() string { return string(d.bytes()) }

func (d *decoder) strings() (values []string) {
	for n := d.length(d.unpack.DecodeArrayLen); n > 0 && d.more(); n-- {
		values = append(values, d.string())
	}
	return values
}

func (d *decoder) time(since driver.Time) driver.Time {
	n := d.int()
	if n == 0 {
		return 0
	}
	if t := since - driver.Time(n-1); t != 0 {
		return t
	}
	return -1 // zero means none, and a record from another store may be older than this one
}

func decodeMap[V string | []string](d *decoder, value func() V) map[string]V {
	n := d.length(d.unpack.DecodeMapLen)
	if n <= 0 {
		return nil
	}
	m := make(map[string]V, min(n, 64))
	for ; n > 0 && d.more(); n-- {
		name := d.string()
		m[name] = value()
	}
	return m
}

// decode makes r the record in a row, whose checksum its driver has verified. The two
// share no memory.
func (r *record) decode(row *driver.Row) error {
	*r = record{id: row.ID, revision: row.Revision}
	if row.Damage != nil || row.State == driver.Absent {
		return row.Damage
	}
	d := decoders.Get().(*decoder)
	d.data, d.err = row.Data, nil
	d.in.Reset(row.Data)
	defer func() {
		d.data = nil
		d.in.Reset(nil)
		decoders.Put(d)
	}()

	r.state, r.since = State(row.State), row.Since
	if r.state == StateRunning {
		r.deadline, r.ownerless = row.Due, row.Orphaned
	}
	flags := d.int()
	r.responseDropped, r.leased = flags&flagResponseDropped != 0, flags&flagLeased != 0
	r.beforeNoReturn, r.everUnknown = flags&flagBeforeNoReturn != 0, flags&flagEverUnknown != 0
	r.kind = d.string()
	fingerprint, sound := parseStoredFingerprint(d.bytes())
	r.fingerprint = fingerprint
	if id := d.bytes(); flags&flagPackedID != 0 && len(id) == len(uuid.UUID{}) {
		r.operationID = uuid.UUID(id).String()
	} else {
		r.operationID = string(id)
	}
	r.attempt = int(d.int())
	r.ttl = time.Duration(d.int())
	r.created = d.time(r.since)
	r.response.Status = int(d.signed())
	r.response.Header = decodeMap(d, d.strings)
	r.response.Body = bytes.Clone(d.bytes())
	r.response.Trailer = decodeMap(d, d.strings)
	r.notes = decodeMap(d, d.string)
	r.referenceTTL = time.Duration(d.int())
	r.unknownTTL = time.Duration(d.int())
	r.fence = cmp.Or(uint64(d.int()), r.revision)
	r.failure = d.string()
	r.failedAt = d.time(r.since)
	r.resolvedBy = d.string()
	r.reason = d.string()
	r.resolvedAt = d.time(r.since)
	r.timeLimit = time.Duration(d.int())
	r.shape = d.string()
	r.destination = d.int()
	r.recovered, r.lost = flags&flagRecovered != 0, flags&flagLost != 0
	if flags&flagFormat2 == 0 {
		r.upgradeFormat1()
	}

	r.laterFlags, r.laterFields = flags&^flagsKnown, string(row.Data[len(row.Data)-d.in.Len():])

	if flags > 0 && flags&flagsRequired != 0 {
		*r = r.removed()
		return fmt.Errorf("%w: scope %q, key %q: this release cannot use the record; upgrade", ErrNewerFile, row.Scope, row.Key)
	}
	if d.err != nil || !sound || !r.state.valid() || r.attempt < 1 || r.ttl <= 0 {
		*r = r.removed()
		return driver.Damaged(row.ID, "the record cannot be decoded")
	}
	return nil
}

// upgradeFormat1 fills in what format 1 did not store.
func (r *record) upgradeFormat1() {
	// These were its default, and what its middleware set for a derived key. Nobody chose them.
	if r.unknownTTL == 30*24*time.Hour || r.unknownTTL == time.Nanosecond {
		r.unknownTTL = Forever
	}
	if r.state == StateRunning {
		r.timeLimit = max(r.deadline.Sub(r.since), 0)
	}
	// Only this text tells that Open interrupted the attempt.
	const restartCause = "the process stopped while the work was running"
	r.recovered = r.failure == restartCause && r.failedAt == r.since && r.resolvedAt < r.since
}

// export returns the record in wall time, where epoch is store time zero.
func (r *record) export(now driver.Time, epoch time.Time) *Record {
	wall := func(t driver.Time) time.Time {
		if t == 0 || t == driver.Never {
			return time.Time{}
		}
		return epoch.Add(time.Duration(t))
	}
	// A wall clock that stepped back took the epoch with it.
	past := func(t driver.Time) time.Time {
		if t == 0 {
			return time.Time{}
		}
		return wall(t).Add(r.downtime.Disproved)
	}
	return &Record{
		Scope: r.id.Scope, Key: r.id.Key, Kind: r.kind, State: r.state, Revision: r.revision,
		Fingerprint: r.fingerprint, Response: r.response, ResponseGone: r.responseDropped,
		Attempt: r.attempt, OperationID: r.operationID, Notes: maps.Clone(r.notes), TTL: r.ttl,
		Error: r.failure, ErrorAt: past(r.failedAt),
		ResolvedBy: r.resolvedBy, Reason: r.reason, ResolvedAt: past(r.resolvedAt),
		CreatedAt: past(r.created), UpdatedAt: past(r.since),
		Deadline: wall(r.deadline), Overdue: r.overdue(now), ExpiresAt: wall(r.expires()),
	}
}
