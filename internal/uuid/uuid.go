// Package uuid makes and reads the UUIDs that name operations and messages.
package uuid

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// UUID is the shape of generated IDs, because providers' key fields
// and SQL columns take one wherever they take anything.
type UUID [16]byte

// groups is where each run of hex digits starts and ends, in bytes.
var groups = [...][2]int{{0, 4}, {4, 6}, {6, 8}, {8, 10}, {10, 16}}

func (u UUID) text() (b [36]byte) {
	b[8], b[13], b[18], b[23] = '-', '-', '-', '-'
	for i, g := range groups {
		hex.Encode(b[2*g[0]+i:], u[g[0]:g[1]])
	}
	return b
}

// String returns the usual form, in lower case.
func (u UUID) String() string {
	b := u.text()
	return string(b[:])
}

func (u UUID) withVersion(version byte) UUID {
	u[6], u[8] = u[6]&0x0f|version<<4, u[8]&0x3f|0x80
	return u
}

// Parse reads s if it is exactly what String would write.
func Parse(s string) (u UUID, ok bool) {
	if len(s) != 36 {
		return u, false
	}
	for i, g := range groups {
		if _, err := hex.Decode(u[g[0]:g[1]], []byte(s[2*g[0]+i:2*g[1]+i])); err != nil {
			return u, false
		}
	}
	text := u.text()
	return u, string(text[:]) == s
}

// New returns a random UUID.
func New() UUID {
	var u UUID
	rand.Read(u[:])
	return u.withVersion(4)
}

// Child derives an ID from its parent's and a name. It is part of the stored format:
// providers hold these IDs across our upgrades.
func Child(parent, name string) string {
	b := binary.BigEndian.AppendUint64(nil, uint64(len(parent)))
	sum := sha256.Sum256(append(append(b, parent...), name...))
	return UUID(sum[:16]).withVersion(8).String()
}
