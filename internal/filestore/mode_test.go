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
