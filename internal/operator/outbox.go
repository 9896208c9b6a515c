package operator

import (
	"context"
	"errors"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/outbox"
)

// MessageListing asks for the outbox's messages.
type MessageListing struct {
	Filter outbox.Filter
	// Brief leaves out their bodies.
	Brief bool
}

// MessageEntry is a message, or the error of one that is damaged.
type MessageEntry struct {
	Message outbox.Pending
	Damage  *Fault
}

// Fault implements [Damageable].
func (e MessageEntry) Fault() *Fault { return e.Damage }

// ListMessages yields the undelivered messages that match.
var ListMessages = define("outbox-list", func(ctx context.Context, s *onceward.Store, in MessageListing, out Sink[MessageEntry]) error {
	for m, err := range outbox.List(ctx, s, in.Filter) {
		if in.Brief {
			m.Body = nil
		}
		if errors.Is(err, onceward.ErrDamaged) {
			err = out.Item(MessageEntry{Damage: faultOf(err)})
		} else if err == nil {
			err = out.Item(MessageEntry{Message: m})
		}
		if err != nil {
			return err
		}
	}
	return nil
})

// RetryMessages unparks the messages that match, and counts them.
var RetryMessages = define("outbox-retry", single(outbox.Retry))

// DropMessages deletes the messages that match, and counts them.
var DropMessages = define("outbox-drop", single(outbox.Drop))
