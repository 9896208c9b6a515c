//go:build unix

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/outbox"
)

// The test binary stands in for the program. It inherits its socket, so that the
// address is still the test's while the program is dead.
const asProgram = "LEDGER_TEST_RUN_MAIN"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		listen = func(string, string) (net.Listener, error) { return net.FileListener(os.NewFile(3, "socket")) }
		main()
		return
	}
	m.Run()
}

type process struct {
	t      *testing.T
	args   []string
	url    string
	socket *os.File
	cmd    *exec.Cmd
	stdout io.Reader
	stderr bytes.Buffer
}

func startProcess(t *testing.T, args ...string) *process {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	p := &process{t: t, args: args, url: "http://" + listener.Addr().String()}
	p.socket, err = listener.File()
	require.NoError(t, err)
	p.start()
	t.Cleanup(func() {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
		_ = p.socket.Close()
	})
	return p
}

func (p *process) start() {
	self, err := os.Executable()
	require.NoError(p.t, err)
	p.cmd = exec.Command(self, p.args...)
	p.cmd.Env = append(os.Environ(), asProgram+"=1", "WEBHOOK_SECRET="+strings.Repeat("A", 32), "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0 halt_on_error=1")
	p.cmd.ExtraFiles, p.cmd.Stderr = []*os.File{p.socket}, &p.stderr
	p.stdout, err = p.cmd.StdoutPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, p.cmd.Start())
}

func (p *process) awaitListening() {
	if p.stdout != nil {
		_, _ = bufio.NewReader(p.stdout).ReadString('\n') // if it has died, the next signal says why
		p.stdout = nil
	}
}

// signal ends the process, and checks that nothing else had.
func (p *process) signal(sig syscall.Signal, want string) {
	require.NoError(p.t, p.cmd.Process.Signal(sig))
	_ = p.cmd.Wait()
	require.Equal(p.t, want, p.cmd.ProcessState.String(), p.stderr.String())
}

func (p *process) killAndRestart() {
	p.signal(syscall.SIGKILL, "signal: killed")
	p.start()
}

// customers order until told to stop, and remember what they were told.
type customers struct {
	t       *testing.T
	url     string
	client  http.Client
	served  chan struct{}
	orders  atomic.Int32
	retried atomic.Int32
	told    sync.Map // order -> invoice
}

func (c *customers) post(ctx context.Context, inv invoice) (int, string) {
	body, _ := json.Marshal(inv)
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/invoices", bytes.NewReader(body))
	resp, err := c.client.Do(req)
	if !assert.NoError(c.t, err) {
		return 0, ""
	}
	defer resp.Body.Close()
	if oncehttp.OperationOf(resp).Attempts > 1 {
		c.retried.Add(1)
	}
	body, _ = io.ReadAll(resp.Body)
	return resp.StatusCode, string(body)
}

func (c *customers) order(ctx context.Context) {
	n := c.orders.Add(1)
	inv := invoice{Order: fmt.Sprint(n), Customer: fmt.Sprint("customer-", n%5), Cents: n}
	status, body := c.post(ctx, inv)
	assert.Equal(c.t, http.StatusCreated, status, body)
	assert.NoError(c.t, json.Unmarshal([]byte(body), &inv))
	c.told.Store(inv.Order, inv)
	if n%4 == 0 { // under a new key, which takes a number and must give it back
		status, body = c.post(ctx, inv)
		assert.Equal(c.t, http.StatusConflict, status)
		assert.Contains(c.t, body, inv.Number)
	}
	select {
	case c.served <- struct{}{}:
	default:
	}
}

func TestTheBooksAreRightAfterFiftyKills(t *testing.T) {
	kills := 50
	if os.Getenv("ONCEWARD_LONG") != "" {
		kills = 500
	}
	seed, err := strconv.ParseUint(os.Getenv("ONCEWARD_SEED"), 10, 64)
	if err != nil {
		seed = rand.Uint64()
	}
	t.Log("ONCEWARD_SEED =", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(kills)*4*time.Second)
	defer cancel()

	dir := t.TempDir()
	receiver := startProcess(t, "-dir", dir, "receive")
	service := startProcess(t, "-dir", dir, "-webhook", receiver.url+"/invoices", "serve")
	c := &customers{t: t, url: service.url, served: make(chan struct{})}
	c.client.Transport, err = oncehttp.NewTransport(oncehttp.ClientOptions{MinBackoff: time.Millisecond, MaxBackoff: 10 * time.Millisecond})
	require.NoError(t, err)
	var ordering sync.WaitGroup
	var enough atomic.Bool
	defer ordering.Wait()
	defer cancel()
	for range 4 {
		ordering.Go(func() {
			for !enough.Load() && !t.Failed() {
				c.order(ctx)
			}
		})
	}

	for i := range kills {
		if i%10 != 9 { // the tenth lands while it starts and recovers
			select {
			case <-c.served:
			case <-ctx.Done():
				t.Fatal("the ledger has stopped answering")
			}
		}
		time.Sleep(time.Duration(random.Int64N(int64(15 * time.Millisecond))))
		if i%4 == 0 {
			receiver.killAndRestart()
		}
		service.killAndRestart()
	}
	enough.Store(true)
	ordering.Wait()
	service.awaitListening()
	receiver.awaitListening()
	awaitDeliveries(ctx, t, dir)
	service.signal(syscall.SIGTERM, "exit status 0")
	receiver.signal(syscall.SIGTERM, "exit status 0")

	books, inbox := openToRead(t, dir, "serve.db"), openToRead(t, dir, "receive.db")
	issued := auditBooks(t, books, c)
	held := auditMail(t, books, inbox, dir, issued)
	assert.Positive(t, c.retried.Load(), "the kills must interrupt requests")
	t.Logf("%d invoices, %d requests retried, %d webhooks held as unknown", len(issued), c.retried.Load(), held)
}

