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

const keys = 600

func key(n int) []byte { return fmt.Append(nil, "key-", n) }

// model holds a packed map to a Go map. Each value is a rising number, and is stale up to expired.
type model struct {
	*testing.T
	rand             *rand.Rand
	db               *bbolt.DB
	bundleBytes      int
	values           map[string]string
	written, expired int
	// misled means that damage has failed a step, so that its transaction must be rolled back.
	damaged, misled bool
	// Map and bucket are those of the transaction that is under way.
	*packed.Map
	bucket *bbolt.Bucket
}

func newModel(t *testing.T, seed uint64, bundleBytes int) *model {
	db, err := bbolt.Open(filepath.Join(t.TempDir(), "db"), 0o600, &bbolt.Options{NoSync: true, NoGrowSync: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, db.Close()) })
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucket(name)
		require.NoError(t, err)
		_, err = packed.Create(b, name)
		return err
	}))
	return &model{T: t, rand: rand.New(rand.NewPCG(seed, 0)), db: db, bundleBytes: bundleBytes, values: map[string]string{}}
}

// update runs the steps in one transaction, and again in place if damage misleads them.
func (m *model) update(steps ...func()) {
	values, expired := maps.Clone(m.values), m.expired
	if err := m.try(false, steps); err != nil {
		m.requireDamage(err)
		m.values, m.expired, m.misled = values, expired, false
		require.NoError(m, m.try(true, steps), "an acknowledged write was refused")
	}
}

func (m *model) try(inPlace bool, steps []func()) error {
	return m.db.Update(func(tx *bbolt.Tx) error {
		m.bucket = tx.Bucket(name)
		m.Map = packed.Open(m.bucket, name)
		m.BundleBytes, m.Stale, m.InPlace = m.bundleBytes, m.stale, inPlace
		for _, step := range steps {
			step()
			if m.misled {
				return chain.ErrBroken
			}
		}
		return nil
	})
}

// value has the size of one from format 1.
func value(n int) []byte { return fmt.Appendf(nil, "%017d", n) }

func (m *model) stale(v []byte) bool { return bytes.Compare(v, value(m.expired)) <= 0 }

func (m *model) nextValue() []byte {
	m.written++
	return value(m.written)
}

// addSingles writes entries as format 1 did.
func (m *model) addSingles() {
	for _, k := range m.rand.Perm(keys)[:keys/4] {
		v := m.nextValue()
		require.NoError(m, chain.Open(m.bucket, name).Put(key(k), v))
		m.values[string(key(k))] = string(v)
	}
}

// edit sets or removes so many keys. Of every four it removes so many.
func (m *model) edit(n, removals int) {
	var edits []packed.Entry
	for _, k := range m.rand.Perm(keys)[:n] {
		e := packed.Entry{Key: key(k)}
		if m.rand.IntN(4) >= removals {
			e.Value = m.nextValue()
		}
		edits = append(edits, e)
	}
	slices.SortFunc(edits, func(a, b packed.Entry) int { return bytes.Compare(a.Key, b.Key) })
	refused := map[int]bool{}
	err := m.Edit(edits, func(i int) error {
		require.True(m, m.damaged, "a sound map refused %s", edits[i].Key)
		refused[i] = true
		return nil
	})
	if err != nil {
		m.requireDamage(err)
		m.misled = true
	}
	for i, e := range edits {
		switch {
		case refused[i]:
		case e.Value == nil:
			delete(m.values, string(e.Key))
		default:
			m.values[string(e.Key)] = string(e.Value)
		}
	}
}

func (m *model) take(at []byte, bundles int) {
	for range bundles {
		taken, next, err := m.Take(at)
		if err != nil {
			m.requireDamage(err)
			return
		}
		for _, e := range taken {
			require.Equal(m, m.values[string(e.Key)], string(e.Value))
			delete(m.values, string(e.Key))
		}
		at = next
	}
}

func (m *model) clean() {
	for at := []byte{}; at != nil && !m.InPlace && !m.misled; {
		var err error
		if at, _, err = m.Clean(at); err != nil {
			m.requireDamage(err)
			m.misled = true
		}
	}
}

func (m *model) act() {
	switch m.rand.IntN(8) {
	case 0:
		m.expired += m.rand.IntN(m.written - m.expired + 1)
		maps.DeleteFunc(m.values, func(_, v string) bool { return m.stale([]byte(v)) })
	case 1:
		m.take(key(m.rand.IntN(keys)), m.rand.IntN(1<<m.rand.IntN(8)))
	case 2:
		m.clean()
	default:
		m.edit(m.rand.IntN(1<<m.rand.IntN(10)), m.rand.IntN(5))
	}
}

func (m *model) requireDamage(err error) {
	require.ErrorIs(m, err, chain.ErrBroken)
	require.True(m, m.damaged, "a sound map reported damage")
}

// lookUp wants each answer to be right, and returns the keys that get none.
func (m *model) lookUp() (refused map[int]bool) {
	refused = map[int]bool{}
	for k := range keys {
		got, found, err := m.Get(key(k))
		if found && m.stale(got) {
			got = nil
		}
		if err != nil {
			m.requireDamage(err)
			refused[k] = true
		} else if want := m.values[string(key(k))]; want != string(got) {
			m.Fatalf("%s is %q, and should be %q: it would run again", key(k), got, want)
		}
	}
	return refused
}

