package torture

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// apartVariable holds the folder of a test that is running in a process of its own.
const apartVariable = "ONCEWARD_TORTURE_FOLDER"

// apart runs a test again in a child, for checks that change the whole process.
// It returns a folder in the child, and "" in the parent once the child has passed.
func apart(t *testing.T) string {
	return apartWith(t, func(_ string, args ...string) *exec.Cmd { return command(t, os.Args[0], args...) })
}

func apartWith(t *testing.T, start func(root string, args ...string) *exec.Cmd) string {
	if root := os.Getenv(apartVariable); root != "" {
		return root
	}
	root, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	cmd := start(root, "-test.v", fmt.Sprint("-test.short=", testing.Short()), "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	cmd.Env = childEnvironment(apartVariable + "=" + root)
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	// The verdict is the end: strace would wait for a call that it is holding back.
	var out strings.Builder
	for lines := bufio.NewScanner(stdout); lines.Scan() && lines.Text() != "PASS" && lines.Text() != "FAIL"; {
		if !strings.HasPrefix(lines.Text(), "=== ") {
			out.WriteString(lines.Text() + "\n")
		}
	}
	_ = cmd.Cancel()
	_ = cmd.Wait()
	if !strings.Contains(out.String(), "--- PASS: "+t.Name()+" ") {
		t.Fatal(&out)
	}
	return ""
}

// A faultyDisk fails when it is told to. strace injects its fault into the calls on
// files in one folder, and the store's folder is moved there and back.
type faultyDisk struct {
	t                *testing.T
	healthy, failing string
}

// onFaultyDisk is apart with a fault, given in strace's terms. It returns nil in the parent.
func onFaultyDisk(t *testing.T, m mode, fault string) *faultyDisk {
	disk := func(root string) *faultyDisk {
		return &faultyDisk{t, filepath.Join(root, "healthy"), filepath.Join(root, "failing")}
	}
	root := apartWith(t, func(root string, args ...string) *exec.Cmd {
		d := disk(root)
		calls, _, _ := strings.Cut(fault, ":")
		options := []string{"-o", os.DevNull, "-e", "trace=" + calls, "-e", "inject=" + fault}
		require.NoError(t, os.Mkdir(d.healthy, 0o700))
		s := open(t, d.path(), m.options())
		files, err := os.ReadDir(d.healthy)
		require.NoError(t, err)
		require.NoError(t, s.Close())
		for _, file := range files {
			options = append(options, "-P", filepath.Join(d.failing, file.Name()))
		}
		return strace(t, options, args...)
	})
	if root == "" {
		return nil
	}
	return disk(root)
}

func (d *faultyDisk) path() string { return filepath.Join(d.healthy, storeName) }

// fail leaves a link behind, since a store refuses work once its file has lost its name.
func (d *faultyDisk) fail() {
	require.NoError(d.t, os.Rename(d.healthy, d.failing))
	require.NoError(d.t, os.Symlink(d.failing, d.healthy))
}

func (d *faultyDisk) heal() {
	require.NoError(d.t, os.Remove(d.healthy))
	require.NoError(d.t, os.Rename(d.failing, d.healthy))
}
