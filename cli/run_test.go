//go:build unix

package cli_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
)

// gated is a job that says when it has begun, and ends when it gets a line.
const gated = `echo "$ONCEWARD_KEY" >>runs; echo begun; read -r line; echo done`

// job returns onceward run on a shell script, with no terminal whatever the tests have.
func (f storeFile) job(key, script string, flags ...string) *exec.Cmd {
	args := append([]string{"run", "--db", f.path, "--scope", "cron", "--key", key}, flags...)
	cmd := exec.Command("onceward", append(args, "--", "sh", "-c", script)...)
	cmd.Dir, cmd.SysProcAttr = filepath.Dir(f.path), &syscall.SysProcAttr{Setsid: true}
	return cmd
}

// finished runs a job, and returns its status and standard output.
func finished(cmd *exec.Cmd) string {
	out, err := cmd.Output()
	if cmd.ProcessState == nil {
		return err.Error()
	}
	return fmt.Sprintf("%d %s", cmd.ProcessState.ExitCode(), out)
}

// A liveJob is a job whose input and output a test holds.
type liveJob struct {
	*exec.Cmd
	t        testing.TB
	in       io.WriteCloser
	out, log *bufio.Reader
}

func (f storeFile) start(cmd *exec.Cmd) *liveJob {
	// These pipes are not closed by Wait, so that a test sees when the last process has gone.
	pipe := func() (r, w *os.File) {
		r, w, err := os.Pipe()
		require.NoError(f, err)
		require.NoError(f, r.SetReadDeadline(time.Now().Add(time.Minute)))
		f.Cleanup(func() { _ = errors.Join(r.Close(), w.Close()) })
		return r, w
	}
	stdin, in := pipe()
	out, stdout := pipe()
	log, stderr := pipe()
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, stderr
	startUntilCleanup(f, cmd)
	require.NoError(f, errors.Join(stdin.Close(), stdout.Close(), stderr.Close()))
	return &liveJob{Cmd: cmd, t: f, in: in, out: bufio.NewReader(out), log: bufio.NewReader(log)}
}

func (f storeFile) begin(key string) *liveJob {
	j := f.start(f.job(key, gated))
	require.Equal(f, "begun", j.line())
	return j
}

func (j *liveJob) line() string {
	j.t.Helper()
	line, err := j.out.ReadString('\n')
	require.NoError(j.t, err)
	return strings.TrimSpace(line)
}

func (j *liveJob) awaitLog(text string) {
	j.t.Helper()
	for line := ""; !strings.Contains(line, text); {
		var err error
		line, err = j.log.ReadString('\n')
		require.NoError(j.t, err, "before %q", text)
	}
}

func (j *liveJob) release() {
	_, err := io.WriteString(j.in, "go\n")
	require.NoError(j.t, err)
}

// end returns the job's status and the rest of its output.
func (j *liveJob) end() string {
	rest, err := io.ReadAll(j.out)
	require.NoError(j.t, err)
	_ = j.Wait()
	return fmt.Sprintf("%d %s", j.ProcessState.ExitCode(), rest)
}

// pids reads a line of process IDs.
func (j *liveJob) pids() (pids []int) {
	for field := range strings.FieldsSeq(j.line()) {
		pid, err := strconv.Atoi(field)
		require.NoError(j.t, err)
		pids = append(pids, pid)
	}
	return pids
}

func alive(pid int) bool { return syscall.Kill(pid, 0) == nil }

func (f storeFile) stateOf(key string) string {
	return regexp.MustCompile(`"state":"(\w+)"`).FindStringSubmatch(f.run(0, "inspect", "--scope", "cron", key, "--json"))[1]
}

// awaitUnknown waits for no timer, but only for the job's processes to be killed.
func (f storeFile) awaitUnknown(key string) {
	for deadline := time.Now().Add(time.Minute); f.stateOf(key) != "unknown"; time.Sleep(5 * time.Millisecond) {
		require.True(f, time.Now().Before(deadline), "%s is still running", key)
	}
}