// check is for a sound map.
func (m *model) check() {
	m.lookUp()
	from := key(m.rand.IntN(keys))
	want := slices.DeleteFunc(slices.Sorted(maps.Keys(m.values)), func(k string) bool { return k < string(from) })
	var got []string
	for from != nil {
		entries, next, err := m.From(from)
		require.NoError(m, err)
		for _, e := range entries {
			got = append(got, string(e.Key))
			if m.values[string(e.Key)] != string(e.Value) {
				m.Fatalf("%s has the value %q", e.Key, e.Value)
			}
		}
		from = next
	}
	require.True(m, slices.Equal(want, got), "%v is not %v", got, want)
}

// checkNothingElseIsLeft is for a sound map that has just been cleaned.
func (m *model) checkNothingElseIsLeft() {
	held := 0
	for bundle := range chain.Open(m.bucket, name).From(nil) {
		if bundle.Key != nil {
			require.Contains(m, m.values, string(bundle.Key), "a bound is the trace of a key")
			for range packed.Entries(bundle.Key, bundle.Payload) {
				held++
			}
		}
	}
	require.Len(m, m.values, held)
	require.Equal(m, held == 0, m.Empty())
}

func TestAMapIsSortedAndKeepsItsLiveEntries(t *testing.T) {
	t.Parallel()
	for seed := range uint64(6) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			m, singles := newModel(t, seed, []int{1, 100, 0}[seed%3]), seed >= 3
			if singles {
				m.update(m.addSingles)
			}
			for range 20 {
				m.update(m.check, m.act, m.act, m.act, m.check)
			}
			m.update(m.clean, m.checkNothingElseIsLeft, func() {
				if !singles { // which nothing counted
					require.EqualValues(t, len(m.values), m.Len())
				}
			})
			m.expired, m.values = m.written, nil
			m.update(m.clean, m.checkNothingElseIsLeft)
		})
	}
}

// spoil flips a bit in a bundle's bound, or one in the rest of it, or removes it.
func (m *model) spoil(how uint64) {
	cur := m.bucket.Cursor()
	k, v := cur.Seek(append([]byte{1}, key(m.rand.IntN(9))...))
	k, v = bytes.Clone(k), bytes.Clone(v)
	require.NoError(m, cur.Delete())
	spoilt := [][]byte{k, v, nil}[how]
	if how == 1 && packed.Single(v[4:]) {
		spoilt = v[:4] // the value of a single entry is checked against its row
	}
	if spoilt != nil {
		spoilt[m.rand.IntN(len(spoilt))] ^= 1 << m.rand.IntN(7)
		require.NoError(m, m.bucket.Put(k, v))
	}
	m.damaged = true
}

func TestDamageGivesErrorsAndDoesNotSpread(t *testing.T) {
	t.Parallel()
	for seed := range uint64(36) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			m, singles := newModel(t, seed, 200), seed%4 == 0
			if singles {
				m.update(m.addSingles, func() { m.edit(10, 0) })
			} else {
				m.update(func() { m.edit(keys/4, 0) })
			}
			var refused map[int]bool
			m.update(func() { m.spoil(seed % 3) })
			m.update(func() { refused = m.lookUp() })
			held := maps.Clone(m.values)
			check := func() {
				for k := range m.lookUp() {
					// Behind a broken link a key can be found, but not proved absent once it is gone.
					_, live := m.values[string(key(k))]
					gone := !live && held[string(key(k))] != "" && (seed%3 != 1 || m.linkBroken())
					require.True(t, refused[k] || gone, "the damage has spread to %s", key(k))
				}
			}
			for range 6 {
				m.update(m.act, m.act, check)
			}
			m.update(func() { m.edit(keys/2, 4) }, check, func() {
				for _, k := range m.rand.Perm(keys) {
					m.take(key(k), 1)
				}
				require.False(t, m.Empty())
			})
			m.update(check)
		})
	}
}

func (m *model) linkBroken() bool {
	for e := range chain.Open(m.bucket, name).From(nil) {
		if e.Gap {
			return true
		}
	}
	return false
}

// The bundle may be an old copy, and the key's live entry in one that is missing.
func TestAStaleEntryBehindABrokenLinkProvesNothing(t *testing.T) {
	t.Parallel()
	m := newModel(t, 0, 1)
	m.update(func() {
		m.edit(keys, 0)
		m.expired = m.written
		require.NoError(t, m.bucket.Delete(append([]byte{1}, key(101)...)))
		_, _, err := m.Get(key(102))
		require.ErrorIs(t, err, chain.ErrBroken, "it would run again")
	})
}

// Format 1 left a bundle's bound as it was when that key was removed.
func TestCleanLowersABoundThatIsNoKey(t *testing.T) {
	t.Parallel()
	m := newModel(t, 0, 100)
	m.update(func() {
		m.edit(keys, 0)
		cur := m.bucket.Cursor()
		cur.Last()
		bound, _ := cur.Prev()
		// The same is left beside damage, which here passes.
		last, sound := cur.Next()
		last, sound, bound = bytes.Clone(last), bytes.Clone(sound), bytes.Clone(bound[1:])
		require.NoError(t, m.bucket.Put(last, sound[:len(sound)-1]))
		require.NoError(t, m.Edit([]packed.Entry{{Key: bound}}, nil))
		require.NoError(t, m.bucket.Put(last, sound))
		delete(m.values, string(bound))
	}, m.clean, m.checkNothingElseIsLeft)
}
