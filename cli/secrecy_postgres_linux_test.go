package cli_test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncekey"
	"github.com/onceward/onceward/outbox"
	"github.com/onceward/onceward/postgres"
)

// markTransaction leaves markers in what a transaction writes to PostgreSQL.
func (m markers) markTransaction(t *testing.T, store *onceward.Store) {
	_, _, err := postgres.DoTx(t.Context(), store, keyed("acme", "transfer"), func(ctx context.Context, tx pgx.Tx, _ *onceward.Claim) (string, error) {
		_, err := postgres.Send(ctx, store, tx, outbox.Message{Topic: "paid", Body: []byte(m.of("an outbox body"))})
		return m.of("a transaction's result"), err
	})
	require.NoError(t, err)
}

func TestNoDumpOfPostgreSQLShowsAMarker(t *testing.T) {
	t.Parallel()
	server := pgtest.Private(t, pgtest.Options{})
	keyFile, m, logs := newKeyFile(t), markers{}, t.TempDir()
	connect := func(url string, opts onceward.Options) *onceward.Store {
		store, err := postgres.Connect(t.Context(), url, postgres.Options{Store: opts})
		require.NoError(t, err)
		t.Cleanup(func() { _ = store.Close() })
		return store
	}
	mark := func(url string, opts onceward.Options) {
		opts.Resumers = queueResumers
		store := connect(url, opts)
		m.markRecords(t, store)
		m.markQueue(t, store)
		m.markTransaction(t, store)
		m.markDelivery(t, store)
		require.NoError(t, store.Close())
	}

	// The write-ahead log has every version of every row, and so all that a crash could leave.
	mark(server.URL()+"&schema=secret", onceward.Options{Keys: oncekey.File(keyFile), Logger: loggerIn(t, logs)})
	assert.Empty(t, m.in(append(filesIn(t, logs), server.DumpSQL(t))...), "encrypted from the start")
	assert.Empty(t, m.in(filesIn(t, server.WALFolder())...), "the write-ahead log")

	db := storeFile{t, server.URL()}
	mark(db.path, onceward.Options{Logger: quiet})
	require.Equal(t, m.fields(), m.in(server.DumpSQL(t)))
	require.Subset(t, m.in(filesIn(t, server.WALFolder())...), []string{"a body", "an outbox body"})
	replica := connect(db.path, onceward.Options{Keys: oncekey.File(keyFile), Logger: quiet})
	db.run(0, "rekey", "--key-file", keyFile)
	assert.Empty(t, m.in(server.DumpSQL(t)), "after a rekey")

	db.run(0, "keygen", keyFile)
	assert.Contains(t, db.run(0, "rekey", "--key-file", keyFile), "no longer needs")
	rec, err := replica.Get(t.Context(), "acme", "paid")
	require.NoError(t, err, "the replica has learned the new key")
	assert.Equal(t, m.of("a body"), string(rec.Response.Body))
	assert.Contains(t, db.run(0, "stats"), "encrypted under")
	assert.Contains(t, db.run(1, "list"), "--key-file")
	assert.Contains(t, db.run(1, "purge", "--damaged", "--yes"), "--key-file")
}