func (f storeFile) runs() string {
	runs, err := os.ReadFile(filepath.Join(filepath.Dir(f.path), "runs"))
	require.NoError(f, err)
	return string(runs)
}

// onBothFiles runs a test on a file that nobody holds, and on one that a service does.
func onBothFiles(t *testing.T, test func(*testing.T, storeFile)) {
	t.Parallel()
	for _, name := range []string{"closed", "served"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newStoreFile(t)
			if name == "served" {
				f.serve()
			}
			test(t, f)
		})
	}
}

func TestALiveJobIsRunningAndLocksNobodyOut(t *testing.T) {
	onBothFiles(t, func(t *testing.T, f storeFile) {
		long := f.begin("long")
		assert.Equal(t, "114 ", finished(f.job("long", gated)))
		waiter := f.start(f.job("long", gated, "--wait", "1m"))
		assert.Equal(t, "0 hello\n", finished(f.job("short", "echo hello")))
		assert.Contains(t, f.run(0, "list", "--state", "running"), "long")
		assert.Contains(t, f.run(1, "resolve", "--scope", "cron", "long", "--as", "retryable", "--reason", "x"), "still running")
		assert.Contains(t, f.run(1, "purge", "--all", "--yes"), "still running")
		f.run(0, "compact")
		f.run(0, "check")

		// In a backup the job has no owner, and a restore would lose its record.
		backup := storeFile{t, f.path + ".backup"}
		f.run(0, "backup", backup.path)
		assert.Equal(t, "unknown", backup.stateOf("long"))
		_, err := onceward.Restore(t.Context(), backup.path, f.path, onceward.RestoreOptions{})
		require.ErrorIs(t, err, onceward.ErrLocked)

		long.release()
		assert.Equal(t, "0 done\n", long.end())
		assert.Equal(t, "0 begun\ndone\n", waiter.end())
		assert.Equal(t, "long\n", f.runs())
		locks, err := filepath.Glob(f.path + ".run-*")
		require.NoError(t, err)
		assert.Empty(t, locks)
	})
}

func TestOfManyRunsOfAKeyOneExecutes(t *testing.T) {
	onBothFiles(t, func(t *testing.T, f storeFile) {
		var group sync.WaitGroup
		for i := range 12 {
			group.Go(func() {
				key := strconv.Itoa(i % 2)
				assert.Equal(t, "0 "+key+"\n", finished(f.job(key, `echo $ONCEWARD_KEY | tee -a runs`, "--wait", "1m")))
			})
		}
		group.Wait()
		assert.ElementsMatch(t, []string{"0", "1"}, strings.Fields(f.runs()))
	})
}

func TestAKilledJobIsUnknownAndOthersGoOn(t *testing.T) {
	onBothFiles(t, func(t *testing.T, f storeFile) {
		alone := f.start(f.job("alone", `sleep 600 & echo $$ $!; wait`))
		pids := alone.pids()
		group := f.start(f.job("group", `sleep 600 & echo $$ $!; wait`))
		pids = append(pids, group.pids()...)
		other := f.begin("other")

		require.NoError(t, alone.Process.Kill())
		require.NoError(t, syscall.Kill(-group.Process.Pid, syscall.SIGKILL))
		f.awaitUnknown("alone")
		f.awaitUnknown("group")
		require.Eventually(t, func() bool { return !alive(pids[0]) && !alive(pids[1]) && !alive(pids[2]) && !alive(pids[3]) }, time.Minute, time.Millisecond)
		assert.Equal(t, "115 ", finished(f.job("alone", `sleep 600 & echo $$ $!; wait`)))

		assert.Equal(t, "running", f.stateOf("other"))
		other.release()
		assert.Equal(t, "0 done\n", other.end())
		assert.Equal(t, "completed", f.stateOf("other"))
	})
}

