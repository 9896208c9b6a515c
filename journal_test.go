package onceward_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
)

const logSuffix = "-journal"

// journaled is a store with a journal, and its path.
type journaled struct {
	*onceward.Store
	path string
}

// untilCheckpoint is long enough for a store that is left alone to move its journal into the file.
const untilCheckpoint = 33 * time.Second

func openJournaled(t *testing.T, opts onceward.Options, keys ...string) journaled {
	opts.Journal = true
	j := journaled{path: tempPath(t)}
	j.Store = openAt(t, j.path, opts)
	for _, key := range keys {
		require.NoError(t, pair(j.Store, key))
	}
	return j
}

// filesBeside returns the contents of each file that is beside path.
func filesBeside(t *testing.T, path string) map[string][]byte {
	entries, err := os.ReadDir(filepath.Dir(path))
	require.NoError(t, err)
	files := map[string][]byte{}
	for _, e := range entries {
		files[e.Name()], err = os.ReadFile(filepath.Join(filepath.Dir(path), e.Name()))
		require.NoError(t, err)
		if runtime.GOOS == "windows" && e.Name() == filepath.Base(path) {
			files[e.Name()] = bytes.TrimRight(files[e.Name()], "\x00") // bbolt pads a file with zeros there, to map it
		}
	}
	return files
}

// crashCopy returns the path of what a kill would leave. It is called under synctest,
// where no checkpoint can fall due meanwhile.
func crashCopy(t *testing.T, path string) string {
	copied := tempPath(t)
	require.NoError(t, os.CopyFS(filepath.Dir(copied), os.DirFS(filepath.Dir(path))))
	return copied
}

func requireState(t *testing.T, s *onceward.Store, key string, want onceward.State) {
	t.Helper()
	rec, err := s.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	require.Equal(t, want, rec.State)
}

// requireRepairKeeps repairs a store, which must lose nothing and then show key as completed.
func requireRepairKeeps(t *testing.T, s *onceward.Store, key string) {
	t.Helper()
	removed, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.Empty(t, removed)
	requireState(t, s, key, onceward.StateCompleted)
}

func TestEveryOpenerReplaysTheJournal(t *testing.T) {
	for _, opts := range []onceward.Options{{}, {Journal: true}, {SingleFile: true}, {ReadOnly: true}, {ReadOnly: true, Journal: true}} {
		synctest.Test(t, func(t *testing.T) {
			j := openJournaled(t, onceward.Options{}, "done")
			_, _, err := j.Reserve(t.Context(), benchRequest("running"))
			require.NoError(t, err)
			path := crashCopy(t, j.path)
			before := filesBeside(t, path)
			require.NotContains(t, string(before["once.db"]), "done", "the test needs it in the log alone")

			s := openAt(t, path, opts)
			requireState(t, s, "done", onceward.StateCompleted)
			requireState(t, s, "running", onceward.StateUnknown)
			require.NoError(t, s.Close())
			if opts.ReadOnly {
				assert.Equal(t, before, filesBeside(t, path))
				return
			}
			assert.Len(t, filesBeside(t, path), 1)
			requireState(t, openAt(t, path, onceward.Options{}), "done", onceward.StateCompleted)
		})
	}
}

func TestAFileAndAJournalThatDoNotBelongTogetherAreRefusedUntouched(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ours, theirs, closed := openJournaled(t, onceward.Options{}, "a", "b"), openJournaled(t, onceward.Options{}, "c"), openJournaled(t, onceward.Options{})
		require.NoError(t, closed.Close())
		for _, c := range []struct {
			mishap func(path string) error
			want   error
			says   string
		}{
			{func(path string) error { return os.Remove(path + logSuffix) }, onceward.ErrDamaged, "is missing; put back"},
			{func(path string) error { return os.Truncate(path+logSuffix, 70_000) }, onceward.ErrDamaged, "is truncated"},
			{func(path string) error { return os.Rename(crashCopy(t, theirs.path)+logSuffix, path+logSuffix) }, onceward.ErrForeignFile, "of another file"},
			{func(path string) error { return os.Rename(closed.path, path) }, onceward.ErrForeignFile, "if you restored a backup"},
			{os.Remove, onceward.ErrForeignFile, "has lost its file"},
		} {
			path := crashCopy(t, ours.path)
			require.NoError(t, c.mishap(path))
			before := filesBeside(t, path)
			for _, opts := range []onceward.Options{{}, {Journal: true}, {SingleFile: true}, {ReadOnly: true}} {
				_, err := onceward.Open(path, opts)
				require.ErrorIs(t, err, c.want)
				require.ErrorContains(t, err, c.says)
				require.Equal(t, before, filesBeside(t, path))
			}
		}
	})
}

