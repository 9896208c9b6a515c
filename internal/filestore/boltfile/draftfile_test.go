package boltfile

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

const stalledPathVariable = "ONCEWARD_STALLED_WRITE"

// stallWrite starts a process that stops in the middle of a Write to path, until resume is closed.
func stallWrite(t *testing.T, path string) (child *exec.Cmd, resume io.Closer) {
	child = exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), stalledPathVariable+"="+path)
	stdin, err := child.StdinPipe()
	require.NoError(t, err)
	stdout, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	require.Equal(t, "stalled\n", line)
	return child, stdin
}

func TestAWriteRemovesTheDraftsOfKilledWritersAndNotOfLiveOnes(t *testing.T) {
	if path := os.Getenv(stalledPathVariable); path != "" {
		require.NoError(t, Write(path, func(*Draft) error {
			fmt.Println("stalled")
			_, err := io.Copy(io.Discard, os.Stdin)
			return err
		}))
		return
	}
	t.Parallel()
	folder := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(folder, "letter.draft-2"), nil, 0o600))
	live, resume := stallWrite(t, filepath.Join(folder, "monday"))
	killed, _ := stallWrite(t, filepath.Join(folder, "tuesday"))
	require.NoError(t, killed.Process.Kill())
	require.Error(t, killed.Wait())
	left, err := filepath.Glob(filepath.Join(folder, "tuesday.draft-*"))
	require.NoError(t, err)
	require.NotEmpty(t, left)

	path := filepath.Join(folder, "wednesday")
	require.NoError(t, Write(path, func(*Draft) error { return nil }))

	require.NoError(t, resume.Close())
	require.NoError(t, live.Wait())
	requireFolder(t, path, "letter.draft-2", "monday", "wednesday")
}
