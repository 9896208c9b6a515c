package filestore

import (
	"bytes"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/wal"
)

const stranger = 54321

func closedFile(t *testing.T) string {
	s := open(t, tempPath(t), driver.Config{}, Options{})
	require.NoError(t, s.Close())
	return s.Path()
}

// actAsOwner has the rest of a test that runs as root reach files as an ordinary user, who owns
// those beside path. That changes one thread, which ends with the test.
func actAsOwner(t *testing.T, path string) {
	if os.Geteuid() != 0 {
		return
	}
	folder := filepath.Dir(path)
	require.NoError(t, os.Chmod(filepath.Dir(folder), 0o755))
	require.NoError(t, filepath.WalkDir(folder, func(name string, _ fs.DirEntry, err error) error {
		return errors.Join(err, os.Chown(name, stranger, stranger))
	}))
	runtime.LockOSThread()
	require.NoError(t, unix.Setfsuid(stranger))
	t.Cleanup(func() { require.NoError(t, unix.Setfsuid(0)) })
}

func lockFolder(t *testing.T, path string) {
	actAsOwner(t, path)
	require.NoError(t, os.Chmod(filepath.Dir(path), 0o555))
	t.Cleanup(func() { require.NoError(t, os.Chmod(filepath.Dir(path), 0o755)) })
}

// requireNoJournal shows what a store does where no log can lie beside its file.
func requireNoJournal(t *testing.T, path, cause string) {
	_, err := tryOpen(t, path, driver.Config{Journal: true})
	require.ErrorIs(t, err, driver.ErrInvalid, "a journal would not be kept")
	require.ErrorContains(t, err, cause)
	require.ErrorContains(t, err, "mount that whole folder")

	var log bytes.Buffer
	logger := slog.New(slog.NewTextHandler(&log, nil))
	require.NoError(t, open(t, path, driver.Config{SingleFile: true, Logger: logger}, Options{}).Close())
	require.Empty(t, log.String())

	s := open(t, path, driver.Config{Logger: logger}, Options{})
	put(t, s, strangerID, driver.Completed, 0)
	require.NoError(t, s.Health(t.Context()))
	assert.Zero(t, s.journal.Pending())
	assert.Equal(t, 1, strings.Count(log.String(), "writes go straight to it"))
	assert.Contains(t, log.String(), cause)
	require.NoError(t, s.Close())
	requireKnown(t, open(t, path, driver.Config{ReadOnly: true}, Options{}), strangerID)
}

func TestAFileThatIsMountedAloneGetsNoJournal(t *testing.T) {
	t.Parallel()
	outside, inside := closedFile(t), filepath.Join(t.TempDir(), "in a container.db")
	require.NoError(t, os.WriteFile(inside, nil, 0o600))
	if err := unix.Mount(outside, inside, "", unix.MS_BIND, ""); err != nil {
		t.Skip("no file can be mounted here:", err)
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(inside, unix.MNT_DETACH)) })

	requireNoJournal(t, inside, "mounted alone")
	requireKnown(t, open(t, outside, driver.Config{ReadOnly: true}, Options{}), strangerID)
}

func TestAFileInAReadOnlyFolderGetsNoJournal(t *testing.T) {
	t.Parallel()
	path := closedFile(t)
	lockFolder(t, path)
	requireNoJournal(t, path, "permission denied")
}

func TestALogThatCannotBeRemovedIsReplayedOnce(t *testing.T) {
	t.Parallel()
	s := open(t, tempPath(t), driver.Config{}, Options{})
	revision := put(t, s, numbered(0), driver.Running, 0)
	path := crashCopy(t, s)
	require.NoError(t, s.Close())
	lockFolder(t, path)

	s = open(t, path, driver.Config{}, Options{})
	put(t, s, numbered(0), driver.Completed, revision)
	assert.ErrorIs(t, s.journal.LeftBehind(), os.ErrPermission)
	require.NoError(t, s.Close())
	row, err := open(t, path, driver.Config{}, Options{}).Get(t.Context(), numbered(0))
	require.NoError(t, err)
	assert.Equal(t, driver.Completed, row.State)
}

func TestALogHasTheOwnerAndModeOfItsFile(t *testing.T) {
	t.Parallel()
	path := closedFile(t)
	require.NoError(t, os.Chmod(path, 0o660))
	if os.Geteuid() == 0 {
		require.NoError(t, os.Chown(path, stranger, stranger+1))
	}
	open(t, path, driver.Config{}, Options{})
	var file, log syscall.Stat_t
	require.NoError(t, errors.Join(syscall.Stat(path, &file), syscall.Stat(path+wal.Suffix, &log)))
	assert.Equal(t, []uint32{file.Uid, file.Gid, file.Mode}, []uint32{log.Uid, log.Gid, log.Mode}, "the file's users could not replay it")
}
