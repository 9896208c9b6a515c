package onceui_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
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
	benchRecords = flag.Int("records", 1_000_000, "how many records BenchmarkPages stores")
	benchScopes  = flag.Int("scopes", 10_000, "how many scopes they are in")
	benchFile    = flag.String("file", "", "keep the store at this `path`, and use what is there")
)

const benchUnknown = 10_000

func benchKey(i int) string { return fmt.Sprintf("order-%09d", i) }

// fill adds the records that the store lacks, of which benchUnknown are unknown, each with an error of its own.
func fill(b *testing.B, store *onceward.Store) {
	st, err := store.Stats(b.Context())
	require.NoError(b, err)
	var next atomic.Int64
	next.Store(st.Completed + st.Unknown)
	every := max(*benchRecords/benchUnknown, 1)
	var group errgroup.Group
	for range 2048 {
		group.Go(func() error {
			for i := int(next.Add(1)); i <= *benchRecords; i = int(next.Add(1)) {
				var failure error
				if i%every == 0 {
					failure = fmt.Errorf("read tcp 10.0.0.1:%d: i/o timeout", i)
				}
				req := onceward.Request{
					Scope: fmt.Sprint("customer-", i/max(*benchRecords / *benchScopes, 1)), Key: benchKey(i), Kind: "payment", Fingerprint: onceward.NoFingerprint,
				}
				_, _, err := onceward.Do(context.Background(), store, req, func(context.Context, *onceward.Claim) (int, error) { return i, failure })
				if !errors.Is(err, failure) {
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
	fill(b, store)
	console := consoleFor(b, store, onceui.Write)

	for _, page := range []struct{ name, link, want string }{
		{"overview", "", "10,000 records need you"},
		{"key", "records?q=" + benchKey(*benchRecords-1), "with this key"},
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
