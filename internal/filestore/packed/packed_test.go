package packed_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/packed"
)

var name = []byte("bundles")

const keys = 1500

func key(n int) []byte { return fmt.Append(nil, "key-", n) }

// update gives fn the map in a transaction of its own.
type update func(fn func(*packed.Map, *bbolt.Bucket))

func newMap(t *testing.T, bundleBytes int) update {
	db, err := bbolt.Open(filepath.Join(t.TempDir(), "db"), 0o600, &bbolt.Options{NoSync: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	return func(fn func(*packed.Map, *bbolt.Bucket)) {
		require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
			if b := tx.Bucket(name); b != nil {
				m := packed.Open(b, name)
				m.BundleBytes = bundleBytes
				fn(m, b)
				return nil
			}
			b, err := tx.CreateBucket(name)
			require.NoError(t, err)
			m, err := packed.Create(b, name)
			m.BundleBytes = bundleBytes
			fn(m, b)
			return err
		}))
	}
}

func put(t *testing.T, m *packed.Map, r *rand.Rand, n int, model map[string]string) {
	var entries []packed.Entry
	for _, k := range r.Perm(keys)[:n] {
		e := packed.Entry{Key: key(k), Value: fmt.Append(nil, r.Uint64())}
		entries, model[string(e.Key)] = append(entries, e), string(e.Value)
	}
	require.NoError(t, m.Put(entries))
}

func requireSame(t *testing.T, m *packed.Map, model map[string]string, from []byte) {
	require.EqualValues(t, len(model), m.Len())
	require.False(t, len(model) > 0 && m.Empty())
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(model)), func(k string) bool { return k < string(from) })
	var got []string
	for from != nil {
		entries, next, err := m.From(from)
		require.NoError(t, err)
		for _, e := range entries {
			if got = append(got, string(e.Key)); model[string(e.Key)] != string(e.Value) {
				t.Fatalf("%s has the value %q", e.Key, e.Value)
			}
		}
		from = next
	}
	require.True(t, slices.Equal(want, got), "%v is not %v", got, want)
}

func TestAMapIsSortedAndKeepsItsEntries(t *testing.T) {
	t.Parallel()
	for seed, bundleBytes := range []int{1, 100, 0} {
		t.Run(fmt.Sprint(bundleBytes), func(t *testing.T) {
			in, r, model := newMap(t, bundleBytes), rand.New(rand.NewPCG(uint64(seed), 0)), map[string]string{}
			for range 30 {
				in(func(m *packed.Map, _ *bbolt.Bucket) {
					put(t, m, r, r.IntN(1<<r.IntN(11)), model)
					for range r.IntN(40) {
						k := key(r.IntN(keys))
						value, found, err := m.Get(k)
						require.NoError(t, err)
						require.Equal(t, model[string(k)], string(value))
						deleted, err := m.Delete(k)
						require.NoError(t, err)
						require.Equal(t, found, deleted)
						delete(model, string(k))
					}
					for at, n := key(r.IntN(keys)), r.IntN(1<<r.IntN(12)); n > 0; n-- {
						taken, next, err := m.Take(at)
						require.NoError(t, err)
						for _, e := range taken {
							require.Equal(t, model[string(e.Key)], string(e.Value))
							delete(model, string(e.Key))
						}
						at = next
					}
					requireSame(t, m, model, key(r.IntN(keys)))
				})
				in(func(m *packed.Map, _ *bbolt.Bucket) { requireSame(t, m, model, []byte{}) })
			}
		})
	}
}

func TestDamageGivesErrorsAndDoesNotSpread(t *testing.T) {
	t.Parallel()
	for seed := range uint64(40) {
		in, r, model := newMap(t, 200), rand.New(rand.NewPCG(seed, 0)), map[string]string{}
		in(func(m *packed.Map, b *bbolt.Bucket) {
			put(t, m, r, 100, model)
			cur := b.Cursor()
			k, v := cur.Seek(append([]byte{1}, key(r.IntN(9))...))
			k, v = bytes.Clone(k), bytes.Clone(v)
			require.NoError(t, cur.Delete())
			if spoilt := [][]byte{k, v, nil}[seed%3]; spoilt != nil {
				spoilt[r.IntN(len(spoilt))] ^= 1 << r.IntN(8)
				require.NoError(t, b.Put(k, v))
			}
		})
		refused, deleted := map[int]bool{}, map[string]bool{}
		in(func(m *packed.Map, _ *bbolt.Bucket) {
			for k := range keys {
				_, _, err := m.Get(key(k))
				refused[k] = err != nil
			}
		})
		check := func(m *packed.Map, _ *bbolt.Bucket) {
			for k := range keys {
				_, _, err := m.Get(key(k))
				require.False(t, err != nil && !refused[k] && !deleted[string(key(k))], "seed %d: the damage has spread to %s", seed, key(k))
			}
			for k, want := range model {
				if got, _, err := m.Get([]byte(k)); err != nil {
					require.ErrorIs(t, err, chain.ErrBroken)
				} else {
					require.Equal(t, want, string(got), "seed %d: it would run again", seed)
				}
			}
		}
		in(check)
		in(func(m *packed.Map, _ *bbolt.Bucket) {
			for _, k := range r.Perm(keys) {
				if found, _ := m.Delete(key(k)); found {
					delete(model, string(key(k)))
					deleted[string(key(k))] = true
				}
				if k%10 == 0 {
					_ = m.Put([]packed.Entry{{Key: append(key(k), '+')}})
				}
			}
		})
		in(check)
		in(func(m *packed.Map, _ *bbolt.Bucket) {
			for _, k := range r.Perm(keys) {
				_, _, _ = m.Take(key(k))
			}
			require.False(t, m.Empty(), "seed %d", seed)
		})
		in(check)
	}
}
