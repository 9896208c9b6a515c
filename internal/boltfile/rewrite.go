package boltfile

// A commit frees each page that it rewrites, and as many pages after it as the page's
// header claims. With one wrong bit there, bbolt hands out pages that are in use, or
// lists billions until memory runs out. Open cannot look at every leaf, so each is
// looked at just before it is freed.
//
// bbolt does not say which pages those are, so they are read from its cache by
// reflection. A release with other fields loses this check, and a test says so.

import (
	"fmt"
	"reflect"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/pages"
)

// cache has the places of bbolt's fields.
var cache, cacheKnown = func() (c struct{ buckets, nodes, unbalanced, parent, inodes, pgid int }, ok bool) {
	defer func() { ok = recover() == nil }()
	field := func(in reflect.Type, name string, kind reflect.Kind) (int, reflect.Type) {
		f, _ := in.FieldByName(name)
		if f.Type.Kind() != kind {
			panic(name)
		}
		return f.Index[0], f.Type
	}
	var nodes, inodes reflect.Type
	bucket := reflect.TypeFor[bbolt.Bucket]()
	c.buckets, _ = field(bucket, "buckets", reflect.Map)
	c.nodes, nodes = field(bucket, "nodes", reflect.Map)
	node := nodes.Elem().Elem()
	c.unbalanced, _ = field(node, "unbalanced", reflect.Bool)
	c.parent, _ = field(node, "parent", reflect.Pointer)
	c.inodes, inodes = field(node, "inodes", reflect.Slice)
	c.pgid, _ = field(inodes.Elem(), "pgid", reflect.Uint64)
	return c, true
}()

// vetRewrites returns an error if committing tx would free pages that it should not.
func (v *volume) vetRewrites(tx *bbolt.Tx) (err error) {
	if !cacheKnown {
		return nil
	}
	rewritten(reflect.ValueOf(tx.Cursor().Bucket()).Elem(), func(id uint64) {
		if id == 0 || err != nil {
			return // zero is a bucket that lies within its parent's page
		}
		info, _ := tx.Page(int(id))
		if info != nil && info.OverflowCount != 0 && !pages.FillsItsRun(v.handle, v.opened.PageSize, id) {
			err = damagedPages(fmt.Sprintf("page %d has lengths that do not add up", id))
		}
	})
	return err
}

// rewritten visits the pages that a bucket has changed, and those that it may merge them with.
func rewritten(bucket reflect.Value, visit func(id uint64)) {
	for nodes := bucket.Field(cache.nodes).MapRange(); nodes.Next(); {
		id, node := nodes.Key().Uint(), nodes.Value().Elem()
		visit(id)
		parent := node.Field(cache.parent)
		if parent.IsNil() || !node.Field(cache.unbalanced).Bool() {
			continue
		}
		siblings := parent.Elem().Field(cache.inodes)
		sibling := func(i int) uint64 { return siblings.Index(min(max(i, 0), siblings.Len()-1)).Field(cache.pgid).Uint() }
		for i := range siblings.Len() {
			if siblings.Index(i).Field(cache.pgid).Uint() == id {
				visit(sibling(i - 1))
				visit(sibling(i + 1))
				break
			}
		}
	}
	for buckets := bucket.Field(cache.buckets).MapRange(); buckets.Next(); {
		rewritten(buckets.Value().Elem(), visit)
	}
}
