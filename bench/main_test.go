//go:build linux

package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) {
	if os.Getenv(workerVariable) != "" {
		main()
		return
	}
	m.Run()
}

func TestShortPassMeasuresEveryStoreAndWritesTheDocs(t *testing.T) {
	for _, c := range contenders {
		if c.name == "postgres" || c.name == "redis" {
			openStore(t, c) // skips if the server is not installed
		}
	}
	cfg, err := parseFlags(strings.Fields("-sizes 500 -callers 1,4 -rounds 2 -duration 40ms"), io.Discard)
	require.NoError(t, err)
	r, err := run(t.Context(), cfg, io.Discard)
	require.NoError(t, err)

	for _, c := range contenders {
		require.Len(t, r.samples[cell{c.name, 500, 1, taskPairs}], 2, c.name)
		if c.open == nil {
			continue
		}
		for _, task := range []task{taskFirst, taskWarm, taskPairs} {
			f, ok := r.figure(cell{c.name, 500, 4, task})
			require.True(t, ok && f.low > 0 && f.p50 <= f.p99 && f.p99 <= f.worst, "%s, %s: %+v", c.name, task, f)
		}
		f := r.footprints[storeAtSize{c.name, 500}]
		require.True(t, f.records > 500 && f.disk > 0 && f.heap > 0 && f.resident > 0, "%s: %+v", c.name, f)
	}

	docs := t.TempDir()
	page := filepath.Join(docs, pageName)
	require.NoError(t, os.WriteFile(page, []byte("above\n"+beginMarker+"\nstale\n"+endMarker+"\nbelow\n"), 0o600))
	require.NoError(t, writeDocs(docs, r.markdown(), r.chart()))
	text, err := os.ReadFile(page)
	require.NoError(t, err)
	require.Regexp(t, `(?s)^above\n`+beginMarker+`.*`+endMarker+`\nbelow\n$`, string(text))
	require.NotContains(t, string(text), "stale")
	svg, err := os.ReadFile(filepath.Join(docs, chartName))
	require.NoError(t, err)
	var chart struct {
		Text []string `xml:"text"`
	}
	require.NoError(t, xml.Unmarshal(svg, &chart))
	for _, c := range contenders {
		require.Contains(t, string(text), "| "+c.label+" |")
		require.Contains(t, chart.Text, c.label)
	}
}

func TestTheRealPageHasItsMarkers(t *testing.T) {
	_, _, err := readPage("../docs")
	require.NoError(t, err)
}

func TestAnIdleStoreIsPausedWithItsServer(t *testing.T) {
	redis, err := findContender("redis")
	require.NoError(t, err)
	openStore(t, redis) // skips if the server is not installed
	c, err := startChild(redis, filepath.Join(t.TempDir(), "redis"))
	require.NoError(t, err)
	defer c.kill()
	_, err = c.turn(t.Context(), order{Task: taskOpen, Store: c.name, Dir: c.dir, Records: 10, Callers: 1})
	require.NoError(t, err)

	pids := family(c.pid())
	require.Len(t, pids, 2)
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	for _, pid := range pids {
		p, err := procfs.NewProc(pid)
		require.NoError(t, err)
		require.NoError(t, poll(ctx, func() (bool, error) {
			stat, err := p.Stat()
			return stat.State == "T", err
		}))
	}
	require.NoError(t, c.stop())
	_, err = procfs.NewProc(pids[1])
	require.ErrorIs(t, err, os.ErrNotExist)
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
	require.NoError(t, os.WriteFile(filepath.Join(unmarked, pageName), []byte(endMarker+beginMarker), 0o600))
	for args, want := range map[string]string{
		"-stores mongo":          `unknown store "mongo"`,
		"-sizes 1e6":             `"1e6" is not a whole number`,
		"-sizes 8":               "from 18 to",
		"-callers 0":             "from 1 to 1024",
		"-callers 1 8":           "separated by commas",
		"-rounds 0":              "-rounds must be",
		"-duration 0s":           "-duration at least",
		"-dir " + unmarked + "x": "no such file",
		"-docs " + unmarked:      "needs " + beginMarker,
	} {
		require.ErrorContains(t, command(t.Context(), strings.Fields(args), io.Discard, io.Discard), want)
	}
}
