package cli_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/internal/operator"
)

const resolveAll = "onceward list --state unknown --json | onceward resolve --stdin --as retryable --reason outage"

func TestOnePipelineResolvesAnOutageOnALiveService(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	records := 2000
	if os.Getenv("ONCEWARD_LONG") != "" {
		records = 20_000
	}
	f.outage(records)
	store := f.serve()
	assert.Equal(t, fmt.Sprintf("Resolved %d records as retryable.\n", records), f.sh(resolveAll))
	st, err := store.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 0, st.Unknown)
	assert.EqualValues(t, records, st.Retryable)
}

func TestAnOfflinePipelineLongerThanThePipeDoesNotLockItselfOut(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(1500)
	assert.Equal(t, "Resolved 1500 records as retryable.\n", f.sh(resolveAll))
}

func TestASocketLeftByAKillIsPassedOverAndReplaced(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	s := startService(t, filepath.Dir(f.path), f.path)
	s.pay("order-1", "after")
	s.end(os.Kill)
	_, err := os.Lstat(f.path + ".sock")
	require.NoError(t, err)

	assert.Regexp(t, `(?m)^unknown .* order-1`, f.run(0, "list"))
	f.run(0, "resolve", "--scope=acme", "order-1", "--as=completed", "--reason=found", `--body={"id":"pay-1"}`)
	s.start()
	assert.Contains(t, f.run(0, "stats"), "Since the service started")
	assert.Equal(t, "replayed pay-1", s.pay("order-1", "never"))
}

func TestALockedFileWithNoSocketIsExplainedWithinTwoSeconds(t *testing.T) {
	f := newStoreFile(t)
	f.open()
	synctest.Test(t, func(t *testing.T) {
		start := time.Now()
		assert.Contains(t, storeFile{t, f.path}.run(1, "list"), "Have the service call admin.Serve")
		assert.Less(t, time.Since(start), 1500*time.Millisecond)
	})
}

func TestAFrozenServiceIsReportedWhileTheCommandWaits(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.open()
	deaf, err := operator.Listen(f.path)
	require.NoError(t, err)
	defer deaf.Close()
	ctx, giveUp := context.WithCancel(t.Context())
	var out strings.Builder
	assert.Equal(t, 1, f.execute(ctx, onceward.Options{}, nil, io.MultiWriter(&out, writerFunc(func([]byte) { giveUp() })), "list"))
	assert.Contains(t, out.String(), "has not answered; waiting up to 30s")
}

func TestAnErasedScopeLeavesOnlyThePurgesEntryInTheFileAndItsJournal(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store, err := onceward.Open(f.path, onceward.Options{Journal: true})
	require.NoError(t, err)
	defer store.Close()
	require.NoError(t, admin.Serve(store))
	for _, scope := range []string{"personal", "other"} {
		claim, _, err := store.Reserve(t.Context(), keyed(scope, scope+"-key"))
		require.NoError(t, err)
		require.NoError(t, claim.Complete(t.Context(), onceward.Response{Body: []byte(scope + "-data")}))
	}
	disk := func() string { return f.sh("find . -type f -exec cat {} +") }
	require.True(t, strings.Contains(disk(), "personal-data"))
	f.run(0, "purge", "--scope=personal", "--yes")
	f.run(0, "compact")
	entry := regexp.MustCompile(`(?s)personal.{1,8}scope "personal"`)
	assert.False(t, strings.Contains(entry.ReplaceAllString(disk(), ""), "personal"))
	assert.True(t, strings.Contains(disk(), "other-data"))
}

func TestWorkThatPanickedIsListedAndResolvable(t *testing.T) {
	f := newStoreFile(t)
	store := f.serve()
	do := func() (int, bool, error) {
		return onceward.Do(t.Context(), store, keyed("acme", "k"), func(context.Context, *onceward.Claim) (int, error) { panic("boom") })
	}
	assert.Panics(t, func() { _, _, _ = do() })
	assert.Regexp(t, `(?m)^unknown .* k .*boom`, f.run(0, "list", "--state=unknown"))
	f.run(0, "resolve", "--scope=acme", "k", "--as=completed", "--reason=found", "--body=42")
	got, replayed, err := do()
	require.NoError(t, err)
	assert.True(t, replayed)
	assert.Equal(t, 42, got)
}

