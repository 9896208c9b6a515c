package cli_test

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestNotEvenADaemonOutlivesAKilledOnceward(t *testing.T) {
	t.Parallel()
	needProgram(t, "setsid")
	f := newStoreFile(t)
	j := f.start(f.job("k", `exec 3<&0; (setsid sh -c 'echo $$; exec cat' <&3 &); read -r line`))
	daemon := j.pids()[0]
	require.NoError(t, j.Process.Kill())
	f.awaitUnknown("k")
	assert.False(t, alive(daemon), "the record is unknown only once nothing runs")
}

// startOnTerminal gives a job a terminal of its own, for all three streams.
func (f storeFile) startOnTerminal(cmd *exec.Cmd) *liveJob {
	fd, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	require.NoError(f, err)
	keyboard := os.NewFile(uintptr(fd), "ptmx")
	f.Cleanup(func() { _ = keyboard.Close() })
	require.NoError(f, keyboard.SetReadDeadline(time.Now().Add(time.Minute)))
	require.NoError(f, unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(fd, unix.TIOCGPTN)
	require.NoError(f, err)
	terminal, err := os.OpenFile("/dev/pts/"+strconv.Itoa(int(number)), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(f, err)
	defer terminal.Close()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
	cmd.SysProcAttr.Setctty = true
	startUntilCleanup(f, cmd)
	screen := bufio.NewReader(keyboard)
	return &liveJob{Cmd: cmd, t: f, in: keyboard, out: screen, log: screen}
}

func TestACommandCanUseTheTerminal(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.startOnTerminal(f.job("asks", `read -r answer </dev/tty; test -t 1 && echo "got $answer on a terminal"`, "--omit-output"))
	j.release()
	j.awaitLog("got go on a terminal")
	require.NoError(t, j.Wait())

	// A shell leaves its script only if onceward dies of Ctrl-C, as the command did.
	j = f.startOnTerminal(f.job("stopped", gated))
	j.awaitLog("begun")
	_, err := j.in.Write([]byte{3})
	require.NoError(t, err)
	_ = j.Wait()
	assert.Equal(t, syscall.SIGINT, j.ProcessState.Sys().(syscall.WaitStatus).Signal())
	assert.Equal(t, "unknown", f.stateOf("stopped"))
}

func TestCtrlCReachesACommandOnce(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.startOnTerminal(f.job("k", `trap 'echo int >>runs' INT; trap 'echo passed on' USR2; trap 'exit 0' USR1; sleep 600 >&- 2>&- & echo $!; while :; do wait; done`))
	child := j.pids()[0]
	t.Cleanup(func() { _ = syscall.Kill(child, syscall.SIGKILL) })
	// Stopped, onceward would pass its own copy on after the command has dealt with the terminal's.
	require.NoError(t, j.Process.Signal(syscall.SIGSTOP))
	_, err := syscall.Wait4(j.Process.Pid, nil, syscall.WUNTRACED, nil)
	require.NoError(t, err)
	_, err = j.in.Write([]byte{3})
	require.NoError(t, err)
	require.Eventually(t, func() bool {
		runs, _ := os.ReadFile(filepath.Join(j.Dir, "runs"))
		return len(runs) > 0
	}, time.Minute, time.Millisecond)
	require.NoError(t, j.Process.Signal(syscall.SIGCONT))
	// A signal that has come through shows that onceward has dealt with the earlier one.
	require.NoError(t, j.Process.Signal(syscall.SIGUSR2))
	j.awaitLog("passed on")
	require.NoError(t, j.Process.Signal(syscall.SIGUSR1))
	require.NoError(t, j.Wait())
	assert.Equal(t, []string{"int"}, strings.Fields(f.runs()))
}

func TestAFileThatIsMountedAloneRunsNoJobAndJudgesNone(t *testing.T) {
	t.Parallel()
	outside, inside := newStoreFile(t), newStoreFile(t)
	j := outside.begin("k")
	require.NoError(t, os.WriteFile(inside.path, nil, 0o600))
	if err := unix.Mount(outside.path, inside.path, "", unix.MS_BIND, ""); err != nil {
		t.Skip("no file can be mounted here:", err)
	}
	t.Cleanup(func() { require.NoError(t, unix.Unmount(inside.path, unix.MNT_DETACH)) })

	assert.Equal(t, "117 ", finished(inside.job("other", "echo ran")))
	assert.Equal(t, "running", inside.stateOf("k"))
	j.release()
	assert.Equal(t, "0 done\n", j.end())
}
