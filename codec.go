package onceward

// A record's data is a run of msgpack values, in the order that row writes them.
// It may stop early, and what is missing is zero, so a plain completed record
// pays nothing for the rest. Times are stored as distances from the row's own,
// so that the data means the same in another store. Strings are written as
// they are, valid UTF-8 or not. A store with keys encrypts the data whole.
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
	flagInSteps
	flagProgressed
	flagIDLost
	flagProvisional
	flagIgnoresMismatch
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
	encodeList(e, values, e.string)
}

func encodeList[V string | step | historyEntry](e *encoder, list []V, value func(V)) {
	_ = e.pack.EncodeArrayLen(len(list))
	for _, v := range list {
		value(v)
	}
	e.wrote(len(list) == 0)
}

func (e *encoder) bool(b bool) {
	_ = e.pack.EncodeBool(b)
	e.wrote(!b)
}

func (e *encoder) step(s step) {
	e.string(s.name)
	e.int(int64(s.state))
	e.int(int64(s.attempt))
	e.bool(s.repeatable)
	e.string(s.shape)
	e.bytes(s.value)
	e.string(s.failure)
	e.int(int64(s.started))
	e.int(int64(s.ended))
	e.string(s.resolvedBy)
	e.string(s.reason)
	e.string(s.reconciler)
}

func (e *encoder) historyEntry(h historyEntry) {
	e.int(int64(h.state))
	e.int(int64(h.attempt))
	e.int(int64(h.started))
	e.int(int64(h.at))
	e.string(h.step)
	e.string(h.cause)
	e.string(h.by)
}

func (e *encoder) archive(a archive) {
	e.string(a.last)
	e.int(int64(a.rows))
	e.int(int64(a.steps))
	e.int(int64(a.valueBytes))
	e.bool(a.hasInput)
}

