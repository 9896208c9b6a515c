package message

import (
	"context"
	"log/slog"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/logonce"
	"github.com/onceward/onceward/internal/redact"
)

// Log writes an outbox's log lines as of one moment.
type Log struct {
	Logger *slog.Logger
	Faults *logonce.Faults
	Now    driver.Time
	// Encrypted keeps the errors of deliveries out of the log.
	Encrypted bool
}

// StoreFailed logs that the store failed a relay, unless the relay was being stopped.
func (l Log) StoreFailed(ctx context.Context, work string, err error) {
	if ctx.Err() == nil && l.Faults.IsNew(work+err.Error(), l.Now) {
		l.Logger.Error("onceward: background work failed", "work", work, "error", err.Error())
	}
}

// DeliveriesFailed logs every message that is parked, and now and then one that is delayed.
func (l Log) DeliveriesFailed(failed []driver.Message) {
	for _, m := range failed {
		if l.Encrypted {
			m.Error = redact.Withheld
		}
		attrs := []any{"id", m.ID, "topic", m.Topic, "key", m.Key, "attempts", m.Attempts, "error", m.Error}
		if m.Parked {
			l.Logger.Error("onceward: an outbox message is parked, and holds up its key until it is retried or dropped", attrs...)
		} else if l.Faults.IsNew("a delivery failed", l.Now) {
			l.Logger.Warn("onceward: an outbox delivery failed, and will be tried again; `onceward outbox list` shows any others", attrs...)
		}
	}
}

// Dropped logs how many messages were dropped, if any was.
func (l Log) Dropped(n int) {
	if n > 0 {
		l.Logger.Warn("onceward: outbox messages were dropped undelivered", "messages", n)
	}
}
