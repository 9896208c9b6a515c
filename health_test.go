//go:build unix

package onceward_test

import (
	"bytes"
	"context"
	"log/slog"
	"os"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// fileLog is a log that a test may read while the store writes it.
type fileLog struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (l *fileLog) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *fileLog) count(text string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Count(l.text.String(), text)
}

func (l *fileLog) open(t *testing.T, path string, journal bool) *onceward.Store {
	s, err := onceward.Open(path, onceward.Options{SingleFile: !journal, Logger: slog.New(slog.NewTextHandler(l, nil))})
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() }) // it may report what the test did to the file
	return s
}

func requireNoNewWork(t *testing.T, s *onceward.Store) {
	t.Helper()
	_, _, err := onceward.Do(t.Context(), s, txRequest("new"), func(context.Context, *onceward.Claim) (int, error) {
		t.Error("the work ran")
		return 0, nil
	})
	require.ErrorIs(t, err, onceward.ErrUnavailable)
	_, _, err = onceward.DoTx(t.Context(), s, txRequest("new"), func(context.Context, *onceward.Tx) (int, error) {
		t.Error("the transaction ran")
		return 0, nil
	})
	require.ErrorIs(t, err, onceward.ErrUnavailable)
	require.ErrorIs(t, s.Update(t.Context(), func(context.Context, *onceward.Tx) error { return nil }), onceward.ErrUnavailable)
	require.Error(t, s.Health(t.Context()))
}

func doOnce(t *testing.T, s *onceward.Store, key string) (replayed bool) {
	t.Helper()
	_, replayed, err := onceward.Do(t.Context(), s, txRequest(key), func(context.Context, *onceward.Claim) (int, error) { return 1, nil })
	require.NoError(t, err)
	return replayed
}

func TestNoWorkStartsWhileAFileIsAwayFromItsName(t *testing.T) {
	for name, c := range map[string]struct {
		journal, replaced bool
		suffix            string
	}{
		"the file":              {},
		"the file, replaced":    {replaced: true},
		"the file of a journal": {journal: true},
		"the journal":           {journal: true, suffix: logSuffix},
		"the journal, replaced": {journal: true, replaced: true, suffix: logSuffix},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var log fileLog
				path, aside := tempPath(t), tempPath(t)
				s := log.open(t, path, c.journal)
				doOnce(t, s, "old")
				running, _, err := s.Reserve(t.Context(), txRequest("running"))
				require.NoError(t, err)

				require.NoError(t, os.Rename(path+c.suffix, aside))
				if c.replaced {
					require.NoError(t, os.WriteFile(path+c.suffix, nil, 0o600))
				}
				requireNoNewWork(t, s)
				require.True(t, doOnce(t, s, "old"))
				require.NoError(t, running.Complete(t.Context(), onceward.Response{Body: []byte("1")}))
				time.Sleep(3 * time.Second)
				require.Equal(t, 1, log.count("new work is refused"))

				require.NoError(t, os.Rename(aside, path+c.suffix))
				require.NoError(t, s.Health(t.Context()))
				require.False(t, doOnce(t, s, "new"))
				s = log.open(t, crashCopy(t, path), c.journal)
				for _, key := range []string{"old", "running", "new"} {
					require.True(t, doOnce(t, s, key))
				}
			})
		})
	}
}

func TestAFileThatWasCopiedOverIsNeitherUsedNorWritten(t *testing.T) {
	// bbolt itself would notice neither a copy that is newer, nor any before a checkpoint.
	for name, commits := range map[string]int{"older": 0, "newer": 30} {
		for mode, journal := range map[string]bool{"file": false, "journal": true} {
			t.Run(name+" "+mode, func(t *testing.T) {
				synctest.Test(t, func(t *testing.T) {
					var log fileLog
					path, source := tempPath(t), tempPath(t)
					other := log.open(t, source, false)
					for range commits {
						require.NoError(t, other.Update(t.Context(), func(context.Context, *onceward.Tx) error { return nil }))
					}
					require.NoError(t, other.Close())
					copied, err := os.ReadFile(source)
					require.NoError(t, err)
					copied = append(copied, make([]byte, 2<<20)...) // so that its length does not give it away

					s := log.open(t, path, journal)
					doOnce(t, s, "old")
					require.NoError(t, s.Update(t.Context(), func(context.Context, *onceward.Tx) error { return nil }))
					synctest.Wait() // a commit that is under way cannot be stopped
					require.NoError(t, os.WriteFile(path, copied, 0o600))
					requireNoNewWork(t, s)
					require.ErrorContains(t, s.Health(t.Context()), "overwritten")
					err = s.View(t.Context(), func(context.Context, *onceward.Tx) error { return nil })
					require.ErrorIs(t, err, onceward.ErrDamaged, "a stale file must not be read")
					time.Sleep(2 * time.Second)
					require.Equal(t, 1, log.count("new work is refused"))

					_ = s.Close()
					after, err := os.ReadFile(path)
					require.NoError(t, err)
					require.True(t, bytes.Equal(copied, after), "the copy was written to")
				})
			})
		}
	}
}

func TestOnlyTheCreatorOfAFileLogsIt(t *testing.T) {
	var (
		log     fileLog
		openers sync.WaitGroup
	)
	path := tempPath(t)
	opts := onceward.Options{LockWait: time.Minute, Logger: slog.New(slog.NewTextHandler(&log, nil))}
	for range 4 {
		openers.Go(func() {
			if s, err := onceward.Open(path, opts); err != nil {
				t.Error(err)
			} else if err := s.Close(); err != nil {
				t.Error(err)
			}
		})
	}
	openers.Wait()
	log.open(t, path, false)
	require.Equal(t, 1, log.count(`level=INFO msg="onceward: created a new file, with no records" path=`+path))
}
