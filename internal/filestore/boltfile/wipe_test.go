package boltfile

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

var secret = bytes.Repeat([]byte("secret"), 200)

func noRoomOwed() int64 { return 0 }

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

// requireWiped wants a sound file that shows no secret, and has so many entries.
func requireWiped(t *testing.T, f *File, entries int) {
	t.Helper()
	require.False(t, showsSecret(t, f))
	n, err := count(f)
	require.NoError(t, err)
	require.Equal(t, entries, n)
	requireSound(t, f)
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

	require.NoError(t, f.Wipe(t.Context(), noRoomOwed))
	requireWiped(t, f, 100)
}

func TestWipeKeepsAFileWithLargerPagesWhole(t *testing.T) {
	t.Parallel()
	f := openWithPages(t, 4*PageSize)
	putSecrets(t, f, 300)
	require.NoError(t, deleteAll(f))
	require.NoError(t, put(f, "a", 100))

	require.NoError(t, f.Wipe(t.Context(), noRoomOwed))
	requireWiped(t, f, 100)
}

func TestWipeLosesNoWriteThatIsMadeBesideIt(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	putSecrets(t, f, 6000)
	require.NoError(t, deleteAll(f))
	var writer sync.WaitGroup
	writer.Go(func() {
		for i := range 20 {
			assert.NoError(t, put(f, fmt.Sprint(i, "-"), 50))
		}
	})
	assert.NoError(t, f.Wipe(t.Context(), noRoomOwed))
	writer.Wait()
	requireWiped(t, f, 1000)
}

func TestWipeRefusesAFileWithDamagedPages(t *testing.T) {
	t.Parallel()
	f := mustOpen(t, tempPath(t))
	require.NoError(t, put(f, "a", 100))
	require.NoError(t, f.View(func(tx *bbolt.Tx) error {
		return writeZeros(f.current.Load().handle, int64(tx.Bucket(things).Root())*PageSize, PageSize)
	}))
	require.ErrorIs(t, f.Wipe(t.Context(), noRoomOwed), driver.ErrDamaged)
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
		before := f.current.Load().durable.Load()
		require.ErrorIs(t, f.Wipe(ctx, noRoomOwed), context.DeadlineExceeded)
		require.Equal(t, before+1, f.current.Load().durable.Load(), "commits beside a reader make the file grow")
		read := 0
		require.NoError(t, pin.Walk(pages.Visitor{Entry: func(_ pages.Path, _, value []byte) error {
			if bytes.Equal(value, secret) {
				read++
			}
			return nil
		}}))
		require.Equal(t, 100, read)

		time.AfterFunc(time.Second, pin.Release)
		require.NoError(t, f.Wipe(t.Context(), noRoomOwed))
		require.False(t, showsSecret(t, f))
	})
}
