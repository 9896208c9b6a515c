//go:build unix

package postgres_test

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"log/slog"
	"maps"
	mathrand "math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/postgres"
)

// bank is an upstream that deduplicates nothing. An operator can ask it whether a key
// had its effect, and if not it refuses that attempt should it still arrive. That makes
// every verdict true, so any second effect is the store's fault.
type bank struct {
	t *testing.T
	// strikes[i] takes a fault, to be run while proxy i waits for an effect's answer.
	strikes [3]chan func(key string)

	mu       sync.Mutex
	receipts map[string]string
	// voided is the last attempt that a verdict has allowed to be run again, and
	// arrived the last that came.
	voided, arrived map[string]int
}

func (b *bank) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	key := r.Header.Get("Idempotency-Key")
	attempt, err := strconv.Atoi(r.Header.Get("Onceward-Attempt"))
	assert.NoError(b.t, err)
	b.mu.Lock()
	if attempt <= b.voided[key] {
		b.mu.Unlock()
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	assert.Zero(b.t, b.arrived[key], "%s ran again, as attempt %d, without a verdict", key, attempt)
	receipt := rand.Text()
	b.receipts[key], b.arrived[key] = receipt, attempt
	b.mu.Unlock()

	select {
	case strike := <-b.strikes[r.URL.Path[1]-'0']:
		strike(key)
	case <-time.After(mathrand.N(20 * time.Millisecond)):
	}
	w.WriteHeader(http.StatusCreated)
	_, _ = io.WriteString(w, receipt)
}

func (b *bank) verdict(rec *onceward.Record) onceward.Verdict {
	b.mu.Lock()
	defer b.mu.Unlock()
	if receipt, ok := b.receipts[rec.Key]; ok {
		return onceward.Verdict{State: completed, Reason: "found", Response: onceward.Response{Status: http.StatusCreated, Body: []byte(receipt + byOperator)}}
	}
	b.voided[rec.Key] = max(b.voided[rec.Key], rec.Attempt)
	return onceward.Verdict{State: retryable, Reason: "voided"}
}

// byOperator marks a response that a verdict made, so that it cannot pass for a lost one.
const byOperator = ", says the operator"

// fleet is three proxies, each with its own network to one database.
type fleet struct {
	t        *testing.T
	bank     *bank
	upstream string
	server   *pgtest.Server
	operator *onceward.Store
	relays   [3]*pgtest.Relay
	proxies  [3]atomic.Pointer[proxy]
	started  []*proxy

	// judged holds the keys that have had a verdict.
	judged            sync.Map
	verdicts, answers atomic.Int64
	// heard holds the bodies that clients got with a 201, by key.
	mu    sync.Mutex
	heard map[string][]string
}

func (f *fleet) start(i int) {
	p := startProxy(f.t, fmt.Sprintf("onceward proxy --listen 127.0.0.1:0 --upstream %s/%d --scope-header X-Tenant --lease 2s --wait 100ms", f.upstream, i),
		"ONCEWARD_DB="+f.relays[i].URL)
	f.proxies[i].Store(p)
	f.started = append(f.started, p)
}

// send retries a key, on any proxy, until it succeeds.
func (f *fleet) send(key string) {
	for f.t.Context().Err() == nil {
		ctx, cancel := context.WithTimeout(f.t.Context(), time.Second)
		got, err := post(ctx, f.proxies[mathrand.N(3)].Load().url, key)
		cancel()
		if err == nil && got.status == http.StatusCreated {
			f.mu.Lock()
			f.heard[key] = append(f.heard[key], got.body)
			f.mu.Unlock()
			f.answers.Add(1)
			return
		}
		time.Sleep(30 * time.Millisecond)
	}
}

// operate gives verdicts. What fails is found again.
func (f *fleet) operate(ctx context.Context) {
	for ; ctx.Err() == nil; time.Sleep(50 * time.Millisecond) {
		for rec, err := range f.operator.List(ctx, onceward.Filter{State: unknown}) {
			if err != nil {
				break
			}
			verdict := onceward.Resolution{Scope: rec.Scope, Key: rec.Key, Revision: rec.Revision, By: "operator", Verdict: f.bank.verdict(rec)}
			if _, err := f.operator.Resolve(ctx, verdict); err == nil {
				f.verdicts.Add(1)
			}
			f.judged.Store(rec.Key, true)
		}
	}
}

// strike runs fault after an effect that proxy i has yet to record, and returns the
// way to wait for a verdict on that key.
func (f *fleet) strike(i int, fault func()) (awaitVerdict func()) {
	struck := make(chan string, 1)
	select {
	case f.bank.strikes[i] <- func(key string) { fault(); struck <- key }:
	case <-time.After(patience):
		require.FailNow(f.t, "the proxy forwards nothing", f.proxies[i].Load().log.String())
	}
	key := <-struck
	return func() {
		if !assert.Eventually(f.t, func() bool { _, judged := f.judged.Load(key); return judged }, patience, poll) {
			rec, err := f.operator.Get(f.t.Context(), "acme", key)
			require.FailNow(f.t, "the key got no verdict", "%+v, %v", rec, err)
		}
	}
}

