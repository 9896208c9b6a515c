package layout

import (
	"bytes"

	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

// KeyWalk visits every key in the file, a page in each transaction. It takes the running
// keys, then the pending ones, then those of each scope, which is where pending keys move.
// So it misses no key that nobody writes meanwhile. A broken link ends it with an error.
type KeyWalk struct {
	// Visit must not keep key.
	Visit func(scope string, key []byte)

	stage      walkStage
	scope, key []byte // where the next page starts
	left       int    // how many more keys this page takes
}

type walkStage uint8

const (
	walkRunning walkStage = iota
	walkPending
	walkScopes
	walkDone
)

// Done reports whether every key has been visited.
func (w *KeyWalk) Done() bool { return w.stage == walkDone }

// Next visits about so many keys. It must not be called after an error.
func (w *KeyWalk) Next(t *Table, keys int) error {
	w.left = keys
	stages := [...]func(*Table) error{w.running, w.pending, w.scopes}
	for !w.Done() {
		if err := stages[w.stage](t); err != nil || w.key != nil {
			return err
		}
		w.stage++
	}
	return nil
}

func (w *KeyWalk) running(t *Table) error {
	return w.follow(t.running(), func(key []byte) {
		id, _, _ := CutID(key)
		w.Visit(id.Scope, []byte(id.Key))
	})
}

func (w *KeyWalk) pending(t *Table) error {
	index, err := t.pending()
	if index == nil {
		w.key = nil
		return err
	}
	return w.index(index, func(key []byte) {
		id := ParsePendingKey(key)
		w.Visit(id.Scope, []byte(id.Key))
	})
}

// index goes on from w.key, and leaves it nil if the map ends within the page.
func (w *KeyWalk) index(index *packed.Map, visit func(key []byte)) error {
	for {
		entries, next, err := index.From(w.key)
		for _, e := range entries {
			visit(e.Key)
		}
		w.key, w.left = next, w.left-max(len(entries), 1)
		if err != nil || next == nil || w.left <= 0 {
			return err
		}
	}
}

func (w *KeyWalk) scopes(t *Table) error {
	// A look-up finds a scope by its bucket, so an old page of names must not hide one here.
	buckets := t.Tx.Bucket(ScopesBucket).Cursor()
	bucket, _ := buckets.Seek(w.scope)
	for name, err := range t.chain(NamesBucket).Keys(w.scope) {
		if err != nil || !bytes.Equal(name, bucket) {
			return chain.ErrBroken
		}
		bucket, _ = buckets.Next()
		if !bytes.Equal(name, w.scope) {
			w.scope, w.key = bytes.Clone(name), nil
		}
		scope := string(name)
		keys, _ := t.scope(scope)
		if keys == nil {
			return chain.ErrBroken
		}
		if err := w.index(keys, func(key []byte) { w.Visit(scope, key) }); err != nil || w.key != nil {
			return err
		}
	}
	if bucket != nil {
		return chain.ErrBroken
	}
	w.key = nil
	return nil
}

// follow goes on from w.key, and leaves it nil if the chain ends within the page.
func (w *KeyWalk) follow(c chain.Chain, visit func(key []byte)) error {
	for key, err := range c.Keys(w.key) {
		if err != nil {
			return err
		}
		if w.left <= 0 {
			w.key = bytes.Clone(key)
			return nil
		}
		w.left--
		visit(key)
	}
	w.key = nil
	return nil
}
