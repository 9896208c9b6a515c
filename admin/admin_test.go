package admin_test

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func open(t *testing.T, path string) *onceward.Store {
	store, err := onceward.Open(path, onceward.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, store.Close()) })
	return store
}

func serve(t *testing.T) (store *onceward.Store, client *admin.Client, path string) {
	path = filepath.Join(t.TempDir(), "once.db")
	store = open(t, path)
	require.NoError(t, admin.Serve(store))
	client, err := admin.Dial(t.Context(), path)
	require.NoError(t, err)
	return store, client, path
}

func leaveUnknown(t *testing.T, store *onceward.Store, key string, body []byte) {
	claim, _, err := store.Reserve(t.Context(), onceward.Request{
		Scope: "acme", Key: key, Fingerprint: onceward.FingerprintBytes(body), Notes: map[string]string{"\xfe": "\x00%"},
	})
	require.NoError(t, err)
	require.NoError(t, claim.Abandon(t.Context(), onceward.Response{Status: 502, Body: body}, errors.New("timed out")))
}

func TestTheSocketIsPrivateAndGoesWithTheStore(t *testing.T) {
	store, client, path := serve(t)
	info, err := os.Lstat(path + ".sock")
	require.NoError(t, err)
	if runtime.GOOS != "windows" {
		assert.Equal(t, os.ModeSocket|0o600, info.Mode())
	}

	require.NoError(t, store.Close())
	left, err := filepath.Glob(path + ".*")
	require.NoError(t, err)
	assert.Empty(t, left)
	assert.ErrorIs(t, admin.Serve(store), onceward.ErrClosed)
	_, err = client.Stats(t.Context())
	require.ErrorContains(t, err, "no service listens")

	require.NoError(t, admin.Serve(open(t, path)))
	_, err = client.Stats(t.Context())
	assert.NoError(t, err, "a client outlasts a restart")
}

func TestAFileWithTheSocketsNameIsLeftAlone(t *testing.T) {
	path := filepath.Join(t.TempDir(), "once.db")
	require.NoError(t, os.WriteFile(path+".sock", []byte("mine"), 0o600))
	require.ErrorContains(t, admin.Serve(open(t, path)), "is in the way")
	kept, err := os.ReadFile(path + ".sock")
	require.NoError(t, err)
	assert.Equal(t, "mine", string(kept))
}

func TestTheClientAnswersAsTheStoreDoes(t *testing.T) {
	store, client, _ := serve(t)
	const key = "k\xff\x00"
	leaveUnknown(t, store, key, []byte("\x00\xff"))
	want, err := store.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	got, err := client.Get(t.Context(), "acme", key)
	require.NoError(t, err)
	assert.True(t, want.ExpiresAt.Equal(got.ExpiresAt))
	assert.True(t, want.Fingerprint.Equal(got.Fingerprint))
	assert.Equal(t, want.Notes, got.Notes)
	assert.Equal(t, want.Response.Body, got.Response.Body)
	_, err = client.Get(t.Context(), "acme", "other")
	assert.ErrorIs(t, err, onceward.ErrNotFound)

	r := onceward.Resolution{Scope: "acme", Key: key, Revision: got.Revision + 1, Verdict: onceward.Verdict{State: onceward.StateFailed}}
	assert.ErrorIs(t, client.Resolve(t.Context(), r), onceward.ErrInvalid)
	r.Verdict.Reason = "declined"
	assert.ErrorIs(t, client.Resolve(t.Context(), r), onceward.ErrChanged)
	r.Revision, r.DryRun = got.Revision, true
	require.NoError(t, client.Resolve(t.Context(), r))
	r.DryRun = false
	require.NoError(t, client.Resolve(t.Context(), r))
	st, err := client.Stats(t.Context())
	require.NoError(t, err)
	assert.EqualValues(t, 1, st.Failed)
}

func TestAStalledReaderHoldsUpNothingAndLearnsThatItsListWasCutShort(t *testing.T) {
	store, client, _ := serve(t)
	const records = 16
	for i := range records {
		leaveUnknown(t, store, fmt.Sprint(i), make([]byte, 256<<10)) // far more than a socket holds
	}
	var (
		read int
		last error
	)
	for _, last = range client.List(t.Context(), onceward.Filter{}) {
		read++
		if read > 1 {
			continue
		}
		leaveUnknown(t, store, "meanwhile", nil)
		if err := store.Compact(t.Context(), nil); !errors.Is(err, errors.ErrUnsupported) { // waits for every transaction
			require.NoError(t, err)
		}
		require.NoError(t, store.Shutdown(t.Context()))
	}
	assert.Less(t, read, records)
	assert.ErrorContains(t, last, "stopped before it had answered in full")
}
