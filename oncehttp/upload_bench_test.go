package oncehttp_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// BenchmarkLargeRequests sends large keyed bodies at once to a guard with default
// options, and small requests one after another meanwhile. It reports the most memory
// that the process held, clients included, and the slowest small request. It fails if
// any request is refused. Run it with -benchtime 1x.
func BenchmarkLargeRequests(b *testing.B) {
	// Tiny members in no order are the most costly JSON to fingerprint.
	document := []byte("{")
	for i := 0; len(document) < 10<<20-32; i++ {
		document = fmt.Appendf(document, `"%x":1,`, i*7919%(1<<24))
	}
	document = append(document, `"":0}`...)

	for _, c := range []struct {
		name, contentType string
		clients, repeats  int
		chunk             []byte
	}{
		{"20x10MiB-JSON", "application/json", 20, 1, document},
		{"60x10MiB-JSON", "application/json", 60, 1, document},
		{"1x1GiB", "application/octet-stream", 1, 1 << 10, make([]byte, 1<<20)},
	} {
		b.Run(c.name, func(b *testing.B) {
			server := serveDiscarding(b)
			debug.FreeOSMemory()
			ctx, stop := context.WithCancel(b.Context())
			defer stop()
			var watchers errgroup.Group
			var peak uint64
			var slowest time.Duration
			watchers.Go(func() error {
				for ctx.Err() == nil {
					peak = max(peak, memoryHeld())
					time.Sleep(5 * time.Millisecond)
				}
				return nil
			})
			watchers.Go(func() error {
				for ctx.Err() == nil {
					start := time.Now()
					if err := postOnce(b.Context(), server, rand.Text(), "{}"); err != nil {
						return err
					}
					slowest = max(slowest, time.Since(start))
					time.Sleep(50 * time.Millisecond)
				}
				return nil
			})

			for b.Loop() {
				var clients errgroup.Group
				for range c.clients {
					clients.Go(func() error { return postRepeated(ctx, server, c.contentType, c.chunk, c.repeats) })
				}
				require.NoError(b, clients.Wait())
			}
			stop()
			require.NoError(b, watchers.Wait())
			b.ReportMetric(float64(peak)/(1<<20), "peak-MiB")
			b.ReportMetric(float64(slowest.Milliseconds()), "slowest-small-ms")
		})
	}
}

func serveDiscarding(b *testing.B) *httptest.Server {
	store, err := onceward.Open(filepath.Join(b.TempDir(), "keys.db"), onceward.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { _ = store.Close() })
	guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope})
	require.NoError(b, err)
	server := httptest.NewServer(guard(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.WriteHeader(http.StatusCreated)
	})))
	b.Cleanup(server.Close)
	return server
}

// memoryHeld returns what the Go runtime has taken from the system and not given back.
func memoryHeld() uint64 {
	samples := []metrics.Sample{{Name: "/memory/classes/total:bytes"}, {Name: "/memory/classes/heap/released:bytes"}}
	metrics.Read(samples)
	return samples[0].Value.Uint64() - samples[1].Value.Uint64()
}

// postRepeated sends a body of chunk, repeated, under a new key.
func postRepeated(ctx context.Context, server *httptest.Server, contentType string, chunk []byte, repeats int) error {
	readers := make([]io.Reader, repeats)
	for i := range readers {
		readers[i] = bytes.NewReader(chunk)
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL, io.MultiReader(readers...))
	if err != nil {
		return err
	}
	req.ContentLength = int64(repeats * len(chunk))
	req.Header = http.Header{"Idempotency-Key": {rand.Text()}, "Content-Type": {contentType}}
	resp, err := server.Client().Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusCreated {
		return fmt.Errorf("answered %s", resp.Status)
	}
	return nil
}
