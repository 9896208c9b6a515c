package boltfile

// A commit believes three things of each page that it rewrites. Open cannot look at every
// page, so they are checked just before.
//
//   - It frees as many pages after it as the page's header claims. With one wrong bit
//     there, bbolt hands out pages that are in use, or lists billions until memory runs out.
//   - It copies as many bytes as each entry's lengths claim. With one wrong bit there, bbolt
//     takes up to 2 GiB of memory. A claim of up to pages.MaxUnproven is let through, since it
//     spoils only its own entry, and a refusal would stop every write.
//   - It finds the page's entry in its parent by the page's first key. With one wrong bit
//     in either, bbolt adds a second entry and keeps the old. That leads to the page as it
//     was, which is sound in itself and lacks the new keys.
//
// Deleting a bucket frees its pages at once, on the word of their headers and of the
// branches that lead to them. That too is checked before the commit.
//
// bbolt does not say which pages those are, so they are read from its free list (see freelist.go), and
// from its cache by reflection. A release with another cache loses that check, and a test says so.

import (
	"bytes"
	"fmt"
	"reflect"
	"sort"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

type cacheFields struct {
	buckets, nodes, header              int // of a bucket
	root                                int // of its header
	id, first, unbalanced, parent, held int // of a node
	child, key, value                   int // of what a node holds
}

// cache has the places of bbolt's fields.
var cache, cacheKnown = func() (c cacheFields, ok bool) {
	defer func() { ok = recover() == nil }()
	field := func(in reflect.Type, name string, kind reflect.Kind) (int, reflect.Type) {
		f, _ := in.FieldByName(name)
		if f.Type.Kind() != kind {
			panic(name)
		}
		return f.Index[0], f.Type
	}
	var nodes, inodes, header reflect.Type
	bucket := reflect.TypeFor[bbolt.Bucket]()
	c.buckets, _ = field(bucket, "buckets", reflect.Map)
	c.header, header = field(bucket, "InBucket", reflect.Pointer)
	c.root, _ = field(header.Elem(), "root", reflect.Uint64)
	c.nodes, nodes = field(bucket, "nodes", reflect.Map)
	node := nodes.Elem().Elem()
	c.id, _ = field(node, "pgid", reflect.Uint64)
	c.first, _ = field(node, "key", reflect.Slice)
	c.unbalanced, _ = field(node, "unbalanced", reflect.Bool)
	c.parent, _ = field(node, "parent", reflect.Pointer)
	c.held, inodes = field(node, "inodes", reflect.Slice)
	c.child, _ = field(inodes.Elem(), "pgid", reflect.Uint64)
	c.key, _ = field(inodes.Elem(), "key", reflect.Slice)
	c.value, _ = field(inodes.Elem(), "value", reflect.Slice)
	return c, true
}()

// node is a page in bbolt's cache. Until the commit, a branch is as it was read.
type node struct{ reflect.Value }

func (n node) id() uint64    { return n.Field(cache.id).Uint() }
func (n node) first() []byte { return n.Field(cache.first).Bytes() }
func (n node) parent() node  { return node{n.Field(cache.parent).Elem()} }
func (n node) isRoot() bool  { return n.Field(cache.parent).IsNil() }
func (n node) len() int      { return n.Field(cache.held).Len() }

func (n node) entry(i, field int) reflect.Value { return n.Field(cache.held).Index(i).Field(field) }

// find returns the place of a child, searching as bbolt will.
func (n node) find(id uint64, first []byte) (int, error) {
	i, found := sort.Find(n.len(), func(i int) int { return bytes.Compare(first, n.entry(i, cache.key).Bytes()) })
	if !found || n.entry(i, cache.child).Uint() != id {
		return 0, misfiled(id)
	}
	return i, nil
}

func misfiled(id uint64) error {
	return damagedPages(fmt.Sprintf("page %d does not start with the key that leads to it", id))
}

func wrongLengths(id uint64) error {
	return damagedPages(fmt.Sprintf("page %d is outside the file, or has lengths that do not add up", id))
}

// holdsLong reports whether the node has an entry of more than pages.MaxUnproven.
func (n node) holdsLong() bool {
	for i := range n.len() {
		if int64(n.entry(i, cache.key).Len())+int64(n.entry(i, cache.value).Len()) > pages.MaxUnproven {
			return true
		}
	}
	return false
}

// mayMerge is true of a node that has lost entries and is at most half full, or nearly empty.
func (n node) mayMerge(pageSize int) bool {
	if !n.Field(cache.unbalanced).Bool() {
		return false
	}
	const entryBytes, fewest = 16, 2
	size := 0
	for i := 0; i < n.len() && size <= pageSize/2; i++ {
		size += entryBytes + n.entry(i, cache.key).Len() + n.entry(i, cache.value).Len()
	}
	return size <= pageSize/2 || n.len() <= fewest
}

// maxDepth is more levels than a tree has whose every branch has two children.
const maxDepth = 64

// rewrites checks the pages of one commit.
type rewrites struct {
	file pages.Mapped
	// merging has the pages whose neighbours have been checked.
	merging map[uint64]bool
}

// vetRewrites returns an error if committing would spread damage. root is the transaction's own bucket.
func (v *volume) vetRewrites(root *bbolt.Bucket) error {
	if err := vetBucket(root); err != nil {
		return err
	}
	tx := root.Tx()
	return rewrites{file: Mapped(tx)}.deletions(v.free.freedBy(uint64(tx.ID())))
}

// vetBucket checks the pages that have changed within b.
func vetBucket(b *bbolt.Bucket) error {
	if !cacheKnown {
		return nil
	}
	_, err := rewrites{Mapped(b.Tx()), map[uint64]bool{}}.bucket(reflect.ValueOf(b).Elem())
	return err
}

// Vet checks the pages in which tx has changed an entry so far. Call it before
// copying a long value from one of them, whose length may be damaged.
func Vet(tx *bbolt.Tx) error { return vetBucket(tx.Cursor().Bucket()) }

// DeleteEmptied deletes a bucket whose entries the transaction has deleted. It checks the
// pages first, since a wrong length could exhaust memory before the commit's own check.
func DeleteEmptied(parent *bbolt.Bucket, name []byte) error {
	if err := vetBucket(parent.Bucket(name)); err != nil {
		return err
	}
	return parent.DeleteBucket(name)
}

// deletions checks the pages of the buckets that the transaction has deleted. Before the commit, it has freed no others.
func (r rewrites) deletions(freed []uint64) error {
	for i := 0; i < len(freed); {
		length, ok := r.file.Extent(freed[i])
		if !ok {
			return wrongLengths(freed[i])
		}
		for child, key := range r.file.Children(freed[i]) {
			if !bytes.Equal(key, r.file.FirstKey(child)) {
				return misfiled(child)
			}
		}
		i += length
	}
	return nil
}

func (r rewrites) bucket(b reflect.Value) (changed bool, err error) {
	for nodes := b.Field(cache.nodes).MapRange(); nodes.Next(); changed = true {
		if err := r.node(node{nodes.Value().Elem()}, b.Field(cache.nodes)); err != nil {
			return false, err
		}
	}
	for buckets := b.Field(cache.buckets).MapRange(); buckets.Next(); {
		within, err := r.bucket(buckets.Value().Elem())
		if within && err == nil {
			changed, err = true, r.nested(rootOf(b), []byte(buckets.Key().String()), buckets.Value().Elem())
		}
		if err != nil {
			return false, err
		}
	}
	return changed, nil
}

// rootOf returns a bucket's top page, or 0 for an inline bucket, which lies within its parent's page.
func rootOf(b reflect.Value) uint64 { return b.Field(cache.header).Elem().Field(cache.root).Uint() }

// nested checks where a changed bucket is stored in its parent, whose top page is parentRoot.
func (r rewrites) nested(parentRoot uint64, name []byte, b reflect.Value) error {
	if err := r.path(parentRoot, name); err != nil || rootOf(b) != 0 {
		return err
	}
	// An inline bucket has one node, and no page of its own that could be checked.
	for nodes := b.Field(cache.nodes).MapRange(); nodes.Next(); {
		if r.file.OverlongBucket(parentRoot, name) && (node{nodes.Value().Elem()}).holdsLong() {
			return wrongLengths(parentRoot)
		}
	}
	return nil
}

// path checks the pages that lead from id to a key, such as the name of a bucket that has changed.
// The commit rewrites them too, though they are not in the cache until then.
func (r rewrites) path(id uint64, name []byte) error {
	for range maxDepth {
		if err := r.uncached(id); err != nil || !r.file.IsBranch(id) {
			return err
		}
		child, _ := r.file.Child(id, name)
		first := r.file.FirstKey(child)
		if found, key := r.file.Child(id, first); found != child || !bytes.Equal(key, first) {
			return misfiled(child)
		}
		id = child
	}
	return damagedPages(fmt.Sprintf("page %d lies too deep", id))
}

// node checks n, which is one of a bucket's cached nodes.
func (r rewrites) node(n node, cached reflect.Value) error {
	// The page is let through if the transaction has replaced or deleted the overlong entry.
	if r.file.Overlong(n.id()) && n.holdsLong() {
		return wrongLengths(n.id())
	}
	if err := r.extent(n.id()); err != nil || n.isRoot() {
		return err
	}
	if _, err := n.parent().find(n.id(), n.first()); err != nil || !n.mayMerge(int(r.file.PageSize)) {
		return err
	}
	// A merge takes an entry from the parent, which may then be merged in turn.
	for ; !n.isRoot() && !r.merging[n.id()]; n = n.parent() {
		r.merging[n.id()] = true
		if err := r.neighbours(n, cached); err != nil {
			return err
		}
	}
	return nil
}

func (r rewrites) neighbours(n node, cached reflect.Value) error {
	parent := n.parent()
	at, err := parent.find(n.id(), n.first())
	for i := at - 1; i <= at+1 && err == nil; i += 2 {
		if i < 0 || i >= parent.len() {
			continue
		}
		child := parent.entry(i, cache.child)
		id := child.Uint()
		if known := cached.MapIndex(reflect.ValueOf(id).Convert(child.Type())); known.IsValid() {
			// Its page has been read, and is checked in its own turn.
			_, err = parent.find(id, node{known.Elem()}.first())
		} else if err = r.uncached(id); err == nil {
			_, err = parent.find(id, r.file.FirstKey(id))
		}
		if err == nil && r.file.IsBranch(id) {
			// When two branches merge, the last child of one and the first of the other may merge too.
			err = r.path(id, n.first())
		}
	}
	return err
}

// uncached checks a page from which the commit may copy every entry.
func (r rewrites) uncached(id uint64) error {
	if id != 0 && !r.file.SafeToCopy(id) {
		return wrongLengths(id)
	}
	return nil
}

func (r rewrites) extent(id uint64) error {
	if id == 0 {
		return nil // a bucket that lies within its parent's page
	}
	if _, ok := r.file.Extent(id); !ok {
		return wrongLengths(id)
	}
	return nil
}
