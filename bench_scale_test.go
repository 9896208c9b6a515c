package onceward_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"runtime"
	"runtime/metrics"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// BenchmarkMillion compares a file of a million records with one of a thousand: the
// time that Open takes after a kill -9 with 64 attempts running, the Go heap under
// load, and the file's size over that of the keys and bodies in it.
func BenchmarkMillion(b *testing.B) {
	const million, rounds = 1_000_000, 7
	small, large := filled(b, 1000, 64), filled(b, million, 4096)
	info, err := os.Stat(large)
	require.NoError(b, err)

	var smallOpens, largeOpens []time.Duration
	for b.Loop() {
		for range rounds {
			smallOpens, largeOpens = append(smallOpens, openAfterKill(b, small)), append(largeOpens, openAfterKill(b, large))
		}
	}
	median := func(d []time.Duration) float64 { return slices.Sorted(slices.Values(d))[len(d)/2].Seconds() * 1000 }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(smallOpens), "open-1k-ms")
	b.ReportMetric(median(largeOpens), "open-1M-ms")
	b.ReportMetric(peakHeap(b, large)/(1<<20), "peak-heap-MiB")
	b.ReportMetric(float64(info.Size())/float64(million*(len(randomKey())+len(benchBody))), "x-payload")
}

func filled(b *testing.B, records, callers int) string {
	path := tempPath(b)
	s, err := onceward.Open(path, onceward.Options{})
	require.NoError(b, err)
	spread(b, callers, records, func(int) error { return pair(s, randomKey()) })
	require.NoError(b, s.Close())
	return path
}

const victimEnv = "ONCEWARD_TEST_VICTIM"

// BenchmarkVictim is the process that openAfterKill kills.
func BenchmarkVictim(b *testing.B) {
	path := os.Getenv(victimEnv)
	if path == "" {
		b.Skip("only BenchmarkMillion runs this")
	}
	s := openAt(b, path, onceward.Options{})
	spread(b, 64, 64, func(int) error {
		_, _, err := s.Reserve(context.Background(), benchRequest(randomKey()))
		return err
	})
	fmt.Println("\nready")
	_, _ = io.Copy(io.Discard, os.Stdin)
}

func openAfterKill(b *testing.B, path string) time.Duration {
	victim := exec.CommandContext(b.Context(), os.Args[0], "-test.run=^$", "-test.bench=Victim")
	victim.Env = append(os.Environ(), victimEnv+"="+path)
	_, err := victim.StdinPipe()
	require.NoError(b, err)
	out, err := victim.StdoutPipe()
	require.NoError(b, err)
	require.NoError(b, victim.Start())
	for lines := bufio.NewScanner(out); lines.Text() != "ready"; {
		require.True(b, lines.Scan(), "the victim ended by itself")
	}
	require.NoError(b, victim.Process.Kill())
	require.Error(b, victim.Wait())

	start := time.Now()
	s, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	took := time.Since(start)
	require.NoError(b, err)
	require.NoError(b, s.Close())
	return took
}

// peakHeap returns the most bytes in the heap, garbage included, while 64 callers work.
func peakHeap(b *testing.B, path string) float64 {
	runtime.GC()
	s, err := onceward.Open(path, onceward.Options{})
	require.NoError(b, err)
	defer s.Close()
	var peak uint64
	sample := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	for range 200 {
		spread(b, 64, 128, func(int) error { return pair(s, randomKey()) })
		metrics.Read(sample)
		peak = max(peak, sample[0].Value.Uint64())
	}
	return float64(peak)
}
