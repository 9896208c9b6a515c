package torture

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func bodyOf(key string, size int) []byte {
	return append([]byte(key), bytes.Repeat([]byte{'.'}, size-len(key))...)
}

// fillStore runs new keys from many callers until each is refused, and returns those that ran.
func fillStore(t *testing.T, s *onceward.Store, prefix string, size int) (ran []string) {
	var (
		mu      sync.Mutex
		next    atomic.Int64
		callers sync.WaitGroup
	)
	call := func() {
		for {
			n := next.Add(1)
			if !assert.Less(t, n*int64(size), int64(64<<20), "no key is refused") {
				return // or it would fill the machine's own disk
			}
			key := fmt.Sprintf("%s-%x", prefix, hash(fmt.Sprint(n, prefix)))
			c, _, err := s.Reserve(t.Context(), request(key))
			if err != nil {
				assert.ErrorIs(t, err, onceward.ErrUnavailable)
				assert.ErrorContains(t, err, "the disk is full")
				return
			}
			if !assert.NoError(t, c.Complete(t.Context(), onceward.Response{Body: bodyOf(key, size)})) {
				return
			}
			mu.Lock()
			ran = append(ran, key)
			mu.Unlock()
		}
	}
	// Each round takes the room that was held for the work of the one before.
	for _, n := range []int{64, 24, 8, 1} {
		for range n {
			callers.Go(call)
		}
		callers.Wait()
	}
	if t.Failed() {
		t.FailNow()
	}
	return ran
}

func requireResponses(t *testing.T, s *onceward.Store, keys []string, size int) {
	t.Helper()
	for _, key := range keys {
		rec, err := s.Get(t.Context(), "acme", key)
		require.NoError(t, err)
		require.True(t, bytes.Equal(bodyOf(key, size), rec.Response.Body), "%s is %v, and has lost its response", key, rec.State)
	}
}

func claimKey(t *testing.T, s *onceward.Store, key string) *onceward.Claim {
	t.Helper()
	c, _, err := s.Reserve(t.Context(), request(key))
	require.NoError(t, err)
	return c
}

func TestStoreThatFillsItsDiskRefusesKeysAndLosesNoOutcome(t *testing.T) {
	size := int64(ifShort(4, scale(6, 48))) << 20
	onSmallVolumes(t, size, func(t *testing.T, m mode, v *volume) {
		s := open(t, v.path(), m.options())
		ran := fillStore(t, s, "key", 4096)
		require.Error(t, s.Health(t.Context()))
		require.Greater(t, int64(len(ran))*4096, size/3, "most of the disk is wasted")
		_, _, err := onceward.DoTx(t.Context(), s, request("tx"), func(context.Context, *onceward.Tx) (int, error) { return 1, nil })
		require.ErrorIs(t, err, onceward.ErrUnavailable)
		require.NoError(t, s.Close())

		s = open(t, v.path(), m.options())
		requireResponses(t, s, ran, 4096)
		require.NoError(t, check(s))
	})
}

