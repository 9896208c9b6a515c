package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore/appdata"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// anyCursor and anyBucket are the methods that bbolt's types and ours share.
type anyCursor interface {
	First() (key, value []byte)
	Last() (key, value []byte)
	Next() (key, value []byte)
	Prev() (key, value []byte)
	Seek(seek []byte) (key, value []byte)
	Delete() error
}

type anyBucket[B any, C anyCursor] interface {
	comparable
	Get(key []byte) []byte
	Put(key, value []byte) error
	Delete(key []byte) error
	Bucket(name []byte) B
	CreateBucket(name []byte) (B, error)
	CreateBucketIfNotExists(name []byte) (B, error)
	DeleteBucket(name []byte) error
	MoveBucket(name []byte, to B) error
	Sequence() uint64
	SetSequence(n uint64) error
	NextSequence() (uint64, error)
	ForEach(fn func(key, value []byte) error) error
	ForEachBucket(fn func(name []byte) error) error
	Cursor() C
}

// transcript is all that a run of calls has returned.
type transcript []string

func (tr *transcript) add(call string, results ...any) { *tr = append(*tr, fmt.Sprint(call, results)) }

func (tr *transcript) entry(call string, key, value []byte) {
	line := append(make([]byte, 0, 128), call...)
	for _, b := range [][]byte{key, value} {
		if line = append(line, ' '); b == nil {
			line = append(line, "nil"...)
			continue
		}
		line = append(strconv.AppendInt(line, int64(len(b)), 10), ':')
		line = append(line, b[:min(len(b), 80)]...)
	}
	*tr = append(*tr, string(line))
}

var modelKeys = func() (keys [][]byte) {
	for _, key := range []string{"", "\x00", "\x00\x00", "\x01", "a", "a\x00", "ab", "\xff", "\xff\xff"} {
		keys = append(keys, []byte(key))
	}
	for n := range 12 {
		keys = append(keys, fmt.Append(nil, "key-", n))
	}
	return keys
}()

// play makes the calls that a seed picks.
func play[B anyBucket[B, C], C anyCursor](root B, seed uint64) (tr transcript) {
	var none B
	r := rand.New(rand.NewPCG(seed, 0))
	for range 1 + r.IntN(30) {
		b := root
		for range r.IntN(3) {
			if child := b.Bucket(modelKeys[4+r.IntN(3)]); child != none {
				b = child
			}
		}
		key := modelKeys[r.IntN(len(modelKeys))]
		switch n := r.IntN(100); {
		case n < 35:
			tr.add("Put", b.Put(key, bytes.Repeat([]byte{byte(r.Uint32())}, r.IntN(3)*r.IntN(300))))
		case n < 50:
			tr.add("Delete", b.Delete(key))
		case n < 60:
			tr.entry("Get", key, b.Get(key))
		case n < 63:
			_, err := b.CreateBucket(key)
			tr.add("CreateBucket", err)
		case n < 72:
			_, err := b.CreateBucketIfNotExists(modelKeys[4+r.IntN(3)])
			tr.add("CreateBucketIfNotExists", err)
		case n < 77 && len(key) > 0:
			tr.add("DeleteBucket", b.DeleteBucket(key))
		case n < 82:
			next, err := b.NextSequence()
			tr.add("NextSequence", next, err)
		case n < 84:
			tr.add("SetSequence", b.SetSequence(r.Uint64N(1000)))
		case n < 90:
			cursor := b.Cursor()
			if at, _ := cursor.Seek(key); at != nil {
				tr.add("Cursor.Delete", cursor.Delete())
			}
		case n < 92:
			for range 5 { // as a queue is drained
				cursor := b.Cursor()
				if at, value := cursor.First(); value != nil {
					tr.entry("First", at, value)
					tr.add("Cursor.Delete", cursor.Delete())
				}
			}
		default:
			at, value := b.Cursor().Seek(key)
			tr.entry("Seek", at, value)
		}
	}
	return tr
}

// dump reads all of a bucket in every way.
func dump[B anyBucket[B, C], C anyCursor](b B) (tr transcript) {
	tr.add("Sequence", b.Sequence())
	tr.add("ForEach", b.ForEach(func(key, value []byte) error {
		tr.entry("each", key, value)
		tr.entry("Get", key, b.Get(key))
		return nil
	}))
	cursor := b.Cursor()
	for key, value := cursor.Last(); key != nil; key, value = cursor.Prev() {
		tr.entry("back", key, value)
	}
	for _, seek := range modelKeys {
		key, value := cursor.Seek(seek)
		tr.entry("Seek", key, value)
		for _, move := range []func() ([]byte, []byte){cursor.Prev, cursor.Next, cursor.Next, cursor.Prev} {
			key, value = move()
			tr.entry("move", key, value)
		}
	}
	tr.add("ForEachBucket", b.ForEachBucket(func(name []byte) error {
		tr = append(tr, dump(b.Bucket(name))...)
		return nil
	}))
	return tr
}

