package oncenats

import (
	"fmt"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/onceward/onceward"
)

// checkConsumer refuses a consumer that could lose a message, or deliver old ones as new.
func checkConsumer(info *jetstream.ConsumerInfo, workers int) error {
	refuse := func(format string, args ...any) error {
		return invalid("the consumer %q of the stream %q %s", info.Name, info.Stream, fmt.Sprintf(format, args...))
	}
	switch c := &info.Config; {
	case c.AckPolicy != jetstream.AckExplicitPolicy:
		return refuse("has the policy %v, which counts messages as done that are not; use AckExplicitPolicy", c.AckPolicy)
	case c.MaxDeliver > 0:
		return refuse("drops a message after %d deliveries, even one that waits for a verdict; "+
			"set MaxDeliver to -1, and have the handler give up by returning onceward.Final", c.MaxDeliver)
	case c.Durable == "" || c.InactiveThreshold > 0:
		return refuse("is deleted when it is idle, and its successor would skip or repeat messages; set Durable and no InactiveThreshold")
	case c.MemoryStorage:
		return refuse("forgets its acknowledgements when the server restarts; do not set MemoryStorage")
	case c.HeadersOnly:
		return refuse("delivers no bodies, so a dead letter would lose its own; do not set HeadersOnly")
	case len(c.PriorityGroups) > 0:
		return refuse("has PriorityGroups, which Consume does not join; use a consumer without them")
	case c.MaxWaiting < workers:
		return refuse("lets %d pulls wait, and there are %d workers; raise MaxWaiting or use fewer", c.MaxWaiting, workers)
	}
	return nil
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", onceward.ErrInvalid, fmt.Sprintf(format, args...))
}
