package cli_test

import (
	"bytes"
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// wipePages zeroes each page of the closed file that holds text.
func (f storeFile) wipePages(text string) {
	data, err := os.ReadFile(f.path)
	require.NoError(f, err)
	require.True(f, bytes.Contains(data, []byte(text)))
	for at := bytes.Index(data, []byte(text)); at >= 0; at = bytes.Index(data, []byte(text)) {
		start := at - at%os.Getpagesize()
		clear(data[start : start+os.Getpagesize()])
	}
	require.NoError(f, os.WriteFile(f.path, data, 0o600))
}

func TestARepairThatLosesKeysSaysHowWorkStartsAgain(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	f.outage(1000)
	f.wipePages("order-00005") // the index holds this much of a key as plain text
	assert.Contains(t, f.run(1, "check"), "run purge --damaged")
	assert.Contains(t, f.run(0, "purge", "--damaged", "--yes"), "starts no work until the loss is accepted: onceward restore ")

	store := f.serve()
	_, _, err := store.Reserve(t.Context(), keyed("acme", "new"))
	require.ErrorIs(t, err, onceward.ErrGap)
	assert.Contains(t, f.run(0, "restore", f.path, "--yes"), "work of any age")
	_, _, err = store.Reserve(t.Context(), keyed("acme", "new"))
	require.NoError(t, err)
}

func TestCheckDoesNotAdviseARepairThatWouldBeRefused(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.open()
	_, _, err := onceward.DoTx(t.Context(), store, keyed("acme", "k"), func(_ context.Context, tx *onceward.Tx) (int, error) {
		return 1, tx.Data().Put([]byte("invoice-7"), make([]byte, os.Getpagesize()/2))
	})
	require.NoError(t, err)
	require.NoError(t, store.Close())
	f.wipePages("invoice-7")
	for _, args := range [][]string{{"check"}, {"purge", "--damaged", "--dry-run"}} {
		out := f.run(1, args...)
		assert.Contains(t, out, "restore a backup")
		assert.NotContains(t, out, "run purge --damaged")
	}
}
