package pages

import (
	"bytes"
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
	end := uint64(int64(len(m.Bytes)) / m.PageSize)
	if id < firstPage || id >= end {
		return nil, false
	}
	p := page(m.Bytes[int64(id)*m.PageSize:])
	if id+p.overflow() >= end {
		return nil, false
	}
	p = p[:int64(p.overflow()+1)*m.PageSize]
	return p, p.flaw(id, first, m.PageSize) == ""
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
