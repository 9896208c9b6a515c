//go:build unix

package cli_test

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A proxyProcess is a running `onceward proxy`.
type proxyProcess struct {
	*exec.Cmd
	t             testing.TB
	addr, monitor string
	log           *bufio.Scanner
}

func startProxy(t testing.TB, db, upstream string, flags ...string) *proxyProcess {
	args := append([]string{"proxy", "--db", db, "--listen", "127.0.0.1:0", "--upstream", upstream, "--scope-header", "Account"}, flags...)
	return awaitProxy(t, exec.Command("onceward", args...))
}

// awaitProxy starts cmd, and returns once it has logged its addresses.
func awaitProxy(t testing.TB, cmd *exec.Cmd) *proxyProcess {
	t.Helper()
	stderr, err := cmd.StderrPipe()
	require.NoError(t, err)
	startUntilCleanup(t, cmd)
	p := &proxyProcess{Cmd: cmd, t: t, log: bufio.NewScanner(stderr)}
	ready := regexp.MustCompile(`listen=(\S+) .*?(?:monitor=(\S+))?$`).FindStringSubmatch(p.awaitLog("the proxy is ready"))
	p.addr, p.monitor = ready[1], ready[2]
	return p
}

func startUntilCleanup(t testing.TB, cmd *exec.Cmd) {
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
}

func (p *proxyProcess) awaitLog(text string) string {
	p.t.Helper()
	var earlier []string
	for p.log.Scan() {
		if strings.Contains(p.log.Text(), text) {
			return p.log.Text()
		}
		earlier = append(earlier, p.log.Text())
	}
	require.FailNow(p.t, "the proxy ended before it logged "+text, "%q", earlier)
	return ""
}

// ask returns the status and the body, or the error. Headers are names and values in turn.
func ask(method, url, body string, headers ...string) string {
	req, err := http.NewRequest(method, url, strings.NewReader(body))
	if err != nil {
		return err.Error()
	}
	req.Close = true // on a reused connection this client would itself resend
	req.Header.Set("Account", "acme")
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host = req.Header.Get("Host")
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return err.Error()
	}
	defer resp.Body.Close()
	text, _ := io.ReadAll(resp.Body)
	return fmt.Sprintf("%d %s", resp.StatusCode, text)
}

func (p *proxyProcess) pay(key, body string, headers ...string) string {
	return ask(http.MethodPost, "http://"+p.addr+"/pay", body, append(headers, "Idempotency-Key", key)...)
}

func (p *proxyProcess) payInBackground(key, body string) <-chan string {
	answer := make(chan string, 1)
	go func() { answer <- p.pay(key, body) }()
	return answer
}

// A till is an upstream that keeps its payments by operation ID. The body of a
// request is what it does: "pay", "hold" until released, and "crash", in any order.
// Later attempts only pay.
type till struct {
	*httptest.Server
	held     chan struct{}
	release  func()
	payments atomic.Int32
}

func newTill(t *testing.T) *till {
	released := make(chan struct{})
	s := &till{held: make(chan struct{}, 10), release: sync.OnceFunc(func() { close(released) })}
	var receipts sync.Map
	s.Server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id := r.Header.Get("Onceward-Operation-Id")
		body, _ := io.ReadAll(r.Body)
		if r.Header.Get("Onceward-Attempt") > "1" {
			body = []byte("pay")
		}
		for step := range strings.FieldsSeq(string(body)) {
			switch step {
			case "pay":
				receipts.Store(id, s.payments.Add(1))
			case "hold":
				s.held <- struct{}{}
				<-released
			case "crash":
				panic(http.ErrAbortHandler)
			}
		}
		receipt, paid := receipts.Load(id)
		if r.URL.Path == "/whoami" {
			w.Header().Set("Onceward-Scope", r.Header.Get("Account"))
		}
		if r.URL.Path == "/reconcile" {
			w.Header().Set("Onceward-Verdict", map[bool]string{true: "completed", false: "retryable"}[paid])
		}
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, "receipt ", receipt)
	}))
	t.Cleanup(s.Close)
	t.Cleanup(s.release)
	return s
}

func proxyDB(t testing.TB) string { return filepath.Join(t.TempDir(), "keys.db") }

// inspected returns a record as the inspect command shows it.
func inspected(t *testing.T, db, key string) (rec struct{ State string }) {
	out, err := exec.Command("onceward", "inspect", "--json", "--db", db, key).Output()
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(out, &rec))
	return rec
}

