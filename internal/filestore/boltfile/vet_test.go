package boltfile

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

// layout says where, in bytes, a closed file has its parts.
type layout struct {
	file, before                       []byte // after the last commit, and before it
	newest, older, top, free, thingsAt int
}

func newLayout(t *testing.T, n int) (l layout) {
	path := tempPath(t)
	f := mustOpen(t, path)
	require.NoError(t, put(f, "a", n))
	for range 4 {
		require.NoError(t, put(f, "b", 1))
	}
	var err error
	l.before, err = os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, put(f, "b", 1))
	require.NoError(t, f.View(func(tx *bbolt.Tx) (err error) {
		m := metaOf(tx)
		l.newest, l.older = int(m.Commit%2)*PageSize, int(1-m.Commit%2)*PageSize
		l.top, l.free, l.thingsAt = int(m.Root)*PageSize, int(m.Freelist)*PageSize, int(tx.Bucket(things).RootPage())*PageSize
		l.file, err = os.ReadFile(path)
		return err
	}))
	return l
}

func (l layout) harmed(t *testing.T, harm func([]byte)) string {
	path, b := tempPath(t), bytes.Clone(l.file)
	harm(b)
	require.NoError(t, os.WriteFile(path, b, 0o600))
	return path
}

// harmInPlace replaces the last harm to the copy at path with another. It writes only the
// headers, the list of free pages and the top page of things.
func (l layout) harmInPlace(t *testing.T, path string, harm func([]byte)) {
	sound := map[int][]byte{}
	for _, at := range []int{l.newest, l.older, l.free, l.thingsAt} {
		sound[at] = bytes.Clone(l.file[at:][:PageSize])
	}
	harm(l.file)
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	for at, page := range sound {
		_, err := file.WriteAt(l.file[at:][:PageSize], int64(at))
		require.NoError(t, err)
		copy(l.file[at:], page)
	}
	require.NoError(t, file.Close())
}

func TestOpenRefusesWhatBoltWouldNotSurvive(t *testing.T) {
	t.Parallel()
	setPage := func(b []byte, page int) { binary.NativeEndian.PutUint64(b, uint64(page/PageSize)) }
	// The second is too large to be read whole.
	for _, n := range []int{200, 2*vetPages + 500} {
		l := newLayout(t, n)
		path := l.harmed(t, func([]byte) {})
		for says, harm := range map[string]func([]byte){
			"pointed at twice":               func(b []byte) { setPage(b[l.thingsAt+24:], l.thingsAt) },
			"outside the file":               func(b []byte) { b[l.thingsAt+28] ^= 1 },
			"free pages has lost its header": func(b []byte) { b[l.free+8] ^= 0x10 },
			"free pages has lengths":         func(b []byte) { b[l.free+11] ^= 0x40 },
			"cannot be free":                 func(b []byte) { setPage(b[l.free+16:], 0) },
			"also listed as free": func(b []byte) {
				binary.NativeEndian.PutUint16(b[l.free+10:], 1)
				setPage(b[l.free+16:], l.thingsAt)
			},
			"a bit of the file's newest header": func(b []byte) { b[l.newest+16+40] ^= 4 },
			"neither of the file's two headers": func(b []byte) { clear(b[40:60]); clear(b[PageSize+40:][:20]) },
		} {
			l.harmInPlace(t, path, harm)
			for range 2 { // the lock is let go
				_, err := Open(path, testOptions)
				require.ErrorIs(t, err, driver.ErrDamaged, says)
				require.ErrorContains(t, err, says)
			}
		}
	}
}

func TestOpenRefusesAFileWhoseTopPageWasNeverWritten(t *testing.T) {
	t.Parallel()
	l := newLayout(t, 0)
	_, err := Open(l.harmed(t, func(b []byte) { copy(b[l.top:][:PageSize], l.before[l.top:]) }), testOptions)
	require.ErrorIs(t, err, driver.ErrDamaged)
}

func TestOpenRefusesEitherStampGoingBack(t *testing.T) {
	t.Parallel()
	l := newLayout(t, 0)
	for _, name := range stampBuckets {
		path := l.harmed(t, func([]byte) {})
		db, err := bbolt.Open(path, 0, nil)
		require.NoError(t, err)
		require.NoError(t, db.Update(func(tx *bbolt.Tx) error { return tx.Bucket(name).SetSequence(3) }))
		require.NoError(t, db.Close())
		_, err = Open(path, testOptions)
		require.ErrorContains(t, err, "dropped a write")
	}
}

