//go:build unix

package boltfile

import (
	"errors"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.etcd.io/bbolt"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/pages"
)

func TestDamageToAnOpenFileIsAnErrorAndCloseStillReturns(t *testing.T) {
	for name, harm := range map[string]func(file *os.File, newest int64) error{
		"cut to nothing":     func(file *os.File, _ int64) error { return file.Truncate(0) },
		"cut to its headers": func(file *os.File, _ int64) error { return file.Truncate(2 * PageSize) },
		"newest header lost": func(file *os.File, newest int64) error {
			_, err := file.WriteAt(make([]byte, 512), newest)
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := mustOpen(t, tempPath(t))
			require.NoError(t, put(f, "a", 100))
			v := f.current.Load()
			require.NoError(t, harm(v.handle, v.durable.Load()%2*PageSize))
			for range 2 {
				_, err := count(f)
				require.ErrorIs(t, err, driver.ErrDamaged)
				require.ErrorIs(t, put(f, "b", 1), driver.ErrDamaged)
			}
		})
	}
}

func TestReplaceKeepsTheOwnerAndTheLock(t *testing.T) {
	path := tempPath(t)
	f := mustOpen(t, path)
	require.NoError(t, put(f, "a", 10))
	owner := os.Getuid()
	if owner == 0 {
		owner = 1234
		require.NoError(t, os.Chown(path, owner, owner))
	}
	locked := func() {
		_, err := Open(path, testOptions)
		require.ErrorIs(t, err, driver.ErrLocked)
	}
	require.NoError(t, f.Replace(t.Context(), func(from pages.Snapshot, to *Draft) error {
		locked()
		return copyInto(from, to)
	}, locked))
	info, err := os.Stat(path)
	require.NoError(t, err)
	require.EqualValues(t, owner, info.Sys().(*syscall.Stat_t).Uid)
	requireFolder(t, path, "db")
}

func TestAFailedReplaceChangesNothing(t *testing.T) {
	path, boom := tempPath(t), errors.New("boom")
	f := mustOpen(t, path)
	require.ErrorIs(t, f.Replace(t.Context(), func(pages.Snapshot, *Draft) error { return boom }, t.FailNow), boom)
	require.NoError(t, put(f, "a", 1))
	require.NoError(t, f.Health())
	requireFolder(t, path, "db")
}

func TestAFileThatTookTheNameIsReportedAndNotReplaced(t *testing.T) {
	path := tempPath(t)
	f := mustOpen(t, path)
	require.NoError(t, os.Remove(path))
	require.NoError(t, os.WriteFile(path, []byte("restored"), 0o600))
	require.ErrorIs(t, f.Health(), errReplaced)
	require.ErrorIs(t, f.Replace(t.Context(), copyInto, t.FailNow), errReplaced)
	b, err := os.ReadFile(path)
	require.NoError(t, err)
	require.Equal(t, "restored", string(b))
}

func TestALockWonOnAReplacedFileIsNotKept(t *testing.T) {
	path, other := tempPath(t), tempPath(t)
	require.NoError(t, mustOpen(t, path).Close())
	f := mustOpen(t, other)
	require.NoError(t, errors.Join(put(f, "a", 3), f.Close()))
	// The name moves on while the opener is looking at the old file.
	opts := testOptions
	opts.Verify = func(*bbolt.Tx) error {
		_ = os.Rename(other, path)
		return nil
	}
	f, err := Open(path, opts)
	require.NoError(t, err)
	defer f.Close()
	n, err := count(f)
	require.NoError(t, err)
	require.Equal(t, 3, n)
}