func TestProxyRecoversKilledRequestsThroughTheReconcileURL(t *testing.T) {
	for _, mode := range []string{"--single-file", "--journal"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			db, upstream := proxyDB(t), newTill(t)
			p := startProxy(t, db, upstream.URL, mode)
			assert.Equal(t, "201 receipt 1", p.pay("done", "pay"))
			paid, unpaid := p.payInBackground("paid", "pay hold"), p.payInBackground("unpaid", "hold")
			<-upstream.held
			<-upstream.held
			require.NoError(t, p.Process.Signal(syscall.SIGKILL))
			require.Error(t, p.Wait())
			assert.NotContains(t, <-paid+<-unpaid, "receipt")

			restart := func(flags ...string) {
				_ = p.Process.Kill()
				_ = p.Wait()
				p = startProxy(t, db, upstream.URL, append(flags, mode)...)
			}
			stray := httptest.NewServer(http.NotFoundHandler())
			defer stray.Close()
			restart("--reconcile-url", stray.URL, "--quiet-period", "1ns")
			assert.Equal(t, "201 receipt 1", p.pay("done", "pay"))
			assert.Contains(t, p.pay("paid", "pay hold"), "outcome_unknown")
			assert.Contains(t, p.pay("unpaid", "hold"), "outcome_unknown")
			assert.Equal(t, "unknown", inspected(t, db, "paid").State, "through the admin socket")

			restart("--reconcile-url", upstream.URL+"/reconcile")
			assert.Equal(t, "201 receipt 2", p.pay("paid", "pay hold"))
			assert.Contains(t, p.pay("unpaid", "hold"), "outcome_unknown", "the first attempt could still land")

			restart("--reconcile-url", upstream.URL+"/reconcile", "--quiet-period", "1ns")
			assert.Equal(t, "201 receipt 3", p.pay("unpaid", "hold"))
			assert.EqualValues(t, 3, upstream.payments.Load())
		})
	}
}

func TestProxyDrainsOnSIGTERMWhileItsSuccessorWaits(t *testing.T) {
	t.Parallel()
	db, upstream := proxyDB(t), newTill(t)
	p := startProxy(t, db, upstream.URL, "--monitor-listen", "127.0.0.1:0")
	assert.Equal(t, "200 ok\n", ask(http.MethodGet, "http://"+p.monitor+"/healthz", ""))
	paying := p.payInBackground("k", "hold pay")
	<-upstream.held
	assert.Contains(t, ask(http.MethodGet, "http://"+p.monitor+"/metrics", ""), `onceward_records{state="running"} 1`)

	require.NoError(t, p.Process.Signal(syscall.SIGTERM))
	p.awaitLog("draining")
	assert.Equal(t, "503 the proxy is draining\n", ask(http.MethodGet, "http://"+p.monitor+"/healthz", ""))
	time.AfterFunc(100*time.Millisecond, upstream.release)
	successor := startProxy(t, db, upstream.URL, "--lock-wait", "1m")
	assert.Equal(t, "201 receipt 1", <-paying)
	assert.NoError(t, p.Wait())
	assert.Equal(t, "201 receipt 1", successor.pay("k", "hold pay"))
}

