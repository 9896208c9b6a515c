package oncehttp_test

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncehttp"
)

// BenchmarkMiddleware sends 512-byte JSON requests over loopback to a handler
// that answers with as much: bare, guarded with a new key each time (two durable
// writes), and guarded with one key. Times and allocations include the client.
func BenchmarkMiddleware(b *testing.B) {
	body := fmt.Sprintf(`{"amount":100,"currency":"EUR","memo":%q}`, strings.Repeat("m", 471))
	bare := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(http.StatusCreated)
		_, _ = io.WriteString(w, body)
	})
	for _, callers := range []int{1, 64} {
		for _, mode := range []string{"bare", "first", "replay"} {
			b.Run(fmt.Sprintf("callers=%d/%s", callers, mode), func(b *testing.B) {
				var handler http.Handler = bare
				if mode != "bare" {
					store, err := onceward.Open(filepath.Join(b.TempDir(), "keys.db"), onceward.Options{})
					require.NoError(b, err)
					defer store.Close()
					guard, err := oncehttp.Middleware(store, oncehttp.Options{Scope: oncehttp.SharedScope})
					require.NoError(b, err)
					handler = guard(bare)
				}
				server := httptest.NewServer(handler)
				defer server.Close()
				server.Client().Transport.(*http.Transport).MaxIdleConnsPerHost = callers
				require.NoError(b, postOnce(b.Context(), server, "one", body))

				var sent atomic.Int64
				var group errgroup.Group
				b.ReportAllocs()
				b.ResetTimer()
				for range callers {
					group.Go(func() (err error) {
						for key := "one"; err == nil && sent.Add(1) <= int64(b.N); {
							if mode == "first" {
								key = rand.Text()
							}
							err = postOnce(b.Context(), server, key, body)
						}
						return err
					})
				}
				require.NoError(b, group.Wait())
				b.StopTimer()
			})
		}
	}
}

func postOnce(ctx context.Context, server *httptest.Server, key, body string) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, server.URL+"/payments", strings.NewReader(body))
	if err != nil {
		return err
	}
	req.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {"application/json"}}
	resp, err := server.Client().Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusCreated {
		return fmt.Errorf("answered %s", resp.Status)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}
