package onceward_test

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/rig"
	"github.com/onceward/onceward/outbox"
)

// The stock's records that a backup holds in each state.
var completedInBackup, retryableInBackup, unknownInBackup = stockRequest(0), stockRequest(16), stockRequest(18)

// backedUp returns an open store and a backup of it, after which the key "later" has run.
// In the backup, the key "unmarked" is running and short of its point of no return.
func backedUp(t *testing.T, opts onceward.Options) (s *onceward.Store, path, backup string) {
	path, backup = tempPath(t), tempPath(t)
	s = openAt(t, path, opts)
	stockData(t, s, 0, 1)
	stockRecords(t, s, 0, 20)
	unmarked := benchRequest("unmarked")
	unmarked.MarksNoReturn = true
	_, _, err := s.Reserve(t.Context(), unmarked)
	require.NoError(t, err)
	require.NoError(t, s.Backup(t.Context(), backup, nil))
	require.NoError(t, pair(s, "later"))
	return s, path, backup
}

func restore(t *testing.T, backup, path string, dryRun bool) (onceward.Restored, error) {
	opts := onceward.RestoreOptions{DryRun: dryRun, LockWait: time.Millisecond, Logger: slog.New(slog.DiscardHandler)}
	return onceward.Restore(t.Context(), backup, path, opts)
}

func requireRestored(t *testing.T, path string, opts onceward.Options) {
	t.Helper()
	s := openAt(t, path, opts)
	require.NoError(t, s.Health(t.Context()))
	_, rec, err := s.Reserve(t.Context(), completedInBackup)
	require.NoError(t, err)
	require.Equal(t, stockBody(0), rec.Response.Body)
	for _, req := range []onceward.Request{retryableInBackup, unknownInBackup, stockRequest(19), benchRequest("unmarked")} {
		_, rec, err := s.Reserve(t.Context(), req)
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown, req.Key)
		require.NotEmpty(t, rec.OperationID)
	}
	require.NoError(t, pair(s, "new"))
	require.NoError(t, s.Close())
}

func TestAnOpenedBackupReplaysAndStartsNoWorkUntilItsGapIsAccepted(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		synctest.Test(t, func(t *testing.T) {
			var (
				ctx, taken       = t.Context(), time.Now()
				log              strings.Builder
				asked, delivered atomic.Int64
			)
			_, _, backup := backedUp(t, opts)
			time.Sleep(time.Minute)
			opts.Logger = slog.New(slog.NewTextHandler(&log, nil))
			opts.Reconcilers = map[string]onceward.Reconciler{"": func(context.Context, *onceward.Record) (onceward.Verdict, error) {
				asked.Add(1)
				return onceward.Verdict{}, nil
			}}
			s := openAt(t, backup, opts)
			require.Contains(t, log.String(), "it is a backup")
			go func() {
				_ = outbox.Relay(ctx, s, func(context.Context, outbox.Delivery) error { delivered.Add(1); return nil }, outbox.Options{})
			}()

			gap, _ := s.Gap()
			require.WithinDuration(t, taken, gap.Since, time.Second)
			require.ErrorContains(t, s.Health(ctx), "onceward restore")
			_, rec, err := s.Reserve(ctx, completedInBackup)
			require.NoError(t, err)
			require.Equal(t, stockBody(0), rec.Response.Body)
			for _, req := range []onceward.Request{benchRequest("later"), benchRequest("unmarked"), retryableInBackup} {
				_, _, err = s.Reserve(ctx, req)
				require.ErrorIs(t, err, onceward.ErrGap, req.Key)
				require.Equal(t, onceward.Redeliver, onceward.Triage(err))
				_, _, err = onceward.DoTx(ctx, s, req, func(context.Context, *onceward.Tx) (int, error) { return 0, nil })
				require.ErrorIs(t, err, onceward.ErrGap, req.Key)
			}
			err = s.Update(ctx, func(_ context.Context, tx *onceward.Tx) error { return tx.Take(stockConstraint(1), "again") })
			require.ErrorIs(t, err, onceward.ErrGap)
			_, _, err = s.Reserve(ctx, unknownInBackup)
			require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
			time.Sleep(10 * time.Second)
			require.Zero(t, asked.Load())
			require.Zero(t, delivered.Load())

			accepted := time.Now()
			unknown, err := s.AcceptGap(ctx)
			require.NoError(t, err)
			require.Equal(t, 2, unknown)
			time.Sleep(2 * time.Second)
			require.NotZero(t, asked.Load())
			require.EqualValues(t, 1, delivered.Load())
			// Another attempt may have been under way a moment ago, so the quiet period starts anew.
			rec, err = s.Get(ctx, unknownInBackup.Scope, unknownInBackup.Key)
			require.NoError(t, err)
			require.WithinDuration(t, accepted, rec.UpdatedAt, time.Second)
			require.Equal(t, stockBody(18), rec.Response.Body)

			require.NoError(t, errors.Join(s.Close(), s.Shutdown(ctx)))
			requireRestored(t, backup, onceward.Options{})
		})
	})
}

