package filestore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/message"
	"github.com/onceward/onceward/internal/redact"
)

type outboxState struct {
	// changed wakes the relay.
	changed  chan struct{}
	attached atomic.Bool
}

// WakeRelay makes the relay look for messages that are due.
func (s *Store) WakeRelay() {
	select {
	case s.outbox.changed <- struct{}{}:
	default:
	}
}

// Attach implements driver.Outbox.
func (s *Store) Attach() (<-chan struct{}, error) {
	if s.config.ReadOnly {
		return nil, driver.ErrReadOnly
	}
	if !s.outbox.attached.CompareAndSwap(false, true) {
		return nil, fmt.Errorf("%w: the store already has a relay, and two could not keep messages in order; let one Deliver choose by topic", driver.ErrInvalid)
	}
	return s.outbox.changed, nil
}

// Detach implements driver.Outbox.
func (s *Store) Detach() { s.outbox.attached.Store(false) }

// Origin implements driver.Outbox.
func (s *Store) Origin() string { return s.Path() }

func messageDamage(number uint64, err error) error {
	return layout.AsDamage(err, "outbox message %d", number)
}

func (s *Store) outboxLog() message.Log {
	return message.Log{Logger: s.config.Logger, Faults: &s.faults, Now: s.Now(), Encrypted: s.cipher().Encrypts()}
}

// exportMessage decrypts a message, and reports it if that shows damage.
func (s *Store) exportMessage(c driver.Cipher, m *layout.Message, st layout.DeliveryState, first uint64) driver.Message {
	epoch := s.Epoch()
	out := driver.Message{
		Number: m.Number, First: first, ID: m.PublicID(), Topic: m.Lane.Scope, Key: m.Lane.Key, Trace: m.Trace, Body: bytes.Clone(m.Body),
		CreatedAt: epoch.Add(time.Duration(m.Created)), Attempts: int(st.Attempts), Parked: st.Parked, Error: st.Failure,
	}
	if first == m.Number && !st.Parked {
		out.NextAttempt = epoch.Add(time.Duration(st.Due))
	}
	out = out.Decrypt(c)
	if errors.Is(out.Damage, driver.ErrDamaged) {
		s.config.Records.ReportDamage(out.Damage)
	}
	return out
}

func (s *Store) damagedMessage(number uint64, err error) driver.Message {
	err = messageDamage(number, err)
	s.config.Records.ReportDamage(err)
	return driver.Message{Number: number, Damage: err}
}

// Messages implements driver.Outbox.
func (s *Store) Messages(_ context.Context, from uint64) (page []driver.Message, next uint64, err error) {
	c := s.cipher()
	err = s.withView(nil, func(view *layout.View) error {
		o, size := view.Outbox(), 0
		for e := range o.Messages.From(layout.NumberKey(from)) {
			m, err := layout.UnpackMessage(e.Key, e.Payload)
			// Only a sound number can be trusted to lead on.
			if err == nil && m.Number > from && (len(page) >= driver.PageRows || size >= driver.MaxPageBytes) {
				next = m.Number
				break
			}
			if e.Gap {
				page = append(page, driver.Message{Damage: layout.AsDamage(chain.ErrBroken, "the outbox")})
			}
			if e.Key == nil {
				break
			}
			var st layout.DeliveryState
			var first uint64
			if err == nil {
				st, err = o.State(&m)
			}
			if err == nil {
				first, _, err = o.First(m.Lane)
			}
			size += len(m.Body)
			if err != nil {
				page = append(page, s.damagedMessage(m.Number, err))
			} else {
				page = append(page, s.exportMessage(c, &m, st, first))
			}
		}
		return nil
	})
	return page, next, err
}

// editMessages applies change to each of n messages that is there, in one commit. entry may be nil.
func (s *Store) editMessages(ctx context.Context, entry *driver.AuditEntry, n int, number func(i int) uint64, change func(i int, o *layout.Outbox, m *layout.Message, st layout.DeliveryState) error) (found int, err error) {
	err = s.transact(ctx, &Tx{store: s, write: &txWrite{priority: essential}}, func(tx *Tx) error {
		o := tx.view.Outbox()
		for i := range n {
			m, st, err := o.Get(number(i))
			if err == nil {
				found++
				err = change(i, o, &m, st)
			}
			if err != nil && !errors.Is(err, layout.ErrNoMessage) {
				return messageDamage(number(i), err)
			}
		}
		if entry != nil && found > 0 {
			tx.view.Write(s.auditEdit(entry, found))
		}
		return nil
	})
	if err != nil {
		return 0, err
	}
	s.WakeRelay()
	return found, nil
}

// Retry implements driver.Outbox.
func (s *Store) Retry(ctx context.Context, numbers []uint64, entry *driver.AuditEntry) (int, error) {
	return s.editMessages(ctx, entry, len(numbers), func(i int) uint64 { return numbers[i] }, func(_ int, o *layout.Outbox, m *layout.Message, st layout.DeliveryState) error {
		return o.Set(m, layout.DeliveryState{Due: min(st.Due, s.Now()), Failure: st.Failure})
	})
}

// Drop implements driver.Outbox.
func (s *Store) Drop(ctx context.Context, numbers []uint64, entry *driver.AuditEntry) (int, error) {
	found, err := s.editMessages(ctx, entry, len(numbers), func(i int) uint64 { return numbers[i] }, func(_ int, o *layout.Outbox, m *layout.Message, _ layout.DeliveryState) error {
		return o.Remove(m)
	})
	s.outboxLog().Dropped(found)
	return found, err
}

