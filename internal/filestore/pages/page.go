package pages

import (
	"errors"
	"fmt"
	"io"
)

// page is the bytes of a page and its overflow, or of a bucket's inline page. It is
// at least a page header long.
type page []byte

func (p page) id() uint64       { return native.Uint64(p) }
func (p page) kind() uint16     { return native.Uint16(p[8:]) }
func (p page) count() int       { return int(native.Uint16(p[10:])) }
func (p page) overflow() uint64 { return uint64(native.Uint32(p[12:])) }

// span is where an element says that its key and value lie in the page.
type span struct{ key, value, end int64 }

func (p page) span(i int, leaf bool) (s span, ok bool) {
	at := pageHeaderSize + i*elementSize
	if at+elementSize > len(p) {
		return span{}, false
	}
	fields, valueSize := p[at:], uint32(0)
	if leaf {
		fields, valueSize = fields[4:], native.Uint32(fields[12:])
	}
	s.key = int64(at) + int64(native.Uint32(fields))
	s.value = s.key + int64(native.Uint32(fields[4:]))
	s.end = s.value + int64(valueSize)
	return s, true
}

// element returns a key and, in a leaf, its value, if they lie within the page.
func (p page) element(i int, leaf bool) (key, value []byte, ok bool) {
	s, ok := p.span(i, leaf)
	if !ok || s.key == s.value || s.end > int64(len(p)) {
		return nil, nil, false
	}
	return p[s.key:s.value:s.value], p[s.value:s.end:s.end], true
}

// key returns an element's key, whatever the length of its value, or nil if it lies outside the page.
func (p page) key(i int, leaf bool) []byte {
	s, ok := p.span(i, leaf)
	if !ok || s.value > int64(len(p)) {
		return nil
	}
	return p[s.key:s.value:s.value]
}

// maxElements is as many as fill 64 KiB. It bounds the work that a wrong count can cause.
const maxElements = 4096

// repeats reports whether a leaf's element points at the same bytes as an earlier one.
func (p page) repeats(i int) bool {
	s, _ := p.span(i, true)
	for earlier := range min(i, maxElements) {
		if other, _ := p.span(earlier, true); other == s {
			return true
		}
	}
	return false
}

func (p page) flags(i int) uint32 { return native.Uint32(p[pageHeaderSize+i*elementSize:]) }
func (p page) child(i int) uint64 { return native.Uint64(p[pageHeaderSize+i*elementSize+8:]) }

// used returns the bytes that the page takes. bbolt packs keys and values end to
// end, so ok is false if any count, offset or length but the last is wrong.
func (p page) used(leaf bool) (n int64, ok bool) {
	n = int64(pageHeaderSize + p.count()*elementSize)
	for i := range p.count() {
		s, ok := p.span(i, leaf)
		if !ok || s.key != n || s.key == s.value || leaf && p.flags(i) > flagBucket {
			return 0, false
		}
		n = s.end
	}
	return n, true
}

// overlong reports whether an element claims more than MaxUnproven, or itself lies outside the page.
func (p page) overlong(leaf bool) bool {
	for i := range p.count() {
		if s, ok := p.span(i, leaf); !ok || s.end-s.key > MaxUnproven {
			return true
		}
	}
	return false
}

func (p page) fills(leaf bool, pageSize int64) bool {
	used, ok := p.used(leaf)
	return ok && uint64((used-1)/pageSize) == p.overflow()
}

// MaxUnproven is the most bytes that are read or copied for a length that has not been verified.
const MaxUnproven = 16 << 20

// read returns page id with its overflow, in buf if that is large enough.
func (s Snapshot) read(id uint64, buf []byte) (page, error) {
	p, err := s.extend(id, buf[:0], s.PageSize)
	if err != nil || p.overflow() == 0 {
		return p, err
	}
	size := int64(min(p.overflow()+1, s.End-id)) * s.PageSize
	if p, err = s.extend(id, p, min(size, MaxUnproven)); err != nil {
		return nil, err
	}
	if used, ok := p.used(p.kind() == kindLeaf); ok && used > size-s.PageSize || p.kind() == kindFreelist {
		return s.extend(id, p, size)
	}
	return p, nil
}

func (s Snapshot) extend(id uint64, p page, size int64) (page, error) {
	have := len(p)
	if size == int64(have) {
		return p, nil
	}
	if int64(cap(p)) < size {
		p = append(make(page, 0, size), p...)
	}
	p = p[:size]
	_, err := s.File.ReadAt(p[have:], int64(id)*s.PageSize+int64(have))
	if errors.Is(err, io.EOF) {
		return nil, errors.New("lies past the end of the file")
	} else if err != nil {
		return nil, fmt.Errorf("cannot be read (%w)", err)
	}
	return p, nil
}
