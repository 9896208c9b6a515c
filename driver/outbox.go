package driver

import (
	"context"
	"fmt"
	"iter"
	"time"
)

// The longest topic and body of a message, in bytes. Its key has [MaxKeyBytes] at most.
const (
	MaxTopicBytes   = 255
	MaxMessageBytes = 1 << 20
)

// CheckMessage returns an ErrInvalid for a message that no outbox takes.
func CheckMessage(topic, key string, body []byte) error {
	const tooLong = "%w: a message's %s has %d bytes, and the limit is %d; %s"
	switch {
	case topic == "":
		return fmt.Errorf("%w: a message's Topic is empty; name what kind of message it is", ErrInvalid)
	case len(topic) > MaxTopicBytes:
		return fmt.Errorf(tooLong, ErrInvalid, "Topic", len(topic), MaxTopicBytes, "shorten it or use a digest")
	case len(key) > MaxKeyBytes:
		return fmt.Errorf(tooLong, ErrInvalid, "Key", len(key), MaxKeyBytes, "shorten it or use a digest")
	case len(body) > MaxMessageBytes:
		return fmt.Errorf(tooLong, ErrInvalid, "Body", len(body), MaxMessageBytes, "send a reference to the data")
	}
	return nil
}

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
	// Import writes a batch in one commit.
	Import(ctx context.Context, batch MessageBatch) error
	// Origin names the place where the messages are kept. Another store may come to have the same name.
	Origin() string

	// Attach makes the caller the one relay of this process, until it calls Detach. changed gets
	// a value when Due may have a new answer.
	Attach() (changed <-chan struct{}, err error)
	Detach()
	// Due returns up to limit messages that are first in their lanes and due, apart from
	// those whose lanes are busy, and how soon to ask again, which is zero for never. A [Shared]
	// driver keeps their lanes from other processes until it finds that they are no longer busy.
	Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []Message, next time.Duration, err error)
	// Record stores results in one commit, and passes over messages that are gone.
	Record(ctx context.Context, results []DeliveryResult) error
}

// Messages yields every message of an outbox, the oldest first, a page at a time. An error ends it.
func Messages(ctx context.Context, box Outbox) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for from := uint64(1); from != 0; {
			page, next, err := box.Messages(ctx, from)
			if err != nil {
				yield(Message{}, err)
				return
			}
			for _, m := range page {
				if !yield(m, nil) {
					return
				}
			}
			from = next
		}
	}
}

// Message is a message in the outbox, and the state of its delivery.
type Message struct {
	// Number gives the order of commits, and is never used again.
	Number uint64
	// First is the Number of the message that its lane delivers next. That is the lowest, unless
	// two commits were under way at once and a delivery began between their ends.
	First          uint64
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
	// Held is set by the Due of a [Shared] driver. It ends before another process can take the lane.
	Held context.Context

	// Damage is set if the message cannot be read. Only Number is then known, if that.
	Damage error
}

// MessageBatch has messages that were written elsewhere first.
type MessageBatch struct {
	// Messages go last in their lanes, in this order, with their IDs, times and states. An ID is
	// "msg_" and a UUID. Import does not look whether it is there already.
	Messages []Message
	// States gives the messages that have these numbers their Attempts, Parked, NextAttempt and Error.
	States []Message
	// Setting, unless it is empty, gets Value. If it has one already, nothing is written,
	// and the error is ErrConflict.
	Setting, Value string
}

// MessageCounts describes the messages that are not delivered. Messages includes Parked.
type MessageCounts struct {
	Messages, Parked int64
	Oldest           time.Duration
	// Unused means that the outbox is known never to have had a message.
	Unused bool
}

// DeliveryResult is what became of an attempt to deliver a message.
type DeliveryResult struct {
	Number uint64
	ID     string
	// Attempts is the message's count when this attempt began. If Retry has reset it since,
	// a failure is not held against the new run.
	Attempts int
	// Err is nil if the message was delivered. Otherwise it is parked, or waits for Delay.
	Err   error
	Park  bool
	Delay time.Duration
}
