package outbox

import (
	"context"

	"github.com/onceward/onceward"
)

// Message is what [Send] takes.
type Message struct {
	// Topic says what kind of message it is, or where it goes. It is required.
	Topic string
	// Key names what the message is about. Messages with the same Topic and Key are
	// delivered one at a time, in the order of their commits. With no keys, that is
	// the whole topic.
	Key string
	// Body is at most 1 MiB.
	Body []byte
}

// Send writes a message that is delivered if, and only if, tx commits, and returns its ID.
// It is for a store in a file. On PostgreSQL, use [github.com/onceward/onceward/postgres.Send].
func Send(tx *onceward.Tx, m Message) (id string, err error) {
	return tx.Enqueue(m.Topic, m.Key, m.Body)
}

// Delivery is one attempt to deliver a message.
type Delivery struct {
	Message
	// ID is the same for every attempt, and for no other message. Deduplicate by it.
	ID string
	// Attempt counts from 1. An attempt that a crash or a stop cuts short is not
	// counted, so even the first may be a repeat.
	Attempt int
}

// Deliver hands a message on, and returns nil once the receiver has it for good.
// After an error or a panic it is tried again later, unless the error is wrapped by
// [onceward.Final], which parks the message at once.
type Deliver func(context.Context, Delivery) error
