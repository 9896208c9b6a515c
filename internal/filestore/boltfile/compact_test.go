//go:build unix

package boltfile

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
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
)

// compact runs meanwhile after the first copy.
func compact(ctx context.Context, f *File, meanwhile func()) error {
	from, err := f.Pin()
	if err != nil {
		return err
	}
	return f.Compact(ctx, Compaction{
		From: from,
		Copy: func(to *Draft) error {
			defer meanwhile()
			return copyInto(from.Snapshot, to)
		},
		Room:     func() int64 { return 0 },
		Switched: func() func() { return func() {} },
	})
}

func contentsNow(t *testing.T, f *File) map[string]string {
	pin, err := f.Pin()
	require.NoError(t, err)
	defer pin.Release()
	return contentsOf(t, pin.Snapshot)
}

// editAtRandom makes edits of every kind: entries and buckets come, go and take each other's names.
func editAtRandom(rng *rand.Rand, b *bbolt.Bucket, edits, depth int) (err error) {
	for ; edits > 0 && err == nil; edits-- {
		key, name := fmt.Appendf(nil, "%04d", rng.IntN(3000)), []byte{'a' + byte(rng.IntN(3))}
		switch n := rng.IntN(200); {
		case n < 130:
			err = b.Put(key, bytes.Repeat([]byte{byte(rng.Uint32())}, []int{0, 10, 300, 300, 900, 5000}[rng.IntN(6)]))
		case n < 190:
			err = b.Delete(key)
		case n < 191:
			for i := rng.IntN(3000); i%500 != 0 && err == nil; i++ {
				err = b.Delete(fmt.Appendf(nil, "%04d", i))
			}
		case n < 192:
			err = b.SetSequence(rng.Uint64())
		case n < 194 && b.Bucket(name) != nil:
			err = b.DeleteBucket(name)
		case n < 196 && b.Bucket(name) == nil:
			err = b.Put(name, []byte("no bucket"))
		case depth < 2:
			if b.Bucket(name) == nil {
				err = b.Delete(name)
			}
			inner, createErr := b.CreateBucketIfNotExists(name)
			if err = errors.Join(err, createErr); err == nil {
				err = editAtRandom(rng, inner, rng.IntN(60), depth+1)
			}
		}
	}
	return err
}

func TestACompactedFileHasEveryKindOfChangeThatWasMadeMeanwhile(t *testing.T) {
	t.Parallel()
	f, rng := mustOpen(t, tempPath(t)), rand.New(rand.NewPCG(3, 4))
	rounds := []int{0, 1, 5, 3000, 1, 30, 300, 2, 1000, 10, 100}
	if testing.Short() {
		rounds = []int{0, 1, 5, 1000, 2, 100}
	}
	for _, edits := range rounds {
		var want map[string]string
		require.NoError(t, compact(t.Context(), f, func() {
			for range 3 {
				require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
					return editAtRandom(rng, tx.Bucket(things), edits, 0)
				}, func() {}))
			}
			want = contentsNow(t, f)
		}))
		require.True(t, assert.ObjectsAreEqual(want, contentsNow(t, f)), "the copy lost a write, after %d edits", edits)
	}
}

func TestCompactionEndsThoughEveryEntryGaveWayToLaterOnes(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	require.NoError(t, put(f, "a", 100))
	var want map[string]string
	require.NoError(t, compact(t.Context(), f, func() {
		require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) error {
			require.NoError(t, tx.DeleteBucket(things))
			_, err := tx.CreateBucket(things)
			return err
		}, func() {}))
		require.NoError(t, put(f, "b", 1))
		want = contentsNow(t, f)
	}))
	require.Equal(t, want, contentsNow(t, f))
}

func TestADiffReadsOnlyThePagesThatDiffer(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	require.NoError(t, put(f, "a", 2000))
	before, err := f.Pin()
	require.NoError(t, err)
	defer before.Release()
	require.NoError(t, put(f, "a001000", 1))
	after, err := f.Pin()
	require.NoError(t, err)
	defer after.Release()
	var read int64
	require.NoError(t, Write(tempPath(t), func(to *Draft) error {
		return after.Diff(before.Snapshot, to, func(pages int64) error {
			read += pages
			return nil
		})
	}))
	require.Less(t, read, int64(8))
}

func TestCompactionEndsThoughWritersNeverRest(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	var (
		writer  sync.WaitGroup
		commits atomic.Int64
	)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	const each = 2 * lastRoundPages
	writer.Go(func() {
		for ctx.Err() == nil {
			// Each commit is too large for a last round.
			assert.NoError(t, put(f, fmt.Sprint(commits.Load()%4), each))
			assert.NoError(t, put(f, fmt.Sprintf("n%06d", commits.Load()), 1))
			commits.Add(1)
		}
	})
	require.NoError(t, compact(ctx, f, func() {
		for i := range 4 {
			require.NoError(t, put(f, fmt.Sprint(i), each))
		}
	}))
	stop()
	writer.Wait()
	n, err := count(f)
	require.NoError(t, err)
	require.EqualValues(t, 4*each+commits.Load(), n, "the copy lost a write")
	requireSound(t, f)
}

