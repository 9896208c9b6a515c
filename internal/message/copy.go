package message

// A copy never changes its source, so both stores have a message afterwards, and either may deliver
// it. What a later copy does with it follows from the two histories:
//
//   - One in the destination's history is not brought again.
//   - One in the source's history that the source no longer has was delivered or dropped there. It is
//     removed from the destination, and enters its history.
//   - One that is missing from the store that it came from was probably delivered there. Only a name
//     says that this is the same store, so it is reported, and neither removed nor brought back.

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/uuid"
)

// Result is what a copy did with one message. See onceward.CopyResult.
type Result uint8

// The results.
const (
	Added Result = iota
	Replaced
	Present
	Conflict
	Removed
	Damaged
)

const (
	// batchMessages keeps a setting of the history to about a page.
	batchMessages = 250
	// nameSetting has the name of an outbox that was new when a copy first came to it. That tells
	// it from a store that was at the same path before.
	nameSetting = "outbox-name"
)

// store is one side of a copy.
type store struct {
	driver.Driver
	box     driver.Outbox
	name    string
	history history
	// pending has the messages that are there, without their bodies.
	pending map[uuid.UUID]*driver.Message
	// damaged means that there are others, whose IDs are not known.
	damaged bool
}

func load(ctx context.Context, d driver.Driver, box driver.Outbox) (*store, error) {
	s := &store{Driver: d, box: box, pending: map[uuid.UUID]*driver.Message{}}
	var err error
	if s.name, err = d.Setting(ctx, nameSetting); err != nil {
		return nil, err
	}
	if s.name == "" {
		s.name = box.Origin()
	}
	if s.history, err = readHistory(ctx, d); err != nil {
		return nil, err
	}
	for m, err := range driver.Messages(ctx, box) {
		if err != nil {
			return nil, err
		}
		if m.Damage != nil {
			s.damaged = true
			continue
		}
		id, _ := ParseID(m.ID)
		m.Body, m.Trace = nil, ""
		s.pending[id] = &m
	}
	return s, nil
}

// lacks reports whether it is certain that the store does not have a message.
func (s *store) lacks(id uuid.UUID) bool { return s.pending[id] == nil && !s.damaged }

// account is a result that is reported once its batch is durable.
type account struct {
	message driver.Message
	result  Result
}

type copier struct {
	from, to *store
	note     func(m *driver.Message, result Result, why string) error

	// These describe the next commit.
	batch    driver.MessageBatch
	ids      []uuid.UUID
	bytes    int
	accounts []account
}

// Copy brings the undelivered messages of one driver to another, and calls note for each. It
// needs memory for the messages of both, apart from their bodies.
func Copy(ctx context.Context, from, to driver.Driver, note func(m *driver.Message, result Result, why string) error) error {
	fromBox, ok := from.(driver.Outbox)
	if !ok {
		return nil
	}
	source, err := load(ctx, from, fromBox)
	if err != nil {
		return fmt.Errorf("the source: %w", err)
	}
	toBox, ok := to.(driver.Outbox)
	switch {
	case !ok && len(source.pending) == 0:
		return nil
	case !ok:
		return fmt.Errorf("the destination keeps none: %w", errors.ErrUnsupported)
	}
	if len(source.pending) > 0 || source.history.entries > 0 {
		if err := nameIfNew(ctx, to, toBox); err != nil {
			return err
		}
	}
	destination, err := load(ctx, to, toBox)
	if err != nil {
		return fmt.Errorf("the destination: %w", err)
	}
	c := copier{from: source, to: destination, note: note}
	if err := c.removeEnded(ctx); err != nil {
		return err
	}
	if err := c.bringAll(ctx); err != nil {
		return err
	}
	return c.reportStale()
}

func nameIfNew(ctx context.Context, d driver.Driver, box driver.Outbox) error {
	counts, err := box.CountMessages(ctx)
	if err != nil || !counts.Unused {
		return err
	}
	return d.SetSetting(ctx, nameSetting, rand.Text())
}

// removeEnded deals with the messages that the source was brought and no longer has.
func (c *copier) removeEnded(ctx context.Context) error {
	var stale []*driver.Message
	var unheard []uuid.UUID
	for id := range c.from.history.sources {
		if !c.from.lacks(id) {
			continue
		}
		if m := c.to.pending[id]; m != nil {
			stale = append(stale, m)
			delete(c.to.pending, id)
		}
		if !c.to.history.has(id) {
			unheard = append(unheard, id)
		}
	}
	// The newest go first, or a relay could deliver one before a later commit removed it.
	slices.SortFunc(stale, func(a, b *driver.Message) int { return byNumber(b, a) })
	for some := range slices.Chunk(stale, batchMessages) {
		if err := c.remove(ctx, some); err != nil {
			return err
		}
	}
	for ids := range slices.Chunk(unheard, batchMessages) {
		c.ids = ids
		if err := c.commit(ctx, ""); err != nil {
			return err
		}
	}
	return nil
}

