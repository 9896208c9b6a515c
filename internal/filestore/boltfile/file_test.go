package boltfile

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

var things = []byte("things")

var testOptions = Options{
	Init: func(tx *bbolt.Tx) error {
		_, err := tx.CreateBucket(things)
		return err
	},
	Verify: func(*bbolt.Tx) error { return nil },
}

func tempPath(t *testing.T) string { return filepath.Join(t.TempDir(), "db") }

func mustOpen(t *testing.T, path string) *File {
	t.Helper()
	f, err := Open(path, testOptions)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, f.Close()) })
	return f
}

// put writes n values of a kilobyte in one commit.
func put(f *File, prefix string, n int) error {
	return f.Update(context.Background(), func(tx *bbolt.Tx) (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = tx.Bucket(things).Put(fmt.Appendf(nil, "%s%06d", prefix, i), make([]byte, 1000))
		}
		return err
	}, func() {})
}

func needsReplace(t *testing.T) {
	if err := canReplace(); err != nil {
		t.Skip(err)
	}
}

// deleteAll deletes every thing in one commit.
func deleteAll(f *File) error {
	return f.Update(context.Background(), func(tx *bbolt.Tx) error {
		if err := tx.DeleteBucket(things); err != nil {
			return err
		}
		return testOptions.Init(tx)
	}, func() {})
}

// growMapping lets small commits go on beside a reader where the first mapping is small, as on Windows.
func growMapping(t *testing.T, f *File) {
	require.NoError(t, put(f, "filler", 300))
	require.NoError(t, deleteAll(f))
}

func count(f *File) (n int, err error) {
	err = f.View(func(tx *bbolt.Tx) error {
		return tx.Bucket(things).ForEach(func(_, _ []byte) error {
			n++
			return nil
		})
	})
	return n, err
}

func requireFolder(t *testing.T, path string, want ...string) {
	t.Helper()
	names, err := fs.Glob(os.DirFS(filepath.Dir(path)), "*")
	require.NoError(t, err)
	require.ElementsMatch(t, want, names)
}

func TestAFileIsCreatedWholeOrNotAtAll(t *testing.T) {
	t.Parallel()
	path, opts, boom := tempPath(t), testOptions, errors.New("boom")
	opts.Init = func(*bbolt.Tx) error {
		assert.NoFileExists(t, path)
		return boom
	}
	_, err := Open(path, opts)
	require.ErrorIs(t, err, boom)
	requireFolder(t, path)
}

func TestOfRacingCreatorsOneGetsTheFile(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	var (
		racers sync.WaitGroup
		won    atomic.Int32
	)
	opts := testOptions
	opts.LockWait = 300 * time.Millisecond
	for range 8 {
		racers.Go(func() {
			f, err := Open(path, opts)
			if err != nil {
				assert.ErrorIs(t, err, driver.ErrLocked)
				return
			}
			won.Add(1)
			t.Cleanup(func() { require.NoError(t, f.Close()) })
			assert.NoError(t, f.Health())
		})
	}
	racers.Wait()
	require.LessOrEqual(t, won.Load(), int32(1))
	requireFolder(t, path, "db")
}

func TestOpenRemovesTheDraftsOfACrashAndNothingElse(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	for _, suffix := range []string{".draft-123", ".draft-notes", ".draft-"} {
		require.NoError(t, os.WriteFile(path+suffix, nil, 0o600))
	}
	mustOpen(t, path)
	requireFolder(t, path, "db", "db.draft-notes", "db.draft-")
}

func TestALinkToAMissingFileIsNotANewStore(t *testing.T) {
	t.Parallel()
	path, target := tempPath(t), tempPath(t)
	err := os.Symlink(target, path)
	if _, unread := os.Readlink(path); unread != nil { // Wine reports success, and makes none
		t.Skip("no symbolic links here:", err, unread)
	}
	_, err = Open(path, testOptions)
	require.ErrorIs(t, err, fs.ErrNotExist)
	require.NoFileExists(t, target)
}

