package fsck

import (
	"bytes"
	"errors"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
	"github.com/onceward/onceward/internal/filestore/pages"
)

var errPastHeader = errors.New("the walk has passed the header bucket")

// SalvageKeyring returns the keyring of a snapshot, however damaged the rest is, or nil if it has none.
func (j *Job) SalvageKeyring(from pages.Snapshot) ([]byte, error) {
	c := &checker{header: map[string][]byte{}}
	err := j.walk(from, pages.Visitor{
		Entry: func(path pages.Path, key, value []byte) error {
			if partOf(path) == partHeader {
				c.header[string(key)] = bytes.Clone(value)
			}
			return nil
		},
		Leave: func(path pages.Path) error {
			if partOf(path) == partHeader {
				return errPastHeader
			}
			return nil
		},
	})
	if err != nil && !errors.Is(err, errPastHeader) {
		return nil, err
	}
	return c.keyring()
}

// forged reports whether an error of a cipher shows damage, as opposed to a key that is missing.
func forged(err error) bool { return errors.Is(err, driver.ErrDamaged) }

// soundHolder returns a constraint's holder as it is stored.
func (c *checker) soundHolder(key, payload []byte) ([]byte, bool) {
	stored, ok := layout.Unseal(key, payload)
	_, err := layout.DecryptHolder(c.cipher, key, string(stored))
	return stored, ok && !forged(err)
}

// soundAudit returns an entry as it is stored.
func (c *checker) soundAudit(key, payload []byte) (driver.AuditEntry, bool) {
	e := layout.UnpackAudit(key, payload)
	return e, !forged(e.Decrypt(c.cipher).Damage)
}

// soundMessage returns a message as it is stored.
func (c *checker) soundMessage(key, payload []byte) (layout.Message, bool) {
	m, err := layout.UnpackMessage(key, payload)
	return m, err == nil && (!c.cipher.Encrypts() || !forged(m.Parts("").Decrypt(c.cipher).Damage))
}

// forgedFailure takes a sound message and its last error.
func (c *checker) forgedFailure(m *layout.Message, failure string) bool {
	return failure != "" && forged(m.Parts(failure).Decrypt(c.cipher).Damage)
}