func TestOnlyRepairGivesUpAJournalThatIsGone(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		j := openJournaled(t, onceward.Options{}, "moved")
		time.Sleep(untilCheckpoint)
		require.NoError(t, pair(j.Store, "lost"))
		lost, err := j.Get(t.Context(), "acme", "lost")
		require.NoError(t, err)
		path := crashCopy(t, j.path)
		require.NoError(t, os.Remove(path+logSuffix))

		s := openAt(t, path, onceward.Options{Salvage: true})
		require.ErrorIs(t, pair(s, "lost"), onceward.ErrDamaged)
		require.ErrorIs(t, s.Backup(t.Context(), tempPath(t), nil), onceward.ErrDamaged)
		require.ErrorIs(t, s.Compact(t.Context(), nil), onceward.ErrDamaged)
		removed, err := s.Repair(t.Context(), nil)
		require.NoError(t, err)
		require.Len(t, removed, 1)
		assert.Contains(t, removed[0].What, "the journal is missing")
		require.NoError(t, s.Close())

		s = openAt(t, path, onceward.Options{})
		requireState(t, s, "moved", onceward.StateCompleted)
		require.ErrorIs(t, pair(s, "lost"), onceward.ErrGap)
		_, err = s.AcceptGap(t.Context())
		require.NoError(t, err)
		require.NoError(t, pair(s, "lost"))
		again, err := s.Get(t.Context(), "acme", "lost")
		require.NoError(t, err)
		assert.Greater(t, again.Revision, lost.Revision)
	})
}

func TestTheJournalLiesBesideTheFileThatALinkLeadsTo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path, link := crashCopy(t, openJournaled(t, onceward.Options{}, "done").path), tempPath(t)
		err := os.Symlink(path, link)
		if _, unread := os.Readlink(link); unread != nil { // Wine reports success, and makes none
			t.Skip("no symbolic links here:", err, unread)
		}
		requireState(t, openAt(t, link, onceward.Options{Journal: true}), "done", onceward.StateCompleted)
		assert.Len(t, filesBeside(t, path), 2)
	})
}

func TestARemovedJournalFailsHealthAndAShutdownLosesNothing(t *testing.T) {
	j := openJournaled(t, onceward.Options{}, "done")
	require.NoError(t, j.Health(t.Context()))
	if err := os.Remove(j.path + logSuffix); err != nil {
		t.Skip("an open file cannot be removed here:", err)
	}
	require.ErrorContains(t, j.Health(t.Context()), "shut down cleanly")
	require.NoError(t, j.Close())
	requireState(t, openAt(t, j.path, onceward.Options{}), "done", onceward.StateCompleted)
}

func TestAStoreWhoseFilesWereMovedLeavesItsSuccessorsJournalAlone(t *testing.T) {
	for name, lastAct := range map[string]func(*testing.T, journaled){
		"when it closes": func(*testing.T, journaled) {},
		"when it would start a new log": func(t *testing.T, old journaled) {
			require.Error(t, old.Compact(t.Context(), nil))
			require.ErrorIs(t, pair(old.Store, "late"), onceward.ErrUnavailable)
		},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				old, aside := openJournaled(t, onceward.Options{}, "old"), tempPath(t)
				if err := errors.Join(os.Rename(old.path, aside), os.Rename(old.path+logSuffix, aside+logSuffix)); err != nil {
					t.Skip("an open file cannot be moved here:", err)
				}
				require.NoError(t, pair(openAt(t, old.path, onceward.Options{Journal: true}), "new"))
				lastAct(t, old)
				require.NoError(t, old.Close())

				requireState(t, openAt(t, crashCopy(t, old.path), onceward.Options{}), "new", onceward.StateCompleted)
				requireState(t, openAt(t, aside, onceward.Options{}), "old", onceward.StateCompleted)
			})
		})
	}
}

// breakRunningIndex replaces the link to the first running record.
func breakRunningIndex(t *testing.T, path, link string) {
	db, err := bbolt.Open(path, 0o600, nil)
	require.NoError(t, err)
	require.NoError(t, errors.Join(db.Update(func(tx *bbolt.Tx) error {
		return tx.Bucket([]byte("running")).Put([]byte{0}, []byte(link))
	}), db.Close()))
}