// pause returns once all of the process has stopped, which can be well after the signal.
func (f *fleet) pause(i int) {
	process := f.proxies[i].Load().cmd.Process
	assert.NoError(f.t, process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(process.Pid, nil, syscall.WUNTRACED, nil)
	assert.NoError(f.t, err)
}

var faults = []func(f *fleet, i int){
	func(f *fleet, i int) { // killed
		f.strike(i, f.proxies[i].Load().kill)
		f.start(i)
	},
	func(f *fleet, i int) { // paused until others have taken it for dead
		f.strike(i, func() { f.pause(i) })()
		require.NoError(f.t, f.proxies[i].Load().cmd.Process.Signal(syscall.SIGCONT))
	},
	func(f *fleet, i int) { // cut off again and again, and so in the middle of commits too
		for range 10 {
			f.strike(i, func() { time.AfterFunc(mathrand.N(3*time.Millisecond), f.relays[i].Cut) })
		}
	},
	func(f *fleet, i int) { // the server crashes
		f.strike(i, func() { assert.NoError(f.t, f.server.Stop()) })
		require.NoError(f.t, f.server.Restart(f.t.Context()))
	},
	func(f *fleet, i int) { // cut off for longer than its lease
		f.strike(i, func() { f.relays[i].SetDown(true) })()
		f.relays[i].SetDown(false)
	},
}

func TestOnAServerThatCrashes(t *testing.T) {
	t.Parallel()
	// A crash of this server forgets every commit that did not insist on being written.
	server := pgtest.Private(t, pgtest.Options{Settings: map[string]string{"synchronous_commit": "off", "wal_writer_delay": "10s", "fsync": "off"}})
	t.Run("acknowledged writes survive", func(t *testing.T) { testLastWrites(t, server) })
	t.Run("three proxies run no key twice and lose no outcome", func(t *testing.T) { testFleet(t, server) })
}

func testLastWrites(t *testing.T, server *pgtest.Server) {
	s := open(t, server.URL())
	// Each is the last write before a crash, since a durable one saves all before it.
	for key, write := range map[string]func(onceward.Request){
		"by hand": func(req onceward.Request) { put(t, s, req, completed, "a") },
		"in a transaction": func(req onceward.Request) {
			_, _, err := postgres.DoTx(t.Context(), s, req, func(context.Context, pgx.Tx, *onceward.Claim) (int, error) { return 1, nil })
			require.NoError(t, err)
		},
	} {
		write(request(key))
		require.NoError(t, server.Restart(t.Context()))
		assert.Equal(t, completed, get(t, s, key).State, key)
	}
}

func testFleet(t *testing.T, server *pgtest.Server) {
	skipIfShort(t)
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("ONCEWARD_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	random, plan := mathrand.New(mathrand.NewPCG(seed, 0)), []int{2, 0, 1, 3}
	if os.Getenv("ONCEWARD_LONG") == "1" {
		for range 10 {
			plan = append(plan, random.Perm(len(faults))...)
		}
	}

	b := &bank{t: t, receipts: map[string]string{}, voided: map[string]int{}, arrived: map[string]int{}}
	upstream := httptest.NewUnstartedServer(b)
	upstream.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelError)
	upstream.Start()
	t.Cleanup(upstream.Close)
	f := &fleet{t: t, bank: b, upstream: upstream.URL, server: server, operator: open(t, server.URL()), heard: map[string][]string{}}
	for i := range f.proxies {
		b.strikes[i], f.relays[i] = make(chan func(string)), pgtest.NewRelay(t, server.URL())
		f.start(i)
	}

	var clients, operator sync.WaitGroup
	t.Cleanup(func() { clients.Wait(); operator.Wait() })
	operator.Go(func() { f.operate(t.Context()) })
	traffic, stop := context.WithCancel(t.Context())
	defer stop()
	var sent atomic.Int64
	for range 12 {
		clients.Go(func() {
			for traffic.Err() == nil {
				f.send(fmt.Sprintf("key-%d", sent.Add(1)/2)) // two clients race for each key
			}
		})
	}
	for _, fault := range plan {
		faults[fault](f, random.IntN(3))
	}
	for i := range f.proxies {
		f.strike(i, func() {}) // each has recovered
	}
	stop()
	clients.Wait()
	f.audit()
}

// audit holds what the store has against what clients heard. A client may have heard
// an outcome that was not stored only if its proxy had said so in its log.
func (f *fleet) audit() {
	t := f.t
	for _, key := range slices.Collect(maps.Keys(f.heard)) {
		f.send(key)
	}
	f.bank.mu.Lock()
	defer f.bank.mu.Unlock()
	require.Len(t, f.bank.receipts, len(f.heard))
	var admitted strings.Builder
	for _, p := range f.started {
		p.kill()
		for line := range strings.Lines(p.log.String()) {
			if strings.Contains(line, "could not be recorded") || strings.Contains(line, "had been replaced") {
				admitted.WriteString(line)
			}
		}
	}
	unrecorded := 0
	for key, bodies := range f.heard {
		last := bodies[len(bodies)-1]
		require.Equal(t, f.bank.receipts[key], strings.TrimSuffix(last, byOperator), key)
		for _, body := range bodies {
			if body != last {
				unrecorded++
				require.Equal(t, last, body+byOperator, key)
				require.Contains(t, admitted.String(), strconv.Quote(key), "an acknowledged outcome was lost")
			}
		}
	}
	t.Logf("%d keys, %d answers, %d verdicts, %d answers that were logged as not recorded", len(f.heard), f.answers.Load(), f.verdicts.Load(), unrecorded)
}
