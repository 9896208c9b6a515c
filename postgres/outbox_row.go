package postgres

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/message"
)

// messageRow is a row of messages, as it is stored.
type messageRow struct {
	number, created, due           int64
	attempts, checksum             int32
	parked                         bool
	id                             string
	topic, key, trace, error, body []byte
}

// sum covers what a receiver gets, which only a rekey changes. It is part of the schema.
func (r *messageRow) sum() int32 {
	head := binary.BigEndian.AppendUint64(make([]byte, 0, 256), uint64(r.created))
	for _, part := range [][]byte{[]byte(r.id), r.topic, r.key, r.trace} {
		head = append(binary.AppendUvarint(head, uint64(len(part))), part...)
	}
	return int32(crc32.Update(crc32.Checksum(head, castagnoli), castagnoli, r.body))
}

// storedMessage is the one way in which a message enters the table.
func (b *backend) storedMessage(cipher driver.Cipher, plain *driver.Message) messageRow {
	m, epoch := new(plain.Encrypt(cipher)), b.Epoch()
	r := messageRow{
		number: int64(m.Number), created: int64(m.CreatedAt.Sub(epoch)), due: int64(message.Due(m, epoch, b.Now())),
		attempts: int32(m.Attempts), parked: m.Parked, id: m.ID,
		topic: []byte(m.Topic), key: []byte(m.Key), trace: []byte(m.Trace), error: []byte(m.Error), body: m.Body,
	}
	if r.body == nil {
		r.body = []byte{} // nil would be NULL
	}
	r.checksum = r.sum()
	return r
}

// messageColumns are what scanMessage reads of a row m of messages, before the number of its lane's head.
const messageColumns = `m.number, m.created, m.due, m.attempts, m.checksum, m.parked, m.id, m.topic, m.key, m.trace, m.error, m.body`

// scanMessage is the one way in which a message leaves the table. It is as it is stored, until decryptMessage.
func (b *backend) scanMessage(row pgx.CollectableRow) (driver.Message, error) {
	var r messageRow
	var head int64
	err := row.Scan(&r.number, &r.created, &r.due, &r.attempts, &r.checksum, &r.parked, &r.id, &r.topic, &r.key, &r.trace, &r.error, &r.body, &head)
	if err != nil {
		return driver.Message{}, err
	}
	if r.sum() != r.checksum {
		damage := driver.Damaged(driver.ID{}, fmt.Sprintf("outbox message %d fails its checksum", r.number))
		b.outbox.records.ReportDamage(damage)
		return driver.Message{Number: uint64(r.number), Damage: damage}, nil
	}
	epoch := b.Epoch()
	m := driver.Message{
		Number: uint64(r.number), First: uint64(head), ID: r.id, Topic: string(r.topic), Key: string(r.key), Trace: string(r.trace), Body: r.body,
		CreatedAt: epoch.Add(time.Duration(r.created)), Attempts: int(r.attempts), Parked: r.parked, Error: string(r.error),
	}
	if head == r.number && !r.parked {
		m.NextAttempt = epoch.Add(time.Duration(r.due))
	}
	return m, nil
}

// decryptMessage takes a cipher from before the message was read, and reports the damage that it meets.
// It may read the keyring, so no query may be open.
func (b *backend) decryptMessage(cipher driver.Cipher, stored driver.Message) driver.Message {
	if stored.Damage != nil {
		return stored
	}
	plain := stored.Decrypt(cipher)
	if plain.Damage != nil && stored.Error != "" {
		// A replica that has lost its lease can store an error after a rekey. That must not hold up the message.
		stored.Error = ""
		plain = stored.Decrypt(cipher)
		plain.Error = "(the last error cannot be decrypted)"
	}
	if errors.Is(plain.Damage, driver.ErrDamaged) {
		b.outbox.records.ReportDamage(plain.Damage)
	}
	return plain
}

// column returns one field of each item, as an array for unnest.
func column[T, V any](items []T, field func(*T) V) []V {
	values := make([]V, len(items))
	for i := range items {
		values[i] = field(&items[i])
	}
	return values
}
