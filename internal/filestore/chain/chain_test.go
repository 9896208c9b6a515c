package chain_test

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/chain"
)

var name = []byte("scope")

// newChain returns a function that runs fn on one chain, in a transaction of its own.
func newChain(t *testing.T) func(fn func(chain.Chain, *bbolt.Bucket)) {
	db, err := bbolt.Open(filepath.Join(t.TempDir(), "db"), 0o600, &bbolt.Options{NoSync: true, NoGrowSync: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return func(fn func(chain.Chain, *bbolt.Bucket)) {
		require.NoError(t, db.Update(func(tx *bbolt.Tx) (err error) {
			if tx.Bucket(name) == nil {
				b, err := tx.CreateBucket(name)
				require.NoError(t, err)
				_, err = chain.Create(b, name)
				require.NoError(t, err)
			}
			fn(chain.Open(tx.Bucket(name), name), tx.Bucket(name))
			return nil
		}))
	}
}

func gaps(c chain.Chain) (keys []string) {
	for e := range c.From(nil) {
		if e.Gap {
			keys = append(keys, string(e.Key))
		}
	}
	return keys
}

// Runs of deletions empty whole pages within a transaction, which bbolt's cursor handles badly.
func TestAChainBehavesAsAMap(t *testing.T) {
	t.Parallel()
	in, model, r := newChain(t), map[string]string{}, rand.New(rand.NewPCG(1, 2))
	const keys = 400
	key := func(i int) string { return fmt.Sprintf("\x00%04d", i%keys) }
	for round := range 60 {
		in(func(c chain.Chain, b *bbolt.Bucket) {
			for range 4 {
				start, n, remove := r.IntN(keys), r.IntN(keys+keys/4), r.IntN(2) == 0
				for i := start; i < start+n; i++ {
					payload, found, err := c.Get([]byte(key(i)))
					require.NoError(t, err)
					require.Equal(t, model[key(i)], string(payload))
					require.Equal(t, model[key(i)] != "", found)
					if !remove {
						model[key(i)] = fmt.Sprintf("%100d", round)
						require.NoError(t, c.Put([]byte(key(i)), []byte(model[key(i)])))
					} else if delete(model, key(i)); found {
						require.NoError(t, c.Delete([]byte(key(i))))
					}
				}
				require.Equal(t, len(model) == 0, c.Empty())
			}
			require.Empty(t, gaps(c))

			var read []string
			reader := chain.NewReader(name)
			require.NoError(t, b.ForEach(func(k, v []byte) error {
				if e, ok := reader.Next(k, v); ok {
					require.False(t, e.Gap)
					read = append(read, string(e.Key))
				}
				return nil
			}))
			end, _ := reader.Next(nil, nil)
			require.False(t, end.Gap)
			require.Equal(t, slices.Sorted(maps.Keys(model)), read)
		})
	}
}

func TestAHiddenKeyIsNeverAbsent(t *testing.T) {
	t.Parallel()
	for _, hidden := range []string{"b", "d", "f"} {
		newChain(t)(func(c chain.Chain, b *bbolt.Bucket) {
			for _, key := range []string{"b", "d", "f"} {
				require.NoError(t, c.Put([]byte(key), nil))
			}
			require.NoError(t, b.Delete([]byte("\x01"+hidden)))

			// Nor does removing its neighbours mend the link.
			for _, key := range []string{"b", "d", "f"} {
				if key != hidden {
					require.NoError(t, c.Delete([]byte(key)))
				}
				_, _, err := c.Get([]byte(hidden))
				require.ErrorIs(t, err, chain.ErrBroken)
				require.ErrorIs(t, c.Put([]byte(hidden), nil), chain.ErrBroken)
				require.Len(t, gaps(c), 1)
				require.False(t, c.Empty())
			}
		})
	}
}

func TestARunOfDeletionsStopsAtAKeyThatStaysAndMendsNoLink(t *testing.T) {
	t.Parallel()
	newChain(t)(func(c chain.Chain, b *bbolt.Bucket) {
		keys := func(letters string) [][]byte { return bytes.Split([]byte(letters), nil) }
		for _, key := range keys("abcdefgh") {
			require.NoError(t, c.Put(key, key))
		}
		deleted, err := c.DeleteRun(keys("abd"))
		require.NoError(t, err)
		require.Equal(t, 2, deleted)
		require.Empty(t, gaps(c))

		require.NoError(t, b.Delete([]byte("\x01f")))
		deleted, err = c.DeleteRun(keys("deg"))
		require.NoError(t, err)
		require.Equal(t, 3, deleted)
		require.Equal(t, []string{"h"}, gaps(c))
	})
}

func TestAForcedKeyIsFoundAndMendsNothing(t *testing.T) {
	t.Parallel()
	for _, forced := range []string{"c", "e"} {
		newChain(t)(func(c chain.Chain, b *bbolt.Bucket) {
			for _, key := range []string{"b", "d", "f"} {
				require.NoError(t, c.Force([]byte(key), nil))
			}
			require.Empty(t, gaps(c))
			require.NoError(t, b.Delete([]byte("\x01d")))

			require.NoError(t, c.Force([]byte(forced), []byte("kept")))
			payload, _, err := c.Get([]byte(forced))
			require.NoError(t, err)
			require.Equal(t, "kept", string(payload))
			_, _, err = c.Get([]byte("d"))
			require.ErrorIs(t, err, chain.ErrBroken)

			require.NoError(t, c.Delete([]byte(forced)))
			_, _, err = c.Get([]byte("d"))
			require.ErrorIs(t, err, chain.ErrBroken)
		})
	}
}

func TestABrokenLinkCostsOnlyTheKeysBesideIt(t *testing.T) {
	t.Parallel()
	newChain(t)(func(c chain.Chain, b *bbolt.Bucket) {
		for _, key := range []string{"b", "d", "f"} {
			require.NoError(t, c.Put([]byte(key), []byte(key)))
		}
		require.NoError(t, b.Delete([]byte("\x01d")))
		for key, want := range map[string]bool{"a": false, "b": true, "f": true, "g": false} {
			_, found, err := c.Get([]byte(key))
			require.NoError(t, err)
			require.Equal(t, want, found)
		}
	})
}

func TestOneChainsPagesDoNotPassForAnothers(t *testing.T) {
	t.Parallel()
	newChain(t)(func(_ chain.Chain, b *bbolt.Bucket) {
		_, _, err := chain.Open(b, []byte("other")).Get([]byte("k"))
		require.ErrorIs(t, err, chain.ErrBroken)
	})
}

func TestKeysNeverPassOverAKey(t *testing.T) {
	t.Parallel()
	const keys = 200
	path := filepath.Join(t.TempDir(), "db")
	key := func(i int) []byte { return fmt.Appendf(nil, "key-%04d", i) }
	in := func(fn func(*bbolt.Tx) error) error {
		db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, PageSize: 4096})
		require.NoError(t, err)
		return errors.Join(db.Update(fn), db.Close())
	}
	require.NoError(t, in(func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucket(name)
		require.NoError(t, err)
		c, err := chain.Create(b, name)
		for i := range keys {
			err = errors.Join(err, c.Put(key(i), make([]byte, 100)))
		}
		return err
	}))
	met := 0
	walk := func(tx *bbolt.Tx) error {
		for _, err := range chain.Open(tx.Bucket(name), name).Keys(key(2)) {
			if err != nil {
				return err
			}
			met++
		}
		return nil
	}
	require.NoError(t, in(walk))
	require.Equal(t, keys-2, met)

	// The branch page, which comes after the leaves, now says that the second leaf starts at key 1.
	data, err := os.ReadFile(path)
	require.NoError(t, err)
	second := 0
	for bytes.Count(data, key(second)) == 1 {
		second++
	}
	copy(data[bytes.LastIndex(data, key(second)):], key(1))
	require.NoError(t, os.WriteFile(path, data, 0o600))
	require.ErrorIs(t, in(walk), chain.ErrBroken)
}

