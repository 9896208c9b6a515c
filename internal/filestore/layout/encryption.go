package layout

import (
	"bytes"
	"fmt"

	"github.com/onceward/onceward/driver"
)

// hashedFields comes before the keyed hash in a constraint's key. As the length of a field it would be over the limit.
var hashedFields = []byte{0xff, 0x7f}

// HashedKey returns what takes the place of a constraint's plain key in an encrypted store.
func HashedKey(c driver.Cipher, plain []byte) ([]byte, error) {
	digest, err := c.Digest(plain)
	rule, _, _ := CutID(plain)
	return append(append(AppendID(nil, rule), hashedFields...), digest...), err
}

// IsHashedKey reports whether a key of unique/ is one from HashedKey. Its holder is then encrypted.
func IsHashedKey(key []byte) bool {
	_, fields, _ := CutID(key)
	return bytes.HasPrefix(fields, hashedFields)
}

func holderPlace(key []byte) driver.Place {
	return driver.Place{Kind: driver.PlaceConstraint, Names: [3]string{string(key)}}
}

// EncryptHolder returns a holder as it is stored under a key.
func EncryptHolder(c driver.Cipher, key []byte, holder string) string {
	if holder == "" || !IsHashedKey(key) {
		return holder
	}
	return string(c.Encrypt(holderPlace(key), []byte(holder)))
}

// DecryptHolder reverses EncryptHolder.
func DecryptHolder(c driver.Cipher, key []byte, stored string) (string, error) {
	if stored == "" || c.AcceptsPlaintext() && !IsHashedKey(key) {
		return stored, nil
	}
	holder, err := c.Decrypt(holderPlace(key), []byte(stored))
	if err != nil {
		rule, _, _ := CutID(key)
		return "", driver.Undecryptable(driver.ID{}, fmt.Sprintf("the constraint %q in scope %q", rule.Key, rule.Scope), err)
	}
	return string(holder), nil
}

// PublicID returns the message's ID as its receiver gets it.
func (m *Message) PublicID() string { return "msg_" + m.ID.String() }

// Parts returns what a cipher needs of a message and its last failure.
func (m *Message) Parts(failure string) driver.Message {
	return driver.Message{Number: m.Number, ID: m.PublicID(), Topic: m.Lane.Scope, Key: m.Lane.Key, Trace: m.Trace, Body: m.Body, Error: failure}
}

// Encrypt readies a message, which has its ID, and its state to be stored.
func (m *Message) Encrypt(c driver.Cipher, st *DeliveryState) {
	if c.Encrypts() {
		stored := m.Parts(st.Failure).Encrypt(c)
		m.Body, m.Trace, st.Failure = stored.Body, stored.Trace, stored.Error
	}
}
