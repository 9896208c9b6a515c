//go:build unix

package postgres_test

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

func TestAProxysReconcilerNeedsAKind(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	for _, flag := range []string{"--rerun-unknown", "--reconcile-url=http://127.0.0.1:1"} {
		status, out := command("proxy", "--db", db, "--listen", "127.0.0.1:0", "--upstream", "http://127.0.0.1:1", "--shared-scope", flag)
		assert.Equal(t, 2, status)
		assert.Contains(t, out, "need --kind NAME")
	}
}

func TestAProxysReconcilerJudgesOnlyItsOwnService(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	// This upstream pays, and loses its answer to each first attempt.
	var payments atomic.Int32
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_, _ = io.Copy(io.Discard, r.Body)
		payments.Add(1)
		if r.Header.Get("Onceward-Attempt") == "1" {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusCreated)
	}))
	defer upstream.Close()
	start := func(flags string) *proxy {
		return startProxy(t, fmt.Sprintf("onceward proxy --listen 127.0.0.1:0 --upstream %s --scope-header X-Tenant %s", upstream.URL, flags), "ONCEWARD_DB="+db)
	}
	send := func(p *proxy, key string) int {
		defer http.DefaultClient.CloseIdleConnections()
		got, err := post(t.Context(), p.url, key)
		require.NoError(t, err)
		return got.status
	}

	kindless, charges := start(""), start("--kind charges")
	for p, keys := range map[*proxy][]string{kindless: {"old charge", "old mail"}, charges: {"charge"}} {
		for _, key := range keys {
			require.Equal(t, http.StatusBadGateway, send(p, key))
		}
	}
	mail := start("--kind mail --rerun-unknown")
	store := open(t, db)
	// When the second is released, a whole pass in the background has met every record.
	for _, key := range []string{"mail 1", "mail 2"} {
		require.Equal(t, http.StatusBadGateway, send(mail, key))
		require.Eventually(t, func() bool {
			rec, err := store.Get(t.Context(), "acme", key)
			return err == nil && rec.State == onceward.StateRetryable
		}, patience, poll)
	}

	assert.Equal(t, http.StatusConflict, send(charges, "charge"))
	assert.Equal(t, http.StatusConflict, send(charges, "old charge"))
	assert.EqualValues(t, 5, payments.Load())
	assert.Equal(t, http.StatusCreated, send(mail, "old mail"), "its own retry shows whose record it is")
}