func TestAFormerOwnerCannotUndoAVerdict(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.serve()
	req := keyed("acme", "k")
	req.Timeout = time.Millisecond
	former, _, err := store.Reserve(t.Context(), req)
	require.NoError(t, err)
	for f.run(0, "list", "--state=unknown") == "" {
		time.Sleep(20 * time.Millisecond) // the end of a lease gives no signal
	}
	f.run(0, "resolve", "--scope=acme", "k", "--as=retryable", "--reason=not found")
	next, _, err := store.Reserve(t.Context(), keyed("acme", "k"))
	require.NoError(t, err)
	require.NoError(t, next.Complete(t.Context(), onceward.Response{Body: []byte("second")}))

	require.ErrorIs(t, former.Complete(t.Context(), onceward.Response{Body: []byte("first")}), onceward.ErrClaimLost)
	assert.Regexp(t, `body +second`, f.run(0, "inspect", "k"))
	assert.Regexp(t, `discrepancies +1`, f.run(0, "stats"))
}

func TestOverdueWorkIsListedAndTakesNoVerdict(t *testing.T) {
	f := newStoreFile(t)
	req := keyed("acme", "slow")
	req.Timeout = time.Millisecond
	_, _, err := onceward.Do(t.Context(), f.serve(), req, func(ctx context.Context, _ *onceward.Claim) (int, error) {
		<-ctx.Done()
		for f.run(0, "list", "--overdue") == "" {
			runtime.Gosched()
		}
		assert.Regexp(t, `(?m)^running,overdue .* slow$`, f.run(0, "list", "--overdue"))
		assert.Contains(t, f.run(1, "resolve", "--scope=acme", "slow", "--as=retryable", "--reason=x"), "still running")
		return 1, nil
	})
	require.NoError(t, err)
}

type writerFunc func([]byte)

func (w writerFunc) Write(p []byte) (int, error) {
	w(p)
	return len(p), nil
}

// On a terminal, the progress bar may be drawn between any two writes.
func TestAListIsWrittenInWholeLines(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(400)
	writes := 0
	require.Zero(t, f.execute(t.Context(), onceward.Options{}, nil, writerFunc(func(p []byte) {
		writes++
		assert.EqualValues(t, '\n', p[len(p)-1])
	}), "list", "--json"))
	assert.Greater(t, writes, 1)
}

func TestAnInterruptedResolveReportsExactlyWhatItDid(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(1500)
	ctx, interrupt := context.WithCancel(t.Context())
	atFirstVerdict := slog.New(slog.NewTextHandler(writerFunc(func([]byte) { interrupt() }), nil))
	var out strings.Builder
	status := f.execute(ctx, onceward.Options{Logger: atFirstVerdict}, strings.NewReader(f.run(0, "list", "--json")), &out,
		"resolve", "--stdin", "--as=failed", "--reason=x")
	assert.Equal(t, 1, status)
	assert.Contains(t, out.String(), "Resolved 1000 of 1500 records")
	assert.Contains(t, out.String(), "interrupted")
	assert.Regexp(t, `failed +1000\n`, f.run(0, "stats"))
}

func TestCtrlCEndsACommandThatWaitsAndLeavesTheStoreSound(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("no process can be sent an interrupt")
	}
	t.Parallel()
	f := newStoreFile(t)
	store := f.open()
	req := keyed("acme", "hangs")
	req.Kind = "charge"
	_, _, err := store.Reserve(t.Context(), req)
	require.NoError(t, err)
	require.NoError(t, store.Close())

	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "shop", "onceward", "reconcile", "--db", f.path)
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	require.True(t, bufio.NewScanner(stdout).Scan())
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	_, _ = io.Copy(io.Discard, stdout)
	require.EqualError(t, cmd.Wait(), "exit status 1")
	assert.Contains(t, stderr.String(), "interrupted")
	f.run(0, "check")
	assert.Regexp(t, `state +unknown`, f.run(0, "inspect", "hangs"))
}

func TestStatsShowsRequestsThatPassedWithNoKey(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.serve().CountUnguarded()
	assert.Regexp(t, `(?m)^unguarded, with no key +1$`, f.run(0, "stats"))
	assert.Contains(t, f.run(0, "stats", "--json"), `"unguarded":1,`)
}

func TestAnOfflineCommandMakesNoJournalThatAKillCouldLeave(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	require.NoError(t, f.serve().Close())
	folder, longAgo := filepath.Dir(f.path), time.Unix(1e9, 0)
	require.NoError(t, os.Chtimes(folder, longAgo, longAgo))

	var out strings.Builder
	require.Zero(t, f.execute(t.Context(), onceward.Options{Journal: true}, nil, &out, "sweep"), &out)
	info, err := os.Stat(folder)
	require.NoError(t, err)
	assert.True(t, info.ModTime().Equal(longAgo), "a file came and went")
}
