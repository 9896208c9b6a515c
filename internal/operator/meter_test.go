package operator

import (
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// lastProgress runs op slowly on three unknown records and two completed ones.
func lastProgress[In, Out any](t *testing.T, op Op[In, Out], in In) (last progress) {
	synctest.Test(t, func(t *testing.T) {
		store, err := onceward.Open(filepath.Join(t.TempDir(), "once.db"), onceward.Options{Logger: slog.New(slog.DiscardHandler)})
		require.NoError(t, err)
		defer store.Close()
		for i := range 5 {
			req := onceward.Request{Scope: "s", Key: fmt.Sprint(i), Fingerprint: onceward.NoFingerprint, TTL: countAfter / 2}
			claim, _, err := store.Reserve(t.Context(), req)
			require.NoError(t, err)
			if i < 3 {
				require.NoError(t, claim.Abandon(t.Context(), onceward.Response{}, errors.New("timed out")))
			} else {
				require.NoError(t, claim.Complete(t.Context(), onceward.Response{}))
			}
		}
		time.Sleep(countAfter) // the completed records expire, and are not yet swept
		err = op.Stream(t.Context(), store, in, Sink[Out]{Item: func(Out) error { return nil }, Progress: func(done, total int64) {
			if last == (progress{}) {
				time.Sleep(countAfter)
			}
			last = progress{done, total}
		}})
		require.NoError(t, err)
	})
	return last
}

func TestLongScansReportTheRowsThatTheyPassOver(t *testing.T) {
	nothing := onceward.Filter{Kind: "none"}
	assert.Equal(t, progress{5, 5}, lastProgress(t, List, Listing{Filter: nothing}))
	assert.Equal(t, progress{5, 5}, lastProgress(t, Purge, nothing))
	assert.Equal(t, progress{3, 3}, lastProgress(t, Count, onceward.Filter{State: onceward.StateUnknown}))
	assert.Equal(t, progress{5, 0}, lastProgress(t, Purge, onceward.Filter{Scope: "s"}))
	assert.Equal(t, progress{3, 3}, lastProgress(t, Reconcile, None{}))
	assert.EqualValues(t, 2, lastProgress(t, Sweep, None{}).Done)
}