func TestAFailedUpdateLeavesNoTrace(t *testing.T) {
	t.Parallel()
	f, boom := mustOpen(t, tempPath(t)), errors.New("boom")
	for want, end := range map[error]func() error{boom: func() error { return boom }, driver.ErrDamaged: func() error { panic("bad page") }} {
		require.ErrorIs(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
			require.NoError(t, tx.Bucket(things).Put([]byte("k"), nil))
			return end()
		}, func() { t.Error("done was called") }), want)
	}
	require.NoError(t, put(f, "a", 1))
	n, err := count(f)
	require.NoError(t, err)
	require.Equal(t, 1, n)
}

func TestViewWaitsForTheFlushOfWhatItSees(t *testing.T) {
	t.Parallel()
	for flush, want := range map[error]error{nil: nil, syscall.EIO: ErrFailed} {
		synctest.Test(t, func(t *testing.T) {
			f := mustOpen(t, tempPath(t))
			// A commit that is visible, and whose flush has not been heard of.
			v := f.current.Load()
			require.NoError(t, v.db.Update(stamp))
			viewed := make(chan error, 1)
			go func() { viewed <- f.View(func(*bbolt.Tx) error { return nil }) }()
			synctest.Wait()
			require.Empty(t, viewed)

			require.ErrorIs(t, f.conclude(v, flush), want)
			require.ErrorIs(t, <-viewed, want)
			require.ErrorIs(t, put(f, "a", 1), want)
			require.ErrorIs(t, f.Health(), want)
		})
	}
}

func TestOnlyARefusedWriteCountsAsAFullDisk(t *testing.T) {
	t.Parallel()
	for commit, want := range map[error]error{
		&fs.PathError{Op: "write", Err: syscall.ENOSPC}:            driver.ErrFull,
		errors.New("file resize error: " + syscall.EDQUOT.Error()): driver.ErrFull,
		&fs.PathError{Op: "write", Err: syscall.EIO}:               ErrFailed,
		syscall.ENOSPC: ErrFailed, // from a flush
	} {
		f := mustOpen(t, tempPath(t))
		require.ErrorIs(t, f.conclude(f.current.Load(), commit), want)
		require.Equal(t, errors.Is(want, driver.ErrFull), put(f, "a", 1) == nil)
	}
}

func copyInto(from pages.Snapshot, to *Draft) error {
	return from.Walk(pages.Visitor{Enter: to.Enter, Entry: to.Put})
}

func TestWriteCopiesMoreThanOneBatch(t *testing.T) {
	t.Parallel()
	f, path := mustOpen(t, tempPath(t)), tempPath(t)
	const n = 2 * batchBytes / 1000
	require.NoError(t, put(f, "a", n))
	require.NoError(t, f.View(func(tx *bbolt.Tx) error {
		return Write(path, func(to *Draft) error { return copyInto(f.Pages(tx), to) })
	}))
	got, err := count(mustOpen(t, path))
	require.NoError(t, err)
	require.Equal(t, n, got)
}

func TestPavingLeavesThePagesInUseAlone(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	f := mustOpen(t, path)
	total := 0
	for i := range 60 {
		n := 3 + 80*(i%20/19) // a large commit now and then outruns the zeros
		require.NoError(t, put(f, fmt.Sprint(i, "-"), n))
		total += n
		got, err := count(f)
		require.NoError(t, err)
		require.Equal(t, total, got)
	}
	require.Positive(t, f.current.Load().paved)
}

func TestAKeyThatOnlyADamagedPageCouldHoldIsDamage(t *testing.T) {
	t.Parallel()
	err := mustOpen(t, tempPath(t)).Update(t.Context(), func(tx *bbolt.Tx) error {
		return tx.Bucket(things).Put(make([]byte, bbolt.MaxKeySize+1), nil)
	}, func() {})
	require.ErrorIs(t, err, driver.ErrDamaged)
}
