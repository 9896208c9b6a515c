package outbox

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/redact"
)

// batch is how many messages Retry and Drop change in one commit.
const batch = 1000

// Pending is a message that has not been delivered.
type Pending struct {
	Message
	ID        string
	CreatedAt time.Time
	// Attempts counts the failures since it was sent or last retried, and Error is the last of them.
	Attempts int
	Error    string
	// Parked means that it is not tried again until [Retry].
	Parked bool
	// NextAttempt is zero if it is parked, or behind another with its topic and key.
	NextAttempt time.Time
}

// Filter selects the messages that match all of its fields. The zero Filter selects every one.
type Filter struct {
	// IDs selects nothing if it is empty but not nil.
	IDs        []string
	Topic, Key string
	Parked     bool
}

// List yields the messages that f selects, the oldest first, in constant memory. A damaged
// one gives an error that matches [onceward.ErrDamaged], and the rest follow. Any other
// error ends the list.
func List(ctx context.Context, store *onceward.Store, f Filter) iter.Seq2[Pending, error] {
	return func(yield func(Pending, error) bool) {
		for m, err := range f.apply(ctx, store) {
			p := Pending{
				Message: Message{Topic: m.Topic, Key: m.Key, Body: m.Body}, ID: m.ID, CreatedAt: m.CreatedAt,
				Attempts: m.Attempts, Error: m.Error, Parked: m.Parked, NextAttempt: m.NextAttempt,
			}
			if !yield(p, err) {
				return
			}
		}
	}
}

// Retry unparks the messages that f selects, ends their delays and gives them a new
// run of attempts, and returns how many it selected. Their order stays as it is.
// It passes over damaged ones. Each commit has an entry in [onceward.Store.Audit].
func Retry(ctx context.Context, store *onceward.Store, f Filter) (int, error) {
	return f.change(ctx, store, driver.AuditOutboxRetry, driver.Outbox.Retry)
}

// Drop deletes the messages that f selects, so that those behind them go on, and returns
// how many. A delivery that is under way may still arrive. It passes over damaged ones,
// which are for [onceward.Store.Repair]. Each commit has an entry in [onceward.Store.Audit].
func Drop(ctx context.Context, store *onceward.Store, f Filter) (int, error) {
	return f.change(ctx, store, driver.AuditOutboxDrop, driver.Outbox.Drop)
}

// edit is driver.Outbox's Retry or Drop.
type edit func(driver.Outbox, context.Context, []uint64, *driver.AuditEntry) (int, error)

// change edits the newest first. If a drop began with the oldest, the relay could
// deliver the next message of a lane before a later commit dropped it.
func (f Filter) change(ctx context.Context, store *onceward.Store, action string, edit edit) (total int, err error) {
	box, err := store.Outbox(ctx)
	if err != nil {
		return 0, err
	}
	var numbers []uint64
	for m, err := range f.apply(ctx, store) {
		if m.Damage != nil {
			continue
		} else if err != nil {
			return 0, err
		}
		numbers = append(numbers, m.Number)
	}
	slices.Reverse(numbers)
	detail := f.describe()
	for some := range slices.Chunk(numbers, batch) {
		entry := driver.NewAuditEntry(ctx, action, store.Driver().Epoch(), store.Driver().Now())
		entry.Detail = detail
		n, err := edit(box, ctx, some, entry)
		total += n
		if err != nil {
			return total, fmt.Errorf("after %d messages: %w", total, err)
		}
	}
	return total, nil
}

// describe returns the filter as the audit trail has it.
func (f Filter) describe() string {
	var parts []string
	if f.Topic != "" {
		parts = append(parts, fmt.Sprintf("topic %q", f.Topic))
	}
	if f.Key != "" {
		parts = append(parts, fmt.Sprintf("key %q", f.Key))
	}
	if f.Parked {
		parts = append(parts, "parked")
	}
	if f.IDs != nil {
		parts = append(parts, "IDs "+strings.Join(f.IDs, " "))
	}
	return redact.Clip(cmp.Or(strings.Join(parts, ", "), "every message"))
}

func (f Filter) apply(ctx context.Context, store *onceward.Store) iter.Seq2[driver.Message, error] {
	ids := make([]string, len(f.IDs))
	for i, id := range f.IDs {
		ids[i] = strings.ToLower(strings.TrimSpace(id))
	}
	slices.Sort(ids)
	return func(yield func(driver.Message, error) bool) {
		box, err := store.Outbox(ctx)
		if err != nil {
			yield(driver.Message{}, err)
			return
		}
		for m, err := range driver.Messages(ctx, box) {
			if err != nil {
				yield(m, err)
				return
			}
			_, named := slices.BinarySearch(ids, m.ID)
			selected := (named || f.IDs == nil) && (f.Topic == "" || f.Topic == m.Topic) && (f.Key == "" || f.Key == m.Key) && (!f.Parked || m.Parked)
			if (selected || m.Damage != nil) && !yield(m, m.Damage) {
				return
			}
		}
	}
}