func dumpStore(t *testing.T, s *onceward.Store) (tr transcript) {
	require.NoError(t, s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		tr = dump(tx.Data())
		return nil
	}))
	return tr
}

func dumpBolt(t *testing.T, db *bbolt.DB) (tr transcript) {
	require.NoError(t, db.View(func(tx *bbolt.Tx) error {
		tr = dump(tx.Bucket(layout.DataBucket))
		return nil
	}))
	return tr
}

func TestABucketDoesWhatBboltsDoes(t *testing.T) {
	t.Parallel()
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			model, err := bbolt.Open(filepath.Join(t.TempDir(), "model.db"), 0o600, &bbolt.Options{NoSync: true})
			require.NoError(t, err)
			defer model.Close()
			require.NoError(t, model.Update(func(tx *bbolt.Tx) error {
				_, err := tx.CreateBucket(layout.DataBucket)
				return err
			}))
			opts, path := onceward.Options{SingleFile: seed == 0}, tempPath(t)
			s, r := openAt(t, path, opts), rand.New(rand.NewPCG(seed, 1))
			for range 40 {
				var want, got, inside transcript
				calls, ending := r.Uint64(), []error{nil, nil, nil, assert.AnError}[r.IntN(4)]
				require.Equal(t, ending, model.Update(func(tx *bbolt.Tx) error {
					want = play(tx.Bucket(layout.DataBucket), calls)
					return ending
				}))
				require.Equal(t, ending, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
					got, inside = play(tx.Data(), calls), dump(tx.Data())
					return ending
				}))
				require.Equal(t, want, got)
				switch r.IntN(12) {
				case 0, 1:
					require.Empty(t, findDamage(t, s)) // moves the journal into the file
				case 2:
					crashed := imageOf(t, path)
					path = tempPath(t)
					crashed.write(t, path)
					readOnly := openAt(t, path, onceward.Options{ReadOnly: true})
					require.Equal(t, dumpBolt(t, model), dumpStore(t, readOnly))
					require.NoError(t, errors.Join(readOnly.Close(), s.Close()))
					s = openAt(t, path, opts)
				}
				want = dumpBolt(t, model)
				require.Equal(t, want, dumpStore(t, s))
				if ending == nil {
					require.Equal(t, want, inside)
				}
			}
		})
	}
}

func TestABucketIsMovedWholeAndNeverIntoItself(t *testing.T) {
	t.Parallel()
	a, b, key := []byte("a"), []byte("b"), []byte("key")
	require.NoError(t, openStore(t, onceward.Options{}).Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		root := tx.Data()
		first, _ := root.CreateBucket(a)
		second, _ := root.CreateBucket(b)
		require.NoError(t, errors.Join(first.Put(key, key), root.MoveBucket(a, second)))
		assert.Nil(t, root.Bucket(a))
		assert.Equal(t, key, second.Bucket(a).Get(key))
		require.Error(t, root.MoveBucket(b, first))
		require.ErrorIs(t, root.MoveBucket(b, root.Bucket([]byte("absent"))), onceward.ErrInvalid)
		assert.Equal(t, onceward.BucketStats{KeyN: 3, BucketN: 3}, root.Stats())

		require.NoError(t, root.DeleteBucket(b))
		require.Error(t, first.Put(key, key), "the write would be lost")
		return nil
	}))
}

func TestTheLongestKeysOfBboltAreKept(t *testing.T) {
	t.Parallel()
	s, longest := openStore(t, onceward.Options{}), bytes.Repeat([]byte("y"), bbolt.MaxKeySize)
	keys := [][]byte{longest[:32000], longest, []byte("z")}
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) (err error) {
		for _, key := range keys {
			err = errors.Join(err, tx.Data().Put(key, key))
		}
		assert.Error(t, tx.Data().Put(append(longest, 0), nil))
		return err
	}))
	require.Empty(t, findDamage(t, s)) // moves the journal into the file
	require.NoError(t, s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		var listed [][]byte
		err := tx.Data().ForEach(func(key, value []byte) error {
			assert.True(t, bytes.Equal(key, value) && bytes.Equal(key, tx.Data().Get(key)))
			listed = append(listed, key)
			return nil
		})
		assert.True(t, slices.EqualFunc(keys, listed, bytes.Equal))
		return err
	}))
}

func TestChangingASliceChangesNoStoredValue(t *testing.T) {
	t.Parallel()
	s, key, value := openStore(t, onceward.Options{}), []byte("key"), []byte("value")
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		require.NoError(t, tx.Data().Put(key, value))
		clear(value)
		clear(tx.Data().Get(key))
		assert.Equal(t, "value", string(tx.Data().Get(key)))
		return nil
	}))
}

