package filestore

import (
	"encoding/binary"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/recent"
)

func TestARowIsNotKeptAfterAWriteThatMayHaveLanded(t *testing.T) {
	s, err := Open(filepath.Join(t.TempDir(), "once.db"), Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer func() { require.NoError(t, s.Close()) }()
	id := driver.ID{Scope: "a", Key: "k"}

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

func TestAScopeThatIsPurgedFreesNoPagesOnADamagedLeafsWord(t *testing.T) {
	ctx, path := t.Context(), filepath.Join(t.TempDir(), "once.db")
	s, err := Open(path, Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer s.Close()
	var ids []driver.ID
	for n := range 8 { // too much to lie within the page of scopes
		ids = append(ids, driver.ID{Scope: "a", Key: fmt.Sprintf("%0200d", n)})
		require.NoError(t, reserveID(t, s, ids[n]).Complete(ctx, Response{}))
	}
	require.NoError(t, s.update(ctx, func(*table) error { return nil })) // moves a journal into the file
	var leaf int64
	require.NoError(t, s.update(ctx, func(t *table) error {
		leaf = int64(t.tx.Bucket(scopesBucket).Bucket([]byte("a")).Root())
		return nil
	}))
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = file.WriteAt(binary.NativeEndian.AppendUint32(nil, 1), leaf*boltfile.PageSize+12) // its overflow
	require.NoError(t, errors.Join(err, file.Close()))

	err = s.update(ctx, func(t *table) (err error) {
		for _, id := range ids {
			err = errors.Join(err, t.unindex(id))
		}
		return err
	})
	require.ErrorIs(t, err, ErrDamaged)
	require.ErrorContains(t, err, "do not add up")
}
