package boltfile

// bbolt does not tell what a commit is about to write, so that is read by reflection, as in
// rewrite.go. A test fails on a release with other fields.

import (
	"reflect"

	"go.etcd.io/bbolt"
)

const (
	// fixedPages are those that lead to the changed buckets, and the free list's.
	fixedPages = 8
	// leafEntryBytes is what an entry takes beside its key and value.
	leafEntryBytes = 16
	// maxUnsplit is the most entries that bbolt leaves together, however large they are.
	maxUnsplit = 4
)

// cost is a generous estimate of the bytes that a commit writes.
type cost struct {
	// large is for entries that need several pages in a row, and small for all else.
	small, large int64
	// largest is the longest such row of pages.
	largest int64
	deletes bool
	// pageSize is the file's.
	pageSize int64
}

var (
	nodesField, _  = reflect.TypeFor[bbolt.Bucket]().FieldByName("nodes")
	isLeafField, _ = nodesField.Type.Elem().Elem().FieldByName("isLeaf")
)

func (v *volume) costOf(tx *bbolt.Tx) cost {
	c := cost{small: fixedPages * v.opened.PageSize, pageSize: v.opened.PageSize}
	if cacheKnown {
		c.addBucket(reflect.ValueOf(tx.Cursor().Bucket()).Elem())
	}
	return c
}

func (c *cost) addBucket(b reflect.Value) {
	for nodes := b.Field(cache.nodes).MapRange(); nodes.Next(); {
		c.addNode(node{nodes.Value().Elem()})
	}
	for buckets := b.Field(cache.buckets).MapRange(); buckets.Next(); {
		c.addBucket(buckets.Value().Elem())
	}
}

func (c *cost) addNode(n node) {
	if !n.FieldByIndex(isLeafField.Index).Bool() {
		c.small += 2 * c.pageSize
		return
	}
	c.deletes = c.deletes || n.Field(cache.unbalanced).Bool()
	var small, large, widest int64
	entries := n.Field(cache.held)
	for i := range entries.Len() {
		entry := entries.Index(i)
		size := int64(leafEntryBytes + entry.Field(cache.key).Len() + entry.Field(cache.value).Len())
		widest = max(widest, size)
		if size > c.pageSize/maxUnsplit {
			large += size + min(size, c.pageSize)
		} else {
			small += 2 * size // a split leaves pages half full
		}
	}
	c.small += max(small, c.pageSize)
	c.large += large
	c.largest = max(c.largest, min(large, maxUnsplit*widest))
}