// settleOnAFullDisk has the disk fill while much work is running.
func settleOnAFullDisk(t *testing.T, m mode, v *volume) {
	ctx, s := t.Context(), open(t, v.path(), m.options())
	var keys []string
	claims := map[string]*onceward.Claim{}
	for n := range 100 {
		key := fmt.Sprint("running-", n)
		keys, claims[key] = append(keys, key), claimKey(t, s, key)
	}
	large, doubtful, inTx := claimKey(t, s, "large"), claimKey(t, s, "doubtful"), claimKey(t, s, "in-tx")
	v.fill()
	later := fillStore(t, s, "later", 4096)
	require.Error(t, s.Health(ctx))

	require.NoError(t, large.Complete(ctx, onceward.Response{Status: 201, Body: make([]byte, 10<<20)}))
	rec, err := s.Get(ctx, "acme", "large")
	require.NoError(t, err)
	require.Equal(t, onceward.StateCompleted, rec.State)
	require.True(t, rec.ResponseGone)
	require.Equal(t, 201, rec.Response.Status)

	err = s.Update(ctx, func(_ context.Context, tx *onceward.Tx) error {
		return tx.Data().Put([]byte("bulk"), make([]byte, 600<<10))
	})
	require.ErrorIs(t, err, onceward.ErrUnavailable, "it took the room of running work")
	require.NoError(t, inTx.CompleteTx(ctx, func(_ context.Context, tx *onceward.Tx) (onceward.Response, error) {
		return onceward.Response{}, tx.Data().Put([]byte("invoice"), []byte("paid"))
	}))
	require.NoError(t, doubtful.Abandon(ctx, onceward.Response{}, nil))
	_, err = s.Resolve(ctx, onceward.Resolution{Scope: "acme", Key: "doubtful", Verdict: onceward.Verdict{State: onceward.StateFailed, Reason: "declined"}})
	require.NoError(t, err)

	var owners sync.WaitGroup
	for key, c := range claims {
		owners.Go(func() {
			assert.NoError(t, c.Note(ctx, "charge", key))
			assert.NoError(t, c.Complete(ctx, onceward.Response{Body: bodyOf(key, 4096)}))
		})
	}
	owners.Wait()
	require.NoError(t, s.Update(ctx, func(_ context.Context, tx *onceward.Tx) error { return tx.Data().Delete([]byte("invoice")) }))
	v.empty()
	require.NoError(t, s.Health(ctx))
	require.NoError(t, claimKey(t, s, "after").Complete(ctx, onceward.Response{}))
	require.NoError(t, s.Close())

	s = open(t, v.path(), m.options())
	requireResponses(t, s, append(keys, later...), 4096)
	require.NoError(t, check(s))
}

func TestRunningWorkSettlesAfterAnotherProgramFillsTheDisk(t *testing.T) {
	onSmallVolumes(t, 16<<20, settleOnAFullDisk)
}

func TestRoomIsHeldOnAFileSystemWithoutFallocate(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		dir := apartWith(t, func(_ string, args ...string) *exec.Cmd {
			return strace(t, []string{"-o", os.DevNull, "-e", "trace=fallocate", "-e", "inject=fallocate:error=EOPNOTSUPP"}, args...)
		})
		if dir == "" {
			return
		}
		v := limited(t, 16<<20)
		settleOnAFullDisk(t, m, v)
		var info syscall.Stat_t
		require.NoError(t, syscall.Stat(v.path(), &info))
		require.GreaterOrEqual(t, info.Blocks*512, info.Size, "the file has holes")
	})
}

func TestRunningWorkSettlesOnceAQuotaIsReached(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		if disk := onFaultyDisk(t, m, "fallocate:error=EDQUOT"); disk != nil {
			settleOnAFullDisk(t, m, &volume{dir: disk.healthy, fill: disk.fail, empty: disk.heal})
		}
	})
}

func TestFullStoreServesAgainOnceItsRecordsExpire(t *testing.T) {
	onSmallVolumes(t, int64(scale(2, 16))<<20, func(t *testing.T, m mode, v *volume) {
		ctx, c, opts := t.Context(), newClocks(), m.options()
		start := func() (*onceward.Store, func()) {
			s, file, err := openManual(v.path(), opts, c.read)
			require.NoError(t, err)
			t.Cleanup(func() { _ = s.Close() })
			return s, file.Tick
		}
		s, tick := start()
		size := ifShort(4096, scale(1500, 300))
		first := len(fillStore(t, s, "first", size))
		v.fill()
		for _, relief := range []string{"sweep", "restart", "purge"} {
			require.Error(t, s.Health(ctx))
			if relief == "purge" {
				_, err := s.Purge(ctx, onceward.Filter{Scope: "acme"})
				require.NoError(t, err)
			} else {
				c.advance(25 * time.Hour)
			}
			if relief == "restart" {
				require.NoError(t, s.Close())
				s, tick = start()
			}
			tick()
			require.NoError(t, s.Health(ctx), "after a %s", relief)
			ran := fillStore(t, s, relief, size)
			require.Greater(t, len(ran), first/2, "after a %s", relief)
			requireResponses(t, s, ran, size)
		}
		if err := s.Compact(ctx, nil); err != nil {
			require.ErrorContains(t, err, "MiB beside it")
		}
		require.NoError(t, check(s))
	})
}