func TestAReservationThatACheckpointCannotRemoveDoesNotHideItsOutcome(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, j, req := t.Context(), openJournaled(t, onceward.Options{}), benchRequest("paid")
		req.MarksNoReturn = true
		claim, _, err := j.Reserve(ctx, req)
		require.NoError(t, err)
		time.Sleep(untilCheckpoint)
		require.NoError(t, errors.Join(claim.MarkNoReturn(ctx), claim.Complete(ctx, onceward.Response{})))
		path := crashCopy(t, j.path)
		breakRunningIndex(t, path, "")

		s := openAt(t, path, onceward.Options{})
		claim, _, err = s.Reserve(ctx, req)
		require.Nil(t, claim)
		require.ErrorIs(t, err, onceward.ErrDamaged)
		requireRepairKeeps(t, s, "paid")
	})
}

func TestACheckpointKeepsAReservationWhereTheIndexIsBroken(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, j := t.Context(), openJournaled(t, onceward.Options{})
		claim, _, err := j.Reserve(ctx, benchRequest("again"))
		require.NoError(t, err)
		require.NoError(t, errors.Join(claim.Release(ctx, errors.New("busy")), j.Close()))
		breakRunningIndex(t, j.path, "junk")

		s := openAt(t, j.path, onceward.Options{Journal: true})
		claim, _, err = s.Reserve(ctx, benchRequest("again"))
		require.NoError(t, err)
		time.Sleep(untilCheckpoint)
		requireState(t, s, "again", onceward.StateRunning)
		require.ErrorIs(t, pair(s, "absent"), onceward.ErrDamaged)
		require.NoError(t, claim.Complete(ctx, onceward.Response{}))
		time.Sleep(untilCheckpoint)
		require.ErrorIs(t, pair(s, "absent"), onceward.ErrDamaged, "only Repair may mend the index")
		requireRepairKeeps(t, s, "again")
	})
}

// breakPages wipes the header of each page that holds text.
func breakPages(t *testing.T, path, text string) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	for n, page := range slices.Collect(slices.Chunk(imageOf(t, path)[""], pageSize)) {
		if bytes.Contains(page, []byte(text)) {
			_, err = file.WriteAt(make([]byte, 16), int64(n*pageSize))
			require.NoError(t, err)
		}
	}
	require.NoError(t, file.Close())
}

func TestAnIndexPageThatBreaksBehindTheFilterCostsOnlyItsOwnKeys(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		var log bytes.Buffer
		ctx, j := t.Context(), openJournaled(t, onceward.Options{Logger: slog.New(slog.NewTextHandler(&log, nil))})
		stockRecords(t, j.Store, 0, 60)
		require.NoError(t, pair(j.Store, "moved"))
		for n := range 2000 { // which earns a filter
			requireAbsent(t, j.Store, fmt.Sprint("new-", n))
		}
		time.Sleep(untilCheckpoint)
		breakPages(t, j.path, "\x00\x05moved\x11") // as the first key of a bundle
		other, _, err := j.Reserve(ctx, onceward.Request{Scope: "other", Key: "new", Fingerprint: onceward.NoFingerprint})
		require.NoError(t, err)
		require.NoError(t, pair(j.Store, "moved too"))

		time.Sleep(untilCheckpoint)
		synctest.Wait()
		assert.Contains(t, log.String(), "until a repair")
		require.NoError(t, errors.Join(j.Health(ctx), other.Complete(ctx, onceward.Response{})))
		for _, key := range []string{"moved", "moved later"} {
			claim, _, err := j.Reserve(ctx, benchRequest(key))
			require.Nil(t, claim, key)
			require.ErrorIs(t, err, onceward.ErrDamaged)
		}
		claim, _, _ := j.Reserve(ctx, benchRequest("moved too"))
		require.Nil(t, claim, "it would run again")
		requireRepairKeeps(t, j.Store, "moved too")
		requireState(t, j.Store, "moved", onceward.StateCompleted)
	})
}

func TestABrokenPageOfRecordsStopsWritesAndARepairOfTheClosedFileKeepsTheLog(t *testing.T) {
	needsReplace(t)
	synctest.Test(t, func(t *testing.T) {
		ctx, path := t.Context(), tempPath(t)
		s := openHarmed(t, path, onceward.Options{Journal: true})
		for n := range 60 {
			require.NoError(t, pair(s, fmt.Sprint("early-", n)))
		}
		claim, _, err := s.Reserve(ctx, benchRequest("last"))
		require.NoError(t, err)
		require.NoError(t, claim.Complete(ctx, onceward.Response{Body: []byte("the last receipt")}))
		require.Empty(t, findDamage(t, s))
		require.NoError(t, pair(s, "logged"))
		breakPages(t, path, "the last receipt")

		time.Sleep(untilCheckpoint)
		require.ErrorIs(t, s.Health(ctx), onceward.ErrDamaged)
		_, _, err = s.Reserve(ctx, onceward.Request{Scope: "other", Key: "new", Fingerprint: onceward.NoFingerprint})
		require.ErrorIs(t, err, onceward.ErrDamaged)
		requireState(t, s, "logged", onceward.StateCompleted)
		require.ErrorContains(t, s.Close(), "must stay with its file")

		s = openHarmed(t, path, onceward.Options{Salvage: true})
		removed, err := s.Repair(ctx, nil)
		require.NoError(t, errors.Join(err, s.Close()))
		assert.True(t, slices.ContainsFunc(removed, func(d onceward.Damage) bool { return d.Key == "last" }), removed)
		s = openAt(t, path, onceward.Options{})
		requireState(t, s, "early-0", onceward.StateCompleted)
		requireState(t, s, "logged", onceward.StateCompleted)
	})
}

