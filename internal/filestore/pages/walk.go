package pages

import (
	"bytes"
	"fmt"
	"io"
)

// maxDepth is far more levels than a tree of any size has.
const maxDepth = 64

// Snapshot is one commit of a file. Its pages must not be reused while it is read.
type Snapshot struct {
	File io.ReaderAt
	// Expect, if it is not nil, is told by a skim of each page that it will soon read.
	Expect func(offset, length int64)
	Meta
}

// Path names a bucket, from the top. It is empty for the file itself.
type Path [][]byte

func (p Path) child(name []byte) Path { return append(p[:len(p):len(p)], name) }

func (p Path) clone() Path {
	out := make(Path, len(p))
	for i, name := range p {
		out[i] = bytes.Clone(name)
	}
	return out
}

// Fault is something wrong with the pages.
type Fault struct {
	What string
	// InTree means that it lies among the pages of Bucket, whose entries may be missing or wrong.
	InTree bool
	Bucket Path
	// Unsafe means that bbolt could crash on it, or spread it by writing.
	Unsafe bool
}

// Visitor is told what a walk finds. Any function may be nil, what it is given is
// valid only during the call, and an error ends the walk.
type Visitor struct {
	// Enter and Leave come before and after the contents of each bucket.
	Enter func(bucket Path, sequence uint64) error
	Leave func(bucket Path) error
	// Entry gets each key and value, in the order of the pages.
	Entry func(bucket Path, key, value []byte) error
	Fault func(Fault) error
	// Stray gets, at the end, what looks like an entry in each page that is neither
	// free nor was read as part of a bucket. It may be anything.
	Stray func(key, value []byte) error
	// Progress gets the number of pages passed so far, out of Snapshot.End.
	Progress func(pages int64) error
}

// Walk reads every page of the snapshot, and goes on past each fault.
func (s Snapshot) Walk(v Visitor) error {
	w := s.walker(v)
	w.root()
	if w.err == nil {
		w.unclaimed()
	}
	return w.err
}

// Skim is a walk that reads at most limit pages, beside the lists of buckets and of free
// pages. It passes over the leaves of buckets that seem to hold no further buckets, so
// its cost follows the branch pages.
func (s Snapshot) Skim(limit int, v Visitor) error {
	w := s.walker(v)
	w.skimming, w.reads = true, limit
	w.root()
	return w.err
}

type walker struct {
	Snapshot
	visit Visitor
	err   error
	// claimed pages are free or have been pointed at. Of those, known ones are free
	// or were read as what they should be.
	claimed, known Set
	// roots has the bucket of each root page. No key vouches for the pointer to one.
	roots  map[uint64]Path
	passed int64
	unsafe bool
	spare  [][]byte

	// parked is nil if no page is. parkedFault is the first thing wrong with their list.
	parked      Set
	parkedFault string

	skimming bool
	reads    int // left to a skim
}

// tree is the state of the walk of one bucket.
type tree struct {
	path Path
	// leafDepth is that of the first leaf, and so of all; zero until it is met.
	leafDepth int
	nests     bool
}

func (s Snapshot) walker(v Visitor) *walker {
	return &walker{Snapshot: s, visit: v, claimed: NewSet(s.End), known: NewSet(s.End), roots: map[uint64]Path{}, passed: firstPage}
}

func (w *walker) root() {
	w.freelist()
	w.node(&tree{}, w.Root, 1, nil, nil)
	w.claimParked()
}

func (w *walker) fault(f Fault) {
	w.unsafe = w.unsafe || f.Unsafe
	if w.err == nil && w.visit.Fault != nil {
		w.err = w.visit.Fault(f)
	}
}

func (w *walker) broken(t *tree, id uint64, what string) {
	if isParked(t.path) {
		w.faultInParked(fmt.Sprintf("is broken: page %d %s", id, what))
		return
	}
	w.fault(Fault{What: fmt.Sprintf("page %d %s", id, what), InTree: true, Bucket: t.path, Unsafe: true})
}

func (w *walker) within(id uint64) bool { return id >= firstPage && id < w.End }

func (w *walker) pass(pages int64) {
	w.passed += pages
	if w.err == nil && w.visit.Progress != nil {
		w.err = w.visit.Progress(min(w.passed, int64(w.End)))
	}
}

