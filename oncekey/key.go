// Package oncekey supplies the keys with which a store encrypts what it keeps.
//
// Give [File] to Options.Keys for a key file that "onceward keygen" has made. For a key that
// a KMS or a TPM holds, write a [Func] that fetches the secret and passes it to [New].
package oncekey

import (
	"context"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
)

// SecretSize is the length of a key's secret in bytes.
const SecretSize = 32

const idSize = 8

// A Source gives a store its keys. The store asks when it opens, at the start of a rekey, and
// when it meets a key that it lacks. So a source that answers afresh lets a running service
// learn a new key. It must be safe for concurrent use.
type Source interface {
	// Keys returns every key that the store may need, with the newest last.
	Keys(ctx context.Context) ([]Key, error)
}

// Func is a function that serves as a [Source].
type Func func(ctx context.Context) ([]Key, error)

// Keys calls f.
func (f Func) Keys(ctx context.Context) ([]Key, error) { return f(ctx) }

// Static returns a source that always has the same keys. Give the newest last.
func Static(keys ...Key) Source {
	keys = slices.Clone(keys)
	return Func(func(context.Context) ([]Key, error) { return slices.Clone(keys), nil })
}

// A Key is a secret and its ID. However it is printed, logged or marshalled, only the ID shows.
// The zero Key has no secret, and a store refuses it.
type Key struct {
	id string
	// derive holds the secret in a closure, where no printer that uses reflection can reach it.
	derive func(info string, size int) []byte
}

// New returns the key for a secret of [SecretSize] random bytes, which it copies.
// A password is not such a secret.
func New(secret []byte) (Key, error) {
	if len(secret) != SecretSize {
		return Key{}, fmt.Errorf("oncekey: the secret has %d bytes; give %d random bytes, decoded from any hex or base64", len(secret), SecretSize)
	}
	if slices.Max(secret) == 0 {
		return Key{}, errors.New("oncekey: the secret is all zeros, as if it had never been filled in; give random bytes")
	}
	return keyOf(slices.Clone(secret)), nil
}

// Generate returns a random key that exists only in this process, as for a test.
func Generate() Key { return keyOf(newSecret()) }

func newSecret() []byte {
	secret := make([]byte, SecretSize)
	_, _ = rand.Read(secret) // it never fails
	return secret
}

// keyOf is part of the stored format: a store names its keys by these IDs.
func keyOf(secret []byte) Key {
	derive := func(info string, size int) []byte {
		derived, err := hkdf.Key(sha256.New, secret, nil, info, size)
		if err != nil {
			panic(err) // it refuses only sizes that this package does not use
		}
		return derived
	}
	return Key{id: hex.EncodeToString(derive("onceward key id", idSize)), derive: derive}
}

// ID returns 16 hexadecimal digits that name the key. They are derived from the secret, and do
// not reveal it. The ID of the zero Key is empty.
func (k Key) ID() string { return k.id }

// Derive returns [SecretSize] bytes for one purpose, by HKDF-SHA256. Those of one purpose say
// nothing about those of another. It panics for the zero Key.
func (k Key) Derive(purpose string) []byte { return k.derive("onceward purpose "+purpose, SecretSize) }

// String returns the ID.
func (k Key) String() string { return k.id }

// MarshalText returns the ID.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.id), nil }
