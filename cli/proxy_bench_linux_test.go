package cli_test

import (
	"bufio"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

const largeResponse = 10 << 20

// BenchmarkProxyMemory puts a proxy process with default flags under three loads of
// 10 MiB responses, and sends it small keyed requests meanwhile, each of which must be
// served. "peak-MiB" is the kernel's high-water mark of its resident memory, which
// includes the mapped pages of the store's file. "anon-MiB" is the most that was
// sampled without those. "small-ms" is the slowest small request.
func BenchmarkProxyMemory(b *testing.B) {
	for _, load := range []struct {
		name string
		run  func(*testing.B, *proxyProcess)
	}{
		{"100 responses", func(b *testing.B, p *proxyProcess) { fetchAtOnce(b, p, 100, strconv.Itoa) }},
		{"500 replays", func(b *testing.B, p *proxyProcess) {
			require.NoError(b, fetchLarge(p, "k"))
			fetchAtOnce(b, p, 500, func(int) string { return "k" })
		}},
		{"26 stalled clients", func(b *testing.B, p *proxyProcess) {
			require.NoError(b, fetchLarge(p, "k"))
			for range 26 {
				stallOnReplay(b, p, "k")
			}
			require.NoError(b, fetchLarge(p, "k"))
			time.Sleep(time.Second) // for the small requests
		}},
	} {
		b.Run(load.name, func(b *testing.B) {
			upstream := largeUpstream(b)
			var peak, anon int64
			var slowest time.Duration
			for b.Loop() {
				p := startProxy(b, proxyDB(b), upstream.URL)
				go func() {
					for p.log.Scan() { // a full pipe would stop the proxy
					}
				}()
				var over atomic.Bool
				var watchers errgroup.Group
				watchers.Go(func() error {
					for ; !over.Load(); time.Sleep(2 * time.Millisecond) {
						anon = max(anon, memoryOf(p, "RssAnon"))
					}
					return nil
				})
				watchers.Go(func() error {
					for i := 0; !over.Load(); i++ {
						began := time.Now()
						if answer := p.pay(fmt.Sprint("small-", i), "pay"); answer != "200 ok" {
							return fmt.Errorf("a small request got %s", answer)
						}
						slowest = max(slowest, time.Since(began))
						time.Sleep(50 * time.Millisecond)
					}
					return nil
				})
				b.Cleanup(func() { over.Store(true) })
				load.run(b, p)
				over.Store(true)
				require.NoError(b, watchers.Wait())
				peak = max(peak, memoryOf(p, "VmHWM"))
			}
			b.ReportMetric(float64(peak>>20), "peak-MiB")
			b.ReportMetric(float64(anon>>20), "anon-MiB")
			b.ReportMetric(float64(slowest.Milliseconds()), "small-ms")
		})
	}
}

func largeUpstream(b *testing.B) *httptest.Server {
	body := make([]byte, largeResponse)
	_, _ = rand.NewChaCha8([32]byte{}).Read(body)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/large" {
			_, _ = io.WriteString(w, "ok")
			return
		}
		w.Header().Set("Content-Length", strconv.Itoa(len(body)))
		_, _ = w.Write(body)
	}))
	b.Cleanup(server.Close)
	return server
}

// memoryOf returns a field of the process's status in bytes, or zero once it has gone.
func memoryOf(p *proxyProcess, field string) int64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.Process.Pid))
	match := regexp.MustCompile(field + `:\s*(\d+) kB`).FindSubmatch(status)
	if match == nil {
		return 0
	}
	kib, _ := strconv.ParseInt(string(match[1]), 10, 64)
	return kib << 10
}

func fetchAtOnce(b *testing.B, p *proxyProcess, clients int, key func(int) string) {
	var group errgroup.Group
	for i := range clients {
		group.Go(func() error { return fetchLarge(p, key(i)) })
	}
	require.NoError(b, group.Wait())
}

func largeRequest(key string) string {
	return "POST /large HTTP/1.1\r\nHost: shop\r\nAccount: acme\r\nIdempotency-Key: " + key + "\r\n\r\n"
}

// fetchLarge fails unless the whole response arrives at the first try.
func fetchLarge(p *proxyProcess, key string) error {
	conn, err := net.Dial("tcp", p.addr)
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, largeRequest(key)); err != nil {
		return err
	}
	resp, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	n, err := io.Copy(io.Discard, resp.Body)
	if err == nil && n != largeResponse {
		return fmt.Errorf("%s with %d bytes", resp.Status, n)
	}
	return err
}

// stallOnReplay reads a response's first line, and no more.
func stallOnReplay(b *testing.B, p *proxyProcess, key string) {
	conn, err := net.Dial("tcp", p.addr)
	require.NoError(b, err)
	b.Cleanup(func() { _ = conn.Close() })
	_, err = io.WriteString(conn, largeRequest(key))
	require.NoError(b, err)
	line, err := bufio.NewReader(conn).ReadString('\n')
	require.NoError(b, err)
	require.Equal(b, "HTTP/1.1 200 OK", strings.TrimSpace(line))
}
