package torture

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const sharedMemory = "/dev/shm"

// scratch returns a folder for files whose flushes show nothing, such as a copy that is audited.
// Waiting for those would be most of a quick run, so it keeps them in memory if there is room.
func scratch(tb testing.TB) string {
	var fs unix.Statfs_t
	_, isTest := tb.(*testing.T)
	if long || !isTest || unix.Statfs(sharedMemory, &fs) != nil || fs.Bavail*uint64(fs.Bsize) < 1<<30 {
		return tb.TempDir()
	}
	dir, err := os.MkdirTemp(sharedMemory, "torture")
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, os.RemoveAll(dir)) })
	return dir
}
