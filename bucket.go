package onceward

// This file has the ways in which a store's contents are divided: scopes and how keys are found
// in them, and the application's own bucket, constraints and messages.

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/redact"
)

// JoinScope makes one printable scope of several parts. Different parts never
// give the same scope: each is percent-encoded, and they are joined by "/".
func JoinScope(parts ...string) string {
	escaped := make([]string, len(parts))
	for i, part := range parts {
		escaped[i] = url.PathEscape(part)
	}
	return strings.Join(escaped, "/")
}

// ErrKeyingChanged means that live records were stored under another [Keying]. Their
// retries would not find them, and would run again.
var ErrKeyingChanged = errors.New("onceward: live records are found in another way")

// Keying says how a program gets from a request to its scope and key, where that is a
// setting which somebody could change.
type Keying struct {
	// Kind is the kind of work that it describes. Empty stands for every kind.
	Kind string
	// Description is any text that changes when the way does. It is shown in errors.
	Description string
	// Replace accepts that retries of the live records run again.
	Replace bool
}

// DeclareKeying stores k. It fails with [ErrKeyingChanged] if the store has another
// description, and records of the kind, or of no kind, that have not expired. Call it at
// start, before any request is served.
func (s *Store) DeclareKeying(ctx context.Context, k Keying) error {
	if k.Description == "" {
		return invalid("the keying has no description; say how requests get their scope and key")
	}
	if err := errors.Join(checkSize("Kind", k.Kind, maxNameBytes), checkSize("Description", k.Description, redact.MaxTextBytes)); err != nil {
		return err
	}
	declared, err := s.DeclaredKeying(ctx, k.Kind)
	if err != nil || declared == k.Description {
		return err
	}
	if declared == "" {
		// A program that has just been given a kind goes on from its records with none.
		if declared, err = s.DeclaredKeying(ctx, ""); err != nil {
			return err
		}
	}
	if declared != "" && declared != k.Description && !k.Replace {
		switch live, err := s.hasLiveRecord(ctx, k.Kind); {
		case err != nil:
			return err
		case live:
			return fmt.Errorf("%w: they were stored by %q, and their retries would run again under %q", ErrKeyingChanged, declared, k.Description)
		}
	}
	return s.driver.SetSetting(ctx, keyingSetting(k.Kind), k.Description)
}

// DeclaredKeying returns the description that is stored for a kind, or "" if there is none.
func (s *Store) DeclaredKeying(ctx context.Context, kind string) (string, error) {
	if err := s.outsideTx(ctx); err != nil {
		return "", err
	}
	return s.driver.Setting(ctx, keyingSetting(kind))
}

func keyingSetting(kind string) string { return "keying:" + kind }

// hasLiveRecord takes one that it cannot read for a live one.
func (s *Store) hasLiveRecord(ctx context.Context, kind string) (bool, error) {
	for rec, err := range s.List(ctx, Filter{}) {
		switch {
		case unreadable(err):
			return true, nil
		case err != nil:
			return false, err
		case kind == "" || rec.Kind == "" || rec.Kind == kind:
			return true, nil
		}
	}
	return false, nil
}

// Data returns the application's own root bucket, in which the store keeps nothing.
func (tx *Tx) Data() *Bucket {
	var root *filestore.Bucket
	tx.mustRead(func() error {
		root = tx.file.Data()
		return nil
	})
	return tx.bucket(root)
}

// Bucket is an ordered set of keys, each with a value or a bucket of its own. Its methods do what those
// of a bucket of [go.etcd.io/bbolt] do, and refuse a bad key, value or name with that package's errors.
// It, and every slice read through it, is valid until the transaction's function returns.
//
// Each key and value has a checksum. At damage the transaction is rolled back, and its caller gets
// [ErrDamaged] whatever the function returns. A method that has no error to return ends the function
// there, with a panic that the store recovers, so that it never goes on with a wrong answer.
type Bucket struct {
	// FillPercent has no effect: all buckets share their pages.
	FillPercent float64

	tx   *Tx
	file *filestore.Bucket
}

func (tx *Tx) bucket(file *filestore.Bucket) *Bucket {
	if file == nil {
		return nil
	}
	return &Bucket{tx: tx, file: file}
}

