//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/oncequeue"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

// leaveUnknown commits the key "k" with the effect "first", and leaves its record unknown and db down.
func (db *database) leaveUnknown(t *testing.T, store *onceward.Store) {
	db.loseAnswer(true, true)
	_, err := db.do(t.Context(), store, "k", effect("first"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
}

func TestReceiptsAreCleanedOnceTheirRecordsAreSettled(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h, other := attached(t, db), attached(t, db)
		for _, store := range []*onceward.Store{h.Store(), other.Store()} {
			_, err := db.do(t.Context(), store, "settled", effect("settled"))
			require.NoError(t, err)
		}
		h.Advance(59 * time.Minute)
		assert.Equal(t, 2, db.count(t, receipts), "the TTL has not passed")
		h.Advance(2 * time.Minute)
		assert.Equal(t, 1, db.count(t, receipts), "the other store's stays")
		other.Advance(2 * time.Hour)
		assert.Zero(t, db.count(t, receipts))
		execute(t, db.DB, `DELETE FROM effects`)

		// The pool that was attached last serves the reconciler. It is down, and the first one cleans.
		failing := open(t, db.kind, db.address)
		failing.leaveUnknown(t, h.Store())
		for range 3 {
			h.Advance(2 * time.Hour)
		}
		require.Equal(t, onceward.StateUnknown, stateOf(t, h.Store(), "k"))
		failing.down.Store(false)
		db.requireAnswer(t, h.Store(), "first")
		h.Advance(2 * time.Hour)
		assert.Zero(t, db.count(t, receipts))
	})
}

func TestTheReceiptOfAStepStaysUntilTheStepIsSettled(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	failing := open(t, db.kind, db.address)
	require.NoError(t, oncesql.Attach(t.Context(), h.Store(), failing.DB))
	failing.loseAnswer(true, true)
	_, err := failing.inSteps(t.Context(), h.Store(), effect("first"))
	require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	h.Advance(100 * 24 * time.Hour)
	failing.down.Store(false)
	got, err := db.inSteps(t.Context(), h.Store(), effect("retry"))
	require.NoError(t, err)
	assert.Equal(t, "first", got)
}

func TestAKeyThatHasExpiredRunsAgain(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	_, err := db.do(t.Context(), h.Store(), "k", effect("first"))
	require.NoError(t, err)
	h.Advance(400 * 24 * time.Hour)
	execute(t, db.DB, `DELETE FROM effects`)
	db.requireAnswer(t, h.Store(), "retry")
}

func TestAnotherDatabaseGivesNoVerdict(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h := oncetest.New(t, onceward.Options{})
		h.CrashAfterWork()
		_, _ = db.do(t.Context(), h.Store(), "k", effect("first"))

		wrong := newDatabase(t, db.kind)
		wrong.requireHeld(t, h.Store())
		h.Advance(time.Hour)
		_, err := wrong.do(t.Context(), h.Store(), "k", effect("retry"))
		require.ErrorContains(t, err, "ran in another SQL database")
		db.requireAnswer(t, h.Store(), "first")
	})
}

func TestAnEmptiedTableGivesNoVerdict(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h := attached(t, db)
		db.leaveUnknown(t, h.Store())
		execute(t, db.DB, `DELETE FROM onceward_receipts`)
		db.down.Store(false)
		db.requireHeld(t, h.Store())
		h.Crash()
		db.requireHeld(t, h.Store())
	})
}

func TestADamagedReceiptIsNotAMissingOne(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	db.leaveUnknown(t, h.Store())
	execute(t, db.DB, `UPDATE onceward_receipts SET result = 'junk' WHERE state = 'committed'`)
	db.down.Store(false)
	db.requireHeld(t, h.Store())
}

