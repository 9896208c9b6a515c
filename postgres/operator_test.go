//go:build unix

package postgres_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
)

func TestTheReconcileCommandAsksAboutItsKindOrFails(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Onceward-Verdict", "completed")
	}))
	defer endpoint.Close()
	db := pgtest.Database(t)
	store := open(t, db)
	for _, kind := range []string{"charge", "refund"} {
		claim, _, err := store.Reserve(t.Context(), onceward.Request{Scope: "acme", Key: kind, Kind: kind, Fingerprint: onceward.NoFingerprint})
		require.NoError(t, err)
		require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, errors.New("timed out")))
	}
	for _, step := range []struct {
		flags  []string
		status int
		says   string
	}{
		{nil, 1, "no reconciler was at hand for 2 records"},
		{[]string{"--reconcile-url", endpoint.URL}, 2, "needs --kind"},
		{[]string{"--reconcile-url", endpoint.URL, "--kind=charge"}, 1, "Resolved 1 record; 0 still unknown, 1 not asked about."},
		{[]string{"--reconcile-url", endpoint.URL, "--kind=refund"}, 0, "Resolved 1 record; 0 still unknown, 0 not asked about."},
	} {
		status, out := command(append([]string{"reconcile", "--db", db}, step.flags...)...)
		assert.Equal(t, step.status, status, out)
		assert.Contains(t, out, step.says)
	}
}

func TestCheckFindsNothingToPurgeOnAServerThatTakesNoWrites(t *testing.T) {
	skipIfShort(t)
	t.Parallel()
	db := pgtest.Database(t)
	require.NoError(t, open(t, db).Close())
	status, out := command("check", "--db", db+"&default_transaction_read_only=on")
	assert.Equal(t, 0, status, out)
	assert.NotContains(t, out, "purge")
}
