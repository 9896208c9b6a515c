package torture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// A shop is an HTTP service on a store.
type shop struct {
	t      *testing.T
	store  *onceward.Store
	server *httptest.Server
	runs   atomic.Int64
	// during, if set, is called once by the next handler.
	during atomic.Pointer[func()]
}

// receipt is large, so that a few fill a file.
func receipt(key string) string { return strings.Repeat(key+" ", 4000) }

func newShop(t *testing.T, path string, m mode) *shop {
	s := &shop{t: t, store: open(t, path, m.options())}
	guard, err := oncehttp.Middleware(s.store, oncehttp.Options{Scope: oncehttp.SharedScope, Logger: m.options().Logger})
	require.NoError(t, err)
	s.server = httptest.NewServer(guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		s.runs.Add(1)
		if during := s.during.Swap(nil); during != nil {
			(*during)()
		}
		_, _ = io.WriteString(w, receipt(r.Header.Get("Idempotency-Key")))
	})))
	t.Cleanup(s.server.Close)
	return s
}

// post returns the status and body of the answer, and how often the handler ran.
func (s *shop) post(key string) (status int, body string, runs int) {
	before := s.runs.Load()
	req, err := http.NewRequestWithContext(s.t.Context(), http.MethodPost, s.server.URL, nil)
	require.NoError(s.t, err)
	req.Header.Set("Idempotency-Key", key)
	resp, err := s.server.Client().Do(req)
	require.NoError(s.t, err)
	defer resp.Body.Close()
	b, err := io.ReadAll(resp.Body)
	require.NoError(s.t, err)
	return resp.StatusCode, string(b), int(s.runs.Load() - before)
}

func (s *shop) serves(key string, wantRuns int) {
	s.t.Helper()
	status, body, runs := s.post(key)
	require.Equal(s.t, http.StatusOK, status, body)
	require.True(s.t, body == receipt(key), "the body differs")
	require.Equal(s.t, wantRuns, runs)
}

func (s *shop) refuses(key string, wantStatus int, code string) {
	s.t.Helper()
	status, body, runs := s.post(key)
	require.Equal(s.t, wantStatus, status)
	require.Contains(s.t, body, code)
	require.Zero(s.t, runs, "the handler ran unprotected")
}

func (s *shop) unknown() (keys []string) {
	for rec, err := range s.store.List(s.t.Context(), onceward.Filter{State: onceward.StateUnknown}) {
		require.NoError(s.t, err)
		keys = append(keys, rec.Key)
	}
	return keys
}

// resolves gives the verdict that the work happened, and sees it replayed.
func (s *shop) resolves(key string) {
	_, err := s.store.Resolve(s.t.Context(), onceward.Resolution{Scope: "shared", Key: key, Verdict: onceward.Verdict{
		State: onceward.StateCompleted, Reason: "the bank has it", Response: onceward.Response{Status: http.StatusOK, Body: []byte(receipt(key))},
	}})
	require.NoError(s.t, err)
	s.serves(key, 0)
}

// onEachFault runs a check with writes that fail, and with flushes that do.
func onEachFault(t *testing.T, check func(*testing.T, mode, *faultyDisk)) {
	inBothModes(t, func(t *testing.T, m mode) {
		for name, fault := range map[string]string{"write": "pwrite64:error=EIO", "flush": "fdatasync,fsync:error=EIO"} {
			t.Run(name, func(t *testing.T) {
				if disk := onFaultyDisk(t, m, fault); disk != nil {
					check(t, m, disk)
				}
			})
		}
	})
}

func TestHandlerDoesNotRunOnADiskThatFails(t *testing.T) {
	onEachFault(t, func(t *testing.T, m mode, disk *faultyDisk) {
		s := newShop(t, disk.path(), m)
		s.serves("before", 1)

		disk.fail()
		s.refuses("first", http.StatusServiceUnavailable, "store_unavailable")
		s.serves("before", 0)
		disk.heal()
		// Nobody knows what the disk holds now, though it works again.
		s.refuses("second", http.StatusServiceUnavailable, "store_unavailable")
		require.Error(t, s.store.Health(t.Context()))

		_ = s.store.Shutdown(t.Context()) // it may report the failure again
		s = newShop(t, disk.path(), m)
		s.serves("before", 0)
		s.serves("second", 1)
	})
}

func TestRecordIsNotStuckAfterAFailureWhileSettling(t *testing.T) {
	onEachFault(t, func(t *testing.T, m mode, disk *faultyDisk) {
		s := newShop(t, disk.path(), m)
		s.during.Store(new(disk.fail))
		s.serves("key", 1) // the work ran, so its caller gets the true result
		s.refuses("key", http.StatusConflict, "outcome_unknown")
		require.Equal(t, []string{"key"}, s.unknown())
		disk.heal()

		_ = s.store.Shutdown(t.Context()) // it may report the failure again
		s = newShop(t, disk.path(), m)
		// A write whose flush failed may have landed after all.
		if len(s.unknown()) > 0 {
			s.refuses("key", http.StatusConflict, "outcome_unknown")
			s.resolves("key")
		}
		s.serves("key", 0)
	})
}

// limitFiles makes every write past an offset fail, as on a full disk, until room is called.
func limitFiles(t *testing.T, offset uint64) (room func()) {
	var was syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_FSIZE, &was))
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: offset, Max: was.Max}))
	return func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_FSIZE, &was)) }
}

