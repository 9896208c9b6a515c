package boltfile

import (
	"io/fs"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

// strace gives a child process the answers of each kind of disk.
func TestAFileCanBeMadeOnAnyDisk(t *testing.T) {
	const childEnv = "ONCEWARD_TEST_CREATE"
	if path := os.Getenv(childEnv); path != "" {
		require.NoError(t, put(mustOpen(t, path), "a", 1))
		require.ErrorIs(t, publish(path, func(*Draft) error { return nil }), fs.ErrExist)
		return
	}
	if _, err := exec.LookPath("strace"); err != nil && os.Getenv("ONCEWARD_TEST_NO_SKIP") != "1" {
		t.Skip("strace is not installed")
	}
	const noLinks, noFlags = "inject=linkat:error=EPERM", "inject=renameat2:error=EINVAL"
	for name, faults := range map[string][]string{
		"no hard links, as on FAT":          {"-e", noLinks},
		"no exclusive rename, as on NFS":    {"-e", noFlags},
		"neither, as on exFAT through FUSE": {"-e", noLinks, "-e", noFlags},
	} {
		t.Run(name, func(t *testing.T) {
			path := tempPath(t)
			args := append([]string{"-f", "-o", os.DevNull, "-e", "trace=linkat,renameat2"}, faults...)
			child := exec.CommandContext(t.Context(), "strace", append(args, os.Args[0], "-test.run=^TestAFileCanBeMadeOnAnyDisk$")...)
			child.Env = append(os.Environ(), childEnv+"="+path)
			out, err := child.CombinedOutput()
			require.NoError(t, err, "%s", out)
			requireFolder(t, path, "db")
			n, err := count(mustOpen(t, path))
			require.NoError(t, err)
			require.Equal(t, 1, n)
		})
	}
}
