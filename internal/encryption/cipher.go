package encryption

import (
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
)

var errPlaintext = fmt.Errorf("%w: %w", driver.ErrDamaged, driver.ErrPlaintext)

// view is a keyring with its keys, and implements driver.Cipher. It is never modified.
type view struct {
	keys *Keys
	// stored is ring as the driver has it.
	stored []byte
	ring   keyring
	// active is nil, and secrets is zero, if the store is not encrypted or its active key is missing.
	active  *valueKey
	secrets secrets
	// writes is shared by the views that have the same active key.
	writes *writes
}

// writes counts those under way that use one active key, or none.
type writes struct {
	count   atomic.Int64
	release func()
}

func newWrites() *writes {
	w := &writes{}
	w.release = func() { w.count.Add(-1) }
	return w
}

func (v *view) Encrypts() bool { return v.ring.Status.encrypts() }

func (v *view) AcceptsPlaintext() bool { return !v.Encrypts() || v.ring.Status.Plaintext }

func (v *view) Encrypt(at driver.Place, value []byte) []byte {
	if !v.Encrypts() {
		return value
	}
	return v.active.encrypt(&at, value) // a store that may write has its active key
}

func (v *view) Decrypt(at driver.Place, stored []byte) ([]byte, error) {
	id, encrypted := idOf(stored)
	switch {
	case !encrypted:
		return v.plaintext(stored)
	case v.active != nil && id == v.active.id:
		return v.active.decrypt(&at, stored)
	}
	// A key that is held and not listed may have become active unnoticed. The write that follows must know.
	if key := v.keys.held(id); key != nil && v.keys.current.Load().ring.Status.lists(id) {
		return key.values.decrypt(&at, stored)
	}
	latest, err := v.keys.learn(id)
	if key := v.keys.held(id); key != nil {
		return key.values.decrypt(&at, stored)
	}
	if err != nil {
		// A damaged keyring must not make the value count as damaged.
		return nil, fmt.Errorf("%w; it could not be looked for: %s", v.keys.lacking(id), err.Error())
	}
	// A message's own bytes may start with the marker, but not with the ID of one of the store's keys too.
	if at.Kind >= driver.PlaceMessageBody && v.AcceptsPlaintext() && !latest.ring.Status.lists(id) {
		return stored, nil
	}
	return nil, v.keys.lacking(id)
}

func (v *view) plaintext(stored []byte) ([]byte, error) {
	if !v.AcceptsPlaintext() {
		return nil, errPlaintext
	}
	return stored, nil
}

func (v *view) Outdated(stored []byte) bool {
	id, _ := idOf(stored)
	return v.Encrypts() && id != v.ring.Status.Active
}

func (v *view) Digest(data []byte) ([]byte, error) {
	if v.active == nil {
		return nil, v.keys.lacking(v.ring.Status.Active)
	}
	mac := hmac.New(sha256.New, v.secrets.Digest[0])
	mac.Write([]byte("\x00onceward cipher digest\x00")) // sets it apart from the other uses of the secret
	mac.Write(data)
	return mac.Sum(nil), nil
}
