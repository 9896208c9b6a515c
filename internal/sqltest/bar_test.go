//go:build linux

package sqltest

import (
	"database/sql/driver"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/oncesql"
	"github.com/onceward/onceward/oncetest"
)

// A slowOwner is a process with a pool of its own, which holds the key "k" under a lease of a minute.
type slowOwner struct {
	*database
	store *onceward.Store
	claim *onceward.Claim
}

func newSlowOwner(t *testing.T, db *database) (slowOwner, *oncetest.Harness) {
	own := open(t, db.kind, db.address)
	h := attached(t, own)
	require.NoError(t, oncesql.Attach(t.Context(), h.Store(), db.DB)) // the reconciler now uses this pool
	req := request("k")
	req.InSteps, req.Timeout = true, time.Minute
	claim, _, err := h.Store().Reserve(t.Context(), req)
	require.NoError(t, err)
	return slowOwner{own, h.Store(), claim}, h
}

func (o slowOwner) step(t *testing.T) error {
	_, err := oncesql.Step(t.Context(), o.store, o.DB, o.claim, "step 0", effect("first"))
	return err
}

func TestAnOwnerThatWakesAfterItsVerdictCannotCommit(t *testing.T) {
	for name, retriedMeanwhile := range map[string]bool{"before the retry": false, "after the retry": true} {
		t.Run(name, func(t *testing.T) {
			eachDatabase(t, func(t *testing.T, db *database) {
				owner, h := newSlowOwner(t, db)
				retry := func() {
					got, err := db.inSteps(t.Context(), h.Store(), effect("retry"))
					require.NoError(t, err)
					assert.Equal(t, "retry", got)
				}
				owner.onBegin(func() {
					h.Advance(2 * time.Minute)
					h.Advance(time.Second)
					require.Equal(t, onceward.StateRetryable, stateOf(t, h.Store(), "k"))
					if retriedMeanwhile {
						retry()
					}
				})
				require.Error(t, owner.step(t))
				retry()
				assert.Equal(t, 1, db.count(t, effects))
			})
		})
	}
}

func TestABarOutlastsTheReceipt(t *testing.T) {
	t.Parallel()
	db := newDatabase(t, postgreSQL)
	owner, h := newSlowOwner(t, db)
	owner.onBegin(func() {
		h.Advance(2 * time.Minute)
		_, err := db.inSteps(t.Context(), h.Store(), effect("retry"))
		require.NoError(t, err)
		h.Advance(48 * time.Hour)
		require.Zero(t, db.count(t, receipts))
	})
	require.Error(t, owner.step(t))
	assert.Equal(t, 1, db.count(t, effects))

	assert.Equal(t, 1, db.count(t, bars))
	h.Advance(31 * 24 * time.Hour)
	assert.Zero(t, db.count(t, bars))
}

func TestNoVerdictIsGivenWhileACommitMayStillCome(t *testing.T) {
	eachDatabase(t, func(t *testing.T, db *database) {
		owner, h := newSlowOwner(t, db)
		asking, judged := make(chan struct{}), make(chan struct{})
		owner.onCommit(func(tx driver.Tx) error {
			db.onBegin(func() { close(asking) })
			go func() {
				defer close(judged)
				h.Advance(2 * time.Minute)
				h.Advance(time.Second)
			}()
			<-asking
			select {
			case <-judged:
				t.Error("the reconciler did not wait")
			case <-time.After(100 * time.Millisecond):
			}
			err := tx.Commit()
			<-judged
			return err
		})
		_ = owner.step(t) // its lease has ended
		got, err := db.inSteps(t.Context(), h.Store(), effect("retry"))
		require.NoError(t, err)
		assert.Equal(t, "first", got)
		assert.Equal(t, 1, db.count(t, effects))
	})
}