// Import implements driver.Outbox.
func (s *Store) Import(ctx context.Context, batch driver.MessageBatch) error {
	if err := errors.Join(message.CheckAll(batch.Messages), s.Admit(true)); err != nil {
		return err
	}
	return s.Update(ctx, driver.ID{}, false, func(tx *Tx) error {
		if batch.Setting != "" {
			if err := tx.view.AddSetting(batch.Setting, batch.Value); err != nil {
				return err
			}
		}
		for _, m := range batch.States {
			o := tx.view.Outbox()
			stored, _, err := o.Get(m.Number)
			if err == nil {
				st := s.deliveryState(&m)
				st.Failure = driver.EncryptDeliveryError(tx.cipher, stored.PublicID(), st.Failure)
				err = o.Set(&stored, st)
			}
			if err != nil && !errors.Is(err, layout.ErrNoMessage) {
				return messageDamage(m.Number, err)
			}
			tx.enqueued = true
		}
		for _, m := range batch.Messages {
			id, _ := message.ParseID(m.ID)
			stored := layout.Message{Created: driver.Time(m.CreatedAt.Sub(s.Epoch())), ID: id, Lane: driver.ID{Scope: m.Topic, Key: m.Key}, Trace: m.Trace, Body: m.Body}
			if err := tx.addMessage(&stored, s.deliveryState(&m)); err != nil {
				return err
			}
		}
		return nil
	})
}

func (s *Store) deliveryState(m *driver.Message) layout.DeliveryState {
	// The order of delivery is by unsigned time, and a copied message can be older than its store.
	return layout.DeliveryState{Due: max(message.Due(m, s.Epoch(), s.Now()), 0), Attempts: uint32(m.Attempts), Parked: m.Parked, Failure: m.Error}
}

// Record implements driver.Outbox.
func (s *Store) Record(ctx context.Context, results []driver.DeliveryResult) error {
	var failed []driver.Message
	_, err := s.editMessages(ctx, nil, len(results), func(i int) uint64 { return results[i].Number }, func(i int, o *layout.Outbox, m *layout.Message, st layout.DeliveryState) error {
		r := results[i]
		if r.Err == nil {
			return o.Remove(m)
		}
		failure := redact.Error(r.Err)
		stored := driver.EncryptDeliveryError(s.cipher(), m.PublicID(), failure)
		if r.Attempts != int(st.Attempts) {
			st.Failure = stored
			return o.Set(m, st)
		}
		st = layout.DeliveryState{Due: s.Now().Add(r.Delay), Attempts: min(st.Attempts+1, math.MaxInt32-1), Parked: r.Park, Failure: stored}
		failed = append(failed, driver.Message{ID: m.PublicID(), Topic: m.Lane.Scope, Key: m.Lane.Key, Attempts: int(st.Attempts), Parked: st.Parked, Error: failure})
		return o.Set(m, st)
	})
	if err != nil {
		s.outboxLog().StoreFailed(ctx, "recording deliveries", err)
		return err
	}
	s.outboxLog().DeliveriesFailed(failed)
	return nil
}

// Due implements driver.Outbox. It passes over a damaged lane, which is reported, so that it holds up no other.
func (s *Store) Due(ctx context.Context, limit int, busy func(topic, key string) bool) (due []driver.Message, next time.Duration, err error) {
	if s.gap.Load() != nil {
		return nil, 0, nil // ClearGap wakes the relay
	}
	c := s.cipher()
	err = s.withView(nil, func(view *layout.View) error {
		o, now := view.Outbox(), s.Now()
		for e := range o.Ready.From(nil) {
			if e.Gap {
				s.config.Records.ReportDamage(layout.AsDamage(chain.ErrBroken, "the outbox's order of delivery"))
			}
			if len(due) == limit {
				break
			} else if len(e.Key) != layout.SlotSize {
				continue
			}
			at, number := layout.ParseSlot(e.Key)
			m, st, err := o.Head(at, number)
			if err != nil {
				s.damagedMessage(number, err)
			} else if at > now {
				next = at.Sub(now)
				break
			} else if !busy(m.Lane.Scope, m.Lane.Key) {
				if out := s.exportMessage(c, &m, st, number); out.Damage == nil {
					due = append(due, out)
				}
			}
		}
		return nil
	})
	if err != nil && !errors.Is(err, driver.ErrClosed) {
		s.outboxLog().StoreFailed(ctx, "reading the outbox", err)
	}
	return due, next, err
}

// CountMessages implements driver.Outbox. Damage is left for Check to name.
func (s *Store) CountMessages(context.Context) (counts driver.MessageCounts, err error) {
	err = s.withView(nil, func(view *layout.View) error {
		stored, err := view.Outbox().Counts()
		if err != nil {
			s.config.Records.ReportDamage(err)
		}
		counts.Messages, counts.Parked, counts.Unused = stored.Messages, stored.Parked, err == nil && stored.Last == 0
		for e := range view.Outbox().Messages.From(nil) {
			if m, err := layout.UnpackMessage(e.Key, e.Payload); err == nil {
				counts.Oldest = s.Now().Sub(m.Created)
				break
			}
		}
		return nil
	})
	return counts, err
}