// Writable is false under [Store.View].
func (b *Bucket) Writable() bool { return b.tx.file.Writable() }

// Get returns a key's value, which must not be changed, or nil if the key is absent or names a bucket.
func (b *Bucket) Get(key []byte) (value []byte) {
	b.tx.mustRead(func() (err error) {
		value, err = b.file.Get(key)
		return err
	})
	return value
}

// Put sets a key's value. It copies both.
func (b *Bucket) Put(key, value []byte) error {
	return b.tx.useData(true, func() error { return b.file.Put(key, value) })
}

// Delete removes a key and its value, if they are there.
func (b *Bucket) Delete(key []byte) error {
	return b.tx.useData(true, func() error { return b.file.Delete(key) })
}

// Bucket returns the bucket with a name, or nil.
func (b *Bucket) Bucket(name []byte) *Bucket {
	var child *filestore.Bucket
	b.tx.mustRead(func() (err error) {
		child, err = b.file.Bucket(name)
		return err
	})
	return b.tx.bucket(child)
}

// CreateBucket makes a bucket within b, and fails if the name is taken.
func (b *Bucket) CreateBucket(name []byte) (*Bucket, error) { return b.create(name, false) }

// CreateBucketIfNotExists returns the bucket with a name, which it makes if need be.
func (b *Bucket) CreateBucketIfNotExists(name []byte) (*Bucket, error) { return b.create(name, true) }

func (b *Bucket) create(name []byte, mayExist bool) (*Bucket, error) {
	var child *filestore.Bucket
	err := b.tx.useData(true, func() (err error) {
		child, err = b.file.CreateBucket(name, mayExist)
		return err
	})
	return b.tx.bucket(child), err
}

// DeleteBucket removes a bucket and all within it. That takes time and memory for each key,
// so empty a bucket of millions over several transactions.
func (b *Bucket) DeleteBucket(name []byte) error {
	return b.tx.useData(true, func() error { return b.file.DeleteBucket(name) })
}

// MoveBucket moves a bucket from b into another, which must not lie within it.
func (b *Bucket) MoveBucket(name []byte, to *Bucket) error {
	if to == nil {
		return invalid("there is no bucket to move into; create it first")
	}
	return b.tx.useData(true, func() error { return b.file.MoveBucket(name, to.file) })
}

// Sequence returns the bucket's counter.
func (b *Bucket) Sequence() (n uint64) {
	b.tx.mustRead(func() (err error) {
		n, err = b.file.Sequence()
		return err
	})
	return n
}

// SetSequence sets the bucket's counter.
func (b *Bucket) SetSequence(n uint64) error {
	return b.tx.useData(true, func() error { return b.file.SetSequence(n) })
}

// NextSequence adds one to the bucket's counter, and returns that.
func (b *Bucket) NextSequence() (n uint64, err error) {
	err = b.tx.useData(true, func() (err error) {
		n, err = b.file.NextSequence()
		return err
	})
	return n, err
}

// ForEach calls fn with each key in order, until it returns an error. The value is nil for a bucket.
func (b *Bucket) ForEach(fn func(key, value []byte) error) error {
	cursor := b.file.Cursor()
	for move := cursor.First; ; move = cursor.Next {
		var key, value []byte
		err := b.tx.useData(false, func() (err error) {
			key, value, err = move()
			return err
		})
		if key == nil {
			return err
		}
		if err := fn(key, value); err != nil {
			return err
		}
	}
}

// ForEachBucket is ForEach for the names of the buckets within b.
func (b *Bucket) ForEachBucket(fn func(name []byte) error) error {
	return b.ForEach(func(key, value []byte) error {
		if value != nil {
			return nil
		}
		return fn(key)
	})
}

// BucketStats counts a bucket and all within it.
type BucketStats struct {
	// KeyN counts the keys, among them the names of buckets. BucketN counts the buckets, this one too.
	KeyN, BucketN int
}

// Stats reads every key.
func (b *Bucket) Stats() BucketStats {
	var stats BucketStats
	for left := []*Bucket{b}; len(left) > 0; left = left[1:] {
		stats.BucketN++
		cursor := left[0].Cursor()
		for key, value := cursor.First(); key != nil; key, value = cursor.Next() {
			stats.KeyN++
			if value == nil {
				left = append(left, left[0].Bucket(key))
			}
		}
	}
	return stats
}

