package bridge

import (
	"context"
	"time"
)

// Message is a message in the outbox, and how its delivery stands.
type Message struct {
	// Number gives the order of commits, and is never used again.
	Number         uint64
	ID, Topic, Key string
	Body           []byte
	CreatedAt      time.Time

	Attempts int
	Parked   bool
	// NextAttempt is zero if the message is parked, or behind another.
	NextAttempt time.Time
	Error       string

	// Damage is set if the message cannot be read. Only Number is then known, if that.
	Damage error
}

// Result is what became of an attempt to deliver a message.
type Result struct {
	Number uint64
	// Attempts is the message's count when this attempt began. If Retry has reset it since,
	// a failure is not held against the new run.
	Attempts int
	// Err is nil if the message was delivered. Otherwise it is parked, or waits for Delay.
	Err   error
	Park  bool
	Delay time.Duration
}

// Postbox is a store's outbox. A lane is the messages with one topic and key.
type Postbox interface {
	// Page returns some messages, the oldest first, from a number on, and the number
	// to go on from, which is zero at the end.
	Page(ctx context.Context, from uint64) (page []Message, next uint64, err error)
	// Retry makes messages due now with no attempts, and Drop deletes them. Each
	// returns how many of them were there.
	Retry(ctx context.Context, numbers []uint64) (int, error)
	Drop(ctx context.Context, numbers []uint64) (int, error)

	// Attach makes the caller the store's one relay, until it calls Detach. Changed
	// gets a value when Due may have a new answer, and work ends when the store closes.
	Attach(ctx context.Context) (changed <-chan struct{}, work context.Context, err error)
	Detach()
	// Due returns up to limit messages that are first in their lanes and due, apart from
	// those whose lanes are busy, and the time until the next, which is zero for none.
	Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []Message, next time.Duration, err error)
	// Hold keeps the file open and locked until LetGo. It fails once the store is stopping.
	Hold() bool
	LetGo()
	// Record stores results in one commit, and passes over messages that are gone.
	Record(ctx context.Context, results []Result) error
}

// Outbox is what package outbox needs of the root package.
type Outbox[Store, Tx any] struct {
	Postbox func(*Store) Postbox
	// Send writes a message, and returns its ID.
	Send func(tx *Tx, topic, key string, body []byte) (string, error)
	// IsFinal reports whether onceward.Final speaks for the whole of an error.
	IsFinal func(error) bool
}
