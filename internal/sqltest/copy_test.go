//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncetest"
)

func copyStore(t *testing.T, from, to *onceward.Store) {
	t.Helper()
	_, err := onceward.Copy(t.Context(), from, to, func(onceward.Copied) error { return nil })
	require.NoError(t, err)
}

// crashAfterCommit leaves the key "k" unknown with the effect "first", in a store that has no database attached.
func (db *database) crashAfterCommit(t *testing.T, h *oncetest.Harness) {
	h.CrashAfterWork()
	_, _ = db.do(t.Context(), h.Store(), "k", effect("first"))
	require.Equal(t, onceward.StateUnknown, stateOf(t, h.Store(), "k"))
}

func TestADestinationInServiceCleansNoReceiptBeforeItsRecordHasCome(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	from, to := oncetest.New(t, onceward.Options{}), attached(t, db)
	// The stores make the keys of this kind in different ways, which ends the first copy early.
	for rules, h := range map[string]*oncetest.Harness{"old": from, "new": to} {
		require.NoError(t, h.Store().DeclareKeying(t.Context(), onceward.Keying{Kind: "a", Description: rules}))
		req := request("by " + rules + " rules")
		req.Kind = "a"
		_, _, err := onceward.Do(t.Context(), h.Store(), req, func(context.Context, *onceward.Claim) (int, error) { return 0, nil })
		require.NoError(t, err)
	}
	db.crashAfterCommit(t, from)
	_, err := onceward.Copy(t.Context(), from.Store(), to.Store(), func(onceward.Copied) error { return nil })
	require.Error(t, err)

	to.Advance(2 * time.Hour)
	require.NoError(t, to.Store().DeclareKeying(t.Context(), onceward.Keying{Kind: "a", Description: "old", Replace: true}))
	copyStore(t, from.Store(), to.Store())
	db.requireAnswer(t, to.Store(), "first")
}

func TestARecordThatALaterCopyBringsIsHeldIfItsReceiptMayBeGone(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	from, to := oncetest.New(t, onceward.Options{}), attached(t, db)
	db.crashAfterCommit(t, from)
	_, err := db.do(t.Context(), to.Store(), "k", func(context.Context, *sql.Tx) (string, error) { return "", errRefused })
	require.ErrorIs(t, err, errRefused)
	copyStore(t, from.Store(), to.Store()) // the key is in conflict until the destination's record expires

	from.Advance(60 * 24 * time.Hour)
	to.Advance(60 * 24 * time.Hour)
	assert.Zero(t, db.count(t, receipts))
	copyStore(t, from.Store(), to.Store())
	db.requireHeld(t, to.Store())
}
