package onceward

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/storage"
)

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
		key, held, err := tx.heldBy(c, holder)
		if err != nil || held {
			return err
		}
		if err := tx.room(); err != nil {
			return err
		}
		return c.damage(tx.constraints().Put(key, sealed(key, []byte(holder))))
	})
}

// Free takes a constraint from holder. Call it in the transaction that deletes the entity
// or changes those fields. If another has it, the error is a [*ConflictError]. If nobody
// has, nothing changes.
func (tx *Tx) Free(c Constraint, holder string) error {
	return tx.use(true, func() error {
		key, held, err := tx.heldBy(c, holder)
		if err != nil || !held {
			return err
		}
		return c.damage(tx.constraints().Delete(key))
	})
}

// Holder returns the entity that has a constraint, or "" if it is free. Damage is an
// error, never a free constraint.
func (tx *Tx) Holder(c Constraint) (holder string, err error) {
	err = tx.use(false, func() (err error) {
		_, holder, err = tx.lookUp(c)
		return err
	})
	return holder, err
}

func (tx *Tx) constraints() chain.Chain { return (&table{tx: tx.bolt}).chain(uniqueBucket) }

func (tx *Tx) lookUp(c Constraint) (key []byte, holder string, err error) {
	if err := c.check(); err != nil {
		return nil, "", err
	}
	key = c.key()
	payload, found, err := tx.constraints().Get(key)
	if !found {
		return key, "", c.damage(err)
	}
	body, ok := unseal(key, payload)
	if !ok || len(body) == 0 {
		return nil, "", c.damage(errChecksum)
	}
	return key, string(body), nil
}

// heldBy reports whether holder has c, and fails if another has.
func (tx *Tx) heldBy(c Constraint, holder string) (key []byte, held bool, err error) {
	if holder == "" {
		return nil, false, invalid("the holder is empty; name the entity that has the constraint")
	}
	if err := checkSize("the holder", holder, maxHolderBytes); err != nil {
		return nil, false, err
	}
	key, has, err := tx.lookUp(c)
	if has != "" && has != holder {
		c.Fields = slices.Clone(c.Fields)
		err = &ConflictError{Constraint: c, Holder: has}
	}
	return key, has == holder, err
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
	return cmp.Or(checkSize("a constraint's Scope", c.Scope, MaxScopeBytes), checkSize("a constraint's Name", c.Name, maxNameBytes))
}

// key gives each part its length, so that no two constraints have the same one.
func (c *Constraint) key() []byte {
	key := appendID(nil, storage.ID{Scope: c.Scope, Key: c.Name})
	for _, field := range c.Fields {
		key = append(binary.AppendUvarint(key, uint64(len(field))), field...)
	}
	return key
}

func (c *Constraint) damage(err error) error {
	return asDamage(err, "the constraint %q in scope %q", c.Name, c.Scope)
}

var errChecksum = errors.New("it fails its checksum")

// asDamage puts a broken chain or a wrong checksum down to what is named.
func asDamage(err error, format string, args ...any) error {
	if errors.Is(err, chain.ErrBroken) || errors.Is(err, errChecksum) {
		return storage.Damaged(storage.ID{}, fmt.Sprintf(format, args...)+": "+err.Error())
	}
	return err
}

// sealed returns the parts, joined, behind their crc.
func sealed(key []byte, parts ...[]byte) []byte {
	return seal(key, slices.Concat(append([][]byte{make([]byte, crc32.Size)}, parts...)...))
}
