package filestore

import (
	"errors"
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
)

func TestOutcomesThatSplitLargePagesFitInTheirRoom(t *testing.T) {
	t.Parallel()
	const running, apart = 8, 300 // each outcome adds its key to another leaf of the index
	small, large := tempPath(t), tempPath(t)
	config := driver.Config{SingleFile: true}
	s := open(t, small, config, Options{})
	var rows, outcomes []*driver.Swap
	for n := range running * apart {
		row := newSwap(driver.ID{Scope: "s", Key: fmt.Sprintf("%05d%200d", n, 0)}, driver.Completed, 0)
		if n%apart == 0 {
			row.Row.State = driver.Running
		}
		rows = append(rows, row)
	}
	s.Swap(t.Context(), rows...)
	require.NoError(t, s.Close())

	// This is what 'bbolt compact' does under a kernel with 64 KiB pages. It leaves each leaf full.
	from, err := bbolt.Open(small, 0o600, nil)
	require.NoError(t, err)
	to, err := bbolt.Open(large, 0o600, &bbolt.Options{PageSize: 64 << 10})
	require.NoError(t, err)
	require.NoError(t, errors.Join(bbolt.Compact(to, from, 0), from.Close(), to.Close()))

	s = open(t, large, config, Options{})
	limit := s.db.Used() + s.roomForOutcomes(running)
	for n := 0; n < len(rows); n += apart {
		outcome := newSwap(rows[n].Row.ID, driver.Completed, rows[n].Row.Revision)
		outcome.Row.Data = make([]byte, bareOutcome)
		outcomes = append(outcomes, outcome)
	}
	s.Swap(t.Context(), outcomes...)
	for _, outcome := range outcomes {
		require.NoError(t, outcome.Err)
	}
	require.LessOrEqual(t, s.db.Used(), limit)
}