func TestStoreTimeGoesOnFromTheJournal(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var uptime atomic.Int64
		open := func(path string) *onceward.Store {
			unsetClock := func() (time.Duration, time.Time) { return time.Duration(uptime.Load()), time.Unix(0, 0) }
			s, _, err := rig.Open(path, onceward.Options{Journal: true, TTL: time.Hour, Logger: slog.New(slog.DiscardHandler)}, filestore.Options{Clock: unsetClock}, nil)
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, s.Close()) })
			return s
		}
		path := tempPath(t)
		s := open(path)
		require.NoError(t, pair(s, "expired"))
		uptime.Store(int64(2 * time.Hour))
		require.NoError(t, pair(s, "live"))

		s = open(crashCopy(t, path))
		requireState(t, s, "live", onceward.StateCompleted)
		_, err := s.Get(t.Context(), "acme", "expired")
		require.ErrorIs(t, err, onceward.ErrNotFound)
	})
}

func TestReadsSweepsAndTheQuotaSeeTheOverlayAndLeaveTheFileAlone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := openJournaled(t, onceward.Options{MaxBytes: 100 << 10, TTL: time.Millisecond})
		before := filesBeside(t, j.path)["once.db"]
		n := 0
		for n < 1000 && pair(j.Store, fmt.Sprint(n)) == nil {
			n++
		}
		require.ErrorIs(t, pair(j.Store, "more"), onceward.ErrQuota)

		time.Sleep(time.Millisecond)
		stats, err := j.Stats(t.Context())
		require.NoError(t, err)
		assert.EqualValues(t, n, stats.SweepBacklog)
		swept, err := j.Sweep(t.Context())
		require.NoError(t, err)
		assert.Equal(t, n, swept)
		require.NoError(t, pair(j.Store, "more"))
		assert.Equal(t, before, filesBeside(t, j.path)["once.db"])

		time.Sleep(untilCheckpoint)
		assert.NotEqual(t, before, filesBeside(t, j.path)["once.db"], "an idle store moves its overlay")
	})
}

func TestAResponseTooLargeForTheLogGoesToTheFileInOrder(t *testing.T) {
	size := 13 << 20
	if os.Getenv("ONCEWARD_LONG") != "" {
		size = 256 << 20
	}
	synctest.Test(t, func(t *testing.T) {
		j := openJournaled(t, onceward.Options{MaxResponseBytes: size}, "before")
		claim, _, err := j.Reserve(t.Context(), benchRequest("large"))
		require.NoError(t, err)
		body := bytes.Repeat([]byte("12345678"), size/8)
		require.NoError(t, claim.Complete(context.Background(), onceward.Response{Body: body}))
		require.NoError(t, pair(j.Store, "after"))

		s := openAt(t, crashCopy(t, j.path), onceward.Options{})
		requireState(t, s, "before", onceward.StateCompleted)
		requireState(t, s, "after", onceward.StateCompleted)
		rec, err := s.Get(t.Context(), "acme", "large")
		require.NoError(t, err)
		assert.True(t, bytes.Equal(body, rec.Response.Body))
	})
}

func TestAStoreHasAJournalUnlessItKeepsToASingleFile(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		opts  onceward.Options
		files int
	}{{onceward.Options{}, 2}, {onceward.Options{Journal: true}, 2}, {onceward.Options{SingleFile: true}, 1}} {
		path := tempPath(t)
		s := openAt(t, path, c.opts)
		require.NoError(t, pair(s, "done"))
		assert.Len(t, namesBeside(t, path), c.files)
		require.NoError(t, s.Close())
		assert.Equal(t, []string{"once.db"}, namesBeside(t, path))
	}

	path := tempPath(t)
	_, err := onceward.Open(path, onceward.Options{Journal: true, SingleFile: true})
	require.ErrorIs(t, err, onceward.ErrInvalid)
	assert.Empty(t, namesBeside(t, path))
}
