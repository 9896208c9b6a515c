package onceward

// The outbox as it is stored (see bucket.go). A lane is the messages with one topic
// and key, in the order of their numbers. The invariants:
//
//   - Each message has one entry in messages/, which never changes, and one in lanes/.
//   - ready/ has the first message of each lane, unless that is parked, and no other.
//     So the relay finds its work without reading the backlog.
//   - Only a lane's first message has attempts, or is parked.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/storage"
)

const (
	numberSize      = 8
	maxMessageBytes = 1 << 20
)

// message is an entry of messages/. Its body dies with the transaction that read it.
type message struct {
	number  uint64
	created storage.Time
	id      uuid
	lane    storage.ID // the topic and the key
	body    []byte
}

func (m *message) webhookID() string { return "msg_" + m.id.String() }

func numberKey(number uint64) []byte { return binary.BigEndian.AppendUint64(nil, number) }

func (m *message) laneKey() []byte {
	return binary.BigEndian.AppendUint64(appendID(nil, m.lane), m.number)
}

func (m *message) pack() []byte {
	return sealed(numberKey(m.number), numberKey(uint64(m.created)), m.id[:], appendID(nil, m.lane), m.body)
}

func unpackMessage(key, payload []byte) (m message, err error) {
	b, ok := unseal(key, payload)
	if len(key) == numberSize {
		m.number = binary.BigEndian.Uint64(key)
	}
	if !ok || len(key) != numberSize || len(b) < 8+len(m.id) {
		return m, errChecksum
	}
	m.created, m.id = storage.Time(binary.BigEndian.Uint64(b)), uuid(b[8:])
	if m.lane, m.body, ok = cutID(b[8+len(m.id):]); !ok {
		return m, errChecksum
	}
	return m, nil
}

// standing is an entry of lanes/.
type standing struct {
	due      storage.Time
	attempts uint32
	parked   bool
	failure  string
}

const standingSize = 8 + 4 + 1

func (st *standing) pack(key []byte) []byte {
	b := append(binary.BigEndian.AppendUint32(numberKey(uint64(st.due)), st.attempts), 0)
	if st.parked {
		b[standingSize-1] = 1
	}
	return sealed(key, b, []byte(st.failure))
}

func unpackStanding(key, payload []byte) (standing, error) {
	b, ok := unseal(key, payload)
	if !ok || len(b) < standingSize || len(key) < numberSize {
		return standing{}, errChecksum
	}
	return standing{
		due: storage.Time(binary.BigEndian.Uint64(b)), attempts: binary.BigEndian.Uint32(b[8:]),
		parked: b[standingSize-1] != 0, failure: string(b[standingSize:]),
	}, nil
}

// spool reads and writes the outbox in one transaction. After an error from a write,
// the transaction must be rolled back.
type spool struct {
	tx                     *bbolt.Tx
	messages, lanes, ready chain.Chain
}

func openSpool(tx *bbolt.Tx) *spool {
	t := table{tx: tx}
	tx.Bucket(messagesBucket).FillPercent = 1 // messages arrive in the order of their numbers
	return &spool{tx: tx, messages: t.chain(messagesBucket), lanes: t.chain(lanesBucket), ready: t.chain(readyBucket)}
}

func messageDamage(number uint64, err error) error { return asDamage(err, "outbox message %d", number) }

var errNoMessage = errors.New("no such message")

func (sp *spool) count(edit func(*tally)) error {
	var t tally
	if err := getHeader(sp.tx, tallyKey, &t); err != nil {
		return err
	}
	edit(&t)
	return putHeader(sp.tx, tallyKey, &t)
}

// get returns a message, or errNoMessage if it is certain that there is none.
func (sp *spool) get(number uint64) (message, standing, error) {
	key := numberKey(number)
	payload, found, err := sp.messages.Get(key)
	if !found {
		return message{}, standing{}, cmp.Or(err, errNoMessage)
	}
	m, err := unpackMessage(key, payload)
	if err != nil {
		return m, standing{}, err
	}
	st, err := sp.standing(&m)
	return m, st, err
}

func (sp *spool) standing(m *message) (standing, error) {
	key := m.laneKey()
	payload, found, _ := sp.lanes.Get(key)
	if !found {
		return standing{}, chain.ErrBroken
	}
	return unpackStanding(key, payload)
}

// first returns the number of a lane's first message, or zero if the lane is empty.
func (sp *spool) first(lane storage.ID) (number uint64, st standing, err error) {
	prefix := appendID(nil, lane)
	for e := range sp.lanes.From(prefix) {
		if e.Gap {
			return 0, st, chain.ErrBroken
		}
		if rest, ok := bytes.CutPrefix(e.Key, prefix); ok && len(rest) == numberSize {
			st, err = unpackStanding(e.Key, e.Payload)
			return binary.BigEndian.Uint64(rest), st, err
		}
		break
	}
	return 0, st, nil
}

// inLane makes a change to a lane, and keeps ready/ and the count of parked messages true.
func (sp *spool) inLane(lane storage.ID, change func() error) error {
	was, before, err := sp.first(lane)
	if err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	is, after, err := sp.first(lane)
	if err != nil || is == was && after == before {
		return err
	}
	if before.parked {
		err = sp.count(func(t *tally) { t.Parked-- })
	} else if was != 0 {
		err = sp.ready.Delete(appendSlot(nil, before.due, was))
	}
	switch {
	case err != nil || is == 0:
		return err
	case after.parked:
		return sp.count(func(t *tally) { t.Parked++ })
	}
	return sp.ready.Put(appendSlot(nil, after.due, is), nil)
}

func (sp *spool) set(m *message, st standing) error {
	key := m.laneKey()
	return sp.inLane(m.lane, func() error { return sp.lanes.Put(key, st.pack(key)) })
}

// add gives m its number, and puts it last in its lane.
func (sp *spool) add(m *message) error {
	err := sp.count(func(t *tally) {
		t.Last++
		t.Messages++
		m.number = t.Last
	})
	if err != nil {
		return err
	}
	if err := sp.messages.Put(numberKey(m.number), m.pack()); err != nil {
		return err
	}
	return sp.set(m, standing{due: m.created})
}

func (sp *spool) remove(m *message) error {
	if err := sp.inLane(m.lane, func() error { return sp.lanes.Delete(m.laneKey()) }); err != nil {
		return err
	}
	if err := sp.messages.Delete(numberKey(m.number)); err != nil {
		return err
	}
	return sp.count(func(t *tally) { t.Messages-- })
}
