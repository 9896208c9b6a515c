package oncenats

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/onceward/onceward/oncequeue"
)

// The headers that [DeadLetterTo] adds to a message.
const (
	// ReasonHeader says why the message will never succeed.
	ReasonHeader = "Onceward-Reason"
	// SubjectHeader is the subject that it came by.
	SubjectHeader = "Onceward-Subject"
	// ScopeHeader and KeyHeader name its record. The key is escaped as by [url.PathEscape].
	ScopeHeader = "Onceward-Scope"
	KeyHeader   = "Onceward-Key"
)

// DeadLetterTo returns an Options.DeadLetter that publishes to a subject, and waits until a
// stream has stored the letter. It fails if no stream would keep it.
//
// A letter has the message's body and headers. Those that begin with "Nats-" get "Original-" put
// in front, since the server would act on them: it drops the second letter with one Nats-Msg-Id.
func DeadLetterTo(ctx context.Context, js jetstream.JetStream, subject string) (oncequeue.DeadLetterFunc, error) {
	if subject == "" || strings.ContainsAny(subject, "*> \t\r\n") {
		return nil, invalid("%q is no subject to publish dead letters to; give one with no wildcard or space", subject)
	}
	if err := checkLetterStream(ctx, js, subject); err != nil {
		return nil, err
	}
	return func(ctx context.Context, letter oncequeue.Letter) error {
		if letter.Subject == subject {
			return invalid("the consumer reads its own dead letters on %q; give it a filter that leaves them out", subject)
		}
		_, err := js.PublishMsg(ctx, &nats.Msg{Subject: subject, Header: letterHeader(&letter), Data: letter.Body})
		return err
	}, nil
}

func checkLetterStream(ctx context.Context, js jetstream.JetStream, subject string) error {
	name, err := js.StreamNameBySubject(ctx, subject)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		return invalid("no stream has the subject %q; create one for the dead letters", subject)
	} else if err != nil {
		return fmt.Errorf("looking for the stream of %q: %w", subject, err)
	}
	stream, err := js.Stream(ctx, name)
	if err != nil {
		return fmt.Errorf("reading the configuration of the stream %q: %w", name, err)
	}
	switch c := &stream.CachedInfo().Config; {
	case c.Retention == jetstream.InterestPolicy:
		return invalid("the stream %q drops dead letters that no consumer waits for; use one with LimitsPolicy or WorkQueuePolicy", name)
	case c.Storage == jetstream.MemoryStorage:
		return invalid("the stream %q loses its dead letters when the server restarts; use one with FileStorage", name)
	case c.NoAck:
		return invalid("the stream %q does not say that it has stored a dead letter; do not set NoAck", name)
	}
	return nil
}

func letterHeader(letter *oncequeue.Letter) nats.Header {
	header := nats.Header{}
	for name, values := range letter.Header {
		if strings.HasPrefix(strings.ToLower(name), "nats-") {
			name = "Original-" + name
		}
		header[name] = append(header[name], values...)
	}
	header.Set(ReasonHeader, letter.Reason)
	header.Set(SubjectHeader, letter.Subject)
	header.Set(ScopeHeader, letter.Scope)
	header.Set(KeyHeader, url.PathEscape(letter.Key))
	return header
}