// node walks the subtree at page id, whose first key is low and whose keys are all
// before high. Nil stands for no bound.
func (w *walker) node(t *tree, id uint64, depth int, low, high []byte) {
	switch {
	case w.err != nil:
		return
	case !w.within(id):
		w.broken(t, id, "is pointed at, but is outside the file")
		return
	case w.claimed.Has(id):
		w.broken(t, id, "is pointed at twice, or is also listed as free")
		if first, ok := w.roots[id]; ok {
			w.broken(&tree{path: first}, id, "may belong to another bucket")
		}
		return
	case depth > maxDepth:
		w.broken(t, id, "lies too deep in its tree")
		return
	}
	if w.skips(t, depth) {
		w.claimed.Add(id)
		return
	}
	var buf []byte
	if n := len(w.spare) - 1; n >= 0 {
		buf, w.spare = w.spare[n], w.spare[:n]
	}
	p, err := w.read(id, buf)
	if err != nil {
		w.broken(t, id, err.Error())
		return
	}
	defer func() { w.spare = append(w.spare, p) }()
	w.reads -= len(p) / int(w.PageSize)
	if !w.inspect(t, id, p, depth, low) {
		return
	}
	if p.kind() == kindLeaf {
		w.leaf(t, id, p, high)
		return
	}
	for i := 0; i < p.count() && w.err == nil; i++ {
		if i == 1 { // the first child has shown how deep the leaves are
			w.expect(t, p, depth+1)
		}
		if key, _, ok := p.element(i, false); ok {
			next := high
			if i+1 < p.count() {
				next, _, _ = p.element(i+1, false)
			}
			w.node(t, p.child(i), depth+1, key, next)
		}
	}
}

func (w *walker) skips(t *tree, depth int) bool {
	if len(t.path) == 0 || isParked(t.path) {
		return false
	}
	return w.skimming && (w.reads <= 0 || depth == t.leafDepth && !t.nests)
}

// expect lets the disk fetch a branch's children together. After a power cut none is cached.
func (w *walker) expect(t *tree, p page, depth int) {
	if !w.skimming || w.Expect == nil || w.skips(t, depth) {
		return
	}
	for i := 1; i < min(p.count(), w.reads); i++ {
		if _, ok := p.span(i, false); ok && w.within(p.child(i)) {
			w.Expect(int64(p.child(i))*w.PageSize, w.PageSize)
		}
	}
}

// inspect reports what is wrong with a page of a tree, and whether to go into it.
func (w *walker) inspect(t *tree, id uint64, p page, depth int, low []byte) bool {
	leaf := p.kind() == kindLeaf
	if p.id() != id || !leaf && p.kind() != kindBranch {
		w.broken(t, id, "has lost its header, or holds another page")
		return false
	}
	if first, _, _ := p.element(0, leaf); low != nil && !bytes.Equal(first, low) {
		// Either the pointer is wrong, and the page is left for its true parent, or a
		// key is, and on writing bbolt would not find the page in its parent.
		w.broken(t, id, "does not start with the key that leads to it")
		return false
	}
	w.claimed.Add(id)
	w.known.Add(id)
	if depth == 1 {
		w.roots[id] = t.path.clone()
	}
	if leaf && t.leafDepth == 0 {
		t.leafDepth = depth
	}
	pages := p.overflow() + 1
	switch {
	case !p.fills(leaf, w.PageSize) || pages > w.End-id || p.count() == 0 && depth > 1:
		w.broken(t, id, "has lengths that do not add up")
		return true
	case leaf != (depth == t.leafDepth) || !leaf && p.count() == 0:
		w.broken(t, id, "is at the wrong level of its tree")
	}
	for more := id + 1; more < id+pages; more++ {
		if w.claimed.Has(more) {
			w.broken(t, id, "runs into a page that is in use or free")
			break
		}
		w.claimed.Add(more)
		w.known.Add(more)
	}
	w.pass(int64(pages))
	return true
}

func (w *walker) leaf(t *tree, id uint64, p page, high []byte) {
	var prev []byte
	ordered := true
	for i := 0; i < p.count() && w.err == nil; i++ {
		key, value, ok := p.element(i, true)
		if !ok {
			continue
		}
		ordered = ordered && bytes.Compare(prev, key) < 0 && (high == nil || bytes.Compare(key, high) < 0)
		prev = key
		if !ordered && p.repeats(i) {
			continue // met twice, it would make up in a count for the entry that it hides
		}
		switch {
		case isParked(t.path):
			w.parkedEntry(key, value)
		case p.flags(i)&flagBucket != 0:
			t.nests = true
			w.bucket(t.path.child(key), id, value)
		case w.visit.Entry != nil:
			w.err = w.visit.Entry(t.path, key, value)
		}
	}
	if !ordered && isParked(t.path) {
		w.broken(t, id, "has keys out of order")
	} else if !ordered {
		w.fault(Fault{What: fmt.Sprintf("page %d has keys out of order", id), InTree: true, Bucket: t.path})
	}
}

