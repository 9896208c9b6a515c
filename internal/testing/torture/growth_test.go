package torture

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore"
	"github.com/onceward/onceward/internal/filestore/wal"
	"github.com/onceward/onceward/oncehttp"
)

// A load prepares a job of size n on the store at path, and returns the part to measure.
type load func(tb testing.TB, path string, opts onceward.Options, n int) func()

var loads = []struct {
	name         string
	quick, usual int
	load         load
}{
	{"records", 300, 10_000, holding(func(int) string { return "acme" })},
	{"scopes", 200, 5000, holding(func(i int) string { return fmt.Sprint("tenant-", i) })},
	{"body bytes", 50_000, 500_000, bodies},
	{"waiters", 100, 2000, waiters},
}

// The test counts the allocations of the whole process, so it runs beside no other.
func TestTenTimesTheLoadTakesAtMostTenTimesTheMemory(t *testing.T) {
	if testing.Short() {
		t.Skip("-short leaves out the checks of growth")
	}
	// The allowance covers a deeper tree, and buffers that double. A square would give 100.
	const allowed = 15
	useLimits(t, wal.DefaultLimits())
	for _, m := range modes {
		for _, l := range loads {
			t.Run(string(m)+"/"+l.name, func(t *testing.T) {
				var memory, disk [2]float64
				for i, times := range []int{1, 10} {
					path := tempPath(t)
					job := l.load(t, path, m.options(), times*scale(l.quick, l.usual))
					liveHeap() // empties the pools, so that both sizes start alike
					memory[i], disk[i] = float64(allocated(job)), float64(folderBytes(t, filepath.Dir(path)))
				}
				assert.Less(t, memory[1]/memory[0], float64(allowed), "bytes allocated: %v", memory)
				assert.Less(t, disk[1]/disk[0], float64(allowed), "bytes on disk: %v", disk)
				m.count("growth: bytes allocated at ten times the "+l.name+", in percent", int(100*memory[1]/memory[0]))
			})
		}
	}
}

// BenchmarkTenTimes reports the time of each load at ten times its usual size, over that at the usual size.
func BenchmarkTenTimes(b *testing.B) {
	useLimits(b, wal.DefaultLimits())
	for _, m := range modes {
		for _, l := range loads {
			b.Run(string(m)+"/"+l.name, func(b *testing.B) {
				var ratios []float64
				for b.Loop() {
					var took [2]float64
					for i, times := range []int{1, 10} {
						job := l.load(b, tempPath(b), m.options(), times*l.usual)
						runtime.GC()
						start := time.Now()
						job()
						took[i] = time.Since(start).Seconds()
					}
					ratios = append(ratios, took[1]/took[0])
				}
				slices.Sort(ratios)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(ratios[len(ratios)/2], "x-time")
			})
		}
	}
}

func allocated(job func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	job()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

// spread makes n calls, so many at a time that they share their flushes.
func spread(tb testing.TB, n int, call func(i int) error) {
	const callers = 512
	var wg sync.WaitGroup
	for first := range min(n, callers) {
		wg.Go(func() {
			for i := first; i < n && assert.NoError(tb, call(i)); i += callers {
				continue
			}
		})
	}
	wg.Wait()
}

// store completes a request with a body of n bytes, unless it is a replay.
func store(s *onceward.Store, req onceward.Request, n int) error {
	c, _, err := s.Reserve(context.Background(), req)
	if err != nil {
		return err
	}
	return c.Complete(context.Background(), onceward.Response{Body: make([]byte, n)})
}

// holding fills a file, and then does all that touches each record: it opens the file,
// and replays, lists, checks, compacts and sweeps.
func holding(scope func(i int) string) load {
	return func(tb testing.TB, path string, opts onceward.Options, n int) func() {
		ctx, c := context.Background(), newClocks()
		each := func(s *onceward.Store) {
			spread(tb, n, func(i int) error {
				req := request(fmt.Sprintf("%x", hash(fmt.Sprint(i))))
				req.Scope = scope(i)
				return store(s, req, 300)
			})
		}
		s, _, err := openManual(path, opts, c.read)
		require.NoError(tb, err)
		each(s)
		require.NoError(tb, s.Close())
		return func() {
			s, _, err := openManual(path, opts, c.read)
			require.NoError(tb, err)
			each(s)
			for _, err := range s.List(ctx, onceward.Filter{}) {
				require.NoError(tb, err)
			}
			require.NoError(tb, check(s))
			require.NoError(tb, s.Compact(ctx, nil))
			c.advance(year)
			swept, err := s.Sweep(ctx)
			require.NoError(tb, err)
			require.Equal(tb, n, swept)
			require.NoError(tb, s.Close())
		}
	}
}

// bodies sends JSON through the middleware to a handler that answers with as much, and then retries.
func bodies(tb testing.TB, path string, opts onceward.Options, n int) func() {
	const item = `{"sku":"a-1","price":12.50},`
	body := []byte("[" + strings.Repeat(item, n/len(item)) + "0]")
	s := open(tb, path, opts)
	guard, err := oncehttp.Middleware(s, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(tb, err)
	handler := guard(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		for chunk := range slices.Chunk(body, 1000) {
			_, _ = w.Write(chunk)
		}
	}))
	return func() {
		for i := range 8 {
			r, w := httptest.NewRequest(http.MethodPost, "/", bytes.NewReader(body)), httptest.NewRecorder()
			r.Header.Set("Content-Type", "application/json")
			r.Header.Set("Idempotency-Key", fmt.Sprint(i/2))
			handler.ServeHTTP(w, r)
			require.Equal(tb, len(body), w.Body.Len())
			// This empties the journal, so that both sizes make the same commits: bbolt
			// rewrites a large value with each of the next few that join its page.
			require.NoError(tb, check(s))
		}
		require.NoError(tb, s.Close())
	}
}

// waiters has n duplicates wait for one attempt, which wakes them with a note and then with its outcome.
func waiters(tb testing.TB, path string, opts onceward.Options, n int) func() {
	ctx, req := context.Background(), request("key")
	req.Wait = patience
	var reads sync.WaitGroup
	reads.Add(2 * n) // a duplicate reads, starts to watch, and reads again
	left := make(chan struct{}, 2*n)
	s, err := openFile(path, opts, newClocks().read, func(file *filestore.Store) driver.Driver { return readCounter{file, left, &reads} })
	require.NoError(tb, err)
	c, _, err := s.Reserve(ctx, req)
	require.NoError(tb, err)
	for range 2 * n {
		left <- struct{}{}
	}
	return func() {
		var wg sync.WaitGroup
		for range n {
			wg.Go(func() { assert.NoError(tb, store(s, req, 0)) })
		}
		reads.Wait()
		// Each must see the note before the outcome, or the scheduler would decide how many reads there are.
		reads.Add(n)
		for range n {
			left <- struct{}{}
		}
		require.NoError(tb, c.Note(ctx, noteName, "half way"))
		reads.Wait()
		require.NoError(tb, c.Complete(ctx, onceward.Response{Body: make([]byte, 300)}))
		wg.Wait()
		require.NoError(tb, s.Close())
	}
}

// A readCounter marks a read as done for each token that is left.
type readCounter struct {
	*filestore.Store
	left  chan struct{}
	reads *sync.WaitGroup
}

func (c readCounter) Get(ctx context.Context, id driver.ID) (driver.Row, error) {
	select {
	case <-c.left:
		defer c.reads.Done()
	default:
	}
	return c.Store.Get(ctx, id)
}
