package fsck

import (
	"bytes"
	"encoding/binary"
	"hash/maphash"

	"github.com/onceward/onceward/internal/filestore/layout"
)

// outboxChecker checks the invariants in layout/outbox.go. Its sums work as those of records do.
type outboxChecker struct {
	// lanes sums messages against their lanes' entries, and ready the first message
	// of each lane against the order of delivery.
	lanes, ready uint64
	seen         layout.OutboxCounts
	unsound      int64
	lane         []byte // of the entry before
	gap          bool   // among the messages
	// failures has, in an encrypted file, the last error of each message that has one. Lanes are walked before messages.
	failures map[uint64]string
	// halfEdited means that the file may have only some of a journal's edits.
	halfEdited bool
}

func (c *checker) message(key, payload []byte) {
	o := &c.outbox
	m, ok := c.soundMessage(key, payload)
	if !ok {
		o.unsound++
		c.addLoss("outbox message %d fails its checksum", m.Number)
		return
	}
	if c.forgedFailure(&m, o.failures[m.Number]) {
		c.addRepairable("the last error of outbox message %d fails authentication", m.Number)
	}
	o.seen.Messages++
	o.seen.Last = max(o.seen.Last, m.Number)
	o.lanes += maphash.Bytes(c.seed, m.LaneKey())
}

func (c *checker) lane(key, payload []byte) {
	o := &c.outbox
	st, err := layout.UnpackDeliveryState(key, payload)
	if err != nil {
		id, _, _ := layout.CutID(key)
		c.addRepairable("the attempts of an outbox message fail their checksum; it seems to have topic %.255q and key %.1024q", id.Scope, id.Key)
		return
	}
	o.lanes -= maphash.Bytes(c.seed, key)
	lane, number := cutLaneKey(key)
	if st.Failure != "" && c.cipher.Encrypts() {
		if o.failures == nil {
			o.failures = map[uint64]string{}
		}
		o.failures[number] = st.Failure
	}
	if bytes.Equal(lane, o.lane) {
		return
	}
	o.lane = append(o.lane[:0], lane...)
	if st.Parked {
		o.seen.Parked++
	} else {
		o.ready += maphash.Bytes(c.seed, layout.AppendSlot(nil, st.Due, number))
	}
}

func (c *checker) concludeOutbox() {
	o := &c.outbox
	var t layout.OutboxCounts
	counted := layout.ParseHeader(layout.OutboxKey, c.header[string(layout.OutboxKey)], &t)
	switch missing := t.Messages - o.seen.Messages - o.unsound; {
	case o.halfEdited:
	case missing > 0:
		c.addLoss("%d outbox messages are missing", missing)
	case o.gap && !counted:
		c.addLoss("the outbox's index and its counts are both broken, so some messages may be missing")
	case o.unsound > 0:
	case o.lanes != 0 || o.ready != 0:
		c.addRepairable("the outbox's order of delivery does not match its messages")
	case !counted || t.Messages != o.seen.Messages || t.Parked != o.seen.Parked || t.Last < o.seen.Last:
		c.addRepairable("the outbox's counts are wrong")
	}
	o.seen.Last = max(o.seen.Last, t.Last)
}

func cutLaneKey(key []byte) (lane []byte, number uint64) {
	at := len(key) - layout.NumberSize
	return key[:at], binary.BigEndian.Uint64(key[at:])
}