// row returns the record as a driver takes it.
func (r *record) row(c driver.Cipher) driver.Row {
	if r.absent() {
		return driver.Row{ID: r.id}
	}
	e := encoders.Get().(*encoder)
	e.buf.Reset()
	e.end = 0

	packedID, isUUID := uuid.Parse(r.operationID)
	flags := r.laterFlags
	for bit, set := range [...]bool{
		r.responseDropped, r.leased, r.beforeNoReturn, r.everUnknown, isUUID, true, r.recovered, r.lost,
		r.inSteps, r.progressed, r.idLost, r.provisional, r.ignoresMismatch,
	} {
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
	e.string(r.trace)
	e.string(r.label)
	encodeList(e, r.history, e.historyEntry)
	e.int(int64(r.stepChanges))
	encodeList(e, r.steps, e.step)
	e.bytes(r.input)
	e.archive(r.archive)
	e.string(r.ownerLock)
	e.string(r.reconciler)
	e.int(int64(r.replaces))

	e.buf.WriteString(r.laterFields)
	e.wrote(r.laterFields == "")

	row := driver.Row{ID: r.id, State: driver.State(r.state), Since: r.since, Due: r.due(), Expires: r.endsWhenDue(), Data: e.buf.Bytes()[:e.end]}
	reused := e.buf.Cap() <= 64<<10
	if c.Encrypts() {
		row.Data = c.Encrypt(row.Place(), row.Data)
	} else if reused {
		row.Data = bytes.Clone(row.Data)
	}
	if reused {
		encoders.Put(e)
	}
	return row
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

func (d *decoder) strings() []string { return decodeList(d, d.string) }

func decodeList[V string | step | historyEntry](d *decoder, value func() V) (list []V) {
	for n := d.length(d.unpack.DecodeArrayLen); n > 0 && d.more(); n-- {
		list = append(list, value())
	}
	return list
}

func (d *decoder) bool() (b bool) {
	if d.more() {
		b, d.err = d.unpack.DecodeBool()
	}
	return b
}

func (d *decoder) state() State {
	n := d.int()
	if n < int64(StateRunning) || n > int64(StateUnknown) {
		d.err = errMalformed
	}
	return State(n)
}

func (d *decoder) step() (s step) {
	s.name = d.string()
	s.state = d.state()
	s.attempt = int(d.int())
	s.repeatable = d.bool()
	s.shape = d.string()
	s.value = bytes.Clone(d.bytes())
	s.failure = d.string()
	s.started = time.Duration(d.signed())
	s.ended = time.Duration(d.signed())
	s.resolvedBy = d.string()
	s.reason = d.string()
	s.reconciler = d.string()
	return s
}

func (d *decoder) historyEntry() (h historyEntry) {
	h.state = d.state()
	h.attempt = int(d.int())
	h.started = time.Duration(d.signed())
	h.at = time.Duration(d.signed())
	h.step = d.string()
	h.cause = d.string()
	h.by = d.string()
	return h
}

func (d *decoder) archive() (a archive) {
	a.last = d.string()
	a.rows = int(d.int())
	a.steps = int(d.int())
	a.valueBytes = int(d.int())
	a.hasInput = d.bool()
	return a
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
func (r *record) decode(row *driver.Row, c driver.Cipher) error {
	*r = record{id: row.ID, revision: row.Revision}
	if row.Damage != nil || row.State == driver.Absent {
		return row.Damage
	}
	data, err := c.Decrypt(row.Place(), row.Data)
	if err != nil {
		return driver.Undecryptable(row.ID, "the record", err)
	}
	d := decoders.Get().(*decoder)
	d.data, d.err = data, nil
	d.in.Reset(data)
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
	r.trace = d.string()
	r.label = d.string()
	r.history = decodeList(d, d.historyEntry)
	r.stepChanges = int(d.int())
	r.steps = decodeList(d, d.step)
	r.input = bytes.Clone(d.bytes())
	r.archive = d.archive()
	r.ownerLock = d.string()
	r.reconciler = d.string()
	r.replaces = uint64(d.signed())
	r.ignoresMismatch = flags&flagIgnoresMismatch != 0
	r.inSteps, r.progressed, r.idLost = flags&flagInSteps != 0, flags&flagProgressed != 0, flags&flagIDLost != 0
	r.recovered, r.lost, r.provisional = flags&flagRecovered != 0, flags&flagLost != 0, flags&flagProvisional != 0
	if flags&flagFormat2 == 0 {
		r.upgradeFormat1()
	}

	r.laterFlags, r.laterFields = flags&^flagsKnown, string(data[len(data)-d.in.Len():])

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
	// Notes and the reason that Rerun gave are all that show progress.
	r.progressed = !r.final() && (len(r.notes) > 0 || r.reason == rerunReason)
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
	whole := r
	if r.archive.rows > 0 {
		whole = new(r.unarchived())
	}
	out := &Record{
		Scope: r.id.Scope, Key: r.id.Key, Kind: r.kind, State: r.state, Revision: r.revision,
		Fingerprint: r.fingerprint, Response: r.response, ResponseGone: r.responseDropped,
		Attempt: r.attempt, OperationID: r.operationID, Notes: maps.Clone(r.notes), TTL: r.ttl,
		Error: r.failure, ErrorAt: past(r.failedAt),
		ResolvedBy: r.resolvedBy, Reason: r.reason, ResolvedAt: past(r.resolvedAt),
		CreatedAt: past(r.created), UpdatedAt: past(r.since),
		Deadline: wall(r.deadline), Overdue: r.overdue(now), ExpiresAt: wall(r.expires()),
		Label: r.label, Input: whole.input, InSteps: r.inSteps, Unfinished: r.unfinished(), OperationIDLost: r.idLost,
		Reconciler: r.reconciler, IgnoreMismatch: r.ignoresMismatch,
	}
	for _, s := range whole.steps {
		exported := StepRecord{
			Name: s.name, ID: uuid.Child(r.operationID, s.name), State: s.state, Attempt: s.attempt, Value: s.value,
			Error: s.failure, StartedAt: out.CreatedAt.Add(s.started), ResolvedBy: s.resolvedBy, Reason: s.reason, Reconciler: s.reconciler,
		}
		if s.state != StateRunning {
			exported.EndedAt = out.CreatedAt.Add(s.ended)
		}
		out.Steps = append(out.Steps, exported)
	}
	slices.SortStableFunc(out.Steps, func(a, b StepRecord) int { return a.StartedAt.Compare(b.StartedAt) })
	for _, h := range r.history {
		entry := HistoryEntry{At: out.CreatedAt.Add(h.at), Attempt: h.attempt, Step: h.step, State: h.state, Cause: h.cause, By: h.by}
		if h.started >= 0 {
			entry.StartedAt = out.CreatedAt.Add(h.started)
		}
		out.History = append(out.History, entry)
	}
	return out
}