func TestAJobEndsWithItsSupervisor(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.start(f.job("k", `sleep 600 & echo $PPID; wait`))
	require.NoError(t, syscall.Kill(j.pids()[0], syscall.SIGKILL))
	assert.Equal(t, "115 ", j.end())
	assert.Equal(t, "unknown", f.stateOf("k"))
}

func TestAJobIsRunningWhileAnyOfItsProcessesLives(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.start(f.job("k", `exec 3<&0; read -r line <&3 & echo $PPID; wait`))
	supervisor := j.pids()[0]
	// Neither of the two gets a chance to clean up.
	require.NoError(t, syscall.Kill(supervisor, syscall.SIGSTOP))
	require.NoError(t, j.Process.Signal(syscall.SIGSTOP))
	require.NoError(t, syscall.Kill(supervisor, syscall.SIGKILL))
	require.NoError(t, j.Process.Kill())
	j.end()
	assert.Equal(t, "running", f.stateOf("k"))
	j.release()
	f.awaitUnknown("k")
}

func TestAJobOutlastsTheServicesThatHoldItsFile(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	service := f.serve()
	j := f.begin("k")
	require.NoError(t, service.Shutdown(t.Context()), "a service does not wait for the job")

	// The next has no socket, so the outcome waits until it has gone.
	service = f.open()
	j.release()
	j.awaitLog("to record the outcome")
	rec, err := service.Get(t.Context(), "cron", "k")
	require.NoError(t, err)
	assert.Equal(t, onceward.StateRunning, rec.State)
	require.NoError(t, service.Close())
	assert.Equal(t, "0 done\n", j.end())
	assert.Equal(t, "completed", f.stateOf("k"))
}

func TestAnOutcomeThatIsNotRecordedIsNoSuccess(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.begin("k")
	require.NoError(t, os.Rename(f.path, f.path+".away"))
	j.release()
	assert.Equal(t, "118 done\n", j.end())
	assert.NoFileExists(t, f.path)
	require.NoError(t, os.Rename(f.path+".away", f.path))
	assert.Equal(t, "unknown", f.stateOf("k"))
}

func TestSignalsReachTheCommand(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	j := f.start(f.job("k", `trap 'echo usr1' USR1; trap 'echo term; exit 75' TERM; sleep 600 & echo $!; while :; do wait; done`))
	child := j.pids()[0]
	require.NoError(t, j.Process.Signal(syscall.SIGUSR1))
	assert.Equal(t, "usr1", j.line())
	assert.True(t, alive(child), "SIGUSR1 is for the command alone")
	require.NoError(t, j.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, "75 term\n", j.end())
	assert.Equal(t, "retryable", f.stateOf("k"))

	j = f.begin("untrapped")
	require.NoError(t, j.Process.Signal(syscall.SIGTERM))
	assert.Equal(t, "143 ", j.end())
	assert.Equal(t, "unknown", f.stateOf("untrapped"))
}

func TestWhatACommandLeavesRunning(t *testing.T) {
	t.Parallel()
	t.Run("is killed before the key may run again", func(t *testing.T) {
		t.Parallel()
		f := newStoreFile(t)
		j := f.start(f.job("k", `sleep 600 >&- 2>&- & echo $!; exit 75`))
		child := j.pids()[0]
		assert.Equal(t, "75 ", j.end())
		assert.False(t, alive(child))
	})
	t.Run("is let be after a success, if it has closed the output", func(t *testing.T) {
		t.Parallel()
		f := newStoreFile(t)
		j := f.start(f.job("k", `exec 3<&0; cat <&3 >/dev/null 2>&1 & echo $!`))
		child := j.pids()[0]
		assert.Equal(t, "0 ", j.end())
		assert.True(t, alive(child))
		assert.Equal(t, "completed", f.stateOf("k"))
	})
	const lingers = `exec 3<&0; { read -r line <&3; echo late; } &`
	t.Run("is waited for while it has the output", func(t *testing.T) {
		t.Parallel()
		f := newStoreFile(t)
		j := f.start(f.job("k", lingers))
		j.awaitLog("waiting for the processes")
		j.release()
		assert.Equal(t, "0 late\n", j.end())
		assert.Equal(t, "0 late\n", finished(f.job("k", lingers)))
	})
	t.Run("leaves the outcome unknown if it is stopped then", func(t *testing.T) {
		t.Parallel()
		f := newStoreFile(t)
		j := f.start(f.job("k", lingers))
		j.awaitLog("waiting for the processes")
		require.NoError(t, j.Process.Signal(syscall.SIGTERM))
		assert.Equal(t, "115 ", j.end())
		assert.Equal(t, "unknown", f.stateOf("k"))
	})
}