// Cursor moves over the keys of a [Bucket] in order. The bucket may change meanwhile. A move
// returns a nil key if there is none to go to, and a nil value at a bucket.
type Cursor struct {
	bucket *Bucket
	file   *filestore.Cursor
}

// Cursor returns one that First, Last or Seek must place.
func (b *Bucket) Cursor() *Cursor { return &Cursor{bucket: b, file: b.file.Cursor()} }

// Bucket returns the cursor's bucket.
func (c *Cursor) Bucket() *Bucket { return c.bucket }

// First moves to the first key.
func (c *Cursor) First() (key, value []byte) { return c.move(c.file.First) }

// Last moves to the last key.
func (c *Cursor) Last() (key, value []byte) { return c.move(c.file.Last) }

// Next moves to the next key.
func (c *Cursor) Next() (key, value []byte) { return c.move(c.file.Next) }

// Prev moves to the previous key.
func (c *Cursor) Prev() (key, value []byte) { return c.move(c.file.Prev) }

// Seek moves to the first key at or after seek.
func (c *Cursor) Seek(seek []byte) (key, value []byte) {
	return c.move(func() ([]byte, []byte, error) { return c.file.Seek(seek) })
}

// Delete removes the current key. Next and Prev then go to its neighbours.
func (c *Cursor) Delete() error { return c.bucket.tx.useData(true, c.file.Delete) }

func (c *Cursor) move(step func() (key, value []byte, err error)) (key, value []byte) {
	c.bucket.tx.mustRead(func() (err error) {
		key, value, err = step()
		return err
	})
	return key, value
}

// useData is use for the application's data, where only what cannot be read prevents the commit.
func (tx *Tx) useData(writes bool, op func() error) error {
	err := tx.guard(writes, op)
	if unreadable(err) {
		tx.damage = err
	}
	return err
}

// mustRead is useData for a method that has no error to return.
func (tx *Tx) mustRead(op func() error) {
	if err := tx.useData(false, op); err != nil {
		panic(err)
	}
}

const (
	maxFields      = 16
	maxFieldBytes  = 1024
	maxHolderBytes = 1024
)

// Constraint is a combination of values that at most one entity may hold. Unlike a
// key, it never expires. Its parts are compared byte for byte and each by itself, so
// fold the case first where case should not count.
type Constraint struct {
	// Scope is where the values must be unique, such as a tenant or a ledger.
	Scope string
	// Name says which rule it is, such as "invoice-per-order".
	Name string
	// Fields are the values, of which there must be one at least. Any may be empty.
	Fields []string
}

// ConflictError means that another entity holds a constraint. Over HTTP it is a 409.
// It changes nothing, so the transaction may go on.
type ConflictError struct {
	Constraint Constraint
	// Holder is the entity that has it.
	Holder string
}

// Error leaves out the fields, which may be personal, because its text gets stored and logged.
func (e *ConflictError) Error() string {
	return fmt.Sprintf("onceward: the constraint %q is already held by %q", e.Constraint.Name, e.Holder)
}

// Take gives a constraint to holder, which names an entity, until [Tx.Free]. If another
// has it, the error is a [*ConflictError]. If holder has it already, nothing changes.
func (tx *Tx) Take(c Constraint, holder string) error {
	return tx.use(true, func() error {
		held, err := tx.heldBy(c, holder)
		if err != nil || held {
			return err
		}
		if err := tx.checkRoom(); err != nil {
			return err
		}
		return tx.file.SetHolder(filestore.Constraint(c), holder)
	})
}

// Free takes a constraint from holder. Call it in the transaction that deletes the entity
// or changes those fields. If another has it, the error is a [*ConflictError]. If nobody
// has, nothing changes.
func (tx *Tx) Free(c Constraint, holder string) error {
	return tx.use(true, func() error {
		held, err := tx.heldBy(c, holder)
		if err != nil || !held {
			return err
		}
		return tx.file.SetHolder(filestore.Constraint(c), "")
	})
}