func TestStoreRecoversFromAFullDiskWithoutARestart(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		dir := apart(t)
		if dir == "" {
			return
		}
		s := newShop(t, filepath.Join(dir, storeName), m)
		var served []string
		for round := range 3 {
			// The limit falls inside a page, so that the last write is cut short.
			room := limitFiles(t, uint64(round+1)<<20+1000)
			for {
				require.Less(t, len(served), 5000, "the disk never filled")
				key := fmt.Sprint("key-", len(served))
				status, body, runs := s.post(key)
				if status != http.StatusOK {
					require.Equal(t, http.StatusServiceUnavailable, status, body)
					require.Zero(t, runs, "the handler ran unprotected")
					break
				}
				served = append(served, key)
			}
			require.Empty(t, s.unknown())
			require.Error(t, s.store.Health(t.Context()))
			s.serves(served[0], 0)
			room()
			require.NoError(t, s.store.Health(t.Context()))
		}
		s.serves("after", 1)
		require.NoError(t, s.store.Shutdown(t.Context()))

		s = newShop(t, filepath.Join(dir, storeName), m)
		for _, key := range served {
			s.serves(key, 0)
		}
		require.NoError(t, check(s.store))
	})
}

func TestStoreOpensOnAFullDiskAndHoldsWhatWasRunning(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		dir := apart(t)
		if dir == "" {
			return
		}
		path := filepath.Join(dir, storeName)
		room := limitFiles(t, 0)
		_, err := onceward.Open(path, m.options())
		require.Error(t, err)
		require.NoFileExists(t, path, "a half-made store would be refused for ever")
		room()

		s := newShop(t, path, m)
		s.serves("before", 1)
		s.during.Store(new(func() { room = limitFiles(t, 0) }))
		s.serves("unsettled", 1)
		for range 2 {
			s.refuses("new", http.StatusServiceUnavailable, "store_unavailable")
			s.refuses("unsettled", http.StatusConflict, "outcome_unknown")
			s.serves("before", 0)
			require.Equal(t, []string{"unsettled"}, s.unknown())
			require.Error(t, s.store.Health(t.Context()))
			_ = s.store.Shutdown(t.Context()) // it may report the full disk
			s = newShop(t, path, m)
		}
		room()
		require.NoError(t, s.store.Health(t.Context()))
		s.serves("new", 1)
		s.resolves("unsettled")
	})
}

func TestReadOnlyFolderIsRefusedAndLeftAlone(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		dir := apart(t)
		if dir == "" {
			return
		}
		const nobody = 65534
		if os.Geteuid() == 0 { // who may write anywhere
			require.NoError(t, errors.Join(os.Chmod(filepath.Dir(dir), 0o711), os.Chown(dir, nobody, nobody), syscall.Setuid(nobody)))
		}
		path := filepath.Join(dir, storeName)
		s := newShop(t, path, m)
		s.serves("before", 1)
		require.NoError(t, s.store.Shutdown(t.Context()))
		require.NoError(t, errors.Join(os.Chmod(path, 0o400), os.Chmod(dir, 0o500)))
		defer os.Chmod(dir, 0o700) //nolint:errcheck // removing the folder would then fail
		before, err := os.ReadFile(path)
		require.NoError(t, err)

		for _, name := range []string{storeName, "new.db"} {
			_, err = onceward.Open(filepath.Join(dir, name), m.options())
			require.ErrorIs(t, err, fs.ErrPermission)
		}
		opts := m.options()
		opts.ReadOnly = true
		reader := open(t, path, opts)
		_, err = reader.Get(t.Context(), "shared", "before")
		require.NoError(t, err)
		_, err = reader.Run(t.Context(), request("new"), func(context.Context, *onceward.Claim) error { panic("the work ran unprotected") })
		require.ErrorIs(t, err, onceward.ErrUnavailable)

		after, err := os.ReadFile(path)
		require.NoError(t, err)
		require.Equal(t, before, after)
		files, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Len(t, files, 1)
	})
}

func TestFlushThatNeverEndsHoldsABoundedQueue(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		disk := onFaultyDisk(t, m, "fdatasync,fsync:delay_enter=3600s")
		if disk == nil {
			return
		}
		const limit, callers = 32, 2000
		opts := m.options()
		opts.MaxRunning = limit
		s, err := openFile(disk.path(), opts, nil, nil) // it could never be closed
		require.NoError(t, err)
		var runs atomic.Int64
		work := func(context.Context, *onceward.Claim) error { runs.Add(1); return nil }
		_, err = s.Run(t.Context(), request("before"), work)
		require.NoError(t, err)

		disk.fail()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		results := make(chan error, callers)
		call := func(i int) {
			_, err := s.Run(ctx, request(fmt.Sprint(i)), work)
			results <- err
		}
		for i := range callers {
			go call(i)
		}
		for range callers - limit {
			require.ErrorIs(t, <-results, onceward.ErrBusy)
		}
		rec, err := s.Run(t.Context(), request("before"), work)
		require.NoError(t, err)
		require.Equal(t, onceward.StateCompleted, rec.State, "replays go on")
		require.EqualValues(t, 1, runs.Load(), "work began before its reservation was durable")
		require.Empty(t, results)
	})
}
