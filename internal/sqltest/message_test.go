//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
	"github.com/onceward/onceward/outbox"
)

const messages = `onceward_messages`

// sending returns work that sends a message, and gives its ID and result.
func sending(key, body string, result error) work {
	return func(ctx context.Context, tx *sql.Tx) (string, error) {
		id, err := oncesql.Send(ctx, tx, outbox.Message{Topic: "orders", Key: key, Body: []byte(body)})
		if err != nil {
			return "", err
		}
		return id, result
	}
}

// pending returns the bodies in a store's outbox by their keys, and their IDs.
func pending(t *testing.T, store *onceward.Store) (bodies map[string][]string, ids []string) {
	bodies = map[string][]string{}
	for m, err := range outbox.List(t.Context(), store, outbox.Filter{}) {
		require.NoError(t, err)
		bodies[m.Key], ids = append(bodies[m.Key], string(m.Body)), append(ids, m.ID)
	}
	return bodies, ids
}

func TestCommittedMessagesReachTheOutboxInOrderAfterACrash(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h, other := attached(t, db), attached(t, db)
		var sent []string
		for i, key := range []string{"a", "\xff", "a", "a"} {
			id, err := db.do(t.Context(), h.Store(), fmt.Sprint(i), sending(key, fmt.Sprint(i), nil))
			require.NoError(t, err)
			sent = append(sent, id)
		}
		_, err := db.do(t.Context(), h.Store(), "k", sending("a", "rolled back", errRefused))
		require.ErrorIs(t, err, errRefused)
		other.Advance(time.Second)
		require.Equal(t, len(sent), db.count(t, messages), "another store leaves them")

		h.Crash()
		require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB))
		h.Advance(time.Second)
		bodies, ids := pending(t, h.Store())
		assert.Equal(t, map[string][]string{"a": {"0", "2", "3"}, "\xff": {"1"}}, bodies)
		assert.ElementsMatch(t, sent, ids)
		assert.Zero(t, db.count(t, messages))
	})
}

func TestADamagedMessageHoldsUpOnlyItsOwnKey(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	for i, key := range []string{"a", "a", "b"} {
		_, err := db.do(t.Context(), h.Store(), fmt.Sprint(i), sending(key, fmt.Sprint(i), nil))
		require.NoError(t, err)
	}
	execute(t, db.DB, `UPDATE onceward_messages SET message = 'junk' WHERE number = 1`)
	h.Advance(time.Second)
	bodies, _ := pending(t, h.Store())
	assert.Equal(t, map[string][]string{"b": {"2"}}, bodies)
	assert.Equal(t, 2, db.count(t, messages))
}

func TestSendRefusesWhatWouldNotBeDelivered(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := oncetest.New(t, onceward.Options{}).Store()
	_, err := db.do(t.Context(), store, "k", sending("a", "body", nil))
	require.ErrorContains(t, err, "needs oncesql.Attach")

	require.NoError(t, oncesql.Attach(t.Context(), store, db.DB))
	_, err = db.do(t.Context(), store, "k", func(ctx context.Context, tx *sql.Tx) (string, error) {
		return oncesql.Send(ctx, tx, outbox.Message{})
	})
	require.ErrorContains(t, err, "Topic is empty")
	_, err = db.do(t.Context(), store, "k", func(_ context.Context, tx *sql.Tx) (string, error) {
		return sending("a", "body", nil)(t.Context(), tx)
	})
	require.ErrorContains(t, err, "needs the context and the transaction")
}
