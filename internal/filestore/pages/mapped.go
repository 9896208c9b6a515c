package pages

import (
	"bytes"
	"iter"
	"sort"
)

// maxLevels is more than a tree has whose every branch has two children.
const maxLevels = 64

// Mapped is the pages of a commit as they lie in memory, where a look at one needs no system call.
type Mapped struct {
	Bytes    []byte
	PageSize int64
}

// Rewritable reports whether the pages that a write of key touches are sound, in the bucket whose
// top is root. A deletion also touches the pages on either side, which it may read or merge.
func (m Mapped) Rewritable(root uint64, key []byte, deleting bool) bool {
	if root == 0 {
		return true // the bucket lies within its parent's page
	}
	return m.soundPath(root, nil, key, deleting, maxLevels)
}

// soundPath checks the pages from id down to the leaf that is nearest to key. first is the key that leads to id, if any.
func (m Mapped) soundPath(id uint64, first, key []byte, neighbours bool, levels int) bool {
	p, ok := m.soundPage(id, first)
	if !ok || levels == 0 {
		return false
	}
	if p.kind() == kindLeaf {
		return true
	}
	at := p.lead(key)
	from, to := at, at
	if neighbours {
		from, to = max(at-1, 0), min(at+1, p.count()-1)
	}
	for i := from; i <= to; i++ {
		leading, _, ok := p.element(i, false)
		if !ok || !m.soundPath(p.child(i), leading, key, neighbours && i == at, levels-1) {
			return false
		}
	}
	return true
}

func (m Mapped) soundPage(id uint64, first []byte) (_ page, ok bool) {
	p, ok := m.page(id)
	return p, ok && p.flaw(id, first, m.PageSize) == ""
}

// page returns page id with the overflow that it claims, if they lie within the file.
func (m Mapped) page(id uint64) (_ page, ok bool) {
	end := uint64(int64(len(m.Bytes)) / m.PageSize)
	if id < firstPage || id >= end {
		return nil, false
	}
	p := page(m.Bytes[int64(id)*m.PageSize:])
	if id+p.overflow() >= end {
		return nil, false
	}
	return p[:int64(p.overflow()+1)*m.PageSize], true
}

// Extent returns how many pages page id of a tree takes. ok is false if it lies
// outside the file, or if it has overflow pages and its lengths do not add up to them.
func (m Mapped) Extent(id uint64) (pages int, ok bool) {
	p, ok := m.page(id)
	if !ok {
		return 0, false
	}
	return int(p.overflow()) + 1, p.overflow() == 0 || p.fills(p.kind() == kindLeaf, m.PageSize)
}

// Overlong reports whether page id has no overflow, and yet claims an entry of more than MaxUnproven.
func (m Mapped) Overlong(id uint64) bool {
	p, ok := m.page(id)
	return ok && p.overflow() == 0 && p.overlong(p.kind() == kindLeaf)
}

// SafeToCopy reports whether page id has a sound extent, and is not overlong.
func (m Mapped) SafeToCopy(id uint64) bool {
	_, ok := m.Extent(id)
	return ok && !m.Overlong(id)
}

// TreeSafeToCopy is SafeToCopy for every page of the tree whose top is root.
func (m Mapped) TreeSafeToCopy(root uint64) bool { return m.treeSafeToCopy(root, maxLevels) }

func (m Mapped) treeSafeToCopy(id uint64, levels int) bool {
	if levels == 0 || !m.SafeToCopy(id) {
		return false
	}
	for child := range m.Children(id) {
		if !m.treeSafeToCopy(child, levels-1) {
			return false
		}
	}
	return true
}

// OverlongBucket reports whether the entry of a nested bucket claims more than MaxUnproven. For an
// inline bucket, it checks the bucket's own entries too. id is the top page of the parent bucket.
func (m Mapped) OverlongBucket(id uint64, name []byte) bool {
	for levels := maxLevels; levels > 0 && m.IsBranch(id); levels-- {
		id, _ = m.Child(id, name)
	}
	p, ok := m.page(id)
	for i := 0; ok && i < p.count(); i++ {
		if !bytes.Equal(p.key(i, true), name) || p.flags(i)&flagBucket == 0 {
			continue
		}
		s, _ := p.span(i, true)
		if s.end-s.value > MaxUnproven {
			return true
		}
		value := p[s.value:]
		inline := len(value) >= bucketHeaderSize+pageHeaderSize && native.Uint64(value) == 0
		return inline && value[bucketHeaderSize:].overlong(true)
	}
	return false
}

// FirstKey returns the first key in page id of a tree, or nil if that cannot be read.
func (m Mapped) FirstKey(id uint64) []byte {
	p, ok := m.page(id)
	if !ok {
		return nil
	}
	return p.key(0, p.kind() == kindLeaf)
}

// IsBranch reports whether page id leads to others.
func (m Mapped) IsBranch(id uint64) bool {
	p, ok := m.page(id)
	return ok && p.kind() == kindBranch
}

// Child returns the page that branch id leads to for a key, and the key that it has for
// that page, which is nil if that cannot be read.
func (m Mapped) Child(id uint64, key []byte) (child uint64, first []byte) {
	p, ok := m.page(id)
	if !ok {
		return 0, nil
	}
	i := p.lead(key)
	if first, _, ok = p.element(i, false); !ok {
		return 0, nil
	}
	return p.child(i), first
}

// Children yields each page that page id leads to, and the key that it has for that page. A leaf has none.
func (m Mapped) Children(id uint64) iter.Seq2[uint64, []byte] {
	return func(yield func(uint64, []byte) bool) {
		p, ok := m.page(id)
		if !ok || p.kind() != kindBranch {
			return
		}
		for i := range p.count() {
			if key, _, ok := p.element(i, false); ok && !yield(p.child(i), key) {
				return
			}
		}
	}
}

// flaw says what is wrong with the header, lengths or first key of page id of a tree, or is empty.
// first is the key that leads to it, or nil for a root.
func (p page) flaw(id uint64, first []byte, pageSize int64) string {
	leaf := p.kind() == kindLeaf
	if p.id() != id || !leaf && (p.kind() != kindBranch || p.count() == 0) {
		return "has lost its header, or holds another page"
	}
	if !p.fills(leaf, pageSize) {
		return "has lengths that do not add up"
	}
	if own, _, _ := p.element(0, leaf); first != nil && (p.count() == 0 || !bytes.Equal(own, first)) {
		return "does not start with the key that leads to it"
	}
	return ""
}

// lead returns the element of a branch that a search for key follows.
func (p page) lead(key []byte) int {
	i, found := sort.Find(p.count(), func(i int) int {
		at, _, _ := p.element(i, false)
		return bytes.Compare(key, at)
	})
	if found {
		return i
	}
	return max(i-1, 0)
}
