package packed

// A bundle is the payload of one entry of the chain, whose key is its bound: no key in
// the bundle comes after it, and every key in the next one does.
//
//	bundle = crc of the bound and the rest, then its entries in order
//	entry  = bytes shared with the key before, length and bytes of the rest of the key,
//	         length and bytes of the value
//
// Lengths are varints. The crc is a big-endian CRC-32C whose top bit is set, and ignored.
//
// Format 1 gave each key of a scope its own entry of the chain, whose payload is the value: 17
// bytes with the top bit clear. Such an entry reads as a bundle of one, and becomes part of a
// real bundle when it or the one before it is next written.

import (
	"encoding/binary"
	"hash/crc32"
	"iter"

	"github.com/onceward/onceward/internal/filestore/chain"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

const (
	topBit     = 1 << 31
	singleSize = 17
)

func checksum(bound, body []byte) uint32 {
	return crc32.Update(crc32.Checksum(bound, castagnoli), castagnoli, body) | topBit
}

// Single reports whether a payload is one value from format 1. It has no checksum.
func Single(payload []byte) bool {
	return len(payload) == singleSize && binary.BigEndian.Uint32(payload)&topBit == 0
}

// pack writes over buf.
func pack(buf, bound []byte, entries []Entry) []byte {
	b := append(buf[:0], 0, 0, 0, 0)
	var last []byte
	for _, e := range entries {
		shared := 0
		for shared < min(len(last), len(e.Key)) && last[shared] == e.Key[shared] {
			shared++
		}
		b = binary.AppendUvarint(b, uint64(shared))
		b = append(binary.AppendUvarint(b, uint64(len(e.Key)-shared)), e.Key[shared:]...)
		b = append(binary.AppendUvarint(b, uint64(len(e.Value))), e.Value...)
		last = e.Key
	}
	binary.BigEndian.PutUint32(b, checksum(bound, b[crc32.Size:]))
	return b
}

// Entries walks a bundle, or yields chain.ErrBroken if it is damaged. A key lasts until the next step.
func Entries(bound, bundle []byte) iter.Seq2[Entry, error] {
	return func(yield func(Entry, error) bool) {
		if Single(bundle) {
			yield(Entry{bound, bundle}, nil)
			return
		}
		if len(bundle) < crc32.Size || binary.BigEndian.Uint32(bundle)|topBit != checksum(bound, bundle[crc32.Size:]) {
			yield(Entry{}, chain.ErrBroken)
			return
		}
		key := make([]byte, 0, 128)
		for rest := bundle[crc32.Size:]; len(rest) > 0; {
			shared, n := binary.Uvarint(rest)
			suffix, after, whole := cut(rest[max(n, 0):])
			value, after, both := cut(after)
			if n <= 0 || shared > uint64(len(key)) || !whole || !both {
				yield(Entry{}, chain.ErrBroken)
				return
			}
			key, rest = append(key[:shared], suffix...), after
			if !yield(Entry{key, value}, nil) {
				return
			}
		}
	}
}

func cut(b []byte) (field, rest []byte, ok bool) {
	size, n := binary.Uvarint(b)
	if n <= 0 || size > uint64(len(b)-n) {
		return nil, nil, false
	}
	return b[n:][:size], b[n:][size:], true
}
