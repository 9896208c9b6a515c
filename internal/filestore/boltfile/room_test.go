package boltfile

import (
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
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
		cost := costOf(b.Tx())
		require.InEpsilon(t, size, cost.large, 0.01)
		require.InEpsilon(t, size, cost.largest, 0.01)
		require.False(t, cost.deletes)
	})
	require.True(t, f.Holds(0))
	change(t, f, func(b *bbolt.Bucket) {
		require.False(t, f.current.Load().free.has(size, 0, minRunPages))
		require.NoError(t, b.Delete([]byte("large")))
		require.True(t, costOf(b.Tx()).deletes)
	})
	change(t, f, func(*bbolt.Bucket) {
		free := f.current.Load().free
		require.True(t, free.has(size, size, 64))
		require.False(t, free.has(size, size, 2*size/PageSize), "no run is that long")
	})
}