// bucket walks the bucket that value, in page id, describes.
func (w *walker) bucket(path Path, id uint64, value []byte) {
	t := &tree{path: path}
	if len(value) < bucketHeaderSize {
		w.broken(t, id, "holds a bucket that is cut short")
		return
	}
	if w.visit.Enter != nil && !isParked(path) {
		w.err = w.visit.Enter(path, native.Uint64(value[8:]))
	}
	switch root, inline := native.Uint64(value), page(value[bucketHeaderSize:]); {
	case root != 0 && len(inline) == 0:
		w.node(t, root, 1, nil, nil)
	case len(inline) < pageHeaderSize:
		w.broken(t, id, "holds a bucket that has lost its root")
	default:
		if used, ok := inline.used(true); !ok || used != int64(len(inline)) || root != 0 || inline.kind() != kindLeaf {
			w.broken(t, id, "holds a small bucket whose lengths do not add up")
		}
		w.inline(t, id, inline)
	}
	if w.err == nil && w.visit.Leave != nil && !isParked(path) {
		w.err = w.visit.Leave(path)
	}
}

// inline walks a page that lies within its parent's. bbolt puts no bucket in one.
func (w *walker) inline(t *tree, id uint64, p page) {
	for i := range p.count() {
		if _, _, ok := p.element(i, true); ok && p.flags(i)&flagBucket != 0 {
			w.broken(t, id, "holds a small bucket with an entry of the wrong kind")
			native.PutUint32(p[pageHeaderSize+i*elementSize:], 0)
		}
	}
	w.leaf(t, id, p, nil)
}

// freelist claims the free pages, unless their list is unsound.
func (w *walker) freelist() {
	if w.Freelist == noFreelist {
		return
	}
	ids, pages, what := w.readFreelist()
	if what != "" {
		w.fault(Fault{What: "the list of free pages " + what, Unsafe: true})
		return
	}
	for at := 0; at < len(ids); at += 8 {
		w.known.Add(native.Uint64(ids[at:]))
	}
	for id := w.Freelist; id < w.Freelist+pages; id++ {
		w.known.Add(id)
	}
	copy(w.claimed, w.known)
	w.pass(int64(len(ids)/8) + int64(pages))
}

func (w *walker) readFreelist() (ids []byte, pages uint64, what string) {
	if !w.within(w.Freelist) {
		return nil, 0, "is outside the file"
	}
	p, err := w.read(w.Freelist, nil)
	if err != nil {
		return nil, 0, err.Error()
	}
	if p.id() != w.Freelist || p.kind() != kindFreelist {
		return nil, 0, "has lost its header"
	}
	count, ids, pages := uint64(p.count()), p[pageHeaderSize:], p.overflow()+1
	if count == 0xFFFF {
		count, ids = native.Uint64(ids), ids[8:]
	}
	// bbolt sizes the list before it takes the list's own pages off it.
	if count > uint64(len(ids)/8) || pages > w.End-w.Freelist || pages > (pageHeaderSize+8*(count+pages+1))/uint64(w.PageSize)+1 {
		return nil, 0, "has lengths that do not add up"
	}
	ids = ids[:count*8]
	for at, prev := 0, uint64(0); at < len(ids); at += 8 {
		id := native.Uint64(ids[at:])
		if !w.within(id) || id <= prev || id >= w.Freelist && id < w.Freelist+pages {
			return nil, 0, "names a page that cannot be free"
		}
		prev = id
	}
	return ids, pages, ""
}

// unclaimed looks at the pages that the walk did not account for.
func (w *walker) unclaimed() {
	var buf []byte
	lost := 0
	for id := uint64(firstPage); id < w.End && w.err == nil; id++ {
		if w.known.Has(id) {
			continue
		}
		lost++
		if w.visit.Stray != nil {
			buf = w.stray(id, buf)
		}
		w.pass(1)
	}
	if lost > 0 && !w.unsafe && w.Freelist != noFreelist {
		w.fault(Fault{What: fmt.Sprintf("%d pages are neither in use nor free", lost)})
	}
}

// stray reads page id as a leaf, whatever its header says of its number and kind.
func (w *walker) stray(id uint64, buf []byte) []byte {
	p, err := w.extend(id, buf[:0], w.PageSize)
	if err != nil {
		return buf
	}
	if !p.fills(true, w.PageSize) {
		return p
	}
	if p, err = w.read(id, p); err != nil {
		return buf
	}
	for i := 0; i < p.count() && w.err == nil; i++ {
		if key, value, ok := p.element(i, true); ok {
			w.err = w.visit.Stray(key, value)
		}
	}
	return p
}
