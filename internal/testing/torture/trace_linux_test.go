package torture

import (
	"bytes"
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
)

// modelled are the calls that a disk replays. A change to the folder by any other
// is found when the replay is compared with the real files.
const modelled = "openat,close,lseek,write,pwrite64,ftruncate,fallocate,fsync,fdatasync,linkat,?renameat,renameat2,unlinkat"

// strace returns a command that runs this binary under strace, and ends with the test.
func strace(t *testing.T, options []string, args ...string) *exec.Cmd {
	if testing.Short() {
		t.Skip("-short leaves out the checks that trace a process")
	}
	if strconv.IntSize == 32 {
		t.Skip("only the system calls of a 64-bit program are modelled")
	}
	if _, err := exec.LookPath("strace"); err != nil {
		if os.Getenv("ONCEWARD_TEST_NO_SKIP") == "1" {
			t.Fatalf("%v; ONCEWARD_TEST_NO_SKIP=1 forbids skipping", err)
		}
		t.Skip(err)
	}
	return command(t, "strace", slices.Concat([]string{"-f", "--seccomp-bpf", "-qq", "-e", "signal=none"}, options, os.Args[:1], args)...)
}

// command returns one that is killed, with its children, if it hangs.
func command(t *testing.T, name string, args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	return cmd
}

// A call is one system call of the child.
type call struct {
	thread, name string
	args         []string
	// result is negative for a failure.
	result   int64
	injected bool
}

func (c *call) flushes() bool { return c.name == "fsync" || c.name == "fdatasync" }

// logs reports whether the call writes an event.
func (c *call) logs() bool { return c.name == "write" && c.args[0] == "1" && c.result > 0 }

func (c *call) number(i int) int64 {
	n, err := strconv.ParseInt(c.args[i], 0, 64)
	if err != nil {
		panic(fmt.Sprintf("argument %d of %s: %v", i, c.name, err))
	}
	return n
}

// bytes decodes a string, in which strace has written each byte as \xNN. A life writes megabytes.
func (c *call) bytes(i int) []byte {
	text := strings.Trim(c.args[i], `"`)
	digits := make([]byte, 0, len(text)/2)
	for ; len(text) >= 4 && text[0] == '\\'; text = text[4:] {
		digits = append(digits, text[2], text[3])
	}
	b, err := hex.AppendDecode(nil, digits)
	if err != nil || text != "" {
		panic(fmt.Sprintf("argument %d of %s is no string in hex, at %.20q: %v", i, c.name, text, err))
	}
	return b
}

// A step is the start or the end of a call. Other threads' steps may lie between the two.
type step struct {
	*call
	ends bool
}

// record runs one life to its end, with the faults given in strace's terms, and
// returns its steps in the order in which they happened.
func record(t *testing.T, p plan, faults ...string) []step {
	file := filepath.Join(scratch(t), "trace")
	defer os.Remove(file)
	options := []string{"-o", file, "-xx", "-s", "268435456", "-e", "trace=" + modelled}
	for _, fault := range faults {
		options = append(options, "-e", "inject="+fault)
	}
	cmd := strace(t, options)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = p.environment(), &stderr
	require.NoError(t, cmd.Run(), "with %v: %s", faults, &stderr)
	trace, err := os.ReadFile(file)
	require.NoError(t, err)
	return parseTrace(string(trace))
}

// parseTrace reads the output of strace -f -xx, in which strings hold no punctuation.
func parseTrace(trace string) (steps []step) {
	unfinished := map[string]*call{}
	for line := range strings.Lines(trace) {
		thread, text, _ := strings.Cut(strings.TrimSpace(line), " ")
		text = strings.TrimSpace(text)
		c := unfinished[thread]
		if !strings.HasPrefix(text, "<... ") {
			name, rest, _ := strings.Cut(text, "(")
			args, _, _ := strings.Cut(strings.TrimSuffix(rest, " <unfinished ...>"), ")")
			c = &call{thread: thread, name: name, args: strings.Split(args, ", "), result: -1}
			steps = append(steps, step{call: c})
		}
		at := strings.LastIndex(text, " = ")
		if at < 0 {
			unfinished[thread] = c
			continue
		}
		result, remark, _ := strings.Cut(text[at+3:], " ")
		if n, err := strconv.ParseInt(result, 0, 64); err == nil {
			c.result = n
		}
		c.injected = strings.Contains(remark, "(INJECTED)")
		steps = append(steps, step{call: c, ends: true})
	}
	return steps
}
