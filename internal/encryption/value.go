// Package encryption encrypts the values of a store, and keeps track of the keys that they need.
//
//	value = 0xc1, key ID (8 bytes), salt (8), nonce (12), ciphertext, tag (16)
//
// The cipher is AES-256-GCM with random nonces. Its key is a subkey, derived from the user's key and
// the salt by HKDF-SHA256. Each process picks a random salt, and a new one long before GCM's limit of
// 2^32 values. Nothing is counted on the disk, so a restored backup repeats neither salt nor nonce. The
// additional data is the value's place.
//
// keyring.go has what the store remembers, replicas.go how several processes agree on it, and
// rekey.go how values move to another key.
package encryption

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/onceward/onceward/driver"
)

const (
	// marker starts no msgpack value and no UTF-8 text.
	marker     = 0xc1
	idSize     = 8
	saltSize   = 8
	headerSize = 1 + idSize + saltSize
	// overhead is how much longer a value is once it is encrypted.
	overhead = headerSize + 12 + 16

	// subkeyUses is how many values a subkey encrypts. Each counts once more for every useBytes in it.
	subkeyUses = 1 << 24
	useBytes   = 4096
	// maxSubkeys bounds those of one key that are kept for decrypting, at about a kilobyte each.
	maxSubkeys = 1024
)

var errForged = fmt.Errorf("%w: it fails authentication, so it was altered or belongs elsewhere", driver.ErrDamaged)

// keyID names a user's key.
type keyID [idSize]byte

func (id keyID) String() string { return hex.EncodeToString(id[:]) }

func (id keyID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

func (id *keyID) UnmarshalText(text []byte) error {
	if len(text) != hex.EncodedLen(idSize) {
		return fmt.Errorf("%.64q is not the ID of a key", text)
	}
	_, err := hex.Decode(id[:], text)
	return err
}

// idOf returns the key that a value names, if it has the form of an encrypted one.
func idOf(stored []byte) (id keyID, ok bool) {
	if len(stored) < overhead || stored[0] != marker {
		return id, false
	}
	return keyID(stored[1:]), true
}

// valueKey encrypts and decrypts values with the subkeys of one secret. It is safe for concurrent use.
type valueKey struct {
	id     keyID
	secret []byte
	// current encrypts. It is nil until the first value.
	current atomic.Pointer[subkey]

	mu      sync.RWMutex
	subkeys map[[saltSize]byte]*subkey
}

type subkey struct {
	salt [saltSize]byte
	aead cipher.AEAD
	uses atomic.Int64
}

func newValueKey(id keyID, secret []byte) *valueKey {
	return &valueKey{id: id, secret: secret, subkeys: map[[saltSize]byte]*subkey{}}
}

// must is for the calls of package crypto that fail only for sizes which are not used here.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func (k *valueKey) derive(salt [saltSize]byte) *subkey {
	secret := must(hkdf.Key(sha256.New, k.secret, salt[:], "onceward subkey", 32))
	return &subkey{salt: salt, aead: must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(secret))))}
}

// forEncrypting returns a subkey that has been charged for a value of a size.
func (k *valueKey) forEncrypting(size int) *subkey {
	for {
		s := k.current.Load()
		if s != nil && s.uses.Add(1+int64(size/useBytes)) <= subkeyUses {
			return s
		}
		var salt [saltSize]byte
		rand.Read(salt[:])
		k.current.CompareAndSwap(s, k.derive(salt))
	}
}

func (k *valueKey) forDecrypting(salt [saltSize]byte) *subkey {
	if s := k.current.Load(); s != nil && s.salt == salt {
		return s
	}
	k.mu.RLock()
	s := k.subkeys[salt]
	k.mu.RUnlock()
	if s != nil {
		return s
	}
	s = k.derive(salt)
	k.mu.Lock()
	defer k.mu.Unlock()
	for other := range k.subkeys { // a map starts at a random entry
		if len(k.subkeys) < maxSubkeys {
			break
		}
		delete(k.subkeys, other)
	}
	k.subkeys[salt] = s
	return s
}

var placeBuffers = sync.Pool{New: func() any { return new([]byte) }}

// additionalData gives each name its length, so that no two places have the same bytes. The
// caller puts the result back in placeBuffers.
func additionalData(at *driver.Place) *[]byte {
	buf := placeBuffers.Get().(*[]byte)
	b := append((*buf)[:0], byte(at.Kind), at.Variant)
	for _, name := range &at.Names {
		b = append(binary.AppendUvarint(b, uint64(len(name))), name...)
	}
	*buf = b
	return buf
}

func (k *valueKey) encrypt(at *driver.Place, value []byte) []byte {
	s := k.forEncrypting(len(value))
	stored := append(make([]byte, 0, overhead+len(value)), marker)
	stored = append(append(stored, k.id[:]...), s.salt[:]...)
	place := additionalData(at)
	defer placeBuffers.Put(place)
	return s.aead.Seal(stored, nil, value, *place)
}

// decrypt takes a value that names this key. Its result is not nil, even if it is empty.
func (k *valueKey) decrypt(at *driver.Place, stored []byte) ([]byte, error) {
	s := k.forDecrypting([saltSize]byte(stored[1+idSize:]))
	place := additionalData(at)
	defer placeBuffers.Put(place)
	value, err := s.aead.Open(make([]byte, 0, len(stored)-overhead), nil, stored[headerSize:], *place)
	if err != nil {
		return nil, errForged
	}
	return value, nil
}
