// Package message has what every driver's outbox shares: the form of an ID, the log lines,
// and the copy from one outbox to another.
package message

import (
	"fmt"
	"strings"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

const idPrefix = "msg_"

// ID returns the ID of the message that has a UUID.
func ID(u uuid.UUID) string { return idPrefix + u.String() }

// ParseID reverses [ID].
func ParseID(id string) (uuid.UUID, bool) {
	text, prefixed := strings.CutPrefix(id, idPrefix)
	u, ok := uuid.Parse(text)
	return u, prefixed && ok
}

// CheckAll returns a driver.ErrInvalid if any of the messages cannot be imported.
func CheckAll(messages []driver.Message) error {
	for _, m := range messages {
		if _, ok := ParseID(m.ID); !ok {
			return fmt.Errorf("%w: %.80q is not a message's ID, which is %q and a UUID in lower case", driver.ErrInvalid, m.ID, idPrefix)
		}
		if err := driver.CheckMessage(m.Topic, m.Key, m.Body); err != nil {
			return err
		}
	}
	return nil
}

// Due returns when an imported message may be tried, in the time of a store with this epoch.
// One that has not failed is due at once, even if it was made by a clock that is ahead.
func Due(m *driver.Message, epoch time.Time, now driver.Time) driver.Time {
	if m.Attempts == 0 || m.NextAttempt.IsZero() {
		return min(driver.Time(m.CreatedAt.Sub(epoch)), now)
	}
	return driver.Time(m.NextAttempt.Sub(epoch))
}
