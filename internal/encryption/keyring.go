package encryption

// The keyring is what a store remembers of its encryption. It is JSON, and holds no user's key.
// The invariants:
//
//  1. A key is listed as needed, durably, before any value is encrypted with it.
//  2. It is retired, and plaintext is refused, only once no stored value has it and no writer can add one.
//  3. A key that has stopped being the active one never becomes that again.
//  4. The secrets are encrypted with the active key, and bound to the status. So they prove the key
//     right, and nobody without it can edit the status to have plaintext accepted.

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/onceward/onceward/driver"
)

const (
	keyringVersion = 1
	// maxRetired is how many retired keys are remembered. A file rewrites its keyring with every commit.
	maxRetired = 64
	// maxDigestSecrets bounds a store's own, and those of the stores that were copied into it.
	maxDigestSecrets = 16
)

type keyring struct {
	Version int `json:"version"`
	// Generation rises with every change.
	Generation uint64 `json:"generation"`
	// Wanted is to become the active key, once every replica has it.
	Wanted keyID  `json:"wanted,omitzero"`
	Status status `json:"status"`
	// Secrets is an encrypted secrets.
	Secrets []byte `json:"secrets,omitempty"`
}

// status is zero in a store that is not encrypted.
type status struct {
	// Active encrypts new values. Older are the keys that other values may still have.
	Active keyID   `json:"active,omitzero"`
	Older  []keyID `json:"older,omitempty"`
	// Retired are needed no more, the earliest first.
	Retired []keyID `json:"retired,omitempty"`
	// Plaintext means that some values may not be encrypted yet.
	Plaintext bool `json:"plaintext,omitempty"`
	// Traces means that earlier versions of values have yet to be erased.
	Traces bool `json:"traces,omitempty"`
	// ExternalPlaintext means that values outside the store may date from before its encryption.
	ExternalPlaintext bool `json:"external_plaintext,omitempty"`
}

// secrets outlive the rotation of keys.
type secrets struct {
	// Digest has the keys of keyed hashes: the store's own, and then those of stores that were copied into it.
	Digest [][]byte `json:"digest"`
	// External decrypts the values outside the store that earlier keys have encrypted, which no rekey can reach.
	External []externalSecret `json:"external,omitempty"`
}

type externalSecret struct {
	ID     keyID  `json:"id"`
	Secret []byte `json:"secret"`
}

var errKeyringDamaged = fmt.Errorf("%w: the store's keyring cannot be read; restore a backup", driver.ErrDamaged)

func parseKeyring(stored []byte) (ring keyring, err error) {
	if stored == nil {
		return ring, nil
	}
	err = json.Unmarshal(stored, &ring)
	switch {
	case ring.Version > keyringVersion:
		return keyring{}, fmt.Errorf("%w: its keyring has version %d, and this release reads version %d; upgrade", driver.ErrNewerFile, ring.Version, keyringVersion)
	case err != nil || ring.Version < 1 || ring.Status.encrypts() != (len(ring.Secrets) > 0):
		return keyring{}, errKeyringDamaged
	}
	return ring, nil
}

func (r *keyring) encryptSecrets(with *valueKey, s *secrets) {
	r.Secrets = with.encrypt(r.Status.place(), must(json.Marshal(s)))
}

func (r *keyring) decryptSecrets(with *valueKey) (s secrets, err error) {
	if id, ok := idOf(r.Secrets); !ok || id != with.id {
		return s, errKeyringDamaged
	}
	plain, err := with.decrypt(r.Status.place(), r.Secrets)
	if err != nil || json.Unmarshal(plain, &s) != nil || len(s.Digest) == 0 {
		return secrets{}, errKeyringDamaged
	}
	return s, nil
}

func (s *status) place() *driver.Place {
	return &driver.Place{Kind: driver.PlaceKeyring, Names: [3]string{string(must(json.Marshal(s)))}}
}

func (s *status) encrypts() bool { return s.Active != keyID{} }

// mixed reports whether some value may be other than encrypted with the active key.
func (s *status) mixed() bool { return s.Plaintext || len(s.Older) > 0 }

// needed returns the keys without which some value cannot be read, the active one last.
func (s *status) needed() []keyID {
	if !s.encrypts() {
		return nil
	}
	return append(slices.Clone(s.Older), s.Active)
}

// lists reports whether the store uses a key or has used it.
func (s *status) lists(id keyID) bool {
	return s.encrypts() && id == s.Active || slices.Contains(s.Older, id) || slices.Contains(s.Retired, id)
}

// keepExternal remembers a secret for values outside the store, and forgets the earliest past the limit.
func (s *secrets) keepExternal(e externalSecret) {
	if !slices.ContainsFunc(s.External, func(kept externalSecret) bool { return kept.ID == e.ID }) {
		s.External = lastOf(append(slices.Clone(s.External), e), maxRetired)
	}
}

func lastOf[T keyID | externalSecret](list []T, n int) []T { return list[max(len(list)-n, 0):] }

func names(ids []keyID) (list []string) {
	for _, id := range ids {
		list = append(list, id.String())
	}
	return list
}

func describe(ids []keyID) string {
	if len(ids) == 1 {
		return "the key " + ids[0].String()
	}
	return "the keys " + strings.Join(names(ids), ", ")
}
