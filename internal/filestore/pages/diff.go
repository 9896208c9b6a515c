package pages

import (
	"bytes"
	"fmt"

	"github.com/onceward/onceward/driver"
)

// Editor is told how to turn the contents of one snapshot into those of another.
type Editor interface {
	// Enter makes a bucket if need be, and sets its sequence. It comes before any edit within.
	Enter(bucket Path, sequence uint64) error
	Put(bucket Path, key, value []byte) error
	Delete(bucket Path, key []byte) error
	DeleteBucket(bucket Path) error
}

// Diff gives to the edits that lead from an earlier snapshot of the same file to this one.
// No page of earlier may have been reused. A page number that both have then stands for the
// same contents, so only pages that differ are read. progress is told the length of each that
// is read of this snapshot, and its error ends the diff. So does the first damage.
func (s Snapshot) Diff(earlier Snapshot, to Editor, progress func(pages int64) error) error {
	d := differ{
		to:     to,
		before: &source{Snapshot: earlier, seen: NewSet(earlier.End), progress: func(int64) error { return nil }},
		after:  &source{Snapshot: s, seen: NewSet(s.End), progress: progress},
	}
	return d.trees(nil,
		&cursor{source: d.before, stack: []item{{page: earlier.Root, subtree: true}}},
		&cursor{source: d.after, stack: []item{{page: s.Root, subtree: true}}})
}

type differ struct {
	to            Editor
	before, after *source
}

// source is one side of a diff. It reads no page twice, so no damage can make a diff go round.
type source struct {
	Snapshot
	seen     Set
	progress func(pages int64) error
}

// item is an entry, or a subtree that has not been read.
type item struct {
	// key is the first of a subtree, and nil for a root.
	key, value      []byte
	subtree, bucket bool
	// page is the top of a subtree, or the page that holds an entry.
	page uint64
}

// cursor has what is left of a bucket, with the first item on top.
type cursor struct {
	*source
	stack []item
}

func (c *cursor) peek() *item {
	if len(c.stack) == 0 {
		return nil
	}
	return &c.stack[len(c.stack)-1]
}

func (c *cursor) pop() item {
	top := *c.peek()
	c.stack = c.stack[:len(c.stack)-1]
	return top
}

func damagedPage(id uint64, what string) error {
	return driver.Damaged(driver.ID{}, fmt.Sprintf("page %d %s", id, what))
}

// descend replaces the subtree on top by what its page holds.
func (c *cursor) descend() error {
	top := c.pop()
	id := top.page
	if id < firstPage || id >= c.End || c.seen.Has(id) {
		return damagedPage(id, "is pointed at twice, or is outside the file")
	}
	c.seen.Add(id)
	p, err := c.read(id, nil)
	if err != nil {
		return damagedPage(id, err.Error())
	}
	if flaw := p.flaw(id, top.key, c.PageSize); flaw != "" {
		return damagedPage(id, flaw)
	}
	if err := c.push(id, p); err != nil {
		return err
	}
	return c.progress(int64(p.overflow()) + 1)
}

func (c *cursor) push(id uint64, p page) error {
	leaf := p.kind() == kindLeaf
	for i := p.count() - 1; i >= 0; i-- {
		key, value, ok := p.element(i, leaf)
		if !ok {
			return damagedPage(id, "has lengths that do not add up")
		}
		if next := c.peek(); next != nil && bytes.Compare(key, next.key) >= 0 {
			return damagedPage(id, "has keys out of order")
		}
		if leaf {
			c.stack = append(c.stack, item{key: key, value: value, bucket: p.flags(i)&flagBucket != 0, page: id})
		} else {
			c.stack = append(c.stack, item{key: key, subtree: true, page: p.child(i)})
		}
	}
	return nil
}

// open returns a cursor over the bucket that an entry describes. It is empty if there is no entry.
func (s *source) open(entry *item) (*cursor, error) {
	c := &cursor{source: s}
	if entry == nil {
		return c, nil
	}
	if len(entry.value) < bucketHeaderSize {
		return nil, damagedPage(entry.page, "holds a bucket that is cut short")
	}
	root, inline := native.Uint64(entry.value), page(entry.value[bucketHeaderSize:])
	if root != 0 && len(inline) == 0 {
		c.stack = []item{{page: root, subtree: true}}
		return c, nil
	}
	if root != 0 || len(inline) < pageHeaderSize || inline.kind() != kindLeaf {
		return nil, damagedPage(entry.page, "holds a bucket that has lost its root")
	}
	if used, ok := inline.used(true); !ok || used != int64(len(inline)) {
		return nil, damagedPage(entry.page, "holds a small bucket whose lengths do not add up")
	}
	return c, c.push(entry.page, inline)
}

// trees merges the two sides of a bucket in order of key, and passes over the subtrees that they share.
func (d differ) trees(path Path, before, after *cursor) (err error) {
	for err == nil {
		was, is := before.peek(), after.peek()
		if was == nil && is == nil {
			return nil
		}
		switch order := compareItems(was, is); {
		case order == 0 && was.subtree && is.subtree && was.page == is.page:
			before.pop()
			after.pop()
		case order == 0 && was.subtree && is.subtree:
			if err = before.descend(); err == nil {
				err = after.descend()
			}
		case order <= 0 && was.subtree:
			err = before.descend()
		case order >= 0 && is.subtree:
			err = after.descend()
		case order < 0:
			err = d.entry(path, new(before.pop()), nil)
		case order > 0:
			err = d.entry(path, nil, new(after.pop()))
		default:
			err = d.entry(path, new(before.pop()), new(after.pop()))
		}
	}
	return err
}

// compareItems orders by key, and puts the end of a bucket last.
func compareItems(a, b *item) int {
	switch {
	case a == nil:
		return 1
	case b == nil:
		return -1
	}
	return bytes.Compare(a.key, b.key)
}

// entry edits one key. was or is may be nil, for a key that only the other side has.
func (d differ) entry(path Path, was, is *item) error {
	if was != nil && (is == nil || was.bucket != is.bucket) {
		if err := d.remove(path, was); err != nil || is == nil {
			return err
		}
		was = nil
	}
	switch {
	case was != nil && bytes.Equal(was.value, is.value):
		return nil
	case !is.bucket:
		return d.to.Put(path, is.key, is.value)
	}
	path = path.child(is.key)
	if isParked(path) {
		return nil
	}
	before, err := d.before.open(was)
	if err != nil {
		return err
	}
	after, err := d.after.open(is)
	if err != nil {
		return err
	}
	if err := d.to.Enter(path, native.Uint64(is.value[8:])); err != nil {
		return err
	}
	return d.trees(path, before, after)
}

func (d differ) remove(path Path, was *item) error {
	if was.bucket {
		return d.to.DeleteBucket(path.child(was.key))
	}
	return d.to.Delete(path, was.key)
}
