//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

func TestResultsAndMessagesAreEncryptedWithTheStoresKeys(t *testing.T) {
	const secret = "4111-1111-1111-1111"
	eachDatabase(t, func(t *testing.T, db *database) {
		keys := []oncekey.Key{oncekey.Generate()}
		h := oncetest.New(t, onceward.Options{Keys: oncekey.Func(func(context.Context) ([]oncekey.Key, error) { return keys, nil })})
		require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB))
		h.CrashAfterWork()
		_, _ = db.do(t.Context(), h.Store(), "k", func(ctx context.Context, tx *sql.Tx) (string, error) {
			_, err := sending("a", secret, nil)(ctx, tx)
			return secret, err
		})
		for _, query := range []string{`SELECT result FROM ` + receipts, `SELECT message FROM ` + messages} {
			var stored []byte
			require.NoError(t, db.QueryRowContext(t.Context(), query).Scan(&stored))
			assert.NotContains(t, string(stored), secret)
		}

		// Both are still read after their key has been replaced and thrown away.
		keys = append(keys, oncekey.Generate())
		_, err := h.Store().Rekey(t.Context(), nil)
		require.NoError(t, err)
		h.Crash()
		keys = keys[1:]
		got, err := db.do(t.Context(), h.Store(), "k", effect("retry"))
		require.NoError(t, err)
		assert.Equal(t, secret, got)
		h.Advance(time.Second)
		bodies, _ := pending(t, h.Store())
		assert.Equal(t, map[string][]string{"a": {secret}}, bodies)
	})
}

func TestAMissingKeyIsNotAMissingReceipt(t *testing.T) {
	t.Parallel()
	db, path, backup := newDatabase(t, sqlite), newPath(t), filepath.Join(t.TempDir(), "backup.db")
	keyFile, oldKeyFile := filepath.Join(t.TempDir(), "keys"), filepath.Join(t.TempDir(), "keys")
	_, err := oncekey.AddToFile(keyFile)
	require.NoError(t, err)
	text, err := os.ReadFile(keyFile)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(oldKeyFile, text, 0o600))

	// The backup has the record, and knows nothing of the key that the receipt is then written with.
	store := storeAt(t, path, onceward.Options{Keys: oncekey.File(keyFile)})
	_, err = db.do(t.Context(), store, "k", func(context.Context, *sql.Tx) (string, error) { return "", errRefused })
	require.ErrorIs(t, err, errRefused)
	require.NoError(t, store.Backup(t.Context(), backup, nil))
	_, err = oncekey.AddToFile(keyFile)
	require.NoError(t, err)
	_, err = store.Rekey(t.Context(), nil)
	require.NoError(t, err)
	_, err = db.do(t.Context(), store, "k", effect("first"))
	require.NoError(t, err)
	require.NoError(t, store.Close())

	_, err = onceward.Restore(t.Context(), backup, path, onceward.RestoreOptions{Keys: oncekey.File(oldKeyFile)})
	require.NoError(t, err)
	store = storeAt(t, path, onceward.Options{Keys: oncekey.File(oldKeyFile)})
	db.requireHeld(t, store)

	require.NoError(t, os.Rename(keyFile, oldKeyFile))
	require.NoError(t, store.Close())
	db.requireAnswer(t, storeAt(t, path, onceward.Options{Keys: oncekey.File(oldKeyFile)}), "first")
}
