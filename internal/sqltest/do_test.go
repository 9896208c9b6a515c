//go:build linux

package sqltest

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

var errRefused = errors.New("out of stock")

func TestDuplicatesThatArriveTogetherCommitOnce(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		store := storeAt(t, newPath(t), onceward.Options{})
		// The usual collations of MariaDB take these for one.
		keys := []string{"key", "KEY", "key ", "kéy"}
		answers := make([]string, 3*len(keys))
		var callers sync.WaitGroup
		for i := range answers {
			callers.Go(func() {
				req := request(keys[i%len(keys)])
				req.Wait = time.Minute
				var err error
				answers[i], _, err = oncesql.Do(t.Context(), store, db.DB, req, effect(fmt.Sprint(i)), oncesql.Isolation(sql.LevelSerializable))
				assert.NoError(t, err)
			})
		}
		callers.Wait()
		assert.Equal(t, len(keys), db.count(t, effects))
		for i, answer := range answers {
			assert.Equal(t, answers[i%len(keys)], answer)
		}
	})
}

func TestWorkThatFailsLeavesNothing(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		db.SetMaxOpenConns(1) // so that a connection which is kept, or left in a transaction, shows
		store := attached(t, db).Store()
		_, err := db.do(t.Context(), store, "k", effectThen(func(context.Context, *sql.Tx) error { return errRefused }))
		require.ErrorIs(t, err, errRefused)
		assert.Equal(t, onceward.Redeliver, onceward.Triage(err))

		assert.Panics(t, func() {
			_, _ = db.do(t.Context(), store, "k", effectThen(func(context.Context, *sql.Tx) error { panic("a bug") }))
		})

		ctx, cancel := context.WithCancel(t.Context())
		_, err = db.do(ctx, store, "k", effectThen(func(ctx context.Context, _ *sql.Tx) error {
			cancel()
			return ctx.Err()
		}))
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, onceward.StateRetryable, stateOf(t, store, "k"))

		_, _, err = oncesql.Do(t.Context(), store, db.DB, request("NaN"), func(ctx context.Context, tx *sql.Tx) (float64, error) {
			_, err := effect("NaN")(ctx, tx)
			return math.NaN(), err
		})
		require.ErrorContains(t, err, "cannot be stored")

		_, err = db.do(t.Context(), store, "outer", effectThen(func(ctx context.Context, _ *sql.Tx) error {
			_, err := db.do(ctx, store, "inner", effect("inner"))
			return err
		}))
		require.ErrorContains(t, err, "inside one of its own transactions")

		for range 2 {
			_, err = db.do(t.Context(), store, "final", effectThen(func(context.Context, *sql.Tx) error { return onceward.Final(errRefused) }))
			assert.Equal(t, onceward.DeadLetter, onceward.Triage(err))
		}
		db.requireAnswer(t, store, "retry")
	})
}

func TestALostAnswerToCommitIsFoundOut(t *testing.T) {
	for _, commits := range []bool{true, false} {
		for _, staysDown := range []bool{true, false} {
			t.Run(fmt.Sprintf("commits=%v,staysDown=%v", commits, staysDown), func(t *testing.T) {
				eachDatabase(t, func(t *testing.T, db *database) {
					h := attached(t, db)
					db.loseAnswer(commits, staysDown)
					got, err := db.do(t.Context(), h.Store(), "k", effect("first"))
					switch {
					case staysDown:
						require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
						db.requireHeld(t, h.Store())
						db.down.Store(false)
						h.Advance(time.Second)
						assert.NotEqual(t, onceward.StateUnknown, stateOf(t, h.Store(), "k"), "there is no quiet period")
					case commits:
						require.NoError(t, err)
						assert.Equal(t, "first", got)
					default:
						require.ErrorIs(t, err, errCut)
						assert.Equal(t, onceward.Redeliver, onceward.Triage(err))
					}
					db.requireAnswer(t, h.Store(), survivor(commits))
				})
			})
		}
	}
}

// survivor names the one effect, given whether the first attempt committed.
func survivor(committed bool) string {
	if committed {
		return "first"
	}
	return "retry"
}

