package layout

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

var errChecksum = errors.New("it fails its checksum")

// AsDamage puts a broken chain or a wrong checksum down to what is named.
func AsDamage(err error, format string, args ...any) error {
	if errors.Is(err, chain.ErrBroken) || errors.Is(err, errChecksum) {
		return driver.Damaged(driver.ID{}, fmt.Sprintf(format, args...)+": "+err.Error())
	}
	return err
}

// sealed returns the parts, joined, behind their crc.
func sealed(key []byte, parts ...[]byte) []byte {
	return seal(key, slices.Concat(append([][]byte{make([]byte, crc32.Size)}, parts...)...))
}

// seal fills in the crc that value has room for at its start.
func seal(key, value []byte) []byte {
	binary.BigEndian.PutUint32(value, checksum(key, value[crc32.Size:]))
	return value
}

// Unseal returns what follows the crc, if the crc is right.
func Unseal(key, value []byte) ([]byte, bool) {
	if len(value) < crc32.Size || binary.BigEndian.Uint32(value) != checksum(key, value[crc32.Size:]) {
		return nil, false
	}
	return value[crc32.Size:], true
}

func checksum(key, body []byte) uint32 {
	return crc32.Update(crc32.Checksum(key, castagnoli), castagnoli, body)
}

// SlotSize is the size of a slot, which is a row's key in the order of due times.
const SlotSize = 16

// AppendSlot appends a slot.
func AppendSlot(dst []byte, due driver.Time, revision uint64) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(dst, uint64(due)), revision)
}

// ParseSlot reverses AppendSlot.
func ParseSlot(slot []byte) (due driver.Time, revision uint64) {
	return driver.Time(binary.BigEndian.Uint64(slot)), binary.BigEndian.Uint64(slot[8:])
}

// AppendID appends a scope and a key, each after its length. That is the key of a running row.
func AppendID(dst []byte, id driver.ID) []byte {
	dst = slices.Grow(dst, 2+len(id.Scope)+len(id.Key))
	for _, part := range [...]string{id.Scope, id.Key} {
		dst = append(binary.AppendUvarint(dst, uint64(len(part))), part...)
	}
	return dst
}

// CutID reverses AppendID.
func CutID(b []byte) (id driver.ID, rest []byte, ok bool) {
	var parts [2]string
	for i := range parts {
		size, n := binary.Uvarint(b)
		if n <= 0 || size > uint64(len(b)-n) {
			return driver.ID{}, nil, false
		}
		parts[i], b = string(b[n:n+int(size)]), b[n+int(size):]
	}
	return driver.ID{Scope: parts[0], Key: parts[1]}, b, true
}

// expiresBit is beside the state of a row that Expires. Format 1 never set it.
const expiresBit = 0x80

// PackState returns the byte that holds a row's State and Expires.
func PackState(state driver.State, expires bool) byte {
	if expires {
		return byte(state) | expiresBit
	}
	return byte(state)
}

// UnpackState reverses PackState.
func UnpackState(b byte) (state driver.State, expires bool) {
	return driver.State(b &^ expiresBit), b&expiresBit != 0
}

// PackRow returns a row's slot followed by its value.
func PackRow(row *driver.Row) []byte {
	b := make([]byte, 0, SlotSize+crc32.Size+1+3*binary.MaxVarintLen64+len(row.Scope)+len(row.Key)+len(row.Data))
	b = AppendSlot(b, row.Due, row.Revision)
	b = append(b, 0, 0, 0, 0, PackState(row.State, row.Expires))
	b = binary.AppendUvarint(b, uint64(row.Since))
	b = append(AppendID(b, row.ID), row.Data...)
	seal(b[:SlotSize], b[SlotSize:])
	return b
}

// UnpackRow reads a row, whose Data points into value. If ok is false the row
// holds only what its ID seems to be, to name it in a report.
func UnpackRow(slot, value []byte) (row driver.Row, ok bool) {
	if len(slot) != SlotSize || len(value) <= crc32.Size {
		return driver.Row{}, false
	}
	since, n := binary.Uvarint(value[crc32.Size+1:])
	if n <= 0 {
		return driver.Row{}, false
	}
	rest := value[crc32.Size+1+n:]
	// Lengths are believed only so far, until the crc has been checked.
	id, tail, ok := CutID(rest[:min(len(rest), maxPackedID)])
	state, expires := UnpackState(value[crc32.Size])
	if !ok || state == driver.Absent || state > driver.Unknown {
		return driver.Row{ID: id}, false
	}
	if _, ok := Unseal(slot, value); !ok {
		return driver.Row{ID: id}, false
	}
	row = driver.Row{ID: id, State: state, Expires: expires, Since: driver.Time(since), Data: rest[min(len(rest), maxPackedID)-len(tail):]}
	row.Due, row.Revision = ParseSlot(slot)
	return row, true
}

const maxPackedID = driver.MaxScopeBytes + driver.MaxKeyBytes + 2*binary.MaxVarintLen16

// PointerSize is the size of what a scope's bucket holds: a state, then a slot.
const PointerSize = 1 + SlotSize

// PackPointer returns the pointer to a row.
func PackPointer(row *driver.Row) []byte { return appendPointer(make([]byte, 0, PointerSize), row) }

func appendPointer(dst []byte, row *driver.Row) []byte {
	return AppendSlot(append(dst, PackState(row.State, row.Expires)), row.Due, row.Revision)
}

// BucketOf names the bucket that holds rows in a state other than running.
func BucketOf(state driver.State) []byte {
	if state == driver.Unknown {
		return UnknownBucket
	}
	return SettledBucket
}