func TestUpkeepKeepsTheGapAndTheSettings(t *testing.T) {
	needsReplace(t)
	t.Parallel()
	ctx, keying := t.Context(), onceward.Keying{Description: "by tenant"}
	_, _, first := backedUp(t, onceward.Options{})
	s := openAt(t, first, onceward.Options{})
	want, _ := s.Gap()
	require.NoError(t, errors.Join(s.DeclareKeying(ctx, keying), s.Compact(ctx, nil)))
	spoil(t, first, "receipt 0002", 0)
	removed, err := s.Repair(ctx, nil)
	require.NoError(t, err)
	require.Len(t, removed, 1)
	second := tempPath(t)
	require.NoError(t, errors.Join(s.Backup(ctx, second, nil), s.Close()))

	for _, path := range []string{first, second} {
		s = openAt(t, path, onceward.Options{})
		got, _ := s.Gap()
		require.Equal(t, want, got)
		require.ErrorIs(t, s.DeclareKeying(ctx, onceward.Keying{Description: "by user"}), onceward.ErrKeyingChanged)
	}
	require.Empty(t, findDamage(t, s))
	spoil(t, second, keying.Description, 0)
	require.Contains(t, findDamage(t, s)[0].What, "setting")
	_, err = s.Repair(ctx, nil)
	require.NoError(t, err)
}

func TestABackupThatHasLostItsMarkStillStartsNoWork(t *testing.T) {
	needsReplace(t)
	t.Parallel()
	_, _, backup := backedUp(t, onceward.Options{})
	editBolt(t, backup, func(tx *bbolt.Tx) error { return tx.Bucket([]byte("onceward")).Delete([]byte("gap")) })
	s := openAt(t, backup, onceward.Options{})
	require.ErrorIs(t, pair(s, "later"), onceward.ErrGap)
	require.NotEmpty(t, findDamage(t, s))
	_, err := s.Repair(t.Context(), nil)
	require.NoError(t, err)
	require.ErrorIs(t, pair(s, "later"), onceward.ErrGap)
}

func TestRestoreKeepsTheOldFileWithItsJournalAndLeavesTheBackupAlone(t *testing.T) {
	withAndWithoutJournal(t, func(t *testing.T, opts onceward.Options) {
		before := time.Now()
		_, live, backup := backedUp(t, opts)
		old, pristine := imageOf(t, live), imageOf(t, backup)
		path := old.write(t, tempPath(t))
		require.NoError(t, os.Chmod(path, 0o660))
		was, err := os.Stat(path)
		require.NoError(t, err)

		restored, err := restore(t, backup, path, false)
		require.NoError(t, err)
		require.WithinRange(t, restored.Gap.Since, before.Add(-time.Second), restored.Until.Add(time.Second))
		require.Equal(t, 2, restored.Unknown)
		require.True(t, old.equal(imageOf(t, restored.Kept)))
		require.True(t, pristine.equal(imageOf(t, backup)))
		require.Len(t, namesBeside(t, path), 1+len(old))
		is, err := os.Stat(path)
		require.NoError(t, err)
		require.Equal(t, was.Mode(), is.Mode())
		requireRestored(t, path, opts)
	})
}

func TestRestoreWorksWhateverIsAtThePath(t *testing.T) {
	t.Parallel()
	_, live, backup := backedUp(t, onceward.Options{Journal: true})
	journal, copied := imageOf(t, live)["-journal"], imageOf(t, backup)[""]
	held := openAt(t, diskImage{"": copied}.write(t, filepath.Join(filepath.Dir(backup), "held.db")), onceward.Options{Journal: true})
	_, err := held.Purge(t.Context(), onceward.Filter{Scope: "globex", Key: stockRequest(3).Key})
	require.NoError(t, err)
	served := imageOf(t, filepath.Join(filepath.Dir(backup), "held.db"))
	require.Contains(t, served, "-journal")

	for name, c := range map[string]struct {
		there         diskImage
		inPlace, kept bool
	}{
		"nothing":                              {},
		"a journal alone":                      {there: diskImage{"-journal": journal}, kept: true},
		"a ruined file":                        {there: diskImage{"": []byte("noise")}, kept: true},
		"the backup":                           {there: diskImage{"": copied}, inPlace: true},
		"the backup beside the old journal":    {there: diskImage{"": copied, "-journal": journal}, inPlace: true, kept: true},
		"the backup with a journal of its own": {there: served, inPlace: true},
	} {
		t.Run(name, func(t *testing.T) {
			path, from := c.there.write(t, tempPath(t)), backup
			if c.inPlace {
				from = path
			}
			planned, err := restore(t, from, path, true)
			require.NoError(t, err)
			require.True(t, c.there.equal(imageOf(t, path)), "a dry run changed something")
			require.Len(t, namesBeside(t, path), len(c.there))

			restored, err := restore(t, from, path, false)
			require.NoError(t, err)
			require.Equal(t, planned.Gap, restored.Gap)
			require.Equal(t, c.kept, restored.Kept != "")
			requireRestored(t, path, onceward.Options{})
		})
	}
}

