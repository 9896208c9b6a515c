package cli_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestCopyNamesTheSequenceThatItLeavesBehind(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	store := f.open()
	_, _, err := onceward.DoTx(t.Context(), store, keyed("acme", "k"), func(_ context.Context, tx *onceward.Tx) (uint64, error) {
		return tx.Data().NextSequence()
	})
	require.NoError(t, err)
	require.NoError(t, store.Close())
	assert.Contains(t, f.run(0, "copy", "--to", f.path+".copy"), "Left behind in the source: the sequence of the application's data (at 1).")
}

func TestCopyCarriesHowTheRecordsAreFound(t *testing.T) {
	t.Parallel()
	from, to := newStoreFile(t), newStoreFile(t)
	store := from.open()
	require.NoError(t, store.DeclareKeying(t.Context(), onceward.Keying{Kind: "charge", Description: "by tenant"}))
	abandon(t, store, "k", "charge", "")
	require.NoError(t, store.Close())
	from.run(0, "copy", "--to", to.path)
	assert.ErrorIs(t, to.open().DeclareKeying(t.Context(), onceward.Keying{Kind: "charge", Description: "shared"}), onceward.ErrKeyingChanged)
}
