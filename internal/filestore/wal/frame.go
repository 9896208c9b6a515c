package wal

// The layout of the log, version 2. Numbers are big-endian, and a crc is a CRC-32C
// of all that comes before it.
//
//	block 0    magic, version, ID, crc        written once
//	block 1    length of the file, crc        rewritten after the file has grown
//	the rest   frames, each on blocks of its own, in no particular order
//
//	frame  = header, head, changes, edits, zeros up to the end of a block less 4, crc
//	header = ID, offset, sequence number, length of head and changes, crc
//	head   = last revision, clock reading, count of each state
//	change = two versions (the new one, then the one replaced), since, scope, key, data
//	edit   = tag (which has the space, and whether it deletes), key, payload
//
// Version 1 has no edits. The edits of a frame take one revision together.
//
// The ID is random, so no stored response can pass for a frame. The last crc ends
// the last block, so a write that stops short never leaves a whole frame.

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/clock"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	magic   = "onceward journal"
	version = 2
	// firstEditTag is more than a change can start with.
	firstEditTag = math.MaxUint8 + 1
	// blockSize is the most that a torn write is expected to spoil around itself.
	blockSize  = 4096
	headerSize = len(layout.LogID{}) + 8 + 8 + 4 + crc32.Size
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	bigEndian  = binary.BigEndian
)

// frame is one group of writes, and the head that follows from it.
type frame struct {
	seq     uint64
	head    layout.Head
	changes []*layout.Change
	edits   []*layout.Edit
}

func seal(b []byte) []byte { return bigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli)) }

func sealed(b []byte) bool {
	end := len(b) - crc32.Size
	return end >= 0 && bigEndian.Uint32(b[end:]) == crc32.Checksum(b[:end], castagnoli)
}

// header is the part of a frame that is believed even if the rest is torn.
type header struct {
	at     int64
	seq    uint64
	length int64
}

func (h header) size() int64 { return roundUp(int64(headerSize)+h.length+crc32.Size, blockSize) }

func roundUp(n, unit int64) int64 { return (n + unit - 1) / unit * unit }

// parseHeader reads the block at an offset in the log with this ID.
func parseHeader(block []byte, id layout.LogID, at int64) (header, bool) {
	if len(block) < headerSize || !bytes.HasPrefix(block, id[:]) || !sealed(block[:headerSize]) {
		return header{}, false
	}
	b := block[len(id):]
	h := header{at: int64(bigEndian.Uint64(b)), seq: bigEndian.Uint64(b[8:]), length: int64(bigEndian.Uint32(b[16:]))}
	return h, h.at == at
}

// encode writes the frame over buf, but for the header and the end, which finish adds.
func (f *frame) encode(buf []byte) []byte {
	b := append(buf[:0], make([]byte, headerSize)...)
	b = binary.AppendUvarint(b, f.head.Revision)
	b = binary.AppendUvarint(b, uint64(f.head.Clock.Store))
	b = binary.AppendUvarint(b, uint64(f.head.Clock.Wall))
	for _, n := range f.head.Rows {
		b = binary.AppendUvarint(b, uint64(n))
	}
	for _, c := range f.changes {
		b = appendChange(b, c)
	}
	for _, e := range f.edits {
		b = appendEdit(b, e)
	}
	return b
}

func finish(b []byte, id layout.LogID, h header) []byte {
	start := append(b[:0], id[:]...)
	start = bigEndian.AppendUint64(bigEndian.AppendUint64(start, uint64(h.at)), h.seq)
	seal(bigEndian.AppendUint32(start, uint32(h.length)))
	return seal(append(b, make([]byte, int(h.size())-len(b)-crc32.Size)...))
}

func appendChange(b []byte, c *layout.Change) []byte {
	for _, v := range [...]layout.Version{c.Version(), c.Was} {
		b = binary.AppendUvarint(b, uint64(layout.PackState(v.State, v.Expires)))
		b = binary.AppendUvarint(binary.AppendUvarint(b, uint64(v.Due)), v.Revision)
	}
	b = binary.AppendUvarint(b, uint64(c.Since))
	b = append(binary.AppendUvarint(b, uint64(len(c.Scope))), c.Scope...)
	b = append(binary.AppendUvarint(b, uint64(len(c.Key))), c.Key...)
	return append(binary.AppendUvarint(b, uint64(len(c.Data))), c.Data...)
}

func appendEdit(b []byte, e *layout.Edit) []byte {
	tag := firstEditTag + 2*uint64(e.Space)
	if e.Deleted {
		tag++
	}
	b = binary.AppendUvarint(b, tag)
	b = append(binary.AppendUvarint(b, uint64(len(e.Key))), e.Key...)
	return append(binary.AppendUvarint(b, uint64(len(e.Payload))), e.Payload...)
}

// parseBody reads a head, changes and edits, which share no memory with body.
func parseBody(body []byte) (f frame, ok bool) {
	p := parser{rest: body}
	f.head.Revision = p.number()
	f.head.Clock = clock.Reading{Store: driver.Time(p.number()), Wall: int64(p.number())}
	for i := range f.head.Rows {
		f.head.Rows[i] = int64(p.number())
	}
	for len(p.rest) > 0 {
		if tag, _ := binary.Uvarint(p.rest); tag >= firstEditTag {
			f.edits = append(f.edits, p.edit())
		} else {
			f.changes = append(f.changes, p.change())
		}
	}
	return f, !p.bad
}

// parser gives zeros from its first error on.
type parser struct {
	rest []byte
	bad  bool
}

func (p *parser) require(ok bool) {
	if !ok {
		p.rest, p.bad = nil, true
	}
}

func (p *parser) number() uint64 {
	v, n := binary.Uvarint(p.rest)
	p.require(n > 0)
	if p.bad {
		return 0
	}
	p.rest = p.rest[n:]
	return v
}

func (p *parser) bytes() (b []byte) {
	n := p.number()
	p.require(n <= uint64(len(p.rest)))
	if p.bad || n == 0 {
		return nil
	}
	b, p.rest = p.rest[:n], p.rest[n:]
	return b
}

func (p *parser) version() layout.Version {
	packed := p.number()
	state, expires := layout.UnpackState(byte(packed))
	p.require(packed <= math.MaxUint8 && state <= driver.Unknown)
	return layout.Version{State: state, Expires: expires, Due: driver.Time(p.number()), Revision: p.number()}
}

func (p *parser) change() *layout.Change {
	v := p.version()
	c := &layout.Change{Row: driver.Row{State: v.State, Expires: v.Expires, Due: v.Due, Revision: v.Revision}, Was: p.version()}
	c.Since = driver.Time(p.number())
	c.Scope = string(p.bytes())
	c.Key = string(p.bytes())
	c.Data = bytes.Clone(p.bytes())
	p.require(c.Scope != "" && c.Key != "")
	return c
}

func (p *parser) edit() *layout.Edit {
	tag := p.number() - firstEditTag
	p.require(tag/2 < uint64(layout.Spaces))
	e := &layout.Edit{Space: layout.Space(tag / 2), Deleted: tag%2 == 1, Key: string(p.bytes())}
	e.Payload = bytes.Clone(p.bytes())
	return e
}
