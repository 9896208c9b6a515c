package boltfile

import (
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
)

// change runs fn on a bucket, and commits.
func change(t *testing.T, f *File, fn func(*bbolt.Bucket)) {
	require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists([]byte("room"))
		require.NoError(t, err)
		fn(b)
		return f.Reserve(tx, Leave{})
	}, func() {}))
}

func TestTheCostOfACommitAndTheFreePagesAreReadFromBbolt(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	f := mustOpen(t, tempPath(t))
	change(t, f, func(b *bbolt.Bucket) {
		require.NoError(t, b.Put([]byte("large"), make([]byte, size)))
		cost := f.current.Load().costOf(b.Tx())
		require.InEpsilon(t, size, cost.large, 0.01)
		require.InEpsilon(t, size, cost.largest, 0.01)
		require.False(t, cost.deletes)
	})
	require.True(t, f.Holds(0))
	change(t, f, func(b *bbolt.Bucket) {
		require.False(t, f.current.Load().free.has(size, 0, minRunPages))
		require.NoError(t, b.Delete([]byte("large")))
		require.True(t, f.current.Load().costOf(b.Tx()).deletes)
	})
	change(t, f, func(*bbolt.Bucket) {
		free := f.current.Load().free
		require.True(t, free.has(size, size, 64))
		require.False(t, free.has(size, size, 2*size/PageSize), "no run is that long")
	})
}

// openWithPages opens a new file as bbolt's own tools would make it under a kernel with such pages.
func openWithPages(t *testing.T, pageSize int) *File {
	path := tempPath(t)
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{PageSize: pageSize})
	require.NoError(t, err)
	require.NoError(t, errors.Join(db.Update(testOptions.Init), db.Close()))
	return mustOpen(t, path)
}

func TestRoomIsCountedInTheFilesOwnPages(t *testing.T) {
	t.Parallel()
	for _, pageSize := range []int{PageSize, 16 << 10, 64 << 10} {
		f := openWithPages(t, pageSize)
		v, n := f.current.Load(), pageSize/100
		require.NoError(t, put(f, "a", n))

		// Commits that copy a few leaves and add nothing fit in the working room.
		end := v.extent.Load() + v.workingRoom(0)
		for range 3 {
			require.NoError(t, put(f, "a", n/4))
		}
		require.LessOrEqual(t, v.extent.Load(), end, pageSize)

		// One that changes every leaf takes no more than its cost.
		end = v.extent.Load()
		require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) (err error) {
			for i := 0; i < n && err == nil; i++ {
				err = tx.Bucket(things).Put(fmt.Appendf(nil, "a%06d", i), nil)
			}
			cost := v.costOf(tx)
			end += cost.small + cost.large
			return err
		}, func() {}))
		require.LessOrEqual(t, v.extent.Load(), end, pageSize)

		require.NoError(t, errors.Join(deleteAll(f), put(f, "a", 1)))
		require.Less(t, f.Used(), int64(8*pageSize), "free pages are not in use")
		require.True(t, v.free.has(int64(v.free.len()*pageSize), int64(2*pageSize), 2))
	}
}

func TestTheNeighbourOfALargePageIsCheckedBeforeAMerge(t *testing.T) {
	t.Parallel()
	const pageSize = 64 << 10
	f := openWithPages(t, pageSize)
	require.NoError(t, put(f, "a", 200))
	var branch int64
	require.NoError(t, f.View(func(tx *bbolt.Tx) error {
		branch = int64(tx.Bucket(things).Root()) * pageSize
		return nil
	}))
	handle, second := f.current.Load().handle, make([]byte, 8)
	_, err := handle.ReadAt(second, branch+24+16)
	require.NoError(t, err)
	_, err = handle.WriteAt(binary.NativeEndian.AppendUint32(nil, 1), int64(binary.NativeEndian.Uint64(second))*pageSize+12) // its overflow
	require.NoError(t, err)

	// The first leaf keeps about 10 KiB, which is little enough for a merge.
	err = f.Update(t.Context(), func(tx *bbolt.Tx) (err error) {
		for i := 0; i < 22 && err == nil; i++ {
			err = tx.Bucket(things).Delete(fmt.Appendf(nil, "a%06d", i))
		}
		return err
	}, func() {})
	require.ErrorIs(t, err, driver.ErrDamaged)
	require.ErrorContains(t, err, "do not add up")
}
