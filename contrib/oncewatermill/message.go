package oncewatermill

import (
	"context"

	"github.com/ThreeDotsLabs/watermill/message"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncequeue"
)

func fromWatermill(msg *message.Message, topic string) oncequeue.Message {
	header := make(map[string][]string, len(msg.Metadata))
	for name, value := range msg.Metadata {
		header[name] = []string{value}
	}
	return oncequeue.Message{ID: msg.UUID, Subject: topic, Header: header, Body: msg.Payload}
}

func fromWatermillAll(msgs []*message.Message) []oncequeue.Message {
	converted := make([]oncequeue.Message, len(msgs))
	for i, msg := range msgs {
		converted[i] = fromWatermill(msg, "")
	}
	return converted
}

func toWatermill(ctx context.Context, m *oncequeue.Message) *message.Message {
	msg := message.NewMessageWithContext(ctx, m.ID, m.Body)
	for name, values := range m.Header {
		if len(values) > 0 {
			msg.Metadata.Set(name, values[0])
		}
	}
	return msg
}

// Completed returns a reconciler's verdict that the work of a handler with a publisher
// happened, with the messages that are to be published for it. Each needs a UUID.
func Completed(produced ...*message.Message) (onceward.Verdict, error) {
	return oncequeue.Completed(fromWatermillAll(produced)...)
}

// The metadata that [DeadLetterTo] adds to a message. The first two are named as by Watermill's
// PoisonQueue, so that what reads its messages reads these.
const (
	// ReasonKey says why the message will never succeed.
	ReasonKey = "reason_poisoned"
	// TopicKey is the topic that it came by.
	TopicKey = "topic_poisoned"
	// ScopeKey is the scope of its record.
	ScopeKey = "onceward_scope"
)

// DeadLetterTo returns an Options.DeadLetter that publishes to a topic. A letter is as durable as
// the publisher makes it. The result is nil, which a guard refuses, without a publisher or a topic.
func DeadLetterTo(publisher message.Publisher, topic string) oncequeue.DeadLetterFunc {
	if publisher == nil || topic == "" {
		return nil
	}
	return func(ctx context.Context, letter oncequeue.Letter) error {
		if letter.Subject == topic {
			return invalid("the handler reads its own dead letters on %q; publish them to another topic", topic)
		}
		msg := toWatermill(ctx, &letter.Message)
		msg.Metadata.Set(ReasonKey, letter.Reason)
		msg.Metadata.Set(TopicKey, letter.Subject)
		msg.Metadata.Set(ScopeKey, letter.Scope)
		return publisher.Publish(topic, msg)
	}
}
