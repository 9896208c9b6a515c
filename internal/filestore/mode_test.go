package filestore

import (
	"log/slog"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/wal"
)

func TestTheLogOfAStoreWithASmallQuotaStaysSmall(t *testing.T) {
	t.Parallel()
	const quota = 32 << 20
	s, err := Open(tempPath(t), driver.Config{MaxBytes: quota, Records: opaqueRecords{}, Logger: slog.New(slog.DiscardHandler)}, Options{})
	require.NoError(t, err)
	swap := newSwap(numbered(0), driver.Running, 0)
	swap.Row.Data = make([]byte, 512<<10)
	for range 48 {
		s.Swap(t.Context(), swap)
		require.NoError(t, swap.Err)
		swap.From = swap.Row.Revision
	}
	info, err := os.Stat(s.Path() + wal.Suffix)
	require.NoError(t, err)
	require.LessOrEqual(t, info.Size(), int64(quota/2))
	require.NoError(t, s.Close())
}

func TestOpenGoesOnWithALargeLogAndASecondCrashLosesNothing(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), driver.Config{}, Options{})
	var (
		ids   []driver.ID
		swaps []*driver.Swap
	)
	for n := range wal.DefaultLimits().StepKeys / 4 {
		ids, swaps = append(ids, numbered(n)), append(swaps, newSwap(numbered(n), driver.Completed, 0))
	}
	s.Swap(t.Context(), swaps...)
	before, _ := s.journal.Progress()

	s = open(t, crashCopy(t, s), driver.Config{}, Options{})
	after, _ := s.journal.Progress()
	require.Equal(t, before, after, "Open waited for the log to be moved")
	put(t, s, strangerID, driver.Running, 0)
	require.NoError(t, s.journal.Checkpoint(t.Context())) // so that the copy is of one moment
	put(t, s, runningIDs[0], driver.Running, 0)

	s = open(t, crashCopy(t, s), driver.Config{SingleFile: true}, Options{})
	require.NoFileExists(t, s.Path()+wal.Suffix)
	requireKnown(t, s, append(ids, strangerID, runningIDs[0])...)
	require.Empty(t, damageIn(t, s))
}
