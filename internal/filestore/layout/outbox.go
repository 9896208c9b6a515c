package layout

// The outbox as it is stored (see layout.go). A lane is the messages with one topic
// and key, in the order of their numbers. The invariants:
//
//   - Each message has one entry in messages/, which only a rekey changes, and one in lanes/.
//   - ready/ has the first message of each lane, unless that is parked, and no other.
//     So the relay finds its work without reading the backlog.
//   - Only a lane's first message has attempts, or is parked, unless another was imported so.

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/uuid"
)

// NumberSize is the size of a message's number in a key.
const NumberSize = 8

// Message is an entry of messages/. Its body dies with the transaction that read it.
type Message struct {
	Number  uint64
	Created driver.Time
	ID      uuid.UUID
	Lane    driver.ID // the topic and the key
	Trace   string
	Body    []byte
}

// NumberKey returns a message's key in messages/.
func NumberKey(number uint64) []byte { return binary.BigEndian.AppendUint64(nil, number) }

// LaneKey returns the message's key in lanes/.
func (m *Message) LaneKey() []byte {
	return binary.BigEndian.AppendUint64(AppendID(nil, m.Lane), m.Number)
}

// pack puts a trace before the lane, in the form of a lane with no topic, which no message has.
func (m *Message) pack() []byte {
	var trace []byte
	if m.Trace != "" {
		trace = AppendID(nil, driver.ID{Key: m.Trace})
	}
	return sealed(NumberKey(m.Number), NumberKey(uint64(m.Created)), m.ID[:], AppendID(trace, m.Lane), m.Body)
}

// UnpackMessage reads an entry of messages/.
func UnpackMessage(key, payload []byte) (m Message, err error) {
	b, ok := Unseal(key, payload)
	if len(key) == NumberSize {
		m.Number = binary.BigEndian.Uint64(key)
	}
	if !ok || len(key) != NumberSize || len(b) < 8+len(m.ID) {
		return m, errChecksum
	}
	m.Created, m.ID = driver.Time(binary.BigEndian.Uint64(b)), uuid.UUID(b[8:])
	m.Lane, m.Body, ok = CutID(b[8+len(m.ID):])
	if ok && m.Lane.Scope == "" {
		m.Trace = m.Lane.Key
		m.Lane, m.Body, ok = CutID(m.Body)
	}
	if !ok {
		return m, errChecksum
	}
	return m, nil
}

// DeliveryState is an entry of lanes/.
type DeliveryState struct {
	Due      driver.Time
	Attempts uint32
	Parked   bool
	Failure  string
}

const deliveryStateSize = 8 + 4 + 1

func (st *DeliveryState) pack(key []byte) []byte {
	b := append(binary.BigEndian.AppendUint32(NumberKey(uint64(st.Due)), st.Attempts), 0)
	if st.Parked {
		b[deliveryStateSize-1] = 1
	}
	return sealed(key, b, []byte(st.Failure))
}

// UnpackDeliveryState reads an entry of lanes/.
func UnpackDeliveryState(key, payload []byte) (DeliveryState, error) {
	b, ok := Unseal(key, payload)
	if !ok || len(b) < deliveryStateSize || len(key) < NumberSize {
		return DeliveryState{}, errChecksum
	}
	return DeliveryState{
		Due: driver.Time(binary.BigEndian.Uint64(b)), Attempts: binary.BigEndian.Uint32(b[8:]),
		Parked: b[deliveryStateSize-1] != 0, Failure: string(b[deliveryStateSize:]),
	}, nil
}

// Outbox reads and writes the outbox in one transaction. After an error from a write,
// the transaction must be rolled back.
type Outbox struct {
	Messages, Lanes, Ready Entries
	view                   *View
	// putCounts stores the entry that has the counts.
	putCounts func(key, value []byte) error
}

// OpenOutbox returns the outbox in tx, to which it writes directly.
func OpenOutbox(tx *bbolt.Tx) *Outbox {
	t := Open(tx)
	tx.Bucket(MessagesBucket).FillPercent = 1 // messages arrive in the order of their numbers
	return &Outbox{
		Messages: t.chain(MessagesBucket), Lanes: t.chain(LanesBucket), Ready: t.chain(ReadyBucket),
		view: NewView(tx), putCounts: tx.Bucket(HeaderBucket).Put,
	}
}

// Outbox returns the outbox as the view shows it.
func (v *View) Outbox() *Outbox {
	return &Outbox{
		Messages: viewed{v, SpaceMessages}, Lanes: viewed{v, SpaceLanes}, Ready: viewed{v, SpaceReady},
		view: v, putCounts: viewed{v, SpaceHeader}.Put,
	}
}

// ErrNoMessage means that it is certain that there is no message with a number.
var ErrNoMessage = errors.New("no such message")