func TestRestoreTakesAPlainCopyForABackupOfItsLastWrite(t *testing.T) {
	t.Parallel()
	before := time.Now()
	s, path, _ := backedUp(t, onceward.Options{})
	require.NoError(t, s.Close())
	for _, to := range []string{tempPath(t), path} {
		restored, err := restore(t, path, to, false)
		require.NoError(t, err)
		require.WithinRange(t, restored.Gap.Since, before.Add(-time.Second), restored.Until.Add(time.Second))
		requireRestored(t, to, onceward.Options{})
	}
}

func TestARefusedRestoreChangesNothing(t *testing.T) {
	t.Parallel()
	s, path, backup := backedUp(t, onceward.Options{Journal: true})
	crashed := imageOf(t, path).write(t, tempPath(t))
	_, err := restore(t, backup, path, false)
	require.ErrorIs(t, err, onceward.ErrLocked)
	_, err = restore(t, backup, path, true)
	require.NoError(t, err, "a dry run needs no lock")
	require.NoError(t, errors.Join(s.Health(t.Context()), s.Close()))

	before := imageOf(t, path)
	damaged := imageOf(t, backup).write(t, tempPath(t))
	spoil(t, damaged, "receipt 0002", 0)
	for from, want := range map[string]error{
		damaged: onceward.ErrDamaged, crashed: onceward.ErrInvalid, "": onceward.ErrInvalid,
		tempPath(t): fs.ErrNotExist, t.TempDir(): onceward.ErrForeignFile,
	} {
		for _, dryRun := range []bool{true, false} {
			_, err := restore(t, from, path, dryRun)
			require.ErrorIs(t, err, want)
		}
	}
	_, err = restore(t, backup, filepath.Dir(path), false)
	require.ErrorIs(t, err, onceward.ErrForeignFile)
	require.True(t, before.equal(imageOf(t, path)))
	require.Equal(t, []string{"once.db"}, namesBeside(t, path))
}

// intercepted is a driver that offers each write to a test first, which returns true to keep it from the file.
type intercepted struct {
	*rig.File
	intercept func([]*driver.Swap) bool
}

func (d intercepted) Swap(ctx context.Context, swaps ...*driver.Swap) {
	if !d.intercept(swaps) {
		d.File.Swap(ctx, swaps...)
	}
}

// openOldBackup opens a backup of two days ago, in which the key "k" is retryable.
func openOldBackup(t *testing.T, intercept func([]*driver.Swap) bool) *onceward.Store {
	live, backup := openStore(t, onceward.Options{}), tempPath(t)
	claim, _, err := live.Reserve(t.Context(), benchRequest("k"))
	require.NoError(t, err)
	require.NoError(t, claim.Release(t.Context(), nil))
	require.NoError(t, live.Backup(t.Context(), backup, nil))

	later := time.Now().Add(48 * time.Hour)
	tuning := filestore.Options{Clock: func() (time.Duration, time.Time) { return 0, later }}
	s, _, err := rig.Open(backup, quietly(onceward.Options{}), tuning, func(f *rig.File) driver.Driver { return intercepted{f, intercept} })
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	return s
}

// After a long downtime the sweeper rewrites each row that is due and has not expired.
func TestASweepBesideAcceptGapLeavesNoRecordRetryable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(time.Until(today))
		var (
			s     *onceward.Store
			began atomic.Bool
			swept = make(chan error, 1)
		)
		s = openOldBackup(t, func([]*driver.Swap) bool {
			if !began.Swap(true) {
				go func() {
					_, err := s.Sweep(t.Context())
					swept <- err
				}()
				synctest.Wait()
			}
			return false
		})
		_, err := s.AcceptGap(t.Context())
		require.NoError(t, err)
		require.NoError(t, <-swept)
		require.ErrorIs(t, pair(s, "k"), onceward.ErrOutcomeUnknown)
	})
}

func TestAGapRemainsIfDamageKeepsARecordRetryable(t *testing.T) {
	s := openOldBackup(t, func(swaps []*driver.Swap) bool {
		driver.Fail(swaps, driver.Damaged(swaps[0].Row.ID, "its index is broken"))
		return true
	})
	_, err := s.AcceptGap(t.Context())
	require.ErrorIs(t, err, onceward.ErrDamaged)
	require.ErrorIs(t, s.Health(t.Context()), onceward.ErrGap)
}
