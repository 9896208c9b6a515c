package filestore

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/layout"
)

func TestABackupStartsNoWorkUntilItsGapIsCleared(t *testing.T) {
	inBothModes(t, func(t *testing.T, config driver.Config) {
		original, path := filledStore(t, config), tempPath(t)
		require.NoError(t, original.Backup(t.Context(), path, nil))
		require.NoError(t, original.Admit(true))

		s := open(t, path, config, Options{})
		require.ErrorIs(t, s.Admit(true), driver.ErrGap, "it would run again")
		edit(t, s, func(w *writeTx) error { return w.Tx.Bucket(layout.HeaderBucket).Delete(layout.GapKey) })
		require.NoError(t, s.Close())

		s = open(t, path, config, Options{})
		require.ErrorIs(t, s.Admit(true), driver.ErrGap, "after damage it would run again")
		require.NoError(t, s.ClearGap(t.Context(), nil))
		require.NoError(t, s.Admit(true))
		require.NoError(t, s.Close())
		require.NoError(t, open(t, path, config, Options{}).Admit(true))
	})
}
