package onceward

// Most requests bring a new key, and proving one absent reads a random page of the index.
// With a journal nothing else on a request's way needs that page, so a busy store keeps a
// filter of the keys in its file. The filter never lacks one of them:
//
//   - It is put in place between two commits. Each later commit adds the keys that it
//     writes, before they can be seen.
//   - It is asked only after a walk that began later has added the rest, and found no
//     link broken. Each key was either there for the whole walk, or written meanwhile.
//   - It is dropped before another file takes the place of this one.
//
// It is also dropped when a checkpoint finds the index broken, so that new keys at that
// place are refused before their work runs.

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/bloom"
	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/chain"
	"github.com/onceward/onceward/internal/storage"
)

const (
	// A look-up costs as much as a walk over several dozen keys. So a roster is made once
	// the look-ups that it would have spared have cost more than it does, and made again
	// when it has grown so full that the same is true.
	keysAMiss = 16
	minMisses = 1024
	// rosterPage is how many keys one read transaction of the walk takes.
	rosterPage = 4096
)

// roster's methods may be called on nil, which knows of no key that it is absent.
type roster struct {
	keys  *bloom.Filter
	whole atomic.Bool
}

func (r *roster) add(id storage.ID) {
	if r != nil {
		r.keys.Add(id)
	}
}

func (r *roster) lacks(id storage.ID) bool { return r != nil && r.whole.Load() && r.keys.Lacks(id) }

// keepRoster makes a roster if that pays. Without one, as in a damaged file, every key is looked up.
func (f *file) keepRoster(ctx context.Context) {
	if f.misses.Load() >= minMisses+f.head.Load().total()/keysAMiss {
		_ = f.makeRoster(ctx)
		f.misses.Store(0)
	}
}

func (f *file) makeRoster(ctx context.Context) error {
	w, err := f.beginRoster(ctx)
	for err == nil && !w.whole.Load() {
		err = cmp.Or(w.next(rosterPage), ctx.Err())
	}
	return err
}

// rollCall adds the running keys to a roster, then those in the tray, and then those of
// each scope, which is where the tray's keys move.
type rollCall struct {
	*roster
	db *boltfile.File
	// scope is nil until the tray is done. With key, it is where the next page starts.
	scope, key []byte
	inTray     bool
	left       int
}

func (f *file) beginRoster(ctx context.Context) (*rollCall, error) {
	r := &roster{keys: bloom.New(f.head.Load().total())}
	err := f.db.Update(ctx, func(*bbolt.Tx) error {
		f.roster.Store(r)
		return errNothing
	}, nil)
	if !errors.Is(err, errNothing) {
		return nil, err
	}
	return &rollCall{roster: r, db: f.db}, nil
}

// next walks over so many keys. It must not be called after an error.
func (w *rollCall) next(keys int) error {
	w.left = keys
	return w.db.Peek(func(tx *bbolt.Tx) error { return w.page(&table{tx: tx}) })
}

func (w *rollCall) page(t *table) error {
	if w.scope == nil && !w.inTray {
		err := w.follow(t.running(), func(key []byte) {
			id, _, _ := cutID(key)
			w.add(id)
		})
		if err != nil || w.key != nil {
			return err
		}
		w.inTray = true
	}
	if w.inTray {
		if err := w.followTray(t); err != nil || w.key != nil {
			return err
		}
		w.scope, w.inTray = []byte{}, false
	}
	// A look-up finds a scope by its bucket, so an old page of names must not hide one here.
	buckets := t.tx.Bucket(scopesBucket).Cursor()
	bucket, _ := buckets.Seek(w.scope)
	for name, err := range t.chain(namesBucket).Keys(w.scope) {
		if err != nil || !bytes.Equal(name, bucket) {
			return chain.ErrBroken
		}
		bucket, _ = buckets.Next()
		if !bytes.Equal(name, w.scope) {
			w.scope, w.key = bytes.Clone(name), nil
		}
		scope := string(name)
		keys, found, _ := t.scope(scope)
		if !found {
			return chain.ErrBroken
		}
		if err := w.follow(keys, func(key []byte) { w.keys.AddKey(scope, key) }); err != nil || w.key != nil {
			return err
		}
	}
	if bucket != nil {
		return chain.ErrBroken
	}
	w.whole.Store(true)
	return nil
}

// followTray is follow for the tray.
func (w *rollCall) followTray(t *table) error {
	tr, err := t.tray()
	if tr == nil {
		w.key = nil
		return err
	}
	for {
		entries, next, err := tr.From(w.key)
		for _, e := range entries {
			w.add(parseName(e.Key))
		}
		if w.key, w.left = next, w.left-len(entries); err != nil || next == nil || w.left <= 0 {
			return err
		}
	}
}

// follow goes on from w.key, and leaves it nil if the chain ends within the page.
func (w *rollCall) follow(c chain.Chain, add func(key []byte)) error {
	for key, err := range c.Keys(w.key) {
		if err != nil {
			return err
		}
		if w.left--; w.left < 0 {
			w.key = bytes.Clone(key)
			return nil
		}
		add(key)
	}
	w.key = nil
	return nil
}
