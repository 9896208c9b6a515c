package torture

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const sharedMemory = "/dev/shm"

// scratch returns a folder for files whose flushes show nothing. Waiting for those would be
// most of a quick run, so it keeps them in memory. Those of a long run may be too large.
func scratch(tb testing.TB) string {
	if _, isTest := tb.(*testing.T); long || !isTest {
		return tb.TempDir()
	}
	return memoryFolder(tb)
}

// memoryFolder is scratch for files that are small in any run, such as a copy that is audited.
// It is on the disk if memory has no room.
func memoryFolder(tb testing.TB) string {
	var fs unix.Statfs_t
	if unix.Statfs(sharedMemory, &fs) != nil || fs.Bavail*uint64(fs.Bsize) < 1<<30 {
		return tb.TempDir()
	}
	dir, err := os.MkdirTemp(sharedMemory, "torture")
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, os.RemoveAll(dir)) })
	return dir
}