func TestAnUnreadableHeaderIsADoubtUntilTheNextCommit(t *testing.T) {
	t.Parallel()
	l := newLayout(t, 10)
	for _, at := range []int{l.newest, l.older} {
		f := mustOpen(t, l.harmed(t, func(b []byte) { clear(b[at:][:512]) }))
		require.Contains(t, f.Doubt(), "unreadable")
		require.NoError(t, put(f, "c", 1))
		require.Empty(t, f.Doubt())
	}
}

func TestAPanicInBoltsOpenDoesNotKeepTheLock(t *testing.T) {
	t.Parallel()
	l := newLayout(t, 10)
	path := l.harmed(t, func(b []byte) { b[l.free+8] ^= 0x10 })
	if runtime.GOOS == "windows" {
		t.Skip("bbolt's mapping outlives its panic, so the file could not be removed afterwards")
	}
	for range 2 {
		_, err := lock(path, false, 0)
		require.ErrorIs(t, err, driver.ErrDamaged)
	}
}

type countingFile struct {
	*bytes.Reader
	reads *int
}

func (c countingFile) ReadAt(b []byte, at int64) (int, error) {
	*c.reads++
	return c.Reader.ReadAt(b, at)
}

func TestASkimPassesOverTheLeaves(t *testing.T) {
	t.Parallel()
	l, reads := newLayout(t, 2000), 0
	meta, _ := pages.ParseMeta(l.file[l.newest:])
	require.NoError(t, pages.Snapshot{File: countingFile{bytes.NewReader(l.file), &reads}, Meta: meta}.Skim(vetPages, pages.Visitor{}))
	require.Less(t, reads, int(meta.End)/20)
}

func TestACommitNeverFreesPagesOnADamagedLeafsWord(t *testing.T) {
	t.Parallel()
	require.True(t, cacheKnown, "bbolt's fields have changed")
	l := newLayout(t, 200)
	// The second leaf is merged with the first, once that has shrunk.
	for leaf := range 2 {
		path := l.harmed(t, func([]byte) {})
		f := mustOpen(t, path)
		page := binary.NativeEndian.Uint64(l.file[l.thingsAt+24+16*leaf:])
		var overflow [4]byte
		binary.NativeEndian.PutUint32(overflow[:], 1)
		_, err := f.current.Load().handle.WriteAt(overflow[:], int64(page)*PageSize+12)
		require.NoError(t, err)

		err = f.Update(t.Context(), func(tx *bbolt.Tx) error { return tx.Bucket(things).Delete([]byte("a000000")) }, func() {})
		require.ErrorIs(t, err, driver.ErrDamaged)
		require.ErrorContains(t, err, "do not add up")
		require.NoError(t, put(f, "z", 1), "other pages still take writes")
	}
}

func TestACommitNeverLeavesAPointerToAPageThatItHasFreed(t *testing.T) {
	t.Parallel()
	l := newLayout(t, 200)
	keyAt := func(page int64, element, offsetAt int) int64 {
		at := page + 16 + 16*int64(element)
		return at + int64(binary.NativeEndian.Uint32(l.file[at+int64(offsetAt):]))
	}
	branch := int64(l.thingsAt)
	second := int64(binary.NativeEndian.Uint64(l.file[branch+24+16:])) * PageSize
	secondKey := l.file[keyAt(second, 0, 4):][:len("a000000")]
	for place, at := range map[string]int64{"the branch": keyAt(branch, 1, 0), "the leaf": keyAt(second, 0, 4)} {
		for name, write := range map[string]func(*bbolt.Bucket) error{
			"a rewrite": func(b *bbolt.Bucket) error { return b.Put(append(slices.Clip(secondKey), 'x'), nil) },
			"a merge":   func(b *bbolt.Bucket) error { return b.Delete([]byte("a000000")) },
		} {
			f := mustOpen(t, l.harmed(t, func([]byte) {}))
			last := at + int64(len(secondKey)) - 1
			_, err := f.current.Load().handle.WriteAt([]byte{l.file[last] - 1}, last)
			require.NoError(t, err)

			err = f.Update(t.Context(), func(tx *bbolt.Tx) error { return write(tx.Bucket(things)) }, func() {})
			require.ErrorIs(t, err, driver.ErrDamaged, "%s after damage to %s: it would run again", name, place)
			require.ErrorContains(t, err, "the key that leads to it")
			require.NoError(t, put(f, "z", 1), "other pages still take writes")
		}
	}
}

