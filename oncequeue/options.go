// Package oncequeue handles each message of a queue once, whatever the broker.
//
// A [Guard] takes a delivery and says what to tell the broker. The modules contrib/oncenats
// and contrib/oncewatermill do that for NATS JetStream and Watermill. For any other client,
// call [Guard.Handle] and act on its [Outcome].
//
// Stop the consumer before you close the store, so that running handlers can finish.
//
// The operation ID is derived from the scope, the key and the fingerprint, so a reconciler can find
// the effect even if the record was lost. Deployments that share an account at a provider therefore
// need different scopes.
//
// A failed record answers for its key until it expires. To try a dead letter again, publish it
// under a new ID. Storing a dead letter may take 30 seconds, and its reason is cut at 512 bytes.
//
// Under [Options.KeepHeld] the record is the only copy of its message, so it never expires. A
// verdict of failed drops the message, so a reconciler that wants it reads it first with
// [KeptMessage].
package oncequeue

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/onceward/onceward"
)

// Options configures a [Guard]. Scope, Kind and DeadLetter are required.
type Options struct {
	// Scope names the service, and Kind the handler's work, such as "charge". Kind also
	// chooses the reconciler and the resumer. Records are in the scope
	// onceward.JoinScope(Scope, Kind), so handlers of different kinds each get a message once.
	// A change to either makes every message a new one.
	Scope, Kind string
	// DeadLetter stores a message that will never succeed.
	DeadLetter DeadLetterFunc

	// KeepHeld stores each message in its record until the work is over, and acknowledges
	// one whose outcome is unknown. The store's resumer for Kind, which [Resumer] makes,
	// finishes it after the verdict. By default such a message stays with the broker.
	//
	// A message that takes more than onceward.MaxInputBytes stays there in either case,
	// and so does one under [Guard.Produce].
	KeepHeld bool
	// InSteps declares that every effect of the handler is inside an [onceward.Step].
	InSteps bool

	// Key returns what tells a message from all others. It must be the same for each
	// delivery. The default is the message's ID. A message with no key, or with a placeholder
	// such as "undefined", is a dead letter.
	Key func(context.Context, *Message) string
	// Fingerprint stands for what a message asks. A message that has another's key and not
	// its fingerprint is a dead letter. The default covers the subject and the body, as JSON
	// if it is that, and no headers.
	Fingerprint func(*Message) onceward.Fingerprint
	// Label describes a message to an operator, and is cut to onceward.MaxLabelBytes. The
	// default is the subject.
	Label func(*Message) string

	// TTL is how long a handled message is remembered. The default is 14 days, or the store's
	// if that is longer. A longer one takes more disk, and a message that is published or
	// delivered afresh after it runs again.
	TTL time.Duration
	// Timeout is the handler's time limit. The default is the store's.
	Timeout time.Duration
	// MinDelay is the wait before a message's second try. It doubles with each try, up to
	// MaxDelay. The defaults are a second and a minute. Longer delays cost the store and the
	// broker less, and a message waits that much longer after its verdict.
	MinDelay, MaxDelay time.Duration
}

// defaultTTL is the longest that SQS keeps a message, and that Kafka does by default: a week in
// an open segment, and another after that. Watermill cannot tell that a topic has been rewound.
const defaultTTL = 14 * 24 * time.Hour

// prepare checks the options and fills in their defaults.
func (o *Options) prepare(store *onceward.Options) error {
	o.TTL = cmp.Or(o.TTL, max(store.TTL, defaultTTL))
	o.MinDelay = cmp.Or(o.MinDelay, min(time.Second, cmp.Or(o.MaxDelay, time.Second)))
	o.MaxDelay = cmp.Or(o.MaxDelay, max(time.Minute, o.MinDelay))
	switch {
	case o.Scope == "":
		return invalid("Scope is empty; name the service that handles the messages")
	case o.Kind == "":
		return invalid(`Kind is empty; name the handler's work, such as "charge"`)
	case o.DeadLetter == nil:
		return invalid("DeadLetter is nil, so a message that cannot succeed would be lost; give it a place, as with the adapter's DeadLetterTo")
	case o.MinDelay < 0 || o.MaxDelay < o.MinDelay:
		return invalid("MinDelay is %v and MaxDelay is %v; give positive delays, the shorter first", o.MinDelay, o.MaxDelay)
	case store.ReadOnly:
		return invalid("the store is read-only, so it could handle no message")
	case o.KeepHeld && store.Resumers[o.Kind] == nil:
		return invalid("KeepHeld would acknowledge messages that nothing finishes; open the store with the adapter's Resumer in Resumers[%q]", o.Kind)
	}
	if o.Key == nil {
		o.Key = func(_ context.Context, m *Message) string { return m.ID }
	}
	if o.Fingerprint == nil {
		o.Fingerprint = fingerprint
	}
	if o.Label == nil {
		o.Label = func(m *Message) string { return m.Subject }
	}
	// What is wrong with every request would otherwise make a dead letter of every message.
	sample := o.request("key", onceward.NoFingerprint)
	return sample.Validate()
}

// request returns the part of a request that the options decide.
func (o *Options) request(key string, f onceward.Fingerprint) onceward.Request {
	return onceward.Request{
		Scope: onceward.JoinScope(o.Scope, o.Kind), Key: key, Kind: o.Kind, Fingerprint: f,
		InSteps: o.InSteps, TTL: o.TTL, Timeout: o.Timeout,
	}
}

// delay returns the wait after a message's nth try.
func (o *Options) delay(n int) time.Duration {
	delay := o.MinDelay
	for ; n > 1 && delay < o.MaxDelay; n-- {
		delay += min(delay, o.MaxDelay-delay)
	}
	return delay
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}
