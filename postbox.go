package onceward

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"math"
	"time"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/bridge"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/storage"
)

func (tx *Tx) send(topic, key string, body []byte) (id string, err error) {
	err = tx.use(true, func() error {
		switch {
		case topic == "":
			return invalid("a message's Topic is empty; name what kind of message it is")
		case len(body) > maxMessageBytes:
			return invalid("a message's Body has %d bytes, and the limit is %d; send a reference to the data", len(body), maxMessageBytes)
		}
		if err := cmp.Or(checkSize("a message's Topic", topic, maxNameBytes), checkSize("a message's Key", key, MaxKeyBytes), tx.room()); err != nil {
			return err
		}
		m := message{created: tx.store.backend.Now(), lane: storage.ID{Scope: topic, Key: key}, body: body}
		rand.Read(m.id[:])
		m.id = m.id.withVersion(4)
		if err := openSpool(tx.bolt).add(&m); err != nil {
			return asDamage(err, "the outbox, at topic %q and key %q", topic, key)
		}
		id, tx.sent = m.webhookID(), true
		return nil
	})
	return id, err
}

func (t *transactions) wakeRelay() {
	select {
	case t.posted <- struct{}{}:
	default:
	}
}

// postbox is the outbox as package outbox sees it.
type postbox struct{ s *Store }

func (p postbox) export(m *message, st standing, first bool) bridge.Message {
	epoch := p.s.backend.Epoch()
	out := bridge.Message{
		Number: m.number, ID: m.webhookID(), Topic: m.lane.Scope, Key: m.lane.Key, Body: bytes.Clone(m.body),
		CreatedAt: epoch.Add(time.Duration(m.created)), Attempts: int(st.attempts), Parked: st.parked, Error: st.failure,
	}
	if first && !st.parked {
		out.NextAttempt = epoch.Add(time.Duration(st.due))
	}
	return out
}

func (p postbox) damaged(number uint64, err error) bridge.Message {
	err = messageDamage(number, err)
	p.s.reportDamage(err)
	return bridge.Message{Number: number, Damage: err}
}

func (p postbox) Page(ctx context.Context, from uint64) (page []bridge.Message, next uint64, err error) {
	if err := p.s.checkTx(ctx); err != nil {
		return nil, 0, err
	}
	err = p.s.view(ctx, func(tx *bbolt.Tx) error {
		sp, size := openSpool(tx), 0
		for e := range sp.messages.From(numberKey(from)) {
			m, err := unpackMessage(e.Key, e.Payload)
			// Only a sound number can be trusted to lead on.
			if err == nil && m.number > from && (len(page) >= pageRows || size >= storage.MaxPageBytes) {
				next = m.number
				break
			}
			if e.Gap {
				page = append(page, bridge.Message{Damage: asDamage(chain.ErrBroken, "the outbox")})
			}
			if e.Key == nil {
				break
			}
			var st standing
			var first uint64
			if err == nil {
				st, err = sp.standing(&m)
			}
			if err == nil {
				first, _, err = sp.first(m.lane)
			}
			if size += len(m.body); err != nil {
				page = append(page, p.damaged(m.number, err))
			} else {
				page = append(page, p.export(&m, st, first == m.number))
			}
		}
		return nil
	})
	return page, next, err
}

// edit applies change to each of n messages that is there, in one commit.
func (p postbox) edit(ctx context.Context, n int, number func(i int) uint64, change func(i int, sp *spool, m *message, st standing) error) (found int, err error) {
	if err := p.s.checkTx(ctx); err != nil {
		return 0, err
	}
	err = p.s.update(ctx, func(t *table) error {
		sp := openSpool(t.tx)
		for i := range n {
			m, st, err := sp.get(number(i))
			if err == nil {
				found++
				err = change(i, sp, &m, st)
			}
			if err != nil && !errors.Is(err, errNoMessage) {
				return messageDamage(number(i), err)
			}
		}
		if found == 0 {
			return errNothing
		}
		return nil
	})
	if err != nil && !errors.Is(err, errNothing) {
		return 0, err
	}
	p.s.txs.wakeRelay()
	return found, nil
}

func (p postbox) Retry(ctx context.Context, numbers []uint64) (int, error) {
	return p.edit(ctx, len(numbers), func(i int) uint64 { return numbers[i] }, func(_ int, sp *spool, m *message, st standing) error {
		return sp.set(m, standing{due: min(st.due, p.s.backend.Now()), failure: st.failure})
	})
}

func (p postbox) Drop(ctx context.Context, numbers []uint64) (int, error) {
	found, err := p.edit(ctx, len(numbers), func(i int) uint64 { return numbers[i] }, func(_ int, sp *spool, m *message, _ standing) error {
		return sp.remove(m)
	})
	if found > 0 {
		p.s.opts.Logger.Warn("onceward: outbox messages were dropped undelivered", "messages", found)
	}
	return found, err
}

