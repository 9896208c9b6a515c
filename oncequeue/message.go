package oncequeue

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/vmihailenco/msgpack/v5"

	"github.com/onceward/onceward"
)

// Message is what a publisher sent. Its tags are part of the stored format.
type Message struct {
	// ID is the same for each delivery of the message.
	ID string `msgpack:"id"`
	// Subject is the subject, topic or queue that it came by.
	Subject string              `msgpack:"subject"`
	Header  map[string][]string `msgpack:"header"`
	Body    []byte              `msgpack:"body"`
}

func (m Message) clone() Message {
	m.Body = slices.Clone(m.Body)
	m.Header = maps.Clone(m.Header)
	for name, values := range m.Header {
		m.Header[name] = slices.Clone(values)
	}
	return m
}

// fingerprint is part of the stored format. It leaves out the headers, which brokers and tracing change.
func fingerprint(m *Message) onceward.Fingerprint {
	return onceward.FingerprintParts(
		onceward.Part{Name: "subject", Fingerprint: onceward.FingerprintBytes([]byte(m.Subject))},
		onceward.Part{Name: "body", Fingerprint: onceward.FingerprintJSON(m.Body, onceward.JSONRules{})},
	)
}

// Letter is a message that will never succeed, as it arrived.
type Letter struct {
	Message
	// Scope and Key name its record. Key is empty if the message has none.
	Scope, Key string
	// Reason says why. It is printable ASCII, so that it can go into any header.
	Reason string
}

// DeadLetterFunc stores a letter, and returns nil only once that is durable. Until then the
// message is not given up. After a crash or a duplicate it can get the same letter again.
type DeadLetterFunc func(context.Context, Letter) error

// maxReasonBytes is how much of an error's text a letter has, before escapes.
const maxReasonBytes = 512

// printable returns the start of text, with Go's escapes for all but printable ASCII.
func printable(text string) string {
	quoted := strconv.QuoteToASCII(clip(text, maxReasonBytes))
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

// clip returns at most the first n bytes of text, as valid UTF-8.
func clip(text string, n int) string {
	return strings.ToValidUTF8(text[:min(len(text), n)], "")
}

// noMessages is the response of work that produced none. It is one that an operator can type.
const noMessages = "[]"

func encodeProduced(messages []Message) ([]byte, error) {
	if len(messages) == 0 {
		return []byte(noMessages), nil
	}
	return msgpack.Marshal(messages)
}

// unmarshal first sees that data is whole, because the library allocates whatever length an array
// or a byte string claims, and a verdict can put any bytes in a record.
func unmarshal[T input | []Message](data []byte, into *T) error {
	if err := msgpack.NewDecoder(bytes.NewReader(data)).Skip(); err != nil {
		return err
	}
	return msgpack.Unmarshal(data, into)
}

var errProducedGone = errors.New("the work is done, but its record does not have the messages that it produced, which may never have been published")

func decodeProduced(body []byte) ([]Message, error) {
	if string(bytes.TrimSpace(body)) == noMessages {
		return nil, nil
	}
	var messages []Message
	if err := unmarshal(body, &messages); err != nil || len(messages) == 0 {
		return nil, errProducedGone
	}
	return messages, nil
}

// Completed returns a reconciler's verdict that work under [Guard.Produce] happened, with the
// messages that are to be published for it. Each needs an ID.
func Completed(produced ...Message) (onceward.Verdict, error) {
	if i := slices.IndexFunc(produced, func(m Message) bool { return m.ID == "" }); i >= 0 {
		return onceward.Verdict{}, invalid("message %d has no ID, so its consumers could not tell a repeat; give it one from Record.ChildID", i)
	}
	body, err := encodeProduced(produced)
	if err != nil {
		return onceward.Verdict{}, fmt.Errorf("encoding the messages: %w", err)
	}
	return onceward.Verdict{State: onceward.StateCompleted, Response: onceward.Response{Body: body}}, nil
}