func TestARestoredStoreReadsWhatItHasForgotten(t *testing.T) {
	t.Parallel()
	db, path, backup := newDatabase(t, sqlite), newPath(t), filepath.Join(t.TempDir(), "backup.db")
	store := storeAt(t, path, onceward.Options{})
	_, err := db.do(t.Context(), store, "k", func(context.Context, *sql.Tx) (string, error) { return "", errRefused })
	require.ErrorIs(t, err, errRefused)
	require.NoError(t, store.Backup(t.Context(), backup, nil))

	_, err = db.do(t.Context(), store, "k", effect("first"))
	require.NoError(t, err)
	derived := request("new since the backup")
	derived.OperationID = "order-7"
	answer := func(text string) work { return func(context.Context, *sql.Tx) (string, error) { return text, nil } }
	_, _, err = oncesql.Do(t.Context(), store, db.DB, derived, answer("first"))
	require.NoError(t, err)
	require.NoError(t, store.Close())

	_, err = onceward.Restore(t.Context(), backup, path, onceward.RestoreOptions{})
	require.NoError(t, err)
	store = storeAt(t, path, onceward.Options{})
	db.requireAnswer(t, store, "first")
	got, replayed, err := oncesql.Do(t.Context(), store, db.DB, derived, answer("retry"))
	require.NoError(t, err)
	assert.Equal(t, "first", got)
	assert.True(t, replayed)
}

func TestARestoredRecordWhoseReceiptMayBeGoneIsHeld(t *testing.T) {
	t.Parallel()
	db, path, backup := newDatabase(t, sqlite), newPath(t), filepath.Join(t.TempDir(), "backup.db")
	store := storeAt(t, path, onceward.Options{})
	req := request("k")
	req.TTL = time.Millisecond
	_, _, err := oncesql.Do(t.Context(), store, db.DB, req, effectThen(func(ctx context.Context, _ *sql.Tx) error { return store.Backup(ctx, backup, nil) }))
	require.NoError(t, err)
	require.NoError(t, store.Close())
	execute(t, db.DB, `DELETE FROM `+receipts) // as the cleaning may, now that the record is settled

	_, err = onceward.Restore(t.Context(), backup, path, onceward.RestoreOptions{})
	require.NoError(t, err)
	// The kind's reconciler knows nothing of receipts.
	db.requireHeld(t, storeAt(t, path, onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun}}))
}

func TestACopyOfTheStoreReadsItsReceipts(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, postgreSQL)
	from, to := storeAt(t, newPath(t), onceward.Options{}), storeAt(t, pgtest.Database(t), onceward.Options{})
	own, err := to.IDs(t.Context())
	require.NoError(t, err)
	db.leaveUnknown(t, from)
	_, err = onceward.Copy(t.Context(), from, to, func(onceward.Copied) error { return nil })
	require.NoError(t, err)
	inherited, err := from.IDs(t.Context())
	require.NoError(t, err)
	require.NoError(t, from.Close())

	db.down.Store(false)
	db.requireAnswer(t, to, "first")
	ids, err := to.IDs(t.Context())
	require.NoError(t, err)
	assert.Equal(t, append(own, inherited...), ids, "it cleans the rows of both")
}

func TestAReceiptDoesNotAnswerAnotherRequestWithItsOperationID(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := attached(t, db)
	send := func(order string) (string, error) {
		req := request("k")
		req.OperationID, req.Fingerprint = "order-7", onceward.FingerprintBytes([]byte(order))
		v, _, err := oncesql.Do(t.Context(), h.Store(), db.DB, req, effect(order))
		return v, err
	}
	forget := func() {
		_, err := h.Store().Purge(t.Context(), onceward.Filter{Scope: "shop"})
		require.NoError(t, err)
	}
	_, err := send("tea")
	require.NoError(t, err)
	forget()

	_, err = send("coffee")
	require.ErrorIs(t, err, onceward.ErrMismatch)
	assert.Equal(t, onceward.DeadLetter, onceward.Triage(err))
	got, err := send("tea")
	require.NoError(t, err)
	assert.Equal(t, "tea", got)
	forget()

	h.CrashBeforeWork()
	_, _ = send("coffee")
	_, err = send("coffee")
	require.ErrorIs(t, err, onceward.ErrMismatch, "nor does the reconciler take the receipt for this request's")
	assert.Equal(t, 1, db.count(t, effects))
}

// order returns a request in steps whose operation ID is the same whatever it asks for.
func order(item string) onceward.Request {
	req := request("k")
	req.OperationID, req.Fingerprint, req.InSteps = "order-7", onceward.FingerprintBytes([]byte(item)), true
	return req
}

