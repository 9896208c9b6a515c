package chain_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/chain"
	"github.com/onceward/onceward/internal/filestore/pages"
)

const claimedLength = 64 << 20

// withWrongLength returns a chain of the keys b, d and f, in which b's value claims to be
// very long. With disordered, d has become z. Its transaction is never committed.
func withWrongLength(t *testing.T, disordered bool) chain.Chain {
	var db *bbolt.DB
	in := newChain(t)
	in(func(c chain.Chain, b *bbolt.Bucket) {
		db = b.Tx().DB()
		for _, key := range []string{"b", "d", "f"} {
			require.NoError(t, c.Put([]byte(key), make([]byte, db.Info().PageSize/8)))
		}
	})
	tx, err := db.Begin(true)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, tx.Rollback()) })

	leaf := make([]byte, db.Info().PageSize)
	at := int64(tx.Bucket(name).Root()) * int64(len(leaf))
	file, err := os.OpenFile(db.Path(), os.O_RDWR, 0)
	require.NoError(t, err)
	_, err = file.ReadAt(leaf, at)
	require.NoError(t, err)
	const secondValueLength = 16 + 16 + 12 // the first is the head's
	binary.NativeEndian.PutUint32(leaf[secondValueLength:], claimedLength)
	if disordered {
		copy(leaf[bytes.Index(leaf, chain.Stored([]byte("d"))):], chain.Stored([]byte("z")))
	}
	_, err = file.WriteAt(leaf, at)
	require.NoError(t, errors.Join(err, file.Close()))
	return chain.Open(tx.Bucket(name), name)
}

// requireNoCopy fails if write allocates as much as the wrong length claims.
func requireNoCopy(t *testing.T, write func()) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	write()
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(claimedLength), "the length was believed")
}

func TestAWriteBesideAWrongLengthCopiesNothing(t *testing.T) {
	c := withWrongLength(t, false)
	requireNoCopy(t, func() { require.ErrorIs(t, c.Put([]byte("c"), nil), driver.ErrDamaged) })
}

func TestSortingAChainWithAWrongLengthCopiesNothing(t *testing.T) {
	c := withWrongLength(t, true)
	requireNoCopy(t, func() { require.ErrorIs(t, c.Force([]byte("e"), nil), chain.ErrBroken) })
}

func TestALongValueIsRelinkedAndSortedWhole(t *testing.T) {
	in, long := newChain(t), bytes.Repeat([]byte{7}, pages.MaxUnproven+1)
	var db *bbolt.DB
	in(func(c chain.Chain, b *bbolt.Bucket) {
		db = b.Tx().DB()
		require.NoError(t, c.Put([]byte("b"), long))
	})
	in(func(c chain.Chain, _ *bbolt.Bucket) {
		require.NoError(t, errors.Join(c.Put([]byte("damaged"), nil), c.Put([]byte("f"), nil)))
	})
	file, err := os.ReadFile(db.Path())
	require.NoError(t, err)
	handle, err := os.OpenFile(db.Path(), os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = handle.WriteAt([]byte("z"), int64(bytes.Index(file, []byte("damaged"))))
	require.NoError(t, errors.Join(err, handle.Close()))

	in(func(c chain.Chain, _ *bbolt.Bucket) { require.NoError(t, c.Force([]byte("e"), nil)) })
	in(func(c chain.Chain, _ *bbolt.Bucket) {
		payload, _, err := c.Get([]byte("b"))
		require.NoError(t, err)
		require.True(t, bytes.Equal(long, payload), "the value has changed")
	})
}