// awaitDeliveries returns once the ledger has no more messages than the receiver holds as unknown.
func awaitDeliveries(ctx context.Context, t *testing.T, dir string) {
	stats := func(file string) onceward.Stats {
		client, err := admin.Dial(ctx, filepath.Join(dir, file))
		require.NoError(t, err)
		stats, err := client.Stats(ctx)
		require.NoError(t, err)
		return stats
	}
	for stats("serve.db").Messages > stats("receive.db").Unknown {
		time.Sleep(20 * time.Millisecond)
	}
}

func openToRead(t *testing.T, dir, file string) *onceward.Store {
	store, err := onceward.Open(filepath.Join(dir, file), onceward.Options{ReadOnly: true})
	require.NoError(t, err)
	t.Cleanup(func() { _ = store.Close() })
	for damage, err := range store.Check(t.Context(), nil) {
		t.Error(file, damage, err)
	}
	return store
}

func auditBooks(t *testing.T, books *onceward.Store, c *customers) (issued []string) {
	want := map[string]int64{}
	require.NoError(t, books.View(t.Context(), func(_ context.Context, tx *onceward.Tx) error {
		for number, body := range entries(tx, invoices) {
			var inv invoice
			require.NoError(t, json.Unmarshal([]byte(body), &inv))
			require.Equal(t, fmt.Sprintf("INV-%08d", len(issued)+1), number, "a gap")
			told, _ := c.told.LoadAndDelete(inv.Order)
			require.Equal(t, told, inv, "each order has the one invoice that its customer was told of")
			want["owed:"+inv.Customer] += int64(inv.Cents)
			want["revenue"] -= int64(inv.Cents)
			issued = append(issued, body)
		}
		return nil
	}))
	assert.Len(t, issued, int(c.orders.Load()))

	shown := httptest.NewRecorder()
	ledger{books}.showBalances(shown, httptest.NewRequest(http.MethodGet, "/balances", nil))
	var got map[string]int64
	require.NoError(t, json.Unmarshal(shown.Body.Bytes(), &got))
	assert.Equal(t, want, got)

	for rec, err := range books.List(t.Context(), onceward.Filter{}) {
		require.NoError(t, err)
		assert.Contains(t, []onceward.State{onceward.StateCompleted, onceward.StateFailed}, rec.State)
	}
	return issued
}

func entries(tx *onceward.Tx, bucket []byte) func(func(key, value string) bool) {
	return func(yield func(key, value string) bool) {
		cursor := tx.Data().Bucket(bucket).Cursor()
		for key, value := cursor.First(); key != nil && yield(string(key), string(value)); {
			key, value = cursor.Next()
		}
	}
}

// auditMail checks that each invoice was mailed once, or is held as unknown and was mailed at most once.
func auditMail(t *testing.T, books, inbox *onceward.Store, dir string, issued []string) (held int) {
	unknown := map[string]bool{}
	for rec, err := range inbox.List(t.Context(), onceward.Filter{State: onceward.StateUnknown}) {
		require.NoError(t, err)
		for m, err := range outbox.List(t.Context(), books, outbox.Filter{IDs: []string{rec.Key}}) {
			require.NoError(t, err)
			unknown[string(m.Body)] = true
		}
		held++
	}
	assert.Len(t, unknown, held, "the ledger keeps offering what the receiver holds")
	mailbox, err := os.ReadFile(filepath.Join(dir, "mailed.jsonl"))
	require.NoError(t, err)
	mailed := map[string]int{}
	for line := range strings.Lines(string(mailbox)) {
		mailed[strings.TrimSpace(line)]++
	}
	for _, inv := range issued {
		assert.True(t, mailed[inv] == 1 || mailed[inv] == 0 && unknown[inv], "%s was mailed %d times", inv, mailed[inv])
		delete(mailed, inv)
	}
	assert.Empty(t, mailed, "mail about invoices that were never committed")
	return held
}
