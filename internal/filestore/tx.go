package filestore

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/uuid"
)

// Tx is a transaction on the application's data, its constraints, the outbox and the rows.
type Tx struct {
	store *Store
	table *layout.Table
	// write is nil in a transaction that only reads.
	write    *writeTx
	enqueued bool
}

// Update runs fn in a write transaction that sees every acknowledged write, and commits it
// unless fn fails. settles means that work has run and that this records its outcome. If the
// commit may or may not be on the disk, the error matches driver.ErrInDoubt. A panic in fn is
// taken for damage.
func (s *Store) Update(ctx context.Context, settles bool, fn func(*Tx) error) error {
	urgency := ordinary
	if !settles {
		urgency = application
		if err := s.displaced(); err != nil {
			return err
		}
	}
	tx, committing := Tx{store: s}, false
	err := s.writeRows(ctx, func(w *writeTx) error {
		w.lower(urgency)
		tx.table, tx.write = w.Table, w
		err := fn(&tx)
		committing = err == nil
		return err
	})
	traceless := (errors.Is(err, driver.ErrFull) || errors.Is(err, driver.ErrDamaged)) && !errors.Is(err, boltfile.ErrFailed)
	switch {
	case err != nil && committing && !traceless:
		return fmt.Errorf("%w: %w", driver.ErrInDoubt, err)
	case err == nil && tx.enqueued:
		s.WakeRelay()
	}
	return err
}

// View runs fn on a durable snapshot. It must not read rows, which the journal may be holding or moving.
func (s *Store) View(ctx context.Context, fn func(*Tx) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	return s.db.View(func(tx *bbolt.Tx) error { return fn(&Tx{store: s, table: layout.Open(tx)}) })
}

// Writable is false under View.
func (tx *Tx) Writable() bool { return tx.write != nil }

// Data returns the application's bucket.
func (tx *Tx) Data() *bbolt.Bucket { return tx.table.Tx.Bucket(layout.DataBucket) }

// Get returns a row that dies with the transaction.
func (tx *Tx) Get(id driver.ID) (driver.Row, error) { return tx.table.Get(id) }

// Swap checks a swap as the committer does, and writes it. After an error the transaction must fail.
func (tx *Tx) Swap(swap *driver.Swap) error {
	b := &tx.store.batch
	b.reset(tx.table.Head)
	if err := b.check(swap, tx.table.Version, nil); err != nil {
		return err
	}
	tx.store.filter.add(b.changes)
	return tx.write.writeBatch(b)
}

// Constraint is as in the root package.
type Constraint struct {
	Scope, Name string
	Fields      []string
}

// key gives each part its length, so that no two constraints have the same one.
func (c *Constraint) key() []byte {
	key := layout.AppendID(nil, driver.ID{Scope: c.Scope, Key: c.Name})
	for _, field := range c.Fields {
		key = append(binary.AppendUvarint(key, uint64(len(field))), field...)
	}
	return key
}

func (c *Constraint) damage(err error) error {
	return layout.AsDamage(err, "the constraint %q in scope %q", c.Name, c.Scope)
}

// Holder returns who holds a constraint, or "" if it is certain to be free.
func (tx *Tx) Holder(c Constraint) (string, error) {
	holder, err := tx.table.Holder(c.key())
	return holder, c.damage(err)
}

// SetHolder gives a constraint to holder, or frees it if that is empty.
func (tx *Tx) SetHolder(c Constraint, holder string) error {
	return c.damage(tx.table.SetHolder(c.key(), holder))
}

// HasConstraints reports whether any constraint may be held.
func (tx *Tx) HasConstraints() bool { return tx.table.HasConstraints() }

// Enqueue puts a message last in its lane, and returns its ID.
func (tx *Tx) Enqueue(topic, key string, body []byte) (string, error) {
	m := layout.Message{Created: tx.store.Now(), ID: uuid.New(), Lane: driver.ID{Scope: topic, Key: key}, Body: body}
	if err := layout.OpenOutbox(tx.table.Tx).Add(&m); err != nil {
		return "", layout.AsDamage(err, "the outbox, at topic %q and key %q", topic, key)
	}
	tx.enqueued = true
	return messageID(&m), nil
}
