package main

import (
	"bufio"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheConsoleHasSomethingOfEverything(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("it ends the program with an interrupt")
	}
	t.Parallel()
	self, err := os.Executable()
	require.NoError(t, err)
	temp := t.TempDir()
	program := exec.CommandContext(t.Context(), self, "-ui")
	program.Env, program.Stderr = append(os.Environ(), asProgram+"=1", "TMPDIR="+temp), t.Output()
	output, err := program.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, program.Start())
	var console string
	for lines, found := bufio.NewScanner(output), false; !found; {
		require.True(t, lines.Scan(), "the program has ended")
		console, found = strings.CutPrefix(lines.Text(), consoleAt)
	}

	for link, want := range map[string]string{
		"":                                   `(?s)33 records need you.*payment.*refund.*step charge.*payout.*checkout`,
		"record?scope=globex&key=refund-301": `(?s)429.*502.*Verdict by maria.*Attempt 3`,
		"record?scope=initech&key=cart-83":   `(?s)unfinished.*Step reserve.*Step charge.*Step receipt`,
		"outbox":                             `(?s)parked.*parked.*queued`,
		"audit":                              `(?s)<td>outbox drop.*<td>amend.*<td>verdict`,
	} {
		resp, err := http.Get(console + link)
		require.NoError(t, err)
		page, err := io.ReadAll(resp.Body)
		require.NoError(t, errors.Join(err, resp.Body.Close()))
		assert.Regexp(t, want, string(page))
	}

	require.NoError(t, program.Process.Signal(os.Interrupt))
	require.NoError(t, program.Wait())
	left, err := os.ReadDir(temp)
	require.NoError(t, err)
	assert.Empty(t, left)
}
