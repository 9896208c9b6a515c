package cli_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// reconcileEndpoint has completed the key "paid", and has never heard of any other.
func reconcileEndpoint(t *testing.T) string {
	endpoint := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case r.URL.Path == "/broken":
			w.WriteHeader(http.StatusBadGateway)
		case r.URL.Query().Get("key") == "paid":
			w.Header().Set("Onceward-Verdict", "completed")
			w.WriteHeader(http.StatusCreated)
		default:
			w.Header().Set("Onceward-Verdict", "retryable")
		}
	}))
	t.Cleanup(endpoint.Close)
	return endpoint.URL
}

func TestReconcileDoesTheJobOrFails(t *testing.T) {
	t.Parallel()
	f, url := newStoreFile(t), reconcileEndpoint(t)
	store := f.open()
	abandon(t, store, "paid", "charge", "")
	abandon(t, store, "unsent", "charge", "")
	abandon(t, store, "foreign", "refund", "")
	require.NoError(t, store.Close())

	assert.Contains(t, f.run(1, "reconcile"), "no reconciler was at hand for 3 records")
	assert.Contains(t, f.run(1, "reconcile", "--kind=charge", "--reconcile-url", url+"/broken"), "look-ups failed")
	assert.Contains(t, f.run(1, "reconcile", "--kind=charge", "--reconcile-url", url), "Resolved 1 record; 1 still unknown, 1 not asked about.")
	assert.Contains(t, f.run(0, "list", "--state=completed"), "paid")
	assert.Empty(t, f.run(0, "list", "--state=retryable"), "the quiet period has not passed")

	f.run(0, "resolve", "--scope=acme", "foreign", "--as=failed", "--reason=x")
	f.run(0, "reconcile", "--kind=charge", "--reconcile-url", url, "--quiet-period=1ns")
	assert.Contains(t, f.run(0, "list", "--state=retryable"), "unsent")
	f.run(0, "reconcile")
}

func TestReconcileDoesNotPassOverAURLThatALiveServiceCannotAsk(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.serve()
	assert.Contains(t, f.run(1, "reconcile", "--reconcile-url", reconcileEndpoint(t)), "only its own reconcilers")
}
