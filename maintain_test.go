package onceward_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func withAndWithoutJournal(t *testing.T, test func(*testing.T, onceward.Options)) {
	for name, journal := range map[string]bool{"file": false, "journal": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, onceward.Options{SingleFile: !journal})
		})
	}
}

func needsReplace(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("an open file cannot be replaced on Windows")
	}
}

func namesBeside(t *testing.T, path string) (names []string) {
	entries, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// onFirstProgress returns a progress function that calls fn once, in the middle of the job.
func onFirstProgress(fn func()) func(done, total int64) {
	once := sync.OnceFunc(fn)
	return func(int64, int64) { once() }
}

func TestABackupHoldsAllThatWasAcknowledgedAndStandsAlone(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path, copyPath := tempPath(t), tempPath(t)
		s := stocked(t, path, opts)
		want, data := takeInventory(t, s, 2*stockSize), applicationData(t, s)
		crashed := imageOf(t, path).write(t, tempPath(t))

		// These writes end while the backup is stalled, and are not in it.
		require.NoError(t, s.Backup(t.Context(), copyPath, onFirstProgress(func() {
			stockData(t, s, stockSize, stockSize+10)
			stockRecords(t, s, stockSize, stockSize+40)
		})))
		ofCrashed := tempPath(t)
		require.NoError(t, openAt(t, crashed, onceward.Options{ReadOnly: true}).Backup(t.Context(), ofCrashed, nil))

		for _, path := range []string{copyPath, ofCrashed} {
			require.Equal(t, []string{"once.db"}, namesBeside(t, path))
			restored := openAt(t, path, onceward.Options{MustExist: true})
			require.Equal(t, want, takeInventory(t, restored, 2*stockSize))
			require.Equal(t, data, applicationData(t, restored))
		}
	})
}

func TestABackupNeverReplacesAFile(t *testing.T) {
	path, taken, late := tempPath(t), tempPath(t), tempPath(t)
	s := openAt(t, path, onceward.Options{})
	take := func(path string) { require.NoError(t, os.WriteFile(path, []byte("precious"), 0o600)) }
	take(taken)

	require.ErrorIs(t, s.Backup(t.Context(), path, nil), fs.ErrExist)
	require.ErrorIs(t, s.Backup(t.Context(), taken, nil), fs.ErrExist)
	require.ErrorIs(t, s.Backup(t.Context(), late, onFirstProgress(func() { take(late) })), fs.ErrExist)
	for _, path := range []string{taken, late} {
		require.Equal(t, diskImage{"": []byte("precious")}, imageOf(t, path))
		require.Len(t, namesBeside(t, path), 1)
	}
	require.ErrorIs(t, s.Backup(t.Context(), filepath.Join(t.TempDir(), "missing", "copy.db"), nil), fs.ErrNotExist)
	require.ErrorIs(t, s.Backup(t.Context(), "", nil), onceward.ErrInvalid)
	require.ErrorIs(t, s.Backup(t.Context(), path+"-journal", nil), onceward.ErrInvalid)
}

// upkeepJobs each write, if anything, beside path.
func upkeepJobs(s *onceward.Store, path string) map[string]func(context.Context, func(done, total int64)) error {
	return map[string]func(context.Context, func(done, total int64)) error{
		"backup":  func(ctx context.Context, p func(int64, int64)) error { return s.Backup(ctx, path+".copy", p) },
		"compact": s.Compact,
		"repair": func(ctx context.Context, p func(int64, int64)) error {
			_, err := s.Repair(ctx, p)
			return err
		},
		"check": func(ctx context.Context, p func(int64, int64)) error {
			for d, err := range s.Check(ctx, p) {
				return errors.Join(err, errors.New(d.What))
			}
			return nil
		},
	}
}

func TestUpkeepReportsProgressAndCanBeCancelled(t *testing.T) {
	needsReplace(t)
	path := tempPath(t)
	s := stocked(t, path, onceward.Options{})
	want := takeInventory(t, s, stockSize)
	for name, job := range upkeepJobs(s, path) {
		ctx, cancel := context.WithCancel(t.Context())
		require.ErrorIs(t, job(ctx, onFirstProgress(cancel)), context.Canceled, name)
		require.Subset(t, []string{"once.db", "once.db-journal"}, namesBeside(t, path), name)

		var done, total, calls int64
		require.NoError(t, job(t.Context(), func(d, of int64) {
			assert.True(t, done <= d && d <= of, name)
			done, total, calls = d, of, calls+1
		}))
		require.Equal(t, total, done, name)
		require.Greater(t, calls, int64(10), name)
		_ = os.Remove(path + ".copy")
	}
	require.Equal(t, want, takeInventory(t, s, stockSize))
}

