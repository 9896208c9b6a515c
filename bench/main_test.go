//go:build linux

package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	m.Run()
}

// shortPass runs the command at a small size, and skips the test if Redis is not installed.
func shortPass(t *testing.T, args string) *results {
	t.Helper()
	if _, err := exec.LookPath("redis-server"); err != nil {
		pgtest.Unavailable(t, err)
	}
	dir := t.TempDir()
	cfg, err := parseFlags(strings.Fields("-records 600 -large 1200 -duration 200ms -dir "+dir+" "+args), io.Discard)
	require.NoError(t, err)
	r, err := run(t.Context(), cfg, io.Discard)
	require.NoError(t, err)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
	return r
}

func TestShortPassMeasuresEveryGoalAndWritesTheDocs(t *testing.T) {
	t.Parallel()
	r := shortPass(t, "-stores onceward,encrypted,redis,pebble,disk,update -cases steady,one,paced,do,mixed,dotx,compact,replays,mass,large")
	for _, g := range goals {
		require.Contains(t, r.samples, g.of, g.title)
		if g.over != (cell{}) {
			require.Contains(t, r.samples, g.over, g.title)
		}
	}
	for at, s := range r.samples {
		if at.benchCase != caseReopen {
			require.True(t, s.Rate > 0 && s.P50 <= s.P99 && s.P99 <= s.Worst && s.Heap > 0 && s.Resident > 0 && s.Disk > 0, "%v: %+v", at, s)
		}
	}
	require.Positive(t, r.samples[ours(caseReopen)].Elapsed)
	require.Positive(t, r.samples[ours(caseCompact)].Compacting)

	root := t.TempDir()
	r.docs = filepath.Join(root, "docs")
	require.NoError(t, errors.Join(os.Mkdir(r.docs, 0o700), os.Mkdir(filepath.Join(root, "bench"), 0o700)))
	for _, path := range []string{pagePath, readmePath} {
		require.NoError(t, os.WriteFile(filepath.Join(root, path), []byte("above\n"+beginMarker+"\nstale\n"+endMarker+"\nbelow\n"), 0o600))
	}
	require.NoError(t, r.writeDocs())
	read := func(path string) string {
		text, err := os.ReadFile(filepath.Join(root, path))
		require.NoError(t, err)
		return string(text)
	}
	require.Regexp(t, `(?s)^above\n`+beginMarker+`.*\| Pebble, synced \|.*`+endMarker+`\nbelow\n$`, read(pagePath))
	require.Equal(t, 1, strings.Count(read(pagePath), "|---|"), "the page has one table")
	require.Regexp(t, `(?s)^above\n`+beginMarker+`.* times the rate of Redis\.\n`+endMarker+`\nbelow\n$`, read(readmePath))
	require.NotContains(t, read(pagePath)+read(readmePath), "stale")
	require.Regexp(t, "(?s)\\| Goal \\|.*\\(`mass`\\)", read(tablesPath))
	var chart struct {
		Text []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal([]byte(read(chartPath)), &chart))
	require.Contains(t, chart.Text, "Onceward")
}

func TestTheSlowDiskDelaysAServersFlushesToo(t *testing.T) {
	t.Parallel()
	r := shortPass(t, "-stores redis,disk -cases slow-one")
	if r.skipped != "" {
		t.Skip(r.skipped)
	}
	for _, store := range []string{redisName, diskName} {
		require.GreaterOrEqual(t, r.samples[cell{store, caseSlowOne}].P50, 2*flushDelay, store)
	}
}

func TestOneCaseRunsAloneWithAProfile(t *testing.T) {
	t.Parallel()
	profiles := t.TempDir()
	r := shortPass(t, "-stores Onceward -cases scopes -cpuprofile "+profiles)
	require.Len(t, r.samples, 1)
	require.FileExists(t, filepath.Join(profiles, "onceward-scopes.pprof"))
}

func TestAnInterruptedRunLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	err := command(ctx, strings.Fields("-stores onceward -cases steady -records 600 -duration 1h -dir "+dir), io.Discard, io.Discard)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestTheRealPagesHaveTheirMarkers(t *testing.T) {
	_, _, err := readPages("../docs")
	require.NoError(t, err)
}

func TestEvictedFilesAreReadBackBeforeARun(t *testing.T) {
	const size = 5<<20 + 1
	f, err := os.Create(filepath.Join(t.TempDir(), "data"))
	require.NoError(t, err)
	defer f.Close()
	_, err = f.Write(make([]byte, size))
	require.NoError(t, err)
	require.NoError(t, f.Sync())
	require.NoError(t, unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED))

	require.NoError(t, recache(filepath.Dir(f.Name())))
	n, err := unix.Preadv2(int(f.Fd()), [][]byte{make([]byte, size)}, 0, unix.RWF_NOWAIT) // cached bytes only
	if errors.Is(err, unix.EOPNOTSUPP) {
		t.Skip("this file system cannot tell what is cached")
	}
	require.NoError(t, err)
	require.Equal(t, size, n)
}

func TestBadFlagsAreRefusedBeforeAnythingRuns(t *testing.T) {
	unmarked := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(unmarked, filepath.Base(pagePath)), []byte(endMarker+beginMarker), 0o600))
	for args, want := range map[string]string{
		"-stores mongo":                 `-stores: unknown name "mongo"`,
		"-cases fast":                   `-cases: unknown name "fast"`,
		"-records 8":                    "must be from 256 to",
		"-stores redis pebble":          "separated by commas",
		"-duration 1ms":                 "-duration must be",
		"-rate -1":                      "must not be negative",
		"-stores pebble -cases dotx":    "none of these stores",
		"-stores onceward -cases paced": "or give -rate",
		"-dir " + unmarked + "x":        "no such file",
		"-docs " + unmarked:             "needs " + beginMarker,
	} {
		require.ErrorContains(t, command(t.Context(), strings.Fields(args), io.Discard, io.Discard), want)
	}
}
