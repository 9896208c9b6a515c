//go:build unix

package main

import (
	"bytes"
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncehttp"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/outbox"
)

// Customers go on ordering throughout. The move follows a kill, so it takes along requests
// that are in doubt, and messages that have not been delivered.
func TestTheLedgerGrowsFromFilesToThreeReplicasUnderKills(t *testing.T) {
	kills := 12
	if os.Getenv("ONCEWARD_LONG") != "" {
		kills = 150
	}
	seed, err := strconv.ParseUint(os.Getenv("ONCEWARD_SEED"), 10, 64)
	if err != nil {
		seed = rand.Uint64()
	}
	t.Log("ONCEWARD_SEED =", seed)
	random := rand.New(rand.NewPCG(seed, 0))
	dir, database := t.TempDir(), pgtest.Database(t)
	socket, url := newSocket(t)
	inbox := newReceiver(t)
	ctx, cancel := context.WithTimeout(t.Context(), time.Duration(kills)*15*time.Second)
	defer cancel()
	c := newCustomers(t, url)
	stopOrdering := c.start(ctx)
	defer stopOrdering()
	defer cancel()
	killWhileBusy := func(r *replica) {
		select {
		case <-c.served:
		case <-ctx.Done():
			t.Fatal("the ledger has stopped answering")
		}
		time.Sleep(time.Duration(random.Int64N(int64(10 * time.Millisecond))))
		r.kill()
	}

	alone := startReplica(t, socket, "-data", dir, "-webhook", inbox.url)
	for range kills - 1 {
		killWhileBusy(alone)
		alone.start()
	}
	killWhileBusy(alone)
	move(t, dir, database)
	before := c.orders.Load()

	var replicas [3]*replica
	for i := range replicas {
		replicas[i] = startReplica(t, socket, "-data", database, "-webhook", inbox.url, "-lease", "1s")
	}
	for i := range kills {
		killWhileBusy(replicas[i%3])
		replicas[i%3].start()
	}
	stopOrdering()

	// The first request was answered from the files, and PostgreSQL replays it.
	first, _ := c.told.Load("1")
	status, body := c.post(ctx, "order-1", orderOf(1))
	assert.Equal(t, http.StatusCreated, status)
	assert.Contains(t, body, first.(invoice).Number)

	issued := auditBooks(ctx, t, database, c)
	for len(inbox.bodies()) < len(issued) {
		require.NoError(t, ctx.Err(), "some invoices were never announced")
		time.Sleep(20 * time.Millisecond)
	}
	assert.ElementsMatch(t, issued, inbox.bodies(), "each invoice is announced under one ID")
	assert.Positive(t, c.retried.Load(), "the kills must interrupt requests")
	t.Logf("%d orders before the move and %d after, of which %d were retried", before, c.orders.Load()-before, c.retried.Load())
}

// move is what an operator does: 'onceward copy' for the store, and a tool such as pgloader for
// the database, whose tables include those of oncesql.
func move(t *testing.T, dir, database string) {
	fileStore, err := onceward.Open(filepath.Join(dir, "onceward.db"), onceward.Options{ReadOnly: true})
	require.NoError(t, err)
	defer fileStore.Close()
	sqlite, err := sql.Open("sqlite3", filepath.Join(dir, "ledger.sqlite"))
	require.NoError(t, err)
	defer sqlite.Close()
	sharedStore, postgreSQL, err := openPostgres(t.Context(), database)
	require.NoError(t, err)
	defer postgreSQL.Close()
	defer sharedStore.Close()

	_, err = onceward.Copy(t.Context(), fileStore, sharedStore, func(c onceward.Copied) error {
		assert.Equal(t, onceward.CopyAdded, c.Result)
		return nil
	})
	require.NoError(t, err)

	tables, err := oncesql.Schema("postgresql")
	require.NoError(t, err)
	_, err = postgreSQL.ExecContext(t.Context(), tables+schema)
	require.NoError(t, err)
	for table, columns := range map[string]string{
		"counters":          "name, last",
		"invoices":          "number, order_id, customer, cents",
		"balances":          "account, cents",
		"onceward_receipts": "id, store, state, bars, due, result",
		"onceward_messages": "store, lane, message",
	} {
		copyTable(t, sqlite, postgreSQL, table, columns)
	}
}

func copyTable(t *testing.T, from, to *sql.DB, table, columns string) {
	rows, err := from.QueryContext(t.Context(), fmt.Sprintf(`SELECT %s FROM %s ORDER BY rowid`, columns, table))
	require.NoError(t, err)
	defer rows.Close()
	values := make([]any, strings.Count(columns, ",")+1)
	targets, parameters := make([]any, len(values)), make([]string, len(values))
	for i := range values {
		targets[i], parameters[i] = &values[i], fmt.Sprint("$", i+1)
	}
	for rows.Next() {
		require.NoError(t, rows.Scan(targets...))
		_, err := to.ExecContext(t.Context(), fmt.Sprintf(`INSERT INTO %s (%s) VALUES (%s)`, table, columns, strings.Join(parameters, ", ")), values...)
		require.NoError(t, err)
	}
	require.NoError(t, rows.Err())
}