func (p postbox) Record(ctx context.Context, results []bridge.Result) error {
	var parked, delayed [][]any
	_, err := p.edit(ctx, len(results), func(i int) uint64 { return results[i].Number }, func(i int, sp *spool, m *message, st standing) error {
		r := results[i]
		if r.Err == nil {
			return sp.remove(m)
		} else if r.Attempts != int(st.attempts) {
			st.failure = describe(r.Err, "")
			return sp.set(m, st)
		}
		st = standing{due: p.s.backend.Now().Add(r.Delay), attempts: min(st.attempts+1, math.MaxInt32-1), parked: r.Park, failure: describe(r.Err, "")}
		attrs := []any{"id", m.webhookID(), "topic", m.lane.Scope, "key", m.lane.Key, "attempts", st.attempts, "error", st.failure}
		if r.Park {
			parked = append(parked, attrs)
		} else {
			delayed = append(delayed, attrs)
		}
		return sp.set(m, st)
	})
	if err != nil {
		p.s.choreFailed(ctx, "recording deliveries", err)
		return err
	}
	if len(delayed) > 0 && p.s.logged.first("a delivery failed", p.s.backend.Now()) {
		p.s.opts.Logger.Warn("onceward: an outbox delivery failed, and will be tried again; `onceward outbox list` shows any others", delayed[0]...)
	}
	for _, attrs := range parked {
		p.s.opts.Logger.Error("onceward: an outbox message is parked, and holds up its key until it is retried or dropped", attrs...)
	}
	return nil
}

func (p postbox) Attach(ctx context.Context) (<-chan struct{}, context.Context, error) {
	switch err := p.s.checkTx(ctx); {
	case err != nil:
		return nil, nil, err
	case p.s.opts.ReadOnly:
		return nil, nil, ErrReadOnly
	case !p.s.txs.relaying.CompareAndSwap(false, true):
		return nil, nil, invalid("the store already has a relay, and two could not keep messages in order; let one Deliver choose by topic")
	}
	return p.s.txs.posted, p.s.life.work, nil
}

func (p postbox) Detach()    { p.s.txs.relaying.Store(false) }
func (p postbox) Hold() bool { return p.s.life.hold(true) }
func (p postbox) LetGo()     { p.s.life.letGo(true) }

// Due passes over a damaged lane, which is reported, so that it holds up no other.
func (p postbox) Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []bridge.Message, next time.Duration, err error) {
	if p.s.gap.err() != nil {
		return nil, 0, nil //nolint:nilerr // AcceptGap wakes the relay
	}
	err = p.s.view(ctx, func(tx *bbolt.Tx) error {
		sp, now := openSpool(tx), p.s.backend.Now()
		for e := range sp.ready.From(nil) {
			if e.Gap {
				p.s.reportDamage(asDamage(chain.ErrBroken, "the outbox's order of delivery"))
			}
			if len(due) == limit {
				break
			} else if len(e.Key) != slotSize {
				continue
			}
			at, number := parseSlot(e.Key)
			m, st, err := sp.head(at, number)
			if err != nil {
				p.damaged(number, err)
			} else if at > now {
				next = at.Sub(now)
				break
			} else if !busy(m.lane.Scope, m.lane.Key) {
				due = append(due, p.export(&m, st, true))
			}
		}
		return nil
	})
	if err != nil && !errors.Is(err, ErrClosed) {
		p.s.choreFailed(ctx, "reading the outbox", err)
	}
	return due, next, err
}

// head returns the message that an entry of ready/ names, if its lane agrees.
func (sp *spool) head(due storage.Time, number uint64) (message, standing, error) {
	m, st, err := sp.get(number)
	if err != nil {
		if errors.Is(err, errNoMessage) {
			err = chain.ErrBroken
		}
		return m, st, err
	}
	if first, _, err := sp.first(m.lane); err != nil || first != number || st.due != due || st.parked {
		return m, st, cmp.Or(err, chain.ErrBroken)
	}
	return m, st, nil
}

// countMessages fills in the outbox's part of Stats. Damage is left for Check to name.
func (s *Store) countMessages(ctx context.Context, stats *Stats) error {
	if s.checkTx(ctx) != nil {
		return nil //nolint:nilerr // either there is no outbox, or Census has said so too
	}
	return s.view(ctx, func(tx *bbolt.Tx) error {
		var t tally
		if err := getHeader(tx, tallyKey, &t); err != nil {
			s.reportDamage(err)
		}
		stats.Messages, stats.ParkedMessages = t.Messages, t.Parked
		for e := range openSpool(tx).messages.From(nil) {
			if m, err := unpackMessage(e.Key, e.Payload); err == nil {
				stats.OldestMessage = s.backend.Now().Sub(m.created)
				break
			}
		}
		return nil
	})
}