func byNumber(a, b *driver.Message) int { return cmp.Compare(a.Number, b.Number) }

func (c *copier) remove(ctx context.Context, messages []*driver.Message) error {
	numbers := make([]uint64, len(messages))
	for i, m := range messages {
		numbers[i] = m.Number
	}
	entry := driver.NewAuditEntry(ctx, driver.AuditOutboxDrop, c.to.Epoch(), c.to.Now())
	entry.Detail = "messages that the source of a copy has delivered or dropped"
	if _, err := c.to.box.Drop(ctx, numbers, entry); err != nil {
		return err
	}
	for _, m := range messages {
		if err := c.note(m, Removed, ""); err != nil {
			return err
		}
	}
	return nil
}

// bringAll goes through the source's messages in the order of their delivery.
func (c *copier) bringAll(ctx context.Context) error {
	early := map[uint64]bool{}
	for m, err := range driver.Messages(ctx, c.from.box) {
		if err != nil {
			return err
		}
		if m.First > m.Number && !early[m.First] {
			early[m.First] = true
			page, _, err := c.from.box.Messages(ctx, m.First)
			if err == nil && len(page) > 0 && page[0].Number == m.First {
				err = c.bring(ctx, page[0])
			}
			if err != nil {
				return err
			}
		}
		if early[m.Number] {
			continue
		}
		if err := c.bring(ctx, m); err != nil {
			return err
		}
	}
	return c.commit(ctx, c.from.name)
}

// bring adds one message to the next commit, unless the destination has had it.
func (c *copier) bring(ctx context.Context, m driver.Message) error {
	if errors.Is(m.Damage, driver.ErrKeyNeeded) {
		return m.Damage
	}
	if m.Damage != nil {
		return c.note(&m, Damaged, "in the source: "+m.Damage.Error())
	}
	id, _ := ParseID(m.ID)
	result := Present
	switch there := c.to.pending[id]; {
	case c.to.history.has(id):
		return c.note(&m, Present, "")
	case there == nil && c.from.history.sources[id] == c.to.name:
		return c.note(&m, Conflict, m.ID+" came from the destination, which no longer has it. If it was delivered there, drop it in the source; if not, copy to a new file")
	case there == nil:
		result = Added
		c.batch.Messages = append(c.batch.Messages, m)
		c.bytes += len(m.Body)
	case c.from.history.has(id) && (there.Attempts != m.Attempts || there.Parked != m.Parked):
		// It is on its way back, and the source has had it last.
		result = Replaced
		m.Number = there.Number
		c.batch.States = append(c.batch.States, m)
		c.bytes += len(m.Body)
	}
	m.Body = nil
	c.ids, c.accounts = append(c.ids, id), append(c.accounts, account{m, result})
	if len(c.ids) < batchMessages && c.bytes < driver.MaxPageBytes {
		return nil
	}
	return c.commit(ctx, c.from.name)
}

// commit writes the batch together with its entry of the destination's history.
func (c *copier) commit(ctx context.Context, source string) error {
	if len(c.ids) == 0 {
		return nil
	}
	c.batch.Setting, c.batch.Value = c.to.history.nextSetting(), encodeEntry(source, c.ids)
	err := c.to.box.Import(ctx, c.batch)
	if errors.Is(err, driver.ErrConflict) {
		return errors.New("another copy is writing to the destination; let it end, and copy again")
	}
	if err != nil {
		return err
	}
	c.to.history.add(source, c.ids)
	for _, a := range c.accounts {
		if err := c.note(&a.message, a.result, ""); err != nil {
			return err
		}
	}
	c.batch, c.ids, c.bytes, c.accounts = driver.MessageBatch{}, nil, 0, nil
	return nil
}

// reportStale names the destination's messages that came from the source and are no longer there.
func (c *copier) reportStale() error {
	for _, m := range slices.SortedFunc(maps.Values(c.to.pending), byNumber) {
		if id, _ := ParseID(m.ID); c.to.history.sources[id] == c.from.name && c.from.lacks(id) {
			why := m.ID + " came from the source, which no longer has it. If it was delivered there, drop it in the destination"
			if err := c.note(m, Conflict, why); err != nil {
				return err
			}
		}
	}
	return nil
}
