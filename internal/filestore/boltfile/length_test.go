package boltfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

const (
	// firstValueLength is where a leaf has the length of its first value.
	firstValueLength = 16 + 12
	overlong         = 4 * pages.MaxUnproven
)

var nested = []byte("a000000 nested")

func updateThings(t *testing.T, f *File, write func(*bbolt.Bucket) error) error {
	return f.Update(t.Context(), func(tx *bbolt.Tx) error { return write(tx.Bucket(things)) }, func() {})
}

// setLength writes a length into the open file. place is given the top page of things, and returns an offset.
func setLength(t *testing.T, f *File, length uint32, place func(file pages.Mapped, root uint64) int) {
	var at int
	require.NoError(t, f.View(func(tx *bbolt.Tx) error {
		at = place(Mapped(tx), uint64(tx.Bucket(things).Root()))
		return nil
	}))
	_, err := f.current.Load().handle.WriteAt(binary.NativeEndian.AppendUint32(nil, length), int64(at))
	require.NoError(t, err)
}

func children(file pages.Mapped, id uint64) (ids []uint64) {
	for child := range file.Children(id) {
		ids = append(ids, child)
	}
	return ids
}

func inFirstLeaf(file pages.Mapped, root uint64) int {
	return int(children(file, root)[0])*PageSize + firstValueLength
}

func inSecondLeaf(file pages.Mapped, root uint64) int {
	return int(children(file, root)[1])*PageSize + firstValueLength
}

func inNestedBucket(file pages.Mapped, root uint64) int {
	const bucketHeader = 16
	leaf := int(children(file, root)[0]) * PageSize
	return leaf + bytes.Index(file.Bytes[leaf:], nested) + len(nested) + bucketHeader + firstValueLength
}

// withNested returns a file of many things, whose first leaf also holds a small bucket.
func withNested(t *testing.T) *File {
	f := mustOpen(t, tempPath(t))
	require.NoError(t, put(f, "a", 200))
	require.NoError(t, updateThings(t, f, func(b *bbolt.Bucket) error {
		inner, err := b.CreateBucket(nested)
		require.NoError(t, err)
		return inner.Put([]byte("first"), nil)
	}))
	return f
}

type lengthCase struct {
	place func(pages.Mapped, uint64) int
	write func(*bbolt.Bucket) error
}

func putNested(b *bbolt.Bucket) error { return b.Bucket(nested).Put([]byte("second"), nil) }

// copyingWrites each make the commit copy the entry at their place.
var copyingWrites = map[string]lengthCase{
	"a rewrite": {inFirstLeaf, func(b *bbolt.Bucket) error { return b.Put([]byte("a000000x"), nil) }},
	"a merge": {inSecondLeaf, func(b *bbolt.Bucket) error {
		return errors.Join(b.Delete([]byte("a000000")), b.DeleteBucket(nested))
	}},
	"the page above a nested bucket":  {inFirstLeaf, putNested},
	"a bucket within its parent page": {inNestedBucket, putNested},
}

func TestACommitNeverCopiesAnOverlongEntry(t *testing.T) {
	t.Parallel()
	for name, c := range copyingWrites {
		f := withNested(t)
		setLength(t, f, overlong, c.place)
		err := updateThings(t, f, c.write)
		require.ErrorIs(t, err, driver.ErrDamaged, name)
		require.ErrorContains(t, err, "do not add up", name)
		require.NoError(t, put(f, "z", 1), "other pages still take writes")
	}
}

func TestALengthThatIsALittleWrongStopsNoCommit(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"a rewrite", "a merge", "the page above a nested bucket"} {
		f, c := withNested(t), copyingWrites[name]
		setLength(t, f, PageSize, c.place)
		require.NoError(t, updateThings(t, f, c.write), name)
	}
}

func TestAWriteMendsAnOverlongEntry(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]lengthCase{
		"Put":          {inFirstLeaf, func(b *bbolt.Bucket) error { return b.Put([]byte("a000000"), nil) }},
		"Delete":       {inFirstLeaf, func(b *bbolt.Bucket) error { return b.Delete([]byte("a000000")) }},
		"a nested Put": {inNestedBucket, func(b *bbolt.Bucket) error { return b.Bucket(nested).Put([]byte("first"), nil) }},
	} {
		f := withNested(t)
		setLength(t, f, overlong, c.place)
		require.NoError(t, updateThings(t, f, c.write), name)
		require.NoError(t, updateThings(t, f, putNested), "the page is sound after %s", name)
	}
}

func TestAMergeOfBranchesChecksTheLeavesThatBecomeNeighbours(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	// Long keys make a deep tree of a few entries.
	key := func(i int) []byte { return fmt.Appendf(bytes.Repeat([]byte("k"), 400), "%04d", i) }
	const keys = 200
	require.NoError(t, updateThings(t, f, func(b *bbolt.Bucket) (err error) {
		for i := 0; i < keys && err == nil; i++ {
			err = b.Put(key(i), nil)
		}
		return err
	}))
	var secondBranchKey []byte
	setLength(t, f, overlong, func(file pages.Mapped, root uint64) int {
		id := children(file, root)[0]
		secondBranchKey = bytes.Clone(file.FirstKey(children(file, root)[1]))
		require.True(t, file.IsBranch(id))
		for file.IsBranch(id) {
			id, _ = file.Child(id, secondBranchKey)
		}
		return int(id)*PageSize + firstValueLength
	})

	err := updateThings(t, f, func(b *bbolt.Bucket) (err error) {
		for i := 0; i < keys && err == nil; i++ {
			if bytes.Compare(key(i), secondBranchKey) > 0 {
				err = b.Delete(key(i))
			}
		}
		return err
	})
	require.ErrorIs(t, err, driver.ErrDamaged)
	require.ErrorContains(t, err, "do not add up")
}

func TestTheFileNeverGrowsForAnOverlongEntry(t *testing.T) {
	t.Parallel()
	f := withNested(t)
	setLength(t, f, overlong, inFirstLeaf)
	require.ErrorIs(t, updateThings(t, f, func(b *bbolt.Bucket) error {
		require.NoError(t, b.Put([]byte("a000000x"), nil))
		return f.Reserve(b.Tx(), Leave{})
	}), driver.ErrDamaged)
	info, err := os.Stat(f.Path())
	require.NoError(t, err)
	require.Less(t, info.Size(), int64(overlong), "the file has grown")
}
