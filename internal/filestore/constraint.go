package filestore

// A constraint's key is its scope and name, and then its fields. In an encrypted store a keyed hash
// takes the place of the fields, and the holder is encrypted. Until a rekey has moved a constraint
// it is under its plain key, and it is never under both.

import (
	"encoding/binary"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// Constraint is as in the root package.
type Constraint struct {
	Scope, Name string
	Fields      []string
}

// plainKey gives each part its length, so that no two constraints have the same one.
func (c *Constraint) plainKey() []byte {
	key := layout.AppendID(nil, driver.ID{Scope: c.Scope, Key: c.Name})
	for _, field := range c.Fields {
		key = append(binary.AppendUvarint(key, uint64(len(field))), field...)
	}
	return key
}

func (c *Constraint) damage(err error) error {
	return layout.AsDamage(err, "the constraint %q in scope %q", c.Name, c.Scope)
}

// holderAt returns who holds the constraint under a key, or "".
func (tx *Tx) holderAt(key []byte) (string, error) {
	stored, err := tx.view.Holder(key)
	if err != nil {
		return "", err
	}
	return layout.DecryptHolder(tx.cipher, key, stored)
}

// locate returns a constraint's key and holder. If it is free, that is the key under which to take it.
func (tx *Tx) locate(c *Constraint) (key []byte, holder string, err error) {
	key = c.plainKey()
	if tx.cipher.AcceptsPlaintext() {
		if holder, err = tx.holderAt(key); holder != "" || err != nil || !tx.cipher.Encrypts() {
			return key, holder, err
		}
	}
	if key, err = layout.HashedKey(tx.cipher, key); err != nil {
		return nil, "", err
	}
	holder, err = tx.holderAt(key)
	return key, holder, err
}

// Holder returns who holds a constraint, or "" if it is certain to be free.
func (tx *Tx) Holder(c Constraint) (string, error) {
	_, holder, err := tx.locate(&c)
	return holder, c.damage(err)
}

// SetHolder gives a free constraint to holder, or frees a constraint if that is empty.
func (tx *Tx) SetHolder(c Constraint, holder string) error {
	if !tx.cipher.Encrypts() {
		return c.damage(tx.view.SetHolder(c.plainKey(), holder))
	}
	key, _, err := tx.locate(&c)
	if err == nil {
		err = tx.setHolderAt(key, holder)
	}
	return c.damage(err)
}

func (tx *Tx) setHolderAt(key []byte, holder string) error {
	return tx.view.SetHolder(key, layout.EncryptHolder(tx.cipher, key, holder))
}

// HasConstraints reports whether any constraint may be held.
func (tx *Tx) HasConstraints() bool { return tx.view.HasConstraints() }

// reencryptConstraint writes an entry of unique/ anew if it is outdated, and reports whether it did.
func (tx *Tx) reencryptConstraint(key, payload []byte) (bool, error) {
	if stored, sound := layout.Unseal(key, payload); sound && layout.IsHashedKey(key) && !tx.cipher.Outdated(stored) {
		return false, nil
	}
	holder, err := tx.holderAt(key)
	if err != nil {
		return false, err
	}
	if layout.IsHashedKey(key) {
		return true, tx.setHolderAt(key, holder)
	}
	hashed, err := layout.HashedKey(tx.cipher, key)
	if err == nil {
		err = tx.setHolderAt(hashed, holder)
	}
	if err != nil {
		return false, err
	}
	return true, tx.setHolderAt(key, "")
}