func TestAPacedCommitWaitsForTheRoundToGetAhead(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		v := f.current.Load()
		pace := &pacer{volume: v, raised: make(chan struct{})}
		f.pacer.Store(pace)
		var commits atomic.Int64
		go func() {
			for range 3 {
				assert.NoError(t, put(f, "a", 1))
				commits.Add(1)
			}
		}()
		for i, step := range []func(){func() {}, func() { pace.allow(v.pagesWritten() * paceRatio) }, pace.stop} {
			step()
			synctest.Wait()
			require.EqualValues(t, i+1, commits.Load())
		}
	})
}

func TestDamageToAPageWrittenMeanwhileEndsACompaction(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	f := mustOpen(t, path)
	old := f.current.Load()
	err := compact(t.Context(), f, func() {
		require.NoError(t, put(f, "a", 2))
		require.NoError(t, f.View(func(tx *bbolt.Tx) error {
			_, err := old.handle.WriteAt([]byte{0xFF}, int64(tx.Bucket(things).Root())*PageSize) // its own number
			return err
		}))
	})
	require.ErrorIs(t, err, driver.ErrDamaged, "the damage was copied")
	require.Same(t, old, f.current.Load())
	requireFolder(t, path, "db")
}

func TestACancelledCompactionChangesNothing(t *testing.T) {
	t.Parallel()
	path := tempPath(t)
	f := mustOpen(t, path)
	ctx, cancel := context.WithCancel(t.Context())
	require.ErrorIs(t, compact(ctx, f, func() {
		require.NoError(t, put(f, "a", 2))
		cancel()
	}), context.Canceled)
	require.NoError(t, put(f, "b", 1))
	require.Zero(t, f.current.Load().pins.Load())
	requireFolder(t, path, "db")
}

func TestACompactedFileHoldsTheRoomThatWasPromised(t *testing.T) {
	t.Parallel()
	const promised = 3 << 20
	f := mustOpen(t, tempPath(t))
	require.NoError(t, compact(t.Context(), f, func() { require.NoError(t, f.Hold(t.Context(), promised)) }))
	require.True(t, f.Holds(promised), "the room was given up")
}

// This test limits the whole process, so it runs beside no other.
func TestParkedPagesCountAsRoomOnAFullDisk(t *testing.T) {
	path := tempPath(t)
	require.NoError(t, parkedFile(t, path).Close()) // it would hold room for another entry as large
	f := mustOpen(t, path)
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &limit))
	lowered := limit
	lowered.Cur = freedBytes + 1<<20
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &lowered))
	defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &limit)) }()

	reserve := func(bytes int64) error {
		return f.Update(t.Context(), func(tx *bbolt.Tx) error { return f.Reserve(tx, Leave{Bytes: bytes}) }, func() {})
	}
	require.ErrorIs(t, reserve(2*freedBytes), driver.ErrFull)
	require.NoError(t, reserve(freedBytes*3/4), "the room was given up")
	requireSound(t, f)
}

func TestCompactionLeavesAHardLinkToTheOldFileWhole(t *testing.T) {
	t.Parallel()
	path, link := tempPath(t), tempPath(t)
	f := parkedFile(t, path)
	require.NoError(t, os.Link(path, link))
	require.NoError(t, compact(t.Context(), f, func() {}))
	linked, err := Open(link, testOptions)
	require.NoError(t, err, "a file with a name was cut short")
	require.NoError(t, linked.Close())
}

func TestAWriterThatWinsTheLockOfAFileBeingFreedTriesAgain(t *testing.T) {
	t.Parallel()
	path, other := tempPath(t), tempPath(t)
	require.NoError(t, mustOpen(t, other).Close())
	f := mustOpen(t, path)
	require.NoError(t, put(f, "a", 100))
	old := Linger(path)
	defer old.Close()
	synctest.Test(t, func(t *testing.T) {
		got := make(chan error)
		go func() {
			_, err := lock(path, false, time.Minute)
			got <- err
		}()
		synctest.Wait() // it has the old file open, and sleeps until its next try for the lock
		require.NoError(t, errors.Join(os.Rename(other, path), f.Close(), old.file.Truncate(2*PageSize)))
		require.ErrorIs(t, <-got, errReplaced, "a sound store was called damaged")
	})
}

func TestACommitGrowsTheFileAheadOfALargePromiseThatIsRising(t *testing.T) {
	t.Parallel()
	const promised = 4 * largePromise
	f := mustOpen(t, tempPath(t))
	require.NoError(t, f.Hold(t.Context(), promised))
	require.False(t, f.Holds(promised*5/4))
	change(t, f, func(*bbolt.Bucket) {})
	require.True(t, f.Holds(promised*5/4))
}