func TestTheKindsOwnReconcilerIsNotAsked(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := oncetest.New(t, onceward.Options{Reconcilers: map[string]onceward.Reconciler{"": onceward.Rerun}})
	h.CrashAfterWork()
	_, _ = db.do(t.Context(), h.Store(), "k", effect("first"))

	store := h.Store() // the program has restarted, and has not attached the database
	h.Advance(time.Hour)
	assert.Equal(t, onceward.StateUnknown, stateOf(t, store, "k"))
	db.requireAnswer(t, store, "first")
}

func TestAValueOverTheLimitCommitsOnceAndIsNotKept(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	h := oncetest.New(t, onceward.Options{MaxResponseBytes: 50})
	h.CrashAfterWork()
	_, _ = db.do(t.Context(), h.Store(), "k", effect(strings.Repeat("x", 60)))
	_, err := db.do(t.Context(), h.Store(), "k", effect("retry"))
	require.ErrorIs(t, err, onceward.ErrResponseGone)
	assert.Equal(t, 1, db.count(t, effects))
}

func TestWorkThatCommitsByItself(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h := attached(t, db)
		got, err := db.do(t.Context(), h.Store(), "succeeds", effectThen(func(_ context.Context, tx *sql.Tx) error { return tx.Commit() }))
		require.NoError(t, err)
		assert.Equal(t, "first", got)

		_, err = db.do(t.Context(), h.Store(), "k", effectThen(func(_ context.Context, tx *sql.Tx) error { return errors.Join(tx.Commit(), errRefused) }))
		require.ErrorIs(t, err, onceward.ErrOutcomeUnknown)
		h.Advance(time.Hour)
		db.requireHeld(t, h.Store())

		// An operator takes the effects back, and lets the retry run.
		execute(t, db.DB, `DELETE FROM effects`)
		_, err = h.Store().Resolve(t.Context(), onceward.Resolution{Scope: "shop", Key: "k", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "undone"}})
		require.NoError(t, err)
		db.requireAnswer(t, h.Store(), "retry")
	})
}

// A deadlock on MariaDB and a full disk on SQLite end the transaction as this does.
func TestWorkThatGoesOnAfterItsTransactionHasEndedIsNotRepeated(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		h := attached(t, db)
		_, err := db.do(t.Context(), h.Store(), "k", func(ctx context.Context, tx *sql.Tx) (string, error) {
			_, _ = tx.ExecContext(ctx, `ROLLBACK`)
			return effect("first")(ctx, tx)
		})
		require.ErrorContains(t, err, "had been rolled back")
		h.Advance(time.Hour)
		if db.kind == mariaDB {
			db.requireAnswer(t, h.Store(), "retry")
		} else {
			db.requireHeld(t, h.Store())
		}
	})
}

func TestStepsCommitOnceAtEveryCrash(t *testing.T) {
	oncetest.EachCrash(t, func(t *testing.T, point oncetest.CrashPoint) {
		db := newDatabase(t, sqlite)
		h := attached(t, db)
		h.CrashAt(point)
		_, _ = db.inSteps(t.Context(), h.Store(), effect("a"), effect("b"))
		require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB))
		h.Recover()
		got, err := db.inSteps(t.Context(), h.Store(), effect("a"), effect("b"))
		require.NoError(t, err)
		assert.Equal(t, "ab", got)
		assert.Equal(t, 2, db.count(t, effects))
	})
}

// inSteps runs the key "k" with a step for each work, and joins their values.
func (db *database) inSteps(ctx context.Context, store *onceward.Store, steps ...work) (string, error) {
	req := request("k")
	req.InSteps = true
	all, _, err := onceward.Do(ctx, store, req, func(ctx context.Context, c *onceward.Claim) (all string, err error) {
		for i, w := range steps {
			v, err := oncesql.Step(ctx, store, db.DB, c, fmt.Sprint("step ", i), w)
			if err != nil {
				return "", err
			}
			all += v
		}
		return all, nil
	})
	return all, err
}

func TestAStepInsistsOnAttach(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, sqlite)
	_, err := db.inSteps(t.Context(), oncetest.New(t, onceward.Options{}).Store(), effect("a"))
	require.ErrorContains(t, err, "needs oncesql.Attach")
	assert.Zero(t, db.count(t, effects))
}
