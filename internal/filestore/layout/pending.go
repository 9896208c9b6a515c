package layout

// Keys are random, so in a large store each new one rewrites a page of the index. The
// checkpoints of a busy store put their pointers in the pending index instead, which is small
// and dense. Once that holds several checkpoints' worth, each checkpoint merges one range of it
// into the scopes' buckets, and so has many keys for each page.
//
//   - A key has its pointer in one of the two, and is absent only if both prove so. It moves
//     in one commit, and only towards its scope.
//   - The bucket exists exactly while the file has FeaturePending. A copy of the file has neither.

import (
	"errors"
	"strings"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// appendPendingKey gives the keys the order of ID.Compare.
func appendPendingKey(dst []byte, id driver.ID) []byte {
	return append(append(append(dst, strings.ReplaceAll(id.Scope, "\x00", "\x00\x01")...), 0, 0), id.Key...)
}

// ParsePendingKey returns the ID that a key of the pending index stands for.
func ParsePendingKey(name []byte) driver.ID {
	scope, key, _ := strings.Cut(string(name), "\x00\x00")
	return driver.ID{Scope: strings.ReplaceAll(scope, "\x00\x01", "\x00"), Key: key}
}

// pending returns the pending index, or nil if there is none. With a nil error, that is certain.
func (t *Table) pending() (_ *packed.Map, err error) {
	if t.cached.pending != nil || t.cached.noPending {
		return t.cached.pending, nil
	}
	defer chain.Unreadable(&err)
	var f Format
	if b := t.Tx.Bucket(PendingBucket); b != nil {
		t.cached.pending = packed.Open(b, PendingBucket)
		return t.cached.pending, nil
	}
	if GetHeader(t.Tx, FormatKey, &f) != nil || f.Features&FeaturePending != 0 {
		return nil, chain.ErrBroken
	}
	t.cached.noPending = true
	return nil, nil
}

func (t *Table) findPending(id driver.ID) (pointer []byte, found bool, err error) {
	index, err := t.pending()
	if index == nil {
		return nil, false, err
	}
	return index.Get(t.pendingKey(id))
}

// deletePending removes a key if it can be found. One that damage hides reads as damaged, and not as absent.
func (t *Table) deletePending(id driver.ID) (found bool, err error) {
	if index, _ := t.pending(); index != nil {
		found, err = index.Delete(t.pendingKey(id))
		if found {
			return true, err
		}
	}
	return false, nil
}

// addPending puts the keys of rows that had no pointer in the pending index.
func (t *Table) addPending(changes []*Change, bundleBytes int) error {
	if len(changes) == 0 {
		return nil
	}
	size := 0
	for _, c := range changes {
		size += len(c.Scope) + 2 + len(c.Key) + PointerSize
	}
	b, entries := make([]byte, 0, size), make([]packed.Entry, len(changes))
	for i, c := range changes {
		b = appendPointer(appendPendingKey(b[len(b):], c.ID), &c.Row)
		entries[i] = packed.Entry{Key: b[:len(b)-PointerSize], Value: b[len(b)-PointerSize:]}
	}
	index, err := t.pending()
	if index == nil && err == nil {
		index, err = t.createPending()
	}
	if err != nil {
		return err
	}
	index.BundleBytes = bundleBytes
	return index.Put(entries)
}

func (t *Table) createPending() (*packed.Map, error) {
	b, err := t.Tx.CreateBucket(PendingBucket)
	if err != nil {
		return nil, err
	}
	t.cached.pending, err = packed.Create(b, PendingBucket)
	t.cached.noPending = false
	return t.cached.pending, errors.Join(err, SetFeature(t.Tx, FeaturePending, true))
}

// mergePending moves about so many keys into their scopes' buckets, while more than keep are
// pending. It starts at *from, and leaves there where to go on, which is nil after the end.
func (t *Table) mergePending(from *[]byte, keys, keep int) error {
	index, err := t.pending()
	if index == nil {
		return err
	}
	for keys > 0 && (keep == 0 || index.Len() > uint64(keep)) {
		entries, next, err := index.Take(*from)
		if err != nil {
			return err
		}
		for i, e := range entries {
			yield(i)
			if err := t.point(ParsePendingKey(e.Key), e.Value); err != nil {
				return err
			}
		}
		*from, keys = next, keys-max(len(entries), 1)
		if next == nil {
			break
		}
	}
	if !index.Empty() {
		return nil
	}
	t.cached.pending, *from = nil, nil
	return errors.Join(t.file.DeleteEmptied(t.Tx.Cursor().Bucket(), PendingBucket), SetFeature(t.Tx, FeaturePending, false))
}

// ApplyWithPending is Apply that uses the pending index: it adds the step's new keys there if
// the step says so, and merges up to twice as many keys as the step links, from *from on.
// bundleBytes is as in package packed.
func (t *Table) ApplyWithPending(s *Step, from *[]byte, bundleBytes int) error {
	rest := *s
	var newKeys []*Change
	if s.MaxPending > 0 {
		rest.Link = nil
		for _, c := range s.Link {
			if Indexed(c.State) && c.Was.State == driver.Absent {
				newKeys = append(newKeys, c)
			} else {
				rest.Link = append(rest.Link, c)
			}
		}
	}
	if err := t.Apply(&rest); err != nil {
		return err
	}
	if err := t.addPending(newKeys, bundleBytes); err != nil {
		return err
	}
	return t.mergePending(from, 2*len(s.Link), s.MaxPending)
}

// MergeBundle puts the keys of one entry of another file's pending index in their scopes'
// buckets, and returns how many there were.
func (t *Table) MergeBundle(key, value []byte) (keys int, err error) {
	bundle, ok := chain.Parse(key, value)
	if !ok {
		return 0, nil
	}
	for e, err := range packed.Entries(bundle.Key, bundle.Payload) {
		if err != nil {
			return keys, err
		}
		if err := t.point(ParsePendingKey(e.Key), e.Value); err != nil {
			return keys, err
		}
		keys++
	}
	return keys, nil
}