// Holder returns the entity that has a constraint, or "" if it is free. Damage is an
// error, never a free constraint.
func (tx *Tx) Holder(c Constraint) (holder string, err error) {
	err = tx.use(false, func() (err error) {
		holder, err = tx.lookUp(c)
		return err
	})
	return holder, err
}

func (tx *Tx) lookUp(c Constraint) (holder string, err error) {
	if err := c.check(); err != nil {
		return "", err
	}
	return tx.file.Holder(filestore.Constraint(c))
}

// heldBy reports whether holder has c, and fails if another has.
func (tx *Tx) heldBy(c Constraint, holder string) (held bool, err error) {
	if holder == "" {
		return false, invalid("the holder is empty; name the entity that has the constraint")
	}
	if err := checkSize("the holder", holder, maxHolderBytes); err != nil {
		return false, err
	}
	has, err := tx.lookUp(c)
	if has != "" && has != holder {
		c.Fields = slices.Clone(c.Fields)
		err = &ConflictError{Constraint: c, Holder: has}
	}
	return has == holder, err
}

func (c *Constraint) check() error {
	switch {
	case c.Scope == "":
		return invalid("a constraint's Scope is empty; name the tenant, or use one fixed scope for everybody")
	case c.Name == "":
		return invalid("a constraint's Name is empty; name the rule")
	case len(c.Fields) == 0 || len(c.Fields) > maxFields:
		return invalid("the constraint %q has %d fields; give it 1 to %d", c.Name, len(c.Fields), maxFields)
	}
	for _, field := range c.Fields {
		if err := checkSize("a constraint's field", field, maxFieldBytes); err != nil {
			return err
		}
	}
	return errors.Join(checkSize("a constraint's Scope", c.Scope, MaxScopeBytes), checkSize("a constraint's Name", c.Name, maxNameBytes))
}

// Enqueue writes a message to the outbox, and returns its ID. Programs call outbox.Send.
func (tx *Tx) Enqueue(topic, key string, body []byte) (id string, err error) {
	err = tx.use(true, func() (err error) {
		if err := errors.Join(driver.CheckMessage(topic, key, body), tx.checkRoom()); err != nil {
			return err
		}
		id, err = tx.file.Enqueue(topic, key, tx.trace, body)
		return err
	})
	return id, err
}

// Outbox returns the messages that transactions have written. Programs use package outbox.
// The error matches [errors.ErrUnsupported] if the driver keeps none.
func (s *Store) Outbox(ctx context.Context) (driver.Outbox, error) {
	outbox, ok := s.driver.(driver.Outbox)
	if !ok {
		return nil, fmt.Errorf("onceward: the store's driver keeps no outbox: %w", errors.ErrUnsupported)
	}
	return outbox, s.outsideTx(ctx)
}

var (
	errTxEnded    = invalid("the transaction has ended; use a Tx only inside the function that was given it")
	errTxReadOnly = invalid("View cannot write; use Update, DoTx or CompleteTx")
)

// use runs an operation on a constraint or a message. An error other than a conflict prevents the commit.
func (tx *Tx) use(writes bool, op func() error) error {
	return tx.guard(writes, func() error {
		err := readingPages(op)
		if _, conflict := errors.AsType[*ConflictError](err); err != nil && !conflict {
			tx.broken = err
		}
		return err
	})
}

// guard runs one of the store's own operations inside the application's function.
func (tx *Tx) guard(writes bool, op func() error) error {
	switch {
	case tx == nil || tx.file == nil || tx.ended.Load():
		return errTxEnded
	case writes && !tx.file.Writable():
		return errTxReadOnly
	}
	err := readingPages(op)
	if errors.Is(err, ErrDamaged) {
		tx.store.reportDamage(err)
	}
	return err
}

// readingPages keeps a damaged page from passing for the application's panic.
func readingPages(op func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = driver.Damaged(driver.ID{}, fmt.Sprintf("a page cannot be read (%v)", p))
		}
	}()
	return op()
}

// checkRoom refuses to add a constraint or a message past the quota, or while the store has a gap.
func (tx *Tx) checkRoom() error {
	if tx.refusal != nil {
		return unavailable(tx.refusal)
	}
	return nil
}
