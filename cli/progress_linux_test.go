package cli

import (
	"bufio"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// halfway does work that takes a second, logs a line on the way, and then prints one.
func halfway(t *testing.T, stderr *os.File) {
	synctest.Test(t, func(*testing.T) {
		cmd := new(cobra.Command)
		cmd.SetErr(stderr)
		a := new(app)
		bar := a.startProgress(cmd, "checking")
		bar.set(50, 100)
		time.Sleep(time.Second / 2)
		a.logger(stderr).Warn("meanwhile")
		time.Sleep(time.Second / 2)
		bar.stop()
		cmd.PrintErrln("done")
	})
}

func TestProgressIsDrawnOnATerminalAndErased(t *testing.T) {
	screen, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		t.Skip(err)
	}
	defer screen.Close()
	require.NoError(t, unix.IoctlSetPointerInt(int(screen.Fd()), unix.TIOCSPTLCK, 0))
	n, err := unix.IoctlGetUint32(int(screen.Fd()), unix.TIOCGPTN)
	require.NoError(t, err)
	terminal, err := os.OpenFile("/dev/pts/"+strconv.Itoa(int(n)), os.O_WRONLY|unix.O_NOCTTY, 0)
	require.NoError(t, err)
	defer terminal.Close()

	halfway(t, terminal)
	lines := bufio.NewReader(screen)
	shown, err := lines.ReadString('\n')
	require.NoError(t, err)
	assert.Regexp(t, `checking +50%.*  \rtime=.* msg=meanwhile\r\n$`, shown)
	shown, err = lines.ReadString('\n')
	require.NoError(t, err)
	assert.Regexp(t, `checking +50%`, shown)
	assert.True(t, strings.HasSuffix(shown, "  \rdone\r\n"), "%q", shown)
}

func TestProgressIsNotWrittenToAFile(t *testing.T) {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	require.NoError(t, err)
	defer log.Close()
	halfway(t, log)
	written, err := os.ReadFile(log.Name())
	require.NoError(t, err)
	assert.Regexp(t, `^time=\S+ level=WARN msg=meanwhile\ndone\n$`, string(written))
}

func TestProgressLeavesTheTerminalToAPager(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	assert.Equal(t, noProgress, listing("listing", w))
	file, err := os.Create(filepath.Join(t.TempDir(), "listed"))
	require.NoError(t, err)
	defer file.Close()
	assert.Equal(t, "listing", listing("listing", file))
}
