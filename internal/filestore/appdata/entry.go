// Package appdata is the application's own data: nested buckets that behave as bbolt's do, kept
// in one chain. So each value has a checksum, and a key is proved absent.
//
//	ID        -> crc, kindSequence, the bucket's sequence
//	ID, key   -> crc, kindValue, the value
//	ID, key   -> crc, kindBucket, the ID of the bucket within
//
// An ID is a uvarint, and is never used again. The root's is 1, and the sequence under ID 0
// counts the others. A key that is longer than maxPlainKey is stored as that much of it and its
// SHA-256, and the rest of it follows the kind, behind its length.
//
// In an encrypted store the kind has encryptedBit set, and what follows it is encrypted for its key
// and kind. So the way from a bucket's name to its ID is authenticated too.
//
// Format 1 has the data in bbolt's own buckets, with no checksums. Migrate moves it, and until
// it is done a read looks in both places. Only a bucket that is half moved is in both.
package appdata

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	counterID, rootID = 0, 1
	// maxPlainKey leaves room for an ID and a hash within bbolt's limit on a key.
	maxPlainKey = 32000
)

type kind byte

const (
	kindAbsent kind = iota
	kindValue
	kindBucket
	kindSequence
)

const encryptedBit = 0x80

// entry is a key of a bucket and what it holds.
type entry struct {
	kind       kind
	key, value []byte
}

// number returns a sequence, or the ID of a bucket.
func (e entry) number() uint64 {
	n, _ := binary.Uvarint(e.value)
	return n
}

func uvarint(n uint64) []byte { return binary.AppendUvarint(nil, n) }

func storedKey(id uint64, key []byte) []byte {
	stored := binary.AppendUvarint(make([]byte, 0, binary.MaxVarintLen64+len(key)), id)
	if len(key) <= maxPlainKey {
		return append(stored, key...)
	}
	sum := sha256.Sum256(key)
	return append(append(stored, key[:maxPlainKey]...), sum[:]...)
}

// write stores an entry in a bucket. adds means that its key is absent.
func (d *data) write(id uint64, e entry, adds bool) {
	stored, head := storedKey(id, e.key), []byte{byte(e.kind)}
	if d.cipher.Encrypts() {
		head[0] |= encryptedBit
		e.value = d.cipher.Encrypt(place(stored, e.kind), e.value)
	}
	if len(e.key) > maxPlainKey {
		rest := e.key[maxPlainKey:]
		head = append(binary.AppendUvarint(head, uint64(len(rest))), rest...)
	}
	d.view.WriteValue(stored, adds, head, e.value)
}

func place(stored []byte, k kind) driver.Place {
	return driver.Place{Kind: driver.PlaceData, Variant: uint8(k), Names: [3]string{string(stored)}}
}

// read parses an entry of the chain, and decrypts it.
func (d *data) read(stored, payload []byte) (entry, error) {
	e, encrypted, err := parse(stored, payload)
	switch {
	case err != nil:
		return entry{}, err
	case encrypted:
		e.value, err = d.cipher.Decrypt(place(stored, e.kind), e.value)
	case !d.cipher.AcceptsPlaintext():
		err = fmt.Errorf("%w: %w", driver.ErrDamaged, driver.ErrPlaintext)
	}
	if err != nil {
		return entry{}, driver.Undecryptable(driver.ID{}, "an entry of the application's data", err)
	}
	return e, nil
}

// Reencrypt writes an entry of the chain anew if it is outdated, and reports whether it did.
func Reencrypt(view *layout.View, c driver.Cipher, stored, payload []byte) (bool, error) {
	if e, encrypted, err := parse(stored, payload); err == nil && encrypted && !c.Outdated(e.value) {
		return false, nil
	}
	d := &data{view: view, cipher: c}
	e, err := d.read(stored, payload)
	if err != nil {
		return false, damage(err)
	}
	id, _ := binary.Uvarint(stored)
	d.write(id, e, false)
	return true, nil
}

var errChecksum = errors.New("it fails its checksum")

// parse reads an entry of the chain, and leaves its value as it is stored.
func parse(stored, payload []byte) (e entry, encrypted bool, err error) {
	body, ok := layout.Unseal(stored, payload)
	_, idSize := binary.Uvarint(stored)
	if !ok || len(body) == 0 || idSize <= 0 {
		return entry{}, false, errChecksum
	}
	e = entry{kind: kind(body[0] &^ encryptedBit), key: slices.Clip(stored[idSize:]), value: slices.Clip(body[1:])}
	if len(e.key) > maxPlainKey {
		length, n := binary.Uvarint(e.value)
		if n <= 0 || length > uint64(len(e.value)-n) {
			return entry{}, false, errChecksum
		}
		rest := e.value[n:]
		e.key, e.value = slices.Concat(e.key[:maxPlainKey], rest[:length]), rest[length:]
	}
	return e, body[0]&encryptedBit != 0, nil
}

// Check reports whether an entry of the chain is sound, and what its key in its bucket seems to be.
func Check(c driver.Cipher, stored, payload []byte) (key []byte, sound bool) {
	_, idSize := binary.Uvarint(stored)
	_, err := (&data{cipher: c}).read(stored, payload)
	return stored[max(idSize, 0):], err == nil || errors.Is(err, driver.ErrKeyNeeded)
}

// claimsValue reports whether a payload that may be damaged says that it is a value.
func claimsValue(payload []byte) bool {
	return len(payload) > crc32.Size && kind(payload[crc32.Size]&^encryptedBit) == kindValue
}

// damage leaves the key out of the error, whose text gets stored and logged, because it may be personal.
func damage(err error) error {
	switch {
	case errors.Is(err, errChecksum):
		return driver.Damaged(driver.ID{}, "an entry of the application's data fails its checksum")
	case errors.Is(err, chain.ErrBroken):
		return driver.Damaged(driver.ID{}, "the application's data is broken here, so an entry may be hidden")
	}
	return err
}