func TestDataOfFormat1ReadsTheSameAtEveryStepOfItsMigration(t *testing.T) {
	t.Parallel()
	path := unpackPinned(t, "closed")
	var want transcript
	editBolt(t, path, func(tx *bbolt.Tx) error {
		for seed := range uint64(12) {
			play(tx.Bucket(layout.DataBucket), seed)
		}
		return tx.Bucket(layout.DataBucket).SetSequence(9)
	})
	editBolt(t, path, func(tx *bbolt.Tx) error {
		want = dump(tx.Bucket(layout.DataBucket))
		return nil
	})
	steps := 0
	for done := false; !done; steps++ {
		readOnly := openAt(t, path, onceward.Options{ReadOnly: true})
		require.Equal(t, want, dumpStore(t, readOnly), "after %d steps", steps)
		require.NoError(t, readOnly.Close())

		resumed := tempPath(t)
		imageOf(t, path).write(t, resumed)
		s := openAt(t, resumed, onceward.Options{SingleFile: true})
		require.Equal(t, want, dumpStore(t, s), "resumed after %d steps", steps)
		require.Empty(t, findDamage(t, s))
		require.NoError(t, s.Close())
		editBolt(t, resumed, func(tx *bbolt.Tx) error {
			assert.False(t, appdata.Unmigrated(tx))
			return nil
		})

		editBolt(t, path, func(tx *bbolt.Tx) (err error) {
			_, done, err = appdata.Migrate(tx, 2000)
			return err
		})
	}
	assert.Greater(t, steps, 4)
}

// accounts returns the image of a closed store with one nested bucket, of several pages.
func accounts(t *testing.T) []byte {
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		b, err := tx.Data().CreateBucket([]byte("accounts"))
		for n := 100; n < 400 && err == nil; n++ {
			err = b.Put(fmt.Append(nil, "account-", n), fmt.Append(nil, "balance-", n))
		}
		return err
	}))
	require.NoError(t, s.Close())
	file, err := os.ReadFile(path)
	require.NoError(t, err)
	return file
}

func openFlipped(t *testing.T, file []byte, at int) *onceward.Store {
	path, file := tempPath(t), slices.Clone(file)
	file[at] ^= 0x04
	require.NoError(t, os.WriteFile(path, file, 0o600))
	return openHarmed(t, path, onceward.Options{Salvage: true, SingleFile: true})
}

func TestAFlippedByteOfDataIsDamageAndNeverAnAnswer(t *testing.T) {
	t.Parallel()
	file, key := accounts(t), []byte("account-250")
	// From the bucket's ID, over the key, its link, its checksum and its kind, to the value's end.
	start, end := bytes.Index(file, key)-1, bytes.Index(file, []byte("balance-250"))+len("balance-250")
	link := start + 1 + len(key)
	for at := start; at < end; at++ {
		s := openFlipped(t, file, at)
		assert.Contains(t, findingsOf(t, s), "application's data", "byte %d", at-start)
		walk := s.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
			return tx.Data().Bucket([]byte("accounts")).ForEach(func(key, value []byte) error {
				assert.Equal(t, strings.Replace(string(key), "account", "balance", 1), string(value), "a wrong value")
				return nil
			})
		})
		require.ErrorIs(t, walk, onceward.ErrDamaged, "byte %d", at-start)

		_, _, err := onceward.DoTx(t.Context(), s, txRequest("k"), func(_ context.Context, tx *onceward.Tx) (int, error) {
			require.NoError(t, tx.Data().SetSequence(7))
			require.Equal(t, "balance-250", string(tx.Data().Bucket([]byte("accounts")).Get(key)), "a wrong value")
			return 0, assert.AnError
		})
		if at < link || at >= link+4 { // a link says nothing about its own entry
			require.ErrorIs(t, err, onceward.ErrDamaged, "byte %d", at-start)
		}
		require.NoError(t, s.Close())
	}
}

func TestDamageRollsATransactionBackWhateverItsFunctionSays(t *testing.T) {
	t.Parallel()
	file, key := accounts(t), []byte("account-250")
	s := openFlipped(t, file, bytes.Index(file, []byte("balance-250")))
	for _, says := range []error{nil, onceward.Final(errors.New("no such account"))} {
		_, _, err := onceward.DoTx(t.Context(), s, txRequest("k"), func(_ context.Context, tx *onceward.Tx) (int, error) {
			require.NoError(t, tx.Data().SetSequence(7))
			_ = tx.Data().Bucket([]byte("accounts")).ForEach(func(_, _ []byte) error { return nil })
			return 0, says
		})
		require.ErrorIs(t, err, onceward.ErrDamaged)
	}
	require.NoError(t, s.Update(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		assert.Zero(t, tx.Data().Sequence())
		return tx.Data().Bucket([]byte("accounts")).Put(key, []byte("mended"))
	}))
	assert.Empty(t, findingsOf(t, s))
}
