package pages

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"
)

const smallPage = 1024

// smallFile returns a file that has a page of each kind, and its latest header.
func smallFile(f *testing.F) ([]byte, Meta) {
	path := filepath.Join(f.TempDir(), "file")
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{PageSize: smallPage, NoSync: true})
	require.NoError(f, err)
	require.NoError(f, db.Update(func(tx *bbolt.Tx) error {
		outer, err := tx.CreateBucket([]byte("outer"))
		require.NoError(f, err)
		inline, err := outer.CreateBucket([]byte("inline"))
		require.NoError(f, err)
		require.NoError(f, inline.Put([]byte("k"), []byte("v")))
		for i := range 40 {
			require.NoError(f, outer.Put(fmt.Append(nil, "key", i), make([]byte, 30)))
		}
		return outer.Put([]byte("overflowing"), make([]byte, 2*smallPage))
	}))
	require.NoError(f, db.Close())
	file, err := os.ReadFile(path)
	require.NoError(f, err)
	meta, ok := ParseMeta(file)
	require.True(f, ok)
	require.EqualValues(f, 2, meta.Commit)
	return file[:meta.End*smallPage], meta
}

// FuzzWalk writes over a part of a file. A walk must end, and a skim must find no fault in a file
// in which a walk finds none.
func FuzzWalk(f *testing.F) {
	file, meta := smallFile(f)
	f.Add(uint16(0), []byte{})
	for id := range meta.End {
		f.Add(uint16(id*smallPage+10), []byte{0xff, 0xff, 1})
		f.Add(uint16(id*smallPage+pageHeaderSize+8), []byte{byte(id)})
	}
	f.Fuzz(func(t *testing.T, at uint16, data []byte) {
		damaged := slices.Clone(file)
		copy(damaged[int(at)%len(file):], data)
		if read, ok := ParseMeta(damaged); ok {
			require.Equal(t, meta, read)
		}
		faults := 0
		visitor := Visitor{
			Entry: func(_ Path, key, _ []byte) error {
				require.NotEmpty(t, key)
				return nil
			},
			Stray: func(_, _ []byte) error { return nil },
			Fault: func(Fault) error {
				faults++
				return nil
			},
		}
		snapshot := Snapshot{File: bytes.NewReader(damaged), Meta: meta}
		require.NoError(t, snapshot.Walk(visitor))
		sound := faults == 0
		require.True(t, sound || !bytes.Equal(file, damaged))
		require.NoError(t, snapshot.Skim(len(file), visitor))
		require.Equal(t, sound, faults == 0)
	})
}