func TestAWriteAmongDisorderedKeysCopiesNoEntry(t *testing.T) {
	t.Parallel()
	const keys = 24
	key := func(i int) []byte { return fmt.Appendf(nil, "key %03d", i) }
	update := func(path string, fn func(*bbolt.Tx) error) {
		db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true, NoGrowSync: true})
		require.NoError(t, err)
		require.NoError(t, errors.Join(db.Update(fn), db.Close()))
	}
	path := filepath.Join(t.TempDir(), "db")
	update(path, func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucket(name)
		require.NoError(t, err)
		c, err := chain.Create(b, name)
		for i := 0; i < keys && err == nil; i += 2 {
			err = c.Put(key(i), nil)
		}
		return err
	})
	sound, err := os.ReadFile(path)
	require.NoError(t, err)

	r := rand.New(rand.NewPCG(3, 4))
	for round := range 8 * keys {
		spoilt := bytes.ReplaceAll(sound, key(2*r.IntN(keys/2)), bytes.Repeat([]byte{byte(round % 2 * 0xff)}, len(key(0))))
		require.NoError(t, os.WriteFile(path, spoilt, 0o600))
		update(path, func(tx *bbolt.Tx) error {
			c := chain.Open(tx.Bucket(name), name).Kept()
			for _, i := range r.Perm(keys) {
				write := func(key []byte) error { return c.Put(key, nil) }
				if i%2 == 0 {
					write = c.Delete
				}
				if i%4 == 0 && round%3 == 0 {
					require.NoError(t, c.Force(key(i), []byte("forced")))
					payload, _, err := c.Get(key(i))
					require.True(t, err != nil || string(payload) == "forced", "%q reads as it was", key(i))
				} else if err := write(key(i)); err != nil {
					require.ErrorIs(t, err, chain.ErrBroken)
				}
				seen := map[string]bool{}
				require.NoError(t, tx.Bucket(name).ForEach(func(k, _ []byte) error {
					require.False(t, seen[string(k)], "%q is there twice", k)
					seen[string(k)] = true
					return nil
				}))
			}
			return nil
		})
	}
}

