package main

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

func TestTheSecondRunIsAReplay(t *testing.T) {
	t.Chdir(t.TempDir())
	record := func() *onceward.Record {
		main()
		store, err := onceward.Open("once.db", onceward.Options{ReadOnly: true})
		require.NoError(t, err)
		defer store.Close()
		rec, err := store.Get(t.Context(), "acme", "order-7")
		require.NoError(t, err)
		return rec
	}
	first := record()
	require.Equal(t, onceward.StateCompleted, first.State)
	require.Equal(t, first.Revision, record().Revision)
}
