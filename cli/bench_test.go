package cli_test

import (
	"fmt"
	"os"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// BenchmarkResolveOutage times two real processes resolving 20,000 records on a live service.
func BenchmarkResolveOutage(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		f := newStoreFile(b)
		f.outage(20_000)
		store := f.serve()
		b.StartTimer()
		require.Equal(b, "Resolved 20000 records as retryable.\n", f.sh(resolveAll))
		require.NoError(b, store.Close())
	}
}

// BenchmarkListMemory reports the most heap that the command and the service keep
// between them, which should not follow the number of records.
func BenchmarkListMemory(b *testing.B) {
	sizes := []int{10_000, 100_000}
	if os.Getenv("ONCEWARD_LONG") == "1" {
		sizes = append(sizes, 1_000_000)
	}
	for _, n := range sizes {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			f := newStoreFile(b)
			f.outage(n)
			f.serve()
			heap := func() int64 {
				var m runtime.MemStats
				runtime.GC()
				runtime.GC() // empties the pools too
				runtime.ReadMemStats(&m)
				return int64(m.HeapAlloc)
			}
			base, peak, writes := heap(), int64(0), 0
			sample := writerFunc(func([]byte) {
				writes++
				if writes%20 == 0 {
					peak = max(peak, heap()-base)
				}
			})
			for b.Loop() {
				require.Zero(b, f.execute(b.Context(), onceward.Options{}, nil, sample, "list", "--json"))
			}
			b.ReportMetric(float64(peak)/1024, "KiB-held")
		})
	}
}
