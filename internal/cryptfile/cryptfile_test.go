package cryptfile_test

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/cryptfile"
)

// disk is a file that takes only so many more writes.
type disk struct {
	*os.File
	writesLeft int
}

func (d *disk) WriteAt(p []byte, at int64) (int, error) {
	if d.writesLeft == 0 {
		return 0, errors.New("no space left")
	}
	d.writesLeft--
	return d.File.WriteAt(p, at)
}

func newFile(t *testing.T) (*cryptfile.File, *disk) {
	handle, err := os.Create(filepath.Join(t.TempDir(), "body"))
	require.NoError(t, err)
	t.Cleanup(func() { _ = handle.Close() })
	d := &disk{File: handle, writesLeft: -1}
	file, err := cryptfile.New(d)
	require.NoError(t, err)
	return file, d
}

func TestReadsGiveTheWritesThatSucceeded(t *testing.T) {
	source := rand.NewChaCha8([32]byte{})
	rng := rand.New(source)
	size := func() int { return []int{0, 1, rng.IntN(5000), rng.IntN(150_000), 32 << 10}[rng.IntN(5)] }
	file, d := newFile(t)
	var want []byte
	for range 300 {
		p := make([]byte, size())
		_, _ = source.Read(p)
		d.writesLeft = rng.IntN(6) - 1
		n, err := file.Write(p)
		require.True(t, err == nil && n == len(p) || err != nil && n == 0)
		want = append(want, p[:n]...)
		clear(p)

		at := max(len(want)-size(), 0)
		got := make([]byte, size())
		n, err = file.ReadAt(got, int64(at))
		require.True(t, bytes.Equal(want[at:min(at+len(got), len(want))], got[:n]))
		require.True(t, n == len(got) && err == nil || errors.Is(err, io.EOF))
	}
	all, err := io.ReadAll(io.NewSectionReader(file, 0, 1<<40))
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, all))
}

func TestTheDiskHasNoPlaintextAndCannotBeChangedUnseen(t *testing.T) {
	for name, change := range map[string]func([]byte) []byte{
		"a bit is flipped":   func(b []byte) []byte { return slices.Concat(b[:99], []byte{b[99] ^ 1}, b[100:]) },
		"chunks are swapped": func(b []byte) []byte { return slices.Concat(b[len(b)/2:], b[:len(b)/2]) },
		"it is cut short":    func(b []byte) []byte { return b[:len(b)/2] },
	} {
		file, d := newFile(t)
		_, err := file.Write(bytes.Repeat([]byte("account "), 8<<10))
		require.NoError(t, err)
		stored, err := os.ReadFile(d.Name())
		require.NoError(t, err)
		require.Greater(t, len(stored), 64<<10)
		require.False(t, bytes.Contains(stored, []byte("account")))

		require.NoError(t, os.WriteFile(d.Name(), change(stored), 0o600))
		_, err = io.ReadAll(io.NewSectionReader(file, 0, 1<<40))
		require.Error(t, err, name)
	}
}
