package pgtest

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestServerDiesWithItsParent(t *testing.T) {
	const parentVariable = "PGTEST_BE_PARENT"
	if os.Getenv(parentVariable) != "" {
		s := Private(t, Options{})
		fmt.Printf("%d %q\n", s.PID(), s.dir)
		_, _ = io.Copy(io.Discard, os.Stdin) // until killed
		return
	}
	if _, err := findBinaries("/usr/lib/postgresql"); err != nil {
		Unavailable(t, err)
	}
	parent := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	parent.Env = append(os.Environ(), parentVariable+"=1")
	stdin, err := parent.StdinPipe()
	require.NoError(t, err)
	defer stdin.Close()
	stdout, err := parent.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, parent.Start())
	var pid int
	var dir string
	_, err = fmt.Fscanf(bufio.NewReader(stdout), "%d %q\n", &pid, &dir)
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	server, err := unix.PidfdOpen(pid, 0)
	require.NoError(t, err)
	defer unix.Close(server)

	require.NoError(t, parent.Process.Kill())
	require.Error(t, parent.Wait())

	exited := 0
	for err = unix.EINTR; err == unix.EINTR; { //nolint:errorlint // a bare errno
		exited, err = unix.Poll([]unix.PollFd{{Fd: int32(server), Events: unix.POLLIN}}, 30_000)
	}
	require.NoError(t, err)
	if exited == 0 {
		_ = unix.PidfdSendSignal(server, unix.SIGQUIT, nil, 0)
		t.Fatal("the server outlived its parent")
	}
}
