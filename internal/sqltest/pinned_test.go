//go:build linux

package sqltest

// The files in testdata/version2 stand for what users have: a store and its SQLite database, as a
// crash left them. Three transactions have committed, and the store has heard of none: the key
// "whole", which also sent a message, the step of "steps", and a request that replaces "replaced".
// If the test fails, mend the code: never the files.

import (
	"bytes"
	"compress/gzip"
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
)

// unpackPinned returns a folder with copies of the pinned files.
func unpackPinned(t *testing.T) string {
	folder := t.TempDir()
	for _, name := range []string{"store.db", "store.db-journal", "app.db"} {
		packed, err := os.ReadFile(filepath.Join("testdata/version2", name+".gz"))
		require.NoError(t, err)
		r, err := gzip.NewReader(bytes.NewReader(packed))
		require.NoError(t, err)
		content, err := io.ReadAll(r)
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(folder, name), content, 0o600))
	}
	return folder
}

func TestPinnedReceiptsAndMessagesAreFoundAfterAnUpgrade(t *testing.T) {
	t.Parallel()
	ctx, folder := t.Context(), unpackPinned(t)
	db := open(t, sqlite, "file:"+filepath.Join(folder, "app.db"))
	store := storeAt(t, filepath.Join(folder, "store.db"), onceward.Options{MustExist: true})
	require.NoError(t, oncesql.Attach(ctx, store, db.DB))
	await(t, "the receipts are read and the message has moved", func() bool {
		_, err := store.Reconcile(ctx)
		require.NoError(t, err)
		stats, err := store.Stats(ctx)
		require.NoError(t, err)
		return stats.Unknown == 0 && db.count(t, messages) == 0
	})

	for key, want := range map[string]string{"whole": "whole", "replaced": "replacement"} {
		got, err := db.do(ctx, store, key, effect("retry"))
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	inSteps := request("steps")
	inSteps.InSteps = true
	got, _, err := onceward.Do(ctx, store, inSteps, func(ctx context.Context, c *onceward.Claim) (string, error) {
		return oncesql.Step(ctx, store, db.DB, c, "book", effect("retry"))
	})
	require.NoError(t, err)
	require.Equal(t, "step", got)
	bodies, _ := pending(t, store)
	require.Equal(t, map[string][]string{"7": {"placed"}}, bodies)

	// A request finds its receipt without the record too, and another request is told apart by it.
	rec, err := store.Get(ctx, "shop", "whole")
	require.NoError(t, err)
	_, err = store.Purge(ctx, onceward.Filter{Scope: "shop"})
	require.NoError(t, err)
	forgotten := request("whole")
	forgotten.OperationID = rec.OperationID
	other := forgotten
	other.Fingerprint = onceward.FingerprintBytes([]byte("another order"))
	_, _, err = oncesql.Do(ctx, store, db.DB, other, effect("retry"))
	require.ErrorIs(t, err, onceward.ErrMismatch)
	got, _, err = oncesql.Do(ctx, store, db.DB, forgotten, effect("retry"))
	require.NoError(t, err)
	require.Equal(t, "whole", got)

	require.Zero(t, db.count(t, effects+` WHERE name = 'retry'`))
}