// auditBooks compares the books with what customers were told, and returns the invoices.
func auditBooks(ctx context.Context, t *testing.T, database string, c *customers) (issued []invoice) {
	db, err := sql.Open("pgx", database)
	require.NoError(t, err)
	defer db.Close()
	rows, err := db.QueryContext(ctx, `SELECT number, order_id, customer, cents FROM invoices ORDER BY number`)
	require.NoError(t, err)
	defer rows.Close()
	want := map[string]int64{}
	for rows.Next() {
		var inv invoice
		require.NoError(t, rows.Scan(&inv.Number, &inv.Order, &inv.Customer, &inv.Cents))
		require.Equal(t, fmt.Sprintf("INV-%08d", len(issued)+1), inv.Number, "a gap")
		told, _ := c.told.Load(inv.Order)
		require.Equal(t, told, inv, "each order has the one invoice that its customer was told of")
		want["owed:"+inv.Customer] += int64(inv.Cents)
		want["revenue"] -= int64(inv.Cents)
		issued = append(issued, inv)
	}
	require.NoError(t, rows.Err())
	assert.Len(t, issued, int(c.orders.Load()))

	shown := httptest.NewRecorder()
	ledger{db}.showBalances(shown, httptest.NewRequest(http.MethodGet, "/balances", nil))
	var got map[string]int64
	require.NoError(t, json.Unmarshal(shown.Body.Bytes(), &got))
	assert.Equal(t, want, got)
	return issued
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

func newCustomers(t *testing.T, url string) *customers {
	transport, err := oncehttp.NewTransport(oncehttp.ClientOptions{
		Base: &http.Transport{DisableKeepAlives: true}, MinBackoff: time.Millisecond, MaxBackoff: 50 * time.Millisecond,
	})
	require.NoError(t, err)
	return &customers{t: t, url: url, client: http.Client{Transport: transport}, served: make(chan struct{})}
}

func (c *customers) start(ctx context.Context) (stop func()) {
	var (
		ordering sync.WaitGroup
		enough   atomic.Bool
	)
	for range 4 {
		ordering.Go(func() {
			for !enough.Load() && !c.t.Failed() {
				c.order(ctx)
			}
		})
	}
	return func() {
		enough.Store(true)
		ordering.Wait()
	}
}

func orderOf(n int32) invoice {
	return invoice{Order: fmt.Sprint(n), Customer: fmt.Sprint("customer-", n%5), Cents: n}
}

func (c *customers) order(ctx context.Context) {
	inv := orderOf(c.orders.Add(1))
	status, body := c.post(ctx, "order-"+inv.Order, inv)
	assert.Equal(c.t, http.StatusCreated, status, body) // a second run would find its own invoice
	assert.NoError(c.t, json.Unmarshal([]byte(body), &inv))
	c.told.Store(inv.Order, inv)
	if inv.Cents%4 == 0 { // under a new key, which takes a number and must give it back
		status, body = c.post(ctx, "again-"+inv.Order, inv)
		assert.Equal(c.t, http.StatusConflict, status)
		assert.Contains(c.t, body, inv.Number)
	}
	select {
	case c.served <- struct{}{}:
	default:
	}
}

func (c *customers) post(ctx context.Context, key string, inv invoice) (int, string) {
	body, _ := json.Marshal(inv)
	req, _ := http.NewRequestWithContext(ctx, http.MethodPost, c.url+"/invoices", bytes.NewReader(body))
	req.Header.Set("Idempotency-Key", key)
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

// A receiver keeps the invoice of each webhook by its ID.
type receiver struct {
	url  string
	byID sync.Map
}

func newReceiver(t *testing.T) *receiver {
	secret, err := outbox.ParseSecret(webhookSecret)
	require.NoError(t, err)
	inbox := &receiver{}
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		var inv invoice
		if outbox.Verify(r, secret) != nil || json.NewDecoder(r.Body).Decode(&inv) != nil {
			w.WriteHeader(http.StatusBadRequest) // a kill can cut a body short
			return
		}
		inbox.byID.Store(r.Header.Get("Webhook-Id"), inv)
	}))
	t.Cleanup(server.Close)
	inbox.url = server.URL
	return inbox
}

func (r *receiver) bodies() (all []invoice) {
	for _, inv := range r.byID.Range {
		all = append(all, inv.(invoice))
	}
	return all
}
