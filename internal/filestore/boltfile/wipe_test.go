package boltfile

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/internal/filestore/pages"
)

var secret = bytes.Repeat([]byte("secret"), 200)

func putSecrets(t *testing.T, f *File, n int) {
	require.NoError(t, f.Update(t.Context(), func(tx *bbolt.Tx) (err error) {
		for i := 0; i < n && err == nil; i++ {
			err = tx.Bucket(things).Put(fmt.Appendf(nil, "s%06d", i), secret)
		}
		return err
	}, func() {}))
}

func showsSecret(t *testing.T, f *File) bool {
	content, err := os.ReadFile(f.Path())
	require.NoError(t, err)
	return bytes.Contains(content, secret[:12])
}

func TestWipeErasesWhatWasDeletedAndNothingElse(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	putSecrets(t, f, 6000)
	require.NoError(t, deleteAll(f))
	require.NoError(t, put(f, "a", 100))
	v := f.current.Load()
	require.Positive(t, v.parkedPages)
	require.Positive(t, v.free.len())
	// This is what a commit leaves that a crash cuts short.
	_, err := v.handle.WriteAt(secret, v.extent.Load()+100*PageSize-int64(len(secret)))
	require.NoError(t, err)

	require.NoError(t, f.Wipe(t.Context()))
	require.False(t, showsSecret(t, f))
	n, err := count(f)
	require.NoError(t, err)
	require.Equal(t, 100, n)
	require.NoError(t, f.View(func(tx *bbolt.Tx) error {
		return f.Pages(tx).Walk(pages.Visitor{Fault: func(fault pages.Fault) error { return fmt.Errorf("%+v", fault) }})
	}))
}

func TestWipeWaitsForAReaderOfWhatWasDeleted(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		f := mustOpen(t, tempPath(t))
		putSecrets(t, f, 100)
		pin, err := f.Pin()
		require.NoError(t, err)
		defer pin.Release()
		require.NoError(t, deleteAll(f))

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, f.Wipe(ctx), context.DeadlineExceeded)
		read := 0
		require.NoError(t, pin.Walk(pages.Visitor{Entry: func(_ pages.Path, _, value []byte) error {
			if bytes.Equal(value, secret) {
				read++
			}
			return nil
		}}))
		require.Equal(t, 100, read)

		time.AfterFunc(time.Second, pin.Release)
		require.NoError(t, f.Wipe(t.Context()))
		require.False(t, showsSecret(t, f))
	})
}