func TestOutputIsReplayedWholeOrNotAtAll(t *testing.T) {
	onBothFiles(t, func(t *testing.T, f storeFile) {
		const limit = 10 << 20
		data := make([]byte, limit)
		for i := range data {
			data[i] = byte(i)
		}
		require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(f.path), "data"), data, 0o600))
		for _, try := range []struct {
			key, script string
			status      int
			want        []byte
		}{
			{"at the limit", "cat data", 0, data},
			{"at the limit", "cat data", 0, data},
			{"over", "echo >>runs; echo >&2; cat data", 0, data},
			{"over", "echo >>runs; echo >&2; cat data", 119, nil},
		} {
			cmd := f.job(try.key, try.script)
			out, _ := cmd.Output()
			assert.Equal(t, try.status, cmd.ProcessState.ExitCode(), try.key)
			assert.True(t, bytes.Equal(try.want, out), "%s: got %d bytes", try.key, len(out))
		}
		assert.Equal(t, "\n", f.runs())
	})
}

func TestAReaderNeverDecidesTheOutcome(t *testing.T) {
	t.Parallel()
	f := newStoreFile(t)
	gone := f.job("gone", "echo one; echo two")
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer w.Close()
	require.NoError(t, r.Close())
	gone.Stdout = w
	require.NoError(t, gone.Run())
	assert.Equal(t, "0 one\ntwo\n", finished(f.job("gone", "echo one; echo two")))

	// This is more than the pipe to the reader holds, and less than that and the command's own.
	slow := f.start(f.job("slow", "echo begun >&2; head -c 70000 /dev/zero"))
	slow.awaitLog("begun")
	for deadline := time.Now().Add(time.Minute); f.stateOf("slow") == "running"; time.Sleep(5 * time.Millisecond) {
		require.True(t, time.Now().Before(deadline))
	}
	assert.Len(t, slow.end(), len("0 ")+70000)
}

// The page is followed as written, on the scripts in examples/cron.
func TestTheCommandsPageIsTrue(t *testing.T) {
	t.Parallel()
	page, err := os.ReadFile("../docs/rpc-queues-commands.md")
	require.NoError(t, err)
	var typed, shown string
	for _, block := range regexp.MustCompile("(?s)```console\n(.*?)```").FindAllStringSubmatch(string(page), -1) {
		for line := range strings.Lines(block[1]) {
			if command, ok := strings.CutPrefix(line, "$ "); ok {
				typed += command
			} else {
				shown += line
			}
		}
	}
	require.NotEmpty(t, typed)
	cmd := exec.Command("sh", "-c", typed)
	cmd.Dir = t.TempDir()
	for _, name := range []string{"bill.sh", "billed.sh"} {
		script, err := filepath.Abs(filepath.Join("../examples/cron", name))
		require.NoError(t, err)
		require.NoError(t, os.Symlink(script, filepath.Join(cmd.Dir, name)))
	}
	out, _ := cmd.CombinedOutput()
	assert.Equal(t, shown, string(out))
}
