//go:build unix

package oncekey_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/oncekey"
)

func stat(t *testing.T, path string) fs.FileInfo {
	info, err := os.Stat(path)
	require.NoError(t, err)
	return info
}

func TestANewFileIsPrivateAndAnOldOneKeepsItsAccess(t *testing.T) {
	path := filepath.Join(t.TempDir(), "once.key")
	add(t, path)
	assert.Equal(t, fs.FileMode(0o600), stat(t, path).Mode())

	require.NoError(t, os.Chmod(path, 0o440))
	owner := os.Getuid()
	if owner == 0 {
		owner = 4321
		require.NoError(t, os.Chown(path, owner, owner))
	}
	add(t, path)
	assert.Equal(t, fs.FileMode(0o440), stat(t, path).Mode())
	assert.EqualValues(t, owner, stat(t, path).Sys().(*syscall.Stat_t).Uid)

	touched := save(t, "")
	require.NoError(t, os.Chmod(touched, 0o644))
	add(t, touched)
	assert.Equal(t, fs.FileMode(0o600), stat(t, touched).Mode())
}

func TestAKeyIsAddedToTheFileBehindALink(t *testing.T) {
	path, link := save(t, pinnedLine), filepath.Join(t.TempDir(), "link")
	require.NoError(t, os.Symlink(path, link))
	added := add(t, link)
	assert.Equal(t, []string{pinnedID, added}, idsOf(t, oncekey.File(path)))

	require.NoError(t, os.Remove(path))
	_, err := oncekey.AddToFile(link)
	assert.Error(t, err, "the link's volume may not be mounted")
}

func TestACredentialInAReadOnlyFolderIsRead(t *testing.T) {
	for _, mode := range []fs.FileMode{0o400, 0o440, 0o444} {
		path := save(t, pinnedLine)
		require.NoError(t, os.Chmod(path, mode))
		require.NoError(t, os.Chmod(filepath.Dir(path), 0o500))
		assert.Equal(t, []string{pinnedID}, idsOf(t, oncekey.File(path)))
		require.NoError(t, os.Chmod(filepath.Dir(path), 0o700))
	}
}

func TestAPipeIsReadOnce(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	_, err = w.WriteString(pinnedLine)
	require.NoError(t, err)
	require.NoError(t, w.Close())
	source := oncekey.File(fmt.Sprintf("/dev/fd/%d", r.Fd()))
	for range 2 {
		assert.Equal(t, []string{pinnedID}, idsOf(t, source))
	}
}