// A search among keys that are out of order ends in the wrong place. Storing a key there would
// leave the link at its right place whole, and that link would prove it absent.
func TestAKeyForcedAmongDisorderedKeysNeverReadsAsAbsent(t *testing.T) {
	keyOf := func(i int) []byte { return fmt.Appendf(nil, "key-%03d", i) }
	const keys = 24
	for blank := 0; blank < keys; blank += 2 {
		path := filepath.Join(t.TempDir(), "chain.db")
		update := func(fn func(*bbolt.Tx)) {
			db, err := bbolt.Open(path, 0o600, &bbolt.Options{NoSync: true})
			require.NoError(t, err)
			defer db.Close()
			require.NoError(t, db.Update(func(tx *bbolt.Tx) error { fn(tx); return nil }))
		}
		update(func(tx *bbolt.Tx) {
			b, err := tx.CreateBucket(name)
			require.NoError(t, err)
			c, err := chain.Create(b, name)
			require.NoError(t, err)
			for i := 0; i < keys; i += 2 {
				require.NoError(t, c.Put(keyOf(i), nil))
			}
		})
		file, err := os.ReadFile(path)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(path, bytes.ReplaceAll(file, keyOf(blank), make([]byte, len(keyOf(blank)))), 0o600))

		update(func(tx *bbolt.Tx) {
			c := chain.Open(tx.Bucket(name), name).Kept()
			for last := 1; last < keys; last += 2 {
				require.NoError(t, c.Force(keyOf(last), nil))
				for i := 1; i <= last; i += 2 {
					_, found, err := c.Get(keyOf(i))
					require.True(t, found || err != nil, "with key %d blank, key %d would run again", blank, i)
				}
			}
		})
	}
}
