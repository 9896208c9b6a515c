package filestore

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

func TestAKeyIsFoundInEveryPlaceWhereItCanBe(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), journaled, Options{EagerFilter: true})
	var want []string
	fill := func(place string, state driver.State) {
		var swaps []*driver.Swap
		for i := range 9 {
			scope := fmt.Sprintf("%d\x00%s", i, place)
			for j, key := range []string{"a", "b", "z", "sought\x00", "sought"}[i%2 : 5-i%3] {
				swaps = append(swaps, newSwap(driver.ID{Scope: scope, Key: key}, state, 0))
				if i%2+j == 4 {
					want = append(want, scope)
				}
			}
		}
		s.Swap(t.Context(), swaps...)
		for _, swap := range swaps {
			require.NoError(t, swap.Err)
		}
	}
	fill("pending", driver.Completed)
	moveToPending(t, s)
	checkFileHas := func() {
		for _, limit := range []int{1, 2, 100} {
			var got []string
			for search := (layout.KeySearch{Key: "sought"}); ; search = (layout.KeySearch{Key: "sought", After: search.Last}) {
				require.NoError(t, s.db.View(func(tx *bbolt.Tx) error { return layout.Open(tx).Find(&search, limit) }))
				got = append(got, search.Scopes...)
				if search.Last == "" {
					break
				}
			}
			assert.ElementsMatch(t, want, got, "%d scopes at a time", limit)
		}
	}
	checkFileHas()
	fill("running", driver.Running)
	fill("scope", driver.Unknown)
	require.NoError(t, s.journal.Checkpoint(t.Context()))
	checkFileHas()

	fill("overlay", driver.Failed)
	fill("overlay running", driver.Running)
	got, next, err := s.ScopesWith(t.Context(), "sought", "")
	require.NoError(t, err)
	assert.Empty(t, next)
	assert.Len(t, want, 15)
	assert.ElementsMatch(t, want, got)
	assert.IsIncreasing(t, got)
}

func TestAScanGoesOnFromItsBookmark(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		s := filledStore(t, config)
		late := driver.ID{Scope: "e", Key: "late"}
		put(t, s, late, driver.Completed, 0)
		var mark driver.Bookmark
		var got []driver.ID
		parts := 0
		for more := true; more; parts++ {
			more = false
			for row, err := range driver.Rows(driver.WithBookmark(t.Context(), &mark), s, driver.Query{Set: driver.RestByKey, Limit: 2}) {
				more = errors.Is(err, driver.ErrPaused)
				if !more {
					require.NoError(t, err)
					got = append(got, row.ID)
				}
			}
		}
		assert.GreaterOrEqual(t, parts, 3)
		assert.Equal(t, append(settledIDs[:len(settledIDs):len(settledIDs)], late), got)
	})
}
