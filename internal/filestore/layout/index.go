package layout

import (
	"errors"
	"runtime"

	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// index brings the pointers of rows up to date. With toPending, keys that had no pointer go
// to the pending index. The changes may have been acknowledged, so a broken index cannot refuse
// them: a key that would then read as absent, or as it was before, is barred.
func (t *Table) index(changes []*Change, toPending bool) error {
	pending, err := t.pending()
	if pending == nil && toPending {
		if err != nil {
			return err
		}
		if pending, err = t.createPending(); err != nil {
			return err
		}
	}
	var (
		buf                   = make([]byte, 0, 80*len(changes))
		pendingEdits, inScope []packed.Entry
		scoped                []*Change // a change for each of inScope
	)
	// part returns what fill appends to buf.
	part := func(fill func([]byte) []byte) []byte {
		start := len(buf)
		buf = fill(buf)
		return buf[start:len(buf):len(buf)]
	}
	for _, c := range changes {
		if !Indexed(c.State) && !Indexed(c.Was.State) {
			continue
		}
		var pointer []byte
		if Indexed(c.State) {
			pointer = part(func(b []byte) []byte { return appendPointer(b, &c.Row) })
		}
		var edit packed.Entry
		if pending != nil {
			edit.Key = part(func(b []byte) []byte { return appendPendingKey(b, c.ID) })
		}
		if toPending && !Indexed(c.Was.State) {
			edit.Value = pointer
		} else {
			key := part(func(b []byte) []byte { return append(b, c.Key...) })
			inScope, scoped = append(inScope, packed.Entry{Key: key, Value: pointer}), append(scoped, c)
		}
		if pending != nil {
			pendingEdits = append(pendingEdits, edit)
		}
	}
	if pending != nil {
		// A pointer that cannot be removed is overruled by its scope's, or leads to no row, which a read reports.
		err := t.edit(pending, pendingEdits, func(i int) error {
			if pendingEdits[i].Value != nil {
				return chain.ErrBroken
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	return t.editScopes(inScope, func(i int) string { return scoped[i].Scope }, func(i int) error {
		if inScope[i].Value == nil {
			return nil
		}
		return t.bar(scoped[i].ID)
	})
}

// editScopes makes edits that are in the order of their IDs, each in the scope that scopeOf
// gives it. refused is as in package packed.
func (t *Table) editScopes(edits []packed.Entry, scopeOf func(i int) string, refused func(i int) error) error {
	for first, end := 0, 0; first < len(edits); first = end {
		name := scopeOf(first)
		for end < len(edits) && scopeOf(end) == name {
			end++
		}
		if err := t.editScope(name, edits[first:end], func(i int) error { return refused(first + i) }); err != nil {
			return err
		}
	}
	return nil
}

// editScope makes a scope's bucket with its first key, and removes it with its last.
func (t *Table) editScope(name string, edits []packed.Entry, refused func(i int) error) error {
	scope, err := t.scope(name)
	for i := 0; i < len(edits) && scope == nil && err == nil; i++ {
		if edits[i].Value != nil {
			scope, err = t.createScope(name)
		}
	}
	if errors.Is(err, chain.ErrBroken) {
		for i := range edits {
			if err := refused(i); err != nil {
				return err
			}
		}
		return nil
	}
	if scope == nil || err != nil {
		return err
	}
	if err := t.edit(scope, edits, refused); err != nil {
		return err
	}
	return t.dropIfEmpty(name, scope)
}

// edit lets callers run between parts of a long list: see yield.
func (t *Table) edit(index *packed.Map, edits []packed.Entry, refused func(i int) error) error {
	const part = 128
	index.BundleBytes, index.InPlace = t.bundleBytes, t.InPlace
	defer t.countRemoved(index)
	for first := 0; first < len(edits); first += part {
		if first > 0 {
			runtime.Gosched()
		}
		if err := index.Edit(edits[first:min(first+part, len(edits))], func(i int) error { return refused(first + i) }); err != nil {
			return err
		}
	}
	return nil
}

func (t *Table) countRemoved(index *packed.Map) {
	t.removed += index.Removed
	index.Removed = 0
}

func (t *Table) createScope(name string) (*packed.Map, error) {
	key := []byte(name)
	if err := t.chain(NamesBucket).Put(key, nil); err != nil {
		return nil, err
	}
	b, err := t.Tx.Bucket(ScopesBucket).CreateBucket(key)
	if err != nil {
		return nil, err
	}
	if _, err := packed.Create(b, key); err != nil {
		return nil, err
	}
	return t.scope(name)
}

func (t *Table) dropIfEmpty(name string, scope *packed.Map) error {
	if !scope.Empty() {
		return nil
	}
	t.cached.scope = nil
	if err := boltfile.DeleteEmptied(t.Tx.Bucket(ScopesBucket), []byte(name)); err != nil {
		return err
	}
	if err := t.chain(NamesBucket).Delete([]byte(name)); !errors.Is(err, chain.ErrBroken) {
		return err
	}
	return nil // a name without a bucket reads as damage
}
