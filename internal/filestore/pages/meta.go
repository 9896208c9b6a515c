// Package pages reads a bbolt file without bbolt, and believes nothing in it.
//
// bbolt follows every pointer and length that it meets. On a damaged file it may
// recurse until the process dies, and its own check does so in a goroutine where
// nothing can recover. Here each page is read once, into memory, and each length is
// bounded before it is used, so any file takes time and memory within its own size.
//
// The layout, in the machine's byte order:
//
//	page      id 8, kind 2, count 2, overflow 4, then count elements, then their data
//	branch    offset 4, key length 4, child page 8
//	leaf      flags 4, offset 4, key length 4, value length 4
//	bucket    a leaf's value: root page 8, sequence 8, then a page if the root is zero
//	free list a page of 8-byte page numbers; a count of 0xFFFF puts the real one first
//	header    pages 0 and 1, written in turn: see Meta
package pages

import (
	"encoding/binary"
	"hash/fnv"
	"io"
)

const (
	pageHeaderSize   = 16
	elementSize      = 16
	bucketHeaderSize = 16
	metaSize         = 64

	kindBranch   = 0x01
	kindLeaf     = 0x02
	kindFreelist = 0x10
	flagBucket   = 0x01

	firstPage  = 2
	noFreelist = 1<<64 - 1
)

var native = binary.NativeEndian

// Meta is what one of the file's two headers says of its commit.
type Meta struct {
	PageSize       int64
	Root, Freelist uint64
	// End is the first page that was never used.
	End    uint64
	Commit uint64
}

// ParseMeta reads the start of a header page, if it passes its checksum.
func ParseMeta(page []byte) (Meta, bool) {
	if len(page) < pageHeaderSize+metaSize {
		return Meta{}, false
	}
	b := page[pageHeaderSize:]
	sum := fnv.New64a()
	sum.Write(b[:metaSize-8])
	m := Meta{
		PageSize: int64(native.Uint32(b[8:])),
		Root:     native.Uint64(b[16:]), Freelist: native.Uint64(b[32:]),
		End: native.Uint64(b[40:]), Commit: native.Uint64(b[48:]),
	}
	return m, sum.Sum64() == native.Uint64(b[metaSize-8:])
}

// Header is the state of one of the two header pages.
type Header struct {
	Meta
	// Sound means that it passes its checksum, and Flipped that it does once one bit
	// is put right. A write that was cut short leaves many bits wrong, not one.
	Sound, Flipped bool
}

// ReadHeader reads header 0 or 1.
func ReadHeader(file io.ReaderAt, pageSize int64, which uint64) Header {
	var page [pageHeaderSize + metaSize]byte
	if _, err := file.ReadAt(page[:], int64(which)*pageSize); err != nil {
		return Header{}
	}
	if m, ok := ParseMeta(page[:]); ok {
		return Header{Meta: m, Sound: true}
	}
	for bit := range metaSize * 8 {
		page[pageHeaderSize+bit/8] ^= 1 << (bit % 8)
		if m, ok := ParseMeta(page[:]); ok {
			return Header{Meta: m, Flipped: true}
		}
		page[pageHeaderSize+bit/8] ^= 1 << (bit % 8)
	}
	return Header{}
}