// Each page that loses an expired row keeps another, and so has to be written again.
func TestFullStoreDropsExpiredRecordsThatLieAmongOthers(t *testing.T) {
	onSmallVolumes(t, 4<<20, func(t *testing.T, m mode, v *volume) {
		records := ifShort(480, 1200)
		ctx, c := t.Context(), newClocks()
		s, _, err := openManual(v.path(), m.options(), c.read)
		require.NoError(t, err)
		t.Cleanup(func() { _ = s.Close() })
		const atOnce = 16 // which share their flushes, and need little room held
		for first := 0; first < records; first += atOnce {
			spread(t, atOnce, func(i int) error {
				req := request(fmt.Sprint("brief-", first+i))
				req.TTL, req.ReferenceTTL = time.Hour, time.Duration(min(i%4, 1))*3*time.Hour
				return store(s, req, 700)
			})
		}
		require.NoError(t, check(s))
		v.fill()
		fillStore(t, s, "later", 4096)
		c.advance(2 * time.Hour)
		swept, err := s.Sweep(ctx)
		require.NoError(t, err)
		require.Equal(t, records, swept)
		require.NoError(t, check(s))
	})
}

func TestSmallStoreStaysSmall(t *testing.T) {
	inBothModes(t, func(t *testing.T, m mode) {
		path := tempPath(t)
		s := open(t, path, m.options())
		for n := range 20 {
			require.NoError(t, claimKey(t, s, fmt.Sprint(n)).Complete(t.Context(), onceward.Response{Body: make([]byte, 300)}))
		}
		info, err := os.Stat(path)
		require.NoError(t, err)
		require.Less(t, info.Size(), int64(1<<20))
	})
}

// limitAddressSpace leaves the process so much more than it has mapped.
func limitAddressSpace(t *testing.T, more uint64) {
	debug.SetGCPercent(100) // the default, whatever GOGC says
	status, err := os.ReadFile("/proc/self/status")
	require.NoError(t, err)
	_, line, _ := strings.Cut(string(status), "VmSize:")
	var kib uint64
	_, err = fmt.Sscan(line, &kib)
	require.NoError(t, err)
	var limit syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_AS, &limit))
	limit.Cur = kib<<10 + more
	require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_AS, &limit))
}

func TestStoreOpensAndGrowsInLittleAddressSpace(t *testing.T) {
	if racing() {
		t.Skip("the race detector maps memory of its own")
	}
	inBothModes(t, func(t *testing.T, m mode) {
		if apart(t) == "" {
			return
		}
		path := tempPath(t)
		// The file stops at its first mapping of 32 MiB. In the long run that is 64 MiB, and doubles once.
		limitAddressSpace(t, uint64(scale(240, 500))<<20)
		s := open(t, path, m.options())
		var ran []string
		for n := 0; ; n++ {
			require.Less(t, n, 2000, "the file outgrew the address space")
			key := fmt.Sprint("key-", n)
			c, _, err := s.Reserve(t.Context(), request(key))
			if errors.Is(err, onceward.ErrUnavailable) {
				require.ErrorContains(t, err, "ulimit -v")
				break
			}
			require.NoError(t, errors.Join(err, c.Complete(t.Context(), onceward.Response{Body: bodyOf(key, 256<<10)})))
			ran = append(ran, key)
		}
		require.Greater(t, len(ran)*256<<10, scale(16, 64)<<20)
		require.Error(t, s.Health(t.Context()))
		requireResponses(t, s, ran, 256<<10)
	})
}