// Counts returns the outbox's counts.
func (o *Outbox) Counts() (counts OutboxCounts, err error) {
	value, _, err := o.view.Get(SpaceHeader, OutboxKey)
	if err == nil && !ParseHeader(OutboxKey, value, &counts) {
		err = driver.Damaged(driver.ID{}, "the outbox's counts are missing or fail their checksum")
	}
	return counts, err
}

// Count edits the outbox's counts.
func (o *Outbox) Count(edit func(*OutboxCounts)) error {
	counts, err := o.Counts()
	if err != nil {
		return err
	}
	edit(&counts)
	value, err := binary.Append(nil, binary.BigEndian, &counts)
	if err != nil {
		return err
	}
	return o.putCounts(OutboxKey, sealed(OutboxKey, value))
}

// Get returns a message and its delivery state, or ErrNoMessage.
func (o *Outbox) Get(number uint64) (Message, DeliveryState, error) {
	key := NumberKey(number)
	payload, found, err := o.Messages.Get(key)
	if !found {
		return Message{}, DeliveryState{}, cmp.Or(err, ErrNoMessage)
	}
	m, err := UnpackMessage(key, payload)
	if err != nil {
		return m, DeliveryState{}, err
	}
	st, err := o.State(&m)
	return m, st, err
}

// State returns a message's delivery state.
func (o *Outbox) State(m *Message) (DeliveryState, error) {
	key := m.LaneKey()
	payload, found, _ := o.Lanes.Get(key)
	if !found {
		return DeliveryState{}, chain.ErrBroken
	}
	return UnpackDeliveryState(key, payload)
}

// First returns the number of a lane's first message, or zero if the lane is empty.
func (o *Outbox) First(lane driver.ID) (number uint64, st DeliveryState, err error) {
	prefix := AppendID(nil, lane)
	for e := range o.Lanes.From(prefix) {
		if e.Gap {
			return 0, st, chain.ErrBroken
		}
		if rest, ok := bytes.CutPrefix(e.Key, prefix); ok && len(rest) == NumberSize {
			st, err = UnpackDeliveryState(e.Key, e.Payload)
			return binary.BigEndian.Uint64(rest), st, err
		}
		break
	}
	return 0, st, nil
}

// inLane makes a change to a lane, and keeps ready/ and the count of parked messages true.
func (o *Outbox) inLane(lane driver.ID, change func() error) error {
	was, before, err := o.First(lane)
	if err != nil {
		return err
	}
	if err := change(); err != nil {
		return err
	}
	is, after, err := o.First(lane)
	if err != nil || is == was && after == before {
		return err
	}
	if before.Parked {
		err = o.Count(func(t *OutboxCounts) { t.Parked-- })
	} else if was != 0 {
		err = o.Ready.Delete(AppendSlot(nil, before.Due, was))
	}
	switch {
	case err != nil || is == 0:
		return err
	case after.Parked:
		return o.Count(func(t *OutboxCounts) { t.Parked++ })
	}
	return o.Ready.Put(AppendSlot(nil, after.Due, is), nil)
}

// Set replaces a message's delivery state.
func (o *Outbox) Set(m *Message, st DeliveryState) error {
	key := m.LaneKey()
	return o.inLane(m.Lane, func() error { return o.Lanes.Put(key, st.pack(key)) })
}

// Add gives m its number, and puts it last in its lane.
func (o *Outbox) Add(m *Message, st DeliveryState) error {
	err := o.Count(func(t *OutboxCounts) {
		t.Last++
		t.Messages++
		m.Number = t.Last
	})
	if err != nil {
		return err
	}
	return o.Put(m, st)
}

// Put stores a message that has its number, and does not count it.
func (o *Outbox) Put(m *Message, st DeliveryState) error {
	if err := o.Messages.Put(NumberKey(m.Number), m.pack()); err != nil {
		return err
	}
	return o.Set(m, st)
}

// Remove deletes a message.
func (o *Outbox) Remove(m *Message) error {
	if err := o.inLane(m.Lane, func() error { return o.Lanes.Delete(m.LaneKey()) }); err != nil {
		return err
	}
	if err := o.Messages.Delete(NumberKey(m.Number)); err != nil {
		return err
	}
	return o.Count(func(t *OutboxCounts) { t.Messages-- })
}

// Head returns the message that an entry of ready/ names, if its lane agrees.
func (o *Outbox) Head(due driver.Time, number uint64) (Message, DeliveryState, error) {
	m, st, err := o.Get(number)
	if err != nil {
		if errors.Is(err, ErrNoMessage) {
			err = chain.ErrBroken
		}
		return m, st, err
	}
	if first, _, err := o.First(m.Lane); err != nil || first != number || st.Due != due || st.Parked {
		return m, st, cmp.Or(err, chain.ErrBroken)
	}
	return m, st, nil
}
