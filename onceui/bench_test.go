package onceui_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/onceui"
)

var (
	benchRecords = flag.Int64("records", 1_000_000, "how many records BenchmarkPages stores")
	benchScopes  = flag.Int64("scopes", 10_000, "how many scopes they are in")
	benchFile    = flag.String("file", "", "keep the store at this `path`, and use what is there")
)

const benchUnknown = 10_000

// fill makes the records from first up to end, each with the outcome that failure gives it.
func fill(b *testing.B, store *onceward.Store, kind string, first, end int64, failure func(i int64) error) {
	var next atomic.Int64
	next.Store(first)
	perScope := max(end / *benchScopes, 1)
	var group errgroup.Group
	for range 2048 {
		group.Go(func() error {
			for i := next.Add(1); i <= end; i = next.Add(1) {
				req := onceward.Request{Scope: fmt.Sprint("customer-", i/perScope), Key: fmt.Sprintf("%s-%09d", kind, i), Kind: kind, Fingerprint: onceward.NoFingerprint}
				outcome := failure(i)
				_, _, err := onceward.Do(context.Background(), store, req, func(context.Context, *onceward.Claim) (int64, error) { return i, outcome })
				if !errors.Is(err, outcome) {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(b, group.Wait())
}

// BenchmarkPages times whole pages on a large store. "scan" is a search that reads every record.
func BenchmarkPages(b *testing.B) {
	path := *benchFile
	if path == "" {
		path = filepath.Join(b.TempDir(), "once.db")
	}
	store, err := onceward.Open(path, onceward.Options{Logger: quiet, MaxBytes: 1 << 40})
	require.NoError(b, err)
	defer store.Close()
	had, err := store.Stats(b.Context())
	require.NoError(b, err)
	fill(b, store, "order", had.Completed, *benchRecords-benchUnknown, func(int64) error { return nil })
	fill(b, store, "refund", had.Unknown, benchUnknown, func(i int64) error { return fmt.Errorf("read tcp 10.0.0.1:%d: i/o timeout", i) })
	var settledKey string
	for rec, err := range store.List(b.Context(), onceward.Filter{State: onceward.StateCompleted}) {
		require.NoError(b, err)
		settledKey = rec.Key
		break
	}
	console := consoleFor(b, store, onceui.Write)

	for _, page := range []struct{ name, link, want string }{
		{"overview", "", "10,000 records need you"},
		{"key", "records?q=" + url.QueryEscape(settledKey), "with this key"},
		{"unknown", "records?state=unknown&page=100", "10,000 records"},
		{"all", "records", "By scope and key"},
		{"scan", "records?q=nowhere", "No records match"},
	} {
		b.Run(page.name, func(b *testing.B) {
			for b.Loop() {
				var answer *httptest.ResponseRecorder
				for link, more := page.link, true; more; link, more = strings.CutPrefix(answer.Header().Get("Refresh"), "0; url=") {
					answer = httptest.NewRecorder()
					console.ServeHTTP(answer, httptest.NewRequest(http.MethodGet, "http://localhost/"+link, nil))
				}
				require.Contains(b, answer.Body.String(), page.want)
			}
		})
	}
}