func TestProxyFlagsTakeEffect(t *testing.T) {
	for flags, check := range map[string]func(*testing.T, *proxyProcess, *till){
		"--rerun-unknown": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Contains(t, p.pay("k", "crash"), "upstream_failed")
			assert.Equal(t, "201 receipt 1", p.pay("k", "crash"))
		},
		"--ttl 1ms": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Eventually(t, func() bool { return p.pay("k", "pay") == "201 receipt 2" }, time.Minute, time.Millisecond)
		},
		"--ttl 1ms --reference-ttl 7D": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Eventually(t, func() bool { return strings.HasPrefix(p.pay("k", "pay"), "410") }, time.Minute, time.Millisecond)
		},
		"--timeout 200ms": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Eventually(t, func() bool { return strings.HasPrefix(p.pay("k", "hold"), "504") }, time.Minute, time.Millisecond)
			assert.Contains(t, p.pay("k", "hold"), "outcome_unknown")
		},
		"--wait 1m": func(t *testing.T, p *proxyProcess, upstream *till) {
			first := p.payInBackground("k", "hold pay")
			<-upstream.held
			time.AfterFunc(100*time.Millisecond, upstream.release)
			assert.Equal(t, []string{"201 receipt 1", "201 receipt 1"}, []string{p.pay("k", "hold pay"), <-first})
		},
		"--profile Stripe --wait 0": func(t *testing.T, p *proxyProcess, upstream *till) {
			p.payInBackground("k", "hold")
			<-upstream.held
			time.AfterFunc(20*time.Second, upstream.release) // within the profile's own wait
			assert.Contains(t, p.pay("k", "hold"), "idempotency_key_in_use")
		},
		"--profile webhook --key-header x-delivery --key-member /id": func(t *testing.T, p *proxyProcess, _ *till) {
			hook := "http://" + p.addr + "/hook"
			assert.Equal(t, "201 receipt 1", ask(http.MethodPost, hook, "pay", "X-Delivery", "7"))
			assert.Equal(t, "201 receipt 1", ask(http.MethodPost, hook, `{"id":7,"do":" pay "}`))
			assert.Contains(t, ask(http.MethodPost, hook, "pay", "webhook-id", "7"), "key_missing")
		},
		"--ignore-host": func(t *testing.T, p *proxyProcess, _ *till) {
			for _, host := range []string{"north.example", "south.example"} {
				assert.Equal(t, "201 receipt 1", p.pay("k", "pay", "Host", host))
			}
		},
		"--key-member /entry/0/id": func(t *testing.T, p *proxyProcess, _ *till) {
			for range 2 {
				assert.Equal(t, "201 receipt 1", ask(http.MethodPost, "http://"+p.addr, `{"entry":[{"id":"m1"}],"do":" pay "}`, "Content-Type", "application/json"))
			}
		},
		"--key-member /MessageSid": func(t *testing.T, p *proxyProcess, _ *till) {
			for range 2 {
				assert.Equal(t, "201 receipt 1", ask(http.MethodPost, "http://"+p.addr, "MessageSid=SM1&Body= pay", "Content-Type", "application/x-www-form-urlencoded"))
			}
		},
		"--max-store 1GiB": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Equal(t, "201 receipt 1", p.pay("k", "pay"+strings.Repeat(" ", 12<<20)), "a large upload needs no flag")
		},
		"--max-body 5 --max-request 1MiB --max-temp 300KiB": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Equal(t, "201 receipt 1", p.pay("k", "pay      "))
			assert.Contains(t, p.pay("k", "pay      "), "response_gone")
			assert.Regexp(t, "server_busy|request_too_large", p.pay("large", strings.Repeat(" ", 400<<10)))
		},
		"--require-key --max-body 0.5kb --match-header api-version --status-path /status": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Contains(t, ask(http.MethodPost, "http://"+p.addr, "pay"), "key_missing")
			assert.Contains(t, p.pay("k", strings.Repeat("x", 501)), "request_too_large")
			assert.Equal(t, "201 receipt 1", p.pay("k", "pay", "Api-Version", "1"))
			assert.Contains(t, p.pay("k", "pay", "Api-Version", "2"), "request_mismatch")
			assert.Contains(t, ask(http.MethodGet, "http://"+p.addr+"/status?key=k", ""), `"state":"completed"`)
		},
		"--max-buffered 1KiB": func(t *testing.T, p *proxyProcess, upstream *till) {
			large := "hold" + strings.Repeat(" ", 600)
			p.payInBackground("a", large)
			<-upstream.held
			assert.Contains(t, p.pay("b", large), "server_busy")
		},
		"--max-store 1 --monitor-listen 127.0.0.1:0": func(t *testing.T, p *proxyProcess, _ *till) {
			assert.Eventually(t, func() bool { return strings.HasPrefix(p.pay(time.Now().String(), "pay"), "503") }, time.Minute, time.Millisecond)
			assert.Regexp(t, "^503 .*quota", ask(http.MethodGet, "http://"+p.monitor+"/healthz", ""))
		},
	} {
		t.Run(flags, func(t *testing.T) {
			t.Parallel()
			upstream := newTill(t)
			check(t, startProxy(t, proxyDB(t), upstream.URL, strings.Fields(flags)...), upstream)
		})
	}
}

func TestProxyIgnoresHTTPProxy(t *testing.T) {
	t.Parallel()
	upstream, relay := newTill(t), newTill(t)
	// Go exempts "localhost" from HTTP_PROXY, but not this spelling of it.
	_, port, _ := net.SplitHostPort(upstream.Listener.Addr().String())
	cmd := exec.Command("onceward", "proxy", "--db", proxyDB(t), "--listen", "127.0.0.1:0", "--shared-scope", "--upstream", "http://LOCALHOST:"+port)
	cmd.Env = append(cmd.Environ(), "HTTP_PROXY="+relay.URL, "NO_PROXY=", "no_proxy=")
	assert.Equal(t, "201 receipt 1", awaitProxy(t, cmd).pay("k", "pay"))
	assert.Zero(t, relay.payments.Load())
}
