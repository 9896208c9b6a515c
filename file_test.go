package onceward

import (
	"log/slog"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/boltfile"
	"github.com/onceward/onceward/internal/recent"
	"github.com/onceward/onceward/internal/storage"
)

func TestARowIsNotKeptAfterAWriteThatMayHaveLanded(t *testing.T) {
	s, err := Open(filepath.Join(t.TempDir(), "once.db"), Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer func() { require.NoError(t, s.Close()) }()
	id := storage.ID{Scope: "a", Key: "k"}

	keptAfter := func(failure error) bool {
		require.ErrorIs(t, s.file.writing(func(write recent.Write) error {
			write.Touch(id)
			return failure
		}), failure)
		_, err := s.Get(t.Context(), id.Scope, id.Key)
		require.ErrorIs(t, err, ErrNotFound)
		return s.file.recent.Find(id) != nil
	}
	require.True(t, keptAfter(boltfile.ErrFull), "the write was undone")
	require.False(t, keptAfter(boltfile.ErrFailed), "it would run again")
}
