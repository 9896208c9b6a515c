package onceward

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
)

// uuid is the shape of generated operation IDs, because providers' key fields
// and SQL columns take one wherever they take anything.
type uuid [16]byte

// uuidGroups is where each run of hex digits starts and ends, in bytes.
var uuidGroups = [...][2]int{{0, 4}, {4, 6}, {6, 8}, {8, 10}, {10, 16}}

func (u uuid) text() (b [36]byte) {
	b[8], b[13], b[18], b[23] = '-', '-', '-', '-'
	for i, g := range uuidGroups {
		hex.Encode(b[2*g[0]+i:], u[g[0]:g[1]])
	}
	return b
}

func (u uuid) String() string {
	b := u.text()
	return string(b[:])
}

func (u uuid) withVersion(version byte) uuid {
	u[6], u[8] = u[6]&0x0f|version<<4, u[8]&0x3f|0x80
	return u
}

// packUUID reads s if it is exactly what String would write.
func packUUID(s string) (u uuid, ok bool) {
	if len(s) != 36 {
		return u, false
	}
	for i, g := range uuidGroups {
		if _, err := hex.Decode(u[g[0]:g[1]], []byte(s[2*g[0]+i:2*g[1]+i])); err != nil {
			return u, false
		}
	}
	text := u.text()
	return u, string(text[:]) == s
}

func newOperationID() string {
	var u uuid
	rand.Read(u[:])
	return u.withVersion(4).String()
}

// childID is part of the format: providers hold these IDs across our upgrades.
func childID(parent, name string) string {
	b := binary.BigEndian.AppendUint64(nil, uint64(len(parent)))
	sum := sha256.Sum256(append(append(b, parent...), name...))
	return uuid(sum[:16]).withVersion(8).String()
}