func TestUpkeepIsRefusedInsideATransactionAndAfterClose(t *testing.T) {
	path := tempPath(t)
	s := openAt(t, path, onceward.Options{})
	require.NoError(t, s.Update(t.Context(), func(ctx context.Context, _ *onceward.Tx) error {
		for name, job := range upkeepJobs(s, path) {
			assert.ErrorIs(t, job(ctx, nil), onceward.ErrInvalid, name)
		}
		return nil
	}))
	require.NoError(t, s.Close())
	for name, job := range upkeepJobs(s, path) {
		require.ErrorIs(t, job(t.Context(), nil), onceward.ErrClosed, name)
	}
	jobs := upkeepJobs(openAt(t, path, onceward.Options{ReadOnly: true}), path)
	require.ErrorIs(t, jobs["compact"](t.Context(), nil), onceward.ErrReadOnly)
	require.ErrorIs(t, jobs["repair"](t.Context(), nil), onceward.ErrReadOnly)
}

func TestCompactionKeepsEverythingButWhatWasDeleted(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path, link := tempPath(t), tempPath(t)
		require.NoError(t, openAt(t, path, opts).Close())
		require.NoError(t, os.Chmod(path, 0o640))
		require.NoError(t, os.Symlink(path, link))
		s := stocked(t, link, opts)
		claim, _, err := s.Reserve(t.Context(), benchRequest("erase me"))
		require.NoError(t, err)
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: append(make([]byte, 2<<20), "personal data"...)}))
		require.Empty(t, findDamage(t, s))
		_, err = s.Purge(t.Context(), onceward.Filter{Scope: benchRequest("").Scope, Key: "erase me"})
		require.NoError(t, err)
		running, _, err := s.Reserve(t.Context(), benchRequest("running"))
		require.NoError(t, err)
		want, data := takeInventory(t, s, stockSize), applicationData(t, s)

		require.NoError(t, s.Compact(t.Context(), nil))

		for _, b := range imageOf(t, path) {
			require.NotContains(t, string(b), "personal data")
		}
		info, err := os.Lstat(path)
		require.NoError(t, err)
		require.Less(t, info.Size(), int64(1<<20))
		require.Equal(t, fs.FileMode(0o640), info.Mode())
		require.NoError(t, running.Complete(t.Context(), onceward.Response{}))
		require.NoError(t, s.Health(t.Context()))
		for _, s := range []*onceward.Store{s, openAt(t, imageOf(t, path).write(t, tempPath(t)), opts)} {
			require.Equal(t, want, takeInventory(t, s, stockSize))
			require.Equal(t, data, applicationData(t, s))
			_, rec, err := s.Reserve(t.Context(), benchRequest("running"))
			require.NoError(t, err)
			require.Equal(t, onceward.StateCompleted, rec.State)
		}
	})
}

func TestCompactionUnderLoadLosesNoWriteAndHoldsUpNoReplay(t *testing.T) {
	needsReplace(t)
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		path := tempPath(t)
		s := openAt(t, path, opts)
		require.NoError(t, pair(s, "0"))
		var (
			last    atomic.Int64
			writers sync.WaitGroup
		)
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		for range 8 {
			writers.Go(func() {
				for ctx.Err() == nil {
					assert.NoError(t, pair(s, fmt.Sprint(last.Add(1))))
				}
			})
		}
		for range 5 {
			require.NoError(t, pair(s, fmt.Sprint(last.Add(1))))
			require.NoError(t, s.Compact(t.Context(), onFirstProgress(func() {
				_, rec, err := s.Reserve(t.Context(), benchRequest("0"))
				assert.NoError(t, err)
				assert.NotNil(t, rec)
			})))
		}
		stop()
		writers.Wait()
		require.NoError(t, s.Close())
		stats, err := openAt(t, path, opts).Stats(t.Context())
		require.NoError(t, err)
		require.EqualValues(t, last.Load()+1, stats.Completed)
	})
}

func TestAnOpenerThatWaitsThroughACompactionGetsTheNewFile(t *testing.T) {
	needsReplace(t)
	path := tempPath(t)
	s := stocked(t, path, onceward.Options{})
	saw := make(chan error, 1)
	go func() {
		next, err := onceward.Open(path, quietly(onceward.Options{LockWait: time.Minute}))
		if err == nil {
			_, err = next.Get(t.Context(), benchRequest("").Scope, "after")
			err = errors.Join(err, next.Close())
		}
		saw <- err
	}()
	for range 3 {
		require.NoError(t, s.Compact(t.Context(), nil))
		_, err := onceward.Open(path, onceward.Options{LockWait: 60 * time.Millisecond})
		require.ErrorIs(t, err, onceward.ErrLocked)
	}
	require.NoError(t, pair(s, "after"))
	require.NoError(t, s.Close())
	require.NoError(t, <-saw)
}