// place runs a request whose one step has item as its effect and its value.
func (db *database) place(ctx context.Context, store *onceward.Store, req onceward.Request, item string) (string, error) {
	v, _, err := onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (string, error) {
		return oncesql.Step(ctx, store, db.DB, c, "order", effect(item))
	})
	return v, err
}

// placeAndForget leaves the receipt of an order of tea, and no record.
func (db *database) placeAndForget(t *testing.T, store *onceward.Store, req onceward.Request) {
	t.Helper()
	got, err := db.place(t.Context(), store, req, "tea")
	require.NoError(t, err)
	require.Equal(t, "tea", got)
	require.Equal(t, 1, db.count(t, effects))
	_, err = store.Purge(t.Context(), onceward.Filter{Scope: "shop"})
	require.NoError(t, err)
}

func TestTheReceiptOfAStepDoesNotAnswerAnotherRequest(t *testing.T) {
	t.Parallel()
	for _, firstIgnoresMismatch := range []bool{false, true} {
		db := newDatabase(t, sqlite)
		store := attached(t, db).Store()
		first := order("tea")
		first.IgnoreMismatch = firstIgnoresMismatch
		db.placeAndForget(t, store, first)

		_, err := db.place(t.Context(), store, order("coffee"), "coffee")
		require.ErrorIs(t, err, onceward.ErrMismatch)
		assert.Equal(t, onceward.DeadLetter, onceward.Triage(err))
		db.placeAndForget(t, store, order("tea")) // the refusal has left the key free

		lenient := order("coffee")
		lenient.IgnoreMismatch = true
		db.placeAndForget(t, store, lenient)
	}
}

func TestTheReconcilerDoesNotGiveAStepAnotherRequestsReceipt(t *testing.T) {
	t.Parallel()
	for _, ignoreMismatch := range []bool{false, true} {
		db := newDatabase(t, sqlite)
		store := attached(t, db).Store()
		db.placeAndForget(t, store, order("tea"))

		// The step finds its row taken, and cannot read it.
		req := order("coffee")
		req.IgnoreMismatch = ignoreMismatch
		execute(t, db.DB, `CREATE TRIGGER down BEFORE UPDATE ON onceward_receipts BEGIN SELECT raise(ABORT, 'down'); END`)
		_, err := db.place(t.Context(), store, req, "coffee")
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		execute(t, db.DB, `DROP TRIGGER down`)

		if ignoreMismatch {
			db.placeAndForget(t, store, req)
			continue
		}
		_, err = db.place(t.Context(), store, req, "coffee")
		require.ErrorIs(t, err, onceward.ErrMismatch)
		assert.Equal(t, onceward.DeadLetter, onceward.Triage(err))
	}
}

func TestAResumerComparesAReceiptAsItsRequestWould(t *testing.T) {
	t.Parallel()
	for ignoreMismatch, want := range map[bool]onceward.State{false: onceward.StateRetryable, true: onceward.StateCompleted} {
		db := newDatabase(t, sqlite)
		h := oncetest.New(t, onceward.Options{Resumers: map[string]onceward.Resumer{
			"order": onceward.Resume(func(ctx context.Context, c *onceward.Claim, item []byte) (string, error) {
				return oncesql.Step(ctx, c.Store(), db.DB, c, "order", effect(string(item)))
			}),
		}})
		require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB))
		db.placeAndForget(t, h.Store(), order("tea"))

		req := order("coffee")
		req.Kind, req.IgnoreMismatch, req.Input = "order", ignoreMismatch, []byte("coffee")
		_, err := h.Store().Run(t.Context(), req, func(context.Context, *onceward.Claim) error { return errRefused })
		require.ErrorIs(t, err, errRefused)
		h.Advance(time.Minute)
		rec, err := h.Store().Get(t.Context(), "shop", "k")
		require.NoError(t, err)
		assert.Greater(t, rec.Attempt, 1)
		assert.Equal(t, want, rec.State)
		assert.Equal(t, 1, db.count(t, effects))
	}
}

func TestAReceiptWithoutAFingerprintStillAnswers(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	db.placeAndForget(t, store, order("tea"))
	_, err := db.ExecContext(t.Context(), `UPDATE onceward_receipts SET result = ? WHERE state = 'committed'`, []byte("\x00{}\n\"tea\""))
	require.NoError(t, err)
	db.placeAndForget(t, store, order("tea"))
}