func TestACommitChecksThePagesThatLeadToANestedBucket(t *testing.T) {
	t.Parallel()
	l, name := newLayout(t, 200), []byte("a000000 nested")
	for want, harm := range map[string]func(branch, leaf []byte){
		"do not add up":            func(_, leaf []byte) { binary.NativeEndian.PutUint32(leaf[12:], 1) },
		"the key that leads to it": func(branch, _ []byte) { branch[16+binary.NativeEndian.Uint32(branch[16:])]-- },
	} {
		f := mustOpen(t, l.harmed(t, func([]byte) {}))
		write := func() error {
			return f.Update(t.Context(), func(tx *bbolt.Tx) error {
				b, err := tx.Bucket(things).CreateBucketIfNotExists(name)
				require.NoError(t, err)
				return b.Put(name, nil)
			}, func() {})
		}
		require.NoError(t, errors.Join(write(), write()))
		var branch []byte
		file, err := os.ReadFile(f.Path())
		require.NoError(t, errors.Join(err, f.View(func(tx *bbolt.Tx) error {
			branch = file[tx.Bucket(things).Root()*PageSize:]
			return nil
		})))
		harm(branch, file[binary.NativeEndian.Uint64(branch[24:])*PageSize:])
		_, err = f.current.Load().handle.WriteAt(file, 0)
		require.NoError(t, err)
		require.ErrorContains(t, write(), want)
	}
}

func TestNoCommitToASoundFileIsRefused(t *testing.T) {
	t.Parallel()
	f, r := mustOpen(t, newLayout(t, 200).harmed(t, func([]byte) {})), rand.New(rand.NewPCG(1, 0))
	const keys = 1500
	key := func(n int) []byte {
		size := 5 + n%7*100
		if n%300 == 0 {
			size = bbolt.MaxKeySize
		}
		return append(fmt.Appendf(nil, "%05d", n), make([]byte, size-5)...)
	}
	commits := 150
	if testing.Short() {
		commits = 50
	}
	for range commits {
		require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
			b, err := tx.Bucket(things).CreateBucketIfNotExists(fmt.Appendf(nil, "a%06d nested", 60*r.IntN(3)))
			require.NoError(t, err)
			b.FillPercent = 0.1 + 0.9*r.Float64()
			for range 3 {
				adding, step := r.IntN(2) == 0, 1+r.IntN(2)
				for n, left := r.IntN(keys), 1<<r.IntN(10); n < keys && left > 0 && err == nil; n, left = n+step, left-1 {
					if adding {
						err = b.Put(key(n), make([]byte, r.IntN(1<<r.IntN(14))))
					} else {
						err = b.Delete(key(n))
					}
				}
			}
			return err
		}, func() {}))
	}
}

func TestDeletingABucketNeverFreesPagesOnADamagedPagesWord(t *testing.T) {
	t.Parallel()
	sound := mustOpen(t, newLayout(t, 200).harmed(t, func([]byte) {}))
	require.NoError(t, sound.Update(t.Context(), func(tx *bbolt.Tx) error { return tx.DeleteBucket(things) }, func() {}))

	// Each harm makes bbolt free a page of another bucket.
	for want, harm := range map[string]func(branch []byte, others uint64){
		"do not add up":            func(branch []byte, _ uint64) { binary.NativeEndian.PutUint32(branch[12:], 1) },
		"the key that leads to it": func(branch []byte, others uint64) { binary.NativeEndian.PutUint64(branch[24:], others) },
	} {
		f := mustOpen(t, tempPath(t))
		require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
			for _, name := range []string{"deleted", "others"} {
				b, err := tx.CreateBucket([]byte(name))
				require.NoError(t, err)
				for i := range 40 {
					require.NoError(t, b.Put(fmt.Append(nil, name, i), make([]byte, 1000)))
				}
			}
			return nil
		}, func() {}))
		file, err := os.ReadFile(f.Path())
		require.NoError(t, err)
		require.NoError(t, f.View(func(tx *bbolt.Tx) error {
			harm(file[tx.Bucket([]byte("deleted")).Root()*PageSize:], uint64(tx.Bucket([]byte("others")).Root()))
			return nil
		}))
		_, err = f.current.Load().handle.WriteAt(file, 0)
		require.NoError(t, err)

		err = f.Update(t.Context(), func(tx *bbolt.Tx) error { return tx.DeleteBucket([]byte("deleted")) }, func() {})
		require.ErrorIs(t, err, driver.ErrDamaged, want)
		require.ErrorContains(t, err, want)
		require.NoError(t, put(f, "z", 1), "other pages still take writes")
	}
}
