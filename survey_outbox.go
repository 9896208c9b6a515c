package onceward

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"
)

// outboxSurvey checks the invariants in spool.go. Its sums work as those of records do.
type outboxSurvey struct {
	// lanes sums messages against their lanes' entries, and ready the first message
	// of each lane against the order of delivery.
	lanes, ready uint64
	seen         tally
	unsound      int64
	lane         []byte // of the entry before
	gap          bool   // among the messages
}

func (sv *survey) message(key, payload []byte) {
	o := &sv.outbox
	m, err := unpackMessage(key, payload)
	if err != nil {
		o.unsound++
		sv.lose("outbox message %d fails its checksum", m.number)
		return
	}
	o.seen.Messages++
	o.seen.Last = max(o.seen.Last, m.number)
	o.lanes += maphash.Bytes(sv.seed, m.laneKey())
}

func (sv *survey) lane(key, payload []byte) {
	o := &sv.outbox
	st, err := unpackStanding(key, payload)
	if err != nil {
		id, _, _ := cutID(key)
		sv.report("the attempts of an outbox message fail their checksum; it seems to have topic %.255q and key %.1024q", id.Scope, id.Key)
		return
	}
	o.lanes -= maphash.Bytes(sv.seed, key)
	lane, number := cutLaneKey(key)
	if bytes.Equal(lane, o.lane) {
		return
	}
	if o.lane = append(o.lane[:0], lane...); st.parked {
		o.seen.Parked++
	} else {
		o.ready += maphash.Bytes(sv.seed, appendSlot(nil, st.due, number))
	}
}

func (sv *survey) concludeOutbox() {
	o := &sv.outbox
	var t tally
	counted := parseHeader(tallyKey, sv.header[string(tallyKey)], &t)
	switch missing := t.Messages - o.seen.Messages - o.unsound; {
	case missing > 0:
		sv.lose("%d outbox messages are missing", missing)
	case o.gap && !counted:
		sv.lose("the outbox's index and its counts are both broken, so some messages may be missing")
	case o.unsound > 0:
	case o.lanes != 0 || o.ready != 0:
		sv.report("the outbox's order of delivery does not match its messages")
	case !counted || t.Messages != o.seen.Messages || t.Parked != o.seen.Parked || t.Last < o.seen.Last:
		sv.report("the outbox's counts are wrong")
	}
	o.seen.Last = max(o.seen.Last, t.Last)
}

func cutLaneKey(key []byte) (lane []byte, number uint64) {
	at := len(key) - numberSize
	return key[:at], binary.BigEndian.Uint64(key[at:])
}
