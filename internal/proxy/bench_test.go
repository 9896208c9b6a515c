package proxy

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

// BenchmarkReplay sends 512-byte JSON requests over loopback, to the proxy, which
// replays 512-byte responses under 1,000 keys, and to a bare ReverseProxy, which
// forwards them to an upstream that answers at once. The two take turns, so that
// both meet the same noise. "replay/bare" is the ratio of their rates.
func BenchmarkReplay(b *testing.B) {
	const keys = 1000
	body := fmt.Sprintf(`{"amount":100,"currency":"EUR","memo":%q}`, strings.Repeat("m", 471))
	for _, callers := range []int{1, 64} {
		b.Run(fmt.Sprint("callers=", callers), func(b *testing.B) {
			g := start(b, setup{upstream: func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				w.Header().Set("Content-Type", "application/json")
				_, _ = io.WriteString(w, body)
			}})
			upstream, err := ParseUpstream(g.upstream.URL)
			require.NoError(b, err)
			// With pools of connections and buffers, so that the baseline is at its best.
			forward := httputil.NewSingleHostReverseProxy(upstream)
			forward.Transport, forward.BufferPool = &http.Transport{MaxIdleConnsPerHost: callers}, new(bufferPool)
			bare := httptest.NewServer(forward)
			defer bare.Close()
			client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: callers}}
			defer client.CloseIdleConnections()

			round := func(origin string) time.Duration {
				var next atomic.Int64
				var group errgroup.Group
				began := time.Now()
				for range callers {
					group.Go(func() (err error) {
						for key := next.Add(1); err == nil && key <= keys; key = next.Add(1) {
							err = postJSON(client, origin, strconv.FormatInt(key, 10), body)
						}
						return err
					})
				}
				require.NoError(b, group.Wait())
				return time.Since(began)
			}
			round("http://" + g.addr)
			round(bare.URL)
			var replaying, forwarding time.Duration
			for b.Loop() {
				replaying += round("http://" + g.addr)
				forwarding += round(bare.URL)
			}
			require.EqualValues(b, keys*(b.N+2), g.calls.Load(), "no replay reached the upstream")
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(float64(keys*b.N)/replaying.Seconds(), "replays/s")
			b.ReportMetric(float64(keys*b.N)/forwarding.Seconds(), "bare/s")
			b.ReportMetric(forwarding.Seconds()/replaying.Seconds(), "replay/bare")
		})
	}
}

func postJSON(client *http.Client, origin, key, body string) error {
	req, err := http.NewRequest(http.MethodPost, origin+"/pay", strings.NewReader(body))
	if err != nil {
		return err
	}
	req.Header = http.Header{"Idempotency-Key": {key}, "Content-Type": {"application/json"}}
	resp, err := client.Do(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return fmt.Errorf("answered %s", resp.Status)
	}
	_, err = io.Copy(io.Discard, resp.Body)
	return err
}
