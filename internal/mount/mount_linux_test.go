package mount

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestBothWaysOfAskingFindAMountedFile(t *testing.T) {
	outside, inside := filepath.Join(t.TempDir(), "once.db"), filepath.Join(t.TempDir(), "in a container.db")
	require.NoError(t, os.WriteFile(outside, nil, 0o600))
	require.NoError(t, os.WriteFile(inside, nil, 0o600))
	if err := unix.Mount(outside, inside, "", unix.MS_BIND, ""); err != nil {
		t.Skip("no file can be mounted here:", err)
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(inside, unix.MNT_DETACH)) })
	for _, alone := range []func(string) bool{Alone, listedAsMount} {
		assert.True(t, alone(inside))
		assert.False(t, alone(outside))
	}
}
