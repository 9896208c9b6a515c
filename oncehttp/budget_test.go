package oncehttp

import (
	"bytes"
	"context"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestLargeSharesLeaveRoomForSmallOnes(t *testing.T) {
	b := newBudget(4 << 20)
	large, small := share{budget: b}, share{budget: b}
	require.True(t, large.take(3<<20))
	assert.False(t, large.take(1))
	assert.False(t, small.take(smallShare+1))
	assert.True(t, small.take(smallShare))
}

func TestAParseWaitsItsTurnForAsLongAsItsClientDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudget(4 << 20)
		buffered := share{budget: b}
		require.True(t, buffered.take(2<<20))
		done, err := b.awaitParsing(t.Context(), 1<<30)
		require.NoError(t, err, "it runs alone, and does not wait for buffers, one of which may be its own")
		buffered.release()
		assert.EqualValues(t, 2<<20, b.used)

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err = b.awaitParsing(ctx, 1)
		require.ErrorIs(t, err, context.DeadlineExceeded)

		time.AfterFunc(time.Hour, done)
		done, err = b.awaitParsing(t.Context(), 1<<30)
		require.NoError(t, err)
		done()
		assert.Zero(t, b.used)
	})
}

func TestLargeBodyMovesToAPrivateFileWithinTheLimit(t *testing.T) {
	memory, temp := &share{budget: newBudget(1 << 30)}, newTempDir(t.TempDir(), 2<<20)
	b := newBuffer(memory, temp)
	want := bytes.Repeat([]byte("0123456789abcdef"), 2<<20/16)
	_, err := b.Write(want[:smallShare])
	require.NoError(t, err)
	assert.True(t, b.InMemory())
	_, err = b.Write(want[smallShare:])
	require.NoError(t, err)
	assert.Zero(t, memory.held)
	if runtime.GOOS != "windows" {
		names, _ := os.ReadDir(temp.path)
		assert.Empty(t, names)
		info, err := b.file.Stat()
		require.NoError(t, err)
		assert.EqualValues(t, 0o600, info.Mode().Perm())
	}

	_, err = b.Write([]byte("!"))
	require.ErrorIs(t, err, errNoRoom)
	got, err := io.ReadAll(b.Reader())
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
	b.Close()
	assert.Zero(t, temp.used.Load())
}

func TestBodyStaysInMemoryWhereNoFileCanBeMade(t *testing.T) {
	memory, temp := &share{budget: newBudget(4 << 20)}, newTempDir(filepath.Join(t.TempDir(), "absent"), 1<<30)
	b := newBuffer(memory, temp)
	_, err := b.Write(make([]byte, 2<<20))
	require.NoError(t, err)
	_, err = b.Write(make([]byte, 2<<20))
	require.ErrorIs(t, err, errNoRoom)
	b.Close()
	assert.Zero(t, memory.held)
	assert.Zero(t, temp.used.Load())
}

func TestTemporaryFilesNeverFillTheirVolume(t *testing.T) {
	temp := newTempDir(t.TempDir(), 1<<62)
	v := volumeOf(temp.path)
	if v.size == 0 {
		t.Skip("this system does not report free space")
	}
	err := temp.claim(v.free - min(v.size/4, maxVolumeReserve)/2)
	assert.ErrorContains(t, err, "nearly full")
}

func TestALargeReplayWaitsItsTurnForAsLongAsItsClientDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var first, second readPermit
		require.NoError(t, first.await(t.Context(), 1<<30))
		time.AfterFunc(time.Hour, first.release)
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		require.ErrorIs(t, second.await(ctx, 1), context.DeadlineExceeded)
		require.NoError(t, second.await(t.Context(), 1))
		second.release()
	})
}
