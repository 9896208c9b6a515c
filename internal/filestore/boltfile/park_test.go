package boltfile

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

const freedBytes = 16 << 20

// parkedFile has freed freedBytes, and parked most of them.
func parkedFile(t *testing.T, path string) *File {
	f := mustOpen(t, path)
	change(t, f, func(b *bbolt.Bucket) { require.NoError(t, b.Put([]byte("large"), make([]byte, freedBytes))) })
	change(t, f, func(b *bbolt.Bucket) { require.NoError(t, b.Delete([]byte("large"))) })
	require.NoError(t, put(f, "first", 1))
	require.NotZero(t, f.current.Load().parkedPages)
	return f
}

// requireSound shows that each page is in use, free or parked, and only one of them.
func requireSound(t *testing.T, f *File) {
	t.Helper()
	pin, err := f.Pin()
	require.NoError(t, err)
	defer pin.Release()
	require.NoError(t, pin.Walk(pages.Visitor{Fault: func(fault pages.Fault) error { return errors.New(fault.What) }}))
}

func extentOf(f *File) int64 { return f.current.Load().extent.Load() }

func TestASmallCommitStaysSmallAfterMuchIsFreed(t *testing.T) {
	t.Parallel()
	f := parkedFile(t, tempPath(t))
	require.NoError(t, put(f, "second", 1))
	before := f.current.Load().pagesWritten()
	require.NoError(t, put(f, "third", 1))
	require.LessOrEqual(t, f.current.Load().pagesWritten()-before, int64(6))
	require.Less(t, f.Used(), int64(64<<10))
	requireSound(t, f)
}

func TestParkedPagesAreReusedBeforeTheFileGrows(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int{"small entries": 500, "entries of a few pages": 10_000, "large entries": 2 << 20} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := tempPath(t)
			require.NoError(t, parkedFile(t, path).Close())
			f := mustOpen(t, path)
			extent := extentOf(f)
			for commit := range 2 {
				change(t, f, func(b *bbolt.Bucket) {
					for i := range 5 << 19 / size {
						require.NoError(t, b.Put(fmt.Appendf(nil, "%d %06d", commit, i), make([]byte, size)))
					}
				})
			}
			require.Equal(t, extent, extentOf(f))
			requireSound(t, f)
		})
	}
}

func TestARollbackUndoesTheMoveOfFreePages(t *testing.T) {
	t.Parallel()
	f, boom := parkedFile(t, tempPath(t)), errors.New("boom")
	for _, end := range []func() error{func() error { return boom }, func() error { panic(boom) }} {
		require.Error(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
			require.NoError(t, f.current.Load().unparkAll(tx))
			return end()
		}, t.FailNow))
		// Too long a list would be parked again, which would hide the mistake.
		require.Less(t, f.current.Load().free.len(), sparePages+surplusPages, "pages are both free and parked")
		require.NoError(t, put(f, "next", 10))
		requireSound(t, f)
	}
}

func TestOpenRefusesAWrongListOfParkedPages(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(v *volume, root uint64, b *bbolt.Bucket) error{
		"a wrong bit": func(_ *volume, _ uint64, b *bbolt.Bucket) error {
			key, value := b.Cursor().First()
			value = bytes.Clone(value)
			value[0] ^= 1
			return b.Put(key, value)
		},
		"a page that is in use": func(v *volume, root uint64, b *bbolt.Bucket) (err error) {
			wrong := append(pages.Set{}, v.parked...)
			wrong.Add(root)
			for key, value := range pages.ParkedChanges(v.parked, wrong) {
				err = b.Put(key, value)
			}
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			path := tempPath(t)
			f := parkedFile(t, path)
			require.NoError(t, put(f, "kept", 10))
			require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
				return harm(f.current.Load(), uint64(tx.Bucket(things).Root()), tx.Bucket(pages.ParkedBucket))
			}, func() {}))
			require.NoError(t, f.Close())
			_, err := Open(path, testOptions)
			require.ErrorIs(t, err, driver.ErrDamaged, "a page that is in use would be overwritten")

			needsReplace(t)
			opts := testOptions
			opts.Salvage = true
			f, err = Open(path, opts)
			require.NoError(t, err)
			require.NoError(t, errors.Join(f.Replace(t.Context(), copyInto, func() {}), f.Close()))
			n, err := count(mustOpen(t, path))
			require.NoError(t, err)
			require.Equal(t, 11, n)
		})
	}
}

func TestAPinnedCommitStaysAsItWasAndTheFileLevelsOff(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	f := mustOpen(t, path)
	require.NoError(t, put(f, "a", 100))
	pin, err := f.Pin()
	require.NoError(t, err)
	defer pin.Release()
	want := contentsOf(t, pin.Snapshot)
	rng := rand.New(rand.NewPCG(1, 2))
	for range 60 {
		require.NoError(t, put(f, "a", 50+rng.IntN(60)))
	}
	require.Equal(t, want, contentsOf(t, pin.Snapshot), "a pinned page was reused")
	info, err := os.Stat(path)
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(2<<20))
	requireSound(t, f)
}

// contentsOf returns all that a sound snapshot holds, but for the stamps.
func contentsOf(t *testing.T, s pages.Snapshot) map[string]string {
	t.Helper()
	contents := map[string]string{}
	require.NoError(t, s.Walk(pages.Visitor{
		Enter: func(path pages.Path, sequence uint64) error {
			if !bytes.Equal(path[0], stampBuckets[0]) && !bytes.Equal(path[0], stampBuckets[1]) {
				contents[fmt.Sprintf("%q", path)] = fmt.Sprint(sequence)
			}
			return nil
		},
		Entry: func(path pages.Path, key, value []byte) error {
			contents[fmt.Sprintf("%q %q", path, key)] = string(value)
			return nil
		},
		Fault: func(fault pages.Fault) error { return fmt.Errorf("a pinned page was reused, or: %s", fault.What) },
	}))
	return contents
}

func TestOpenReadsEveryPageAfterACommitByAnotherProgram(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	f := mustOpen(t, path)
	require.NoError(t, put(f, "a", 100))
	change(t, f, func(b *bbolt.Bucket) {
		for i := range 20 { // a skim reads only the first leaf
			require.NoError(t, b.Put([]byte{byte(i)}, make([]byte, vetPages*PageSize/16)))
		}
	})
	require.NoError(t, f.Close())

	// This is what a copy by bbolt's tools can come to: a parked page lies within a value.
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, db.Update(func(tx *bbolt.Tx) error {
		end := uint64(tx.Size() / PageSize)
		wrong := pages.NewSet(end)
		wrong.Add(end / 2)
		b, err := tx.CreateBucket(pages.ParkedBucket)
		require.NoError(t, err)
		for key, value := range pages.ParkedChanges(nil, wrong) {
			require.NoError(t, b.Put(key, value))
		}
		return nil
	}))
	require.NoError(t, db.Close())
	_, err = Open(path, testOptions)
	require.ErrorIs(t, err, driver.ErrDamaged, "a page that is in use would be overwritten")
}
