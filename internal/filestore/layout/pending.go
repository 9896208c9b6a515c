package layout

// Keys are random, so in a large store each new one rewrites a page of the index. The
// checkpoints of a busy store put their pointers in the pending index instead, which is small
// and dense. Once that holds several checkpoints' worth, each checkpoint merges one range of it
// into the scopes' buckets, and so has many keys for each page.
//
//   - A key has its live pointer in one of the two, and is absent only if both prove so. It
//     moves in one commit, and only towards its scope.
//   - The bucket exists exactly while the file has FeaturePending. A copy of the file has neither.

import (
	"bytes"
	"math"
	"strings"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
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
		b.FillPercent = 1 // a checkpoint rewrites nearly every page, so room to spare would only be written again
		t.cached.pending = t.openIndex(b, PendingBucket)
		return t.cached.pending, nil
	}
	if GetHeader(t.Tx, FormatKey, &f) != nil || f.Features&FeaturePending != 0 {
		return nil, chain.ErrBroken
	}
	t.cached.noPending = true
	return nil, nil
}

func (t *Table) createPending() (*packed.Map, error) {
	b, err := t.Tx.CreateBucket(PendingBucket)
	if err != nil {
		return nil, err
	}
	if _, err := packed.Create(b, PendingBucket); err != nil {
		return nil, err
	}
	t.cached.noPending = false
	if err := SetFeature(t.Tx, FeaturePending, true); err != nil {
		return nil, err
	}
	return t.pending()
}

func (t *Table) dropPendingIfEmpty(pending *packed.Map) error {
	if !pending.Empty() {
		return nil
	}
	t.cached.pending = nil
	if err := boltfile.DeleteEmptied(t.Tx.Cursor().Bucket(), PendingBucket); err != nil {
		return err
	}
	return SetFeature(t.Tx, FeaturePending, false)
}

// ApplyWithPending is Apply that uses the pending index: it adds the step's new keys there if
// the step says so, and merges up to twice as many keys as the step links, from *from on. It
// leaves in *from where to go on. bundleBytes is as in package packed.
func (t *Table) ApplyWithPending(s *Step, from *[]byte, bundleBytes int) error {
	t.bundleBytes = bundleBytes
	if err := t.apply(s, s.MaxPending > 0); err != nil {
		return err
	}
	pending, err := t.pending()
	if pending == nil {
		return err
	}
	keep := uint64(s.MaxPending)
	if keep > 0 {
		// A checkpoint rewrites all of the pending index, and its share of the rest. This
		// size makes the two equal, and their sum the least.
		e := t.Expiry()
		keep = max(keep, uint64(math.Sqrt(float64(max(e.Live(&t.Head).Total(), 0))*float64(s.Links))))
	}
	var taken []packed.Entry
	for len(taken) < 2*len(s.Link) && (keep == 0 || pending.Len() > keep) {
		entries, next, err := pending.Take(*from)
		if err != nil {
			return err
		}
		taken, *from = appendCopies(taken, entries), next
		if next == nil {
			break
		}
	}
	t.countRemoved(pending)
	if err := t.merge(taken); err != nil {
		return err
	}
	return t.dropPendingIfEmpty(pending)
}

// appendCopies copies the entries' keys, which last only until their map's next call.
func appendCopies(dst, entries []packed.Entry) []packed.Entry {
	size := 0
	for _, e := range entries {
		size += len(e.Key)
	}
	keys := make([]byte, 0, size)
	for _, e := range entries {
		keys = append(keys[len(keys):], e.Key...)
		dst = append(dst, packed.Entry{Key: keys, Value: e.Value})
	}
	return dst
}

// merge puts entries of the pending index, which are in order, in their scopes' buckets.
func (t *Table) merge(entries []packed.Entry) error {
	scopes := make([]string, len(entries))
	var last []byte
	for i, e := range entries {
		scope, key, _ := bytes.Cut(e.Key, []byte{0, 0})
		if i > 0 && bytes.Equal(scope, last) {
			scopes[i] = scopes[i-1]
		} else {
			scopes[i] = ParsePendingKey(e.Key).Scope
		}
		entries[i].Key, last = key, scope
	}
	return t.editScopes(entries, func(i int) string { return scopes[i] }, func(int) error { return chain.ErrBroken })
}

// MergeBundle puts the keys of one entry of another file's pending index in their scopes'
// buckets, and returns how many there were.
func (t *Table) MergeBundle(key, value []byte) (keys int, err error) {
	bundle, ok := chain.Parse(key, value)
	if !ok {
		return 0, nil
	}
	var entries []packed.Entry
	for e, err := range packed.Entries(bundle.Key, bundle.Payload) {
		if err != nil {
			return 0, err
		}
		if !t.stale(e.Value) {
			entries = append(entries, packed.Entry{Key: bytes.Clone(e.Key), Value: e.Value})
		}
	}
	return len(entries), t.merge(entries)
}
