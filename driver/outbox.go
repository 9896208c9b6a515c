package driver

import (
	"context"
	"time"
)

// Outbox is a Driver that keeps messages until they are delivered. Package outbox is its
// user. A lane is the messages with one topic and key.
type Outbox interface {
	// Messages returns some messages, the oldest first, from a number on, and the number
	// to go on from, which is zero at the end.
	Messages(ctx context.Context, from uint64) (page []Message, next uint64, err error)
	CountMessages(ctx context.Context) (MessageCounts, error)
	// Retry makes messages due now with no attempts, and Drop deletes them. Each
	// returns how many of them were there. If any was, an [Auditor] writes entry in the
	// same commit, with that Count.
	Retry(ctx context.Context, numbers []uint64, entry *AuditEntry) (int, error)
	Drop(ctx context.Context, numbers []uint64, entry *AuditEntry) (int, error)

	// Attach makes the caller the one relay, until it calls Detach. changed gets a value
	// when Due may have a new answer.
	Attach() (changed <-chan struct{}, err error)
	Detach()
	// Due returns up to limit messages that are first in their lanes and due, apart from
	// those whose lanes are busy, and the time until the next, which is zero for none.
	Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []Message, next time.Duration, err error)
	// Record stores results in one commit, and passes over messages that are gone.
	Record(ctx context.Context, results []DeliveryResult) error
}

// Message is a message in the outbox, and the state of its delivery.
type Message struct {
	// Number gives the order of commits, and is never used again.
	Number         uint64
	ID, Topic, Key string
	Body           []byte
	CreatedAt      time.Time
	// Trace is what a tracer made of the work that sent the message.
	Trace string

	Attempts int
	Parked   bool
	// NextAttempt is zero if the message is parked, or behind another.
	NextAttempt time.Time
	Error       string

	// Damage is set if the message cannot be read. Only Number is then known, if that.
	Damage error
}

// MessageCounts describes the messages that are not delivered. Messages includes Parked.
type MessageCounts struct {
	Messages, Parked int64
	Oldest           time.Duration
}

// DeliveryResult is what became of an attempt to deliver a message.
type DeliveryResult struct {
	Number uint64
	// Attempts is the message's count when this attempt began. If Retry has reset it since,
	// a failure is not held against the new run.
	Attempts int
	// Err is nil if the message was delivered. Otherwise it is parked, or waits for Delay.
	Err   error
	Park  bool
	Delay time.Duration
}