func TestTheRefusalOfAnInnerRequestDoesNotDiscardTheOuter(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	db.placeAndForget(t, store, order("tea"))
	_, err := store.Run(t.Context(), request("outer"), func(ctx context.Context, _ *onceward.Claim) error {
		_, err := db.place(ctx, store, order("coffee"), "coffee")
		return onceward.Retryable(err)
	})
	require.ErrorIs(t, err, onceward.ErrMismatch)
	assert.Equal(t, onceward.Redeliver, onceward.Triage(err))
	assert.Equal(t, onceward.StateRetryable, stateOf(t, store, "outer"))
}

// A queue derives its operation IDs from the fingerprint too, so each message has its own receipt.
func TestAnotherMessageUnderAForgottenIDRunsItsOwnStep(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	guard, err := oncequeue.New(store, oncequeue.Options{Scope: "shop", Kind: "order", InSteps: true,
		DeadLetter: func(context.Context, oncequeue.Letter) error { return errRefused }})
	require.NoError(t, err)
	for _, item := range []string{"tea", "coffee", "tea"} {
		delivery := oncequeue.Delivery{Message: oncequeue.Message{ID: "order-7", Body: []byte(item)}}
		out := guard.Handle(t.Context(), delivery, func(ctx context.Context, c *onceward.Claim, _ *oncequeue.Message) error {
			got, err := oncesql.Step(ctx, store, db.DB, c, "order", effect(item))
			assert.Equal(t, item, got)
			return err
		})
		require.Equal(t, onceward.Acknowledge, out.Action, out.Err)
		purged, err := store.Purge(t.Context(), onceward.Filter{State: onceward.StateCompleted})
		require.NoError(t, err)
		require.Equal(t, 1, purged.Deleted)
	}
	assert.Equal(t, 2, db.count(t, effects))
}

func TestAStepsMismatchDoesNotFreeWorkThatHasPassedItsPointOfNoReturn(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	store := attached(t, db).Store()
	db.placeAndForget(t, store, order("tea"))
	charges := 0
	for range 2 {
		_, err := store.Run(t.Context(), order("coffee"), func(ctx context.Context, c *onceward.Claim) error {
			require.NoError(t, c.MarkNoReturn(ctx))
			charges++
			_, err := oncesql.Step(ctx, store, db.DB, c, "order", effect("coffee"))
			return err
		})
		assert.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
	}
	assert.Equal(t, 1, charges)
}

// The backup has the fingerprint of the first attempt, and the receipt that of the second.
func TestARestoredRecordThatIgnoresMismatchesIsSettledByItsReceipt(t *testing.T) {
	t.Parallel()
	db, path, backup := newDatabase(t, sqlite), newPath(t), filepath.Join(t.TempDir(), "backup.db")
	send := func(store *onceward.Store, item string, do work) (string, error) {
		req := request("k")
		req.Fingerprint, req.IgnoreMismatch = onceward.FingerprintBytes([]byte(item)), true
		v, _, err := oncesql.Do(t.Context(), store, db.DB, req, do)
		return v, err
	}
	store := storeAt(t, path, onceward.Options{})
	_, err := send(store, "tea", func(context.Context, *sql.Tx) (string, error) { return "", errRefused })
	require.ErrorIs(t, err, errRefused)
	require.NoError(t, store.Backup(t.Context(), backup, nil))
	_, err = send(store, "coffee", effect("first"))
	require.NoError(t, err)
	require.NoError(t, store.Close())

	_, err = onceward.Restore(t.Context(), backup, path, onceward.RestoreOptions{})
	require.NoError(t, err)
	store = storeAt(t, path, onceward.Options{})
	require.NoError(t, oncesql.Attach(t.Context(), store, db.DB))
	await(t, "the verdict", func() bool { return stateOf(t, store, "k") != onceward.StateUnknown })

	// In a store with an ID of its own, a further attempt would have another receipt.
	heir := attached(t, db).Store()
	copyStore(t, store, heir)
	got, err := send(heir, "coffee", effect("retry"))
	require.NoError(t, err)
	assert.Equal(t, "first", got)
	assert.Equal(t, 1, db.count(t, effects))
}
