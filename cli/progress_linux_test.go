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

// halfway does work that takes a second, and then prints a line.
func halfway(t *testing.T, stderr *os.File) {
	synctest.Test(t, func(*testing.T) {
		cmd := new(cobra.Command)
		cmd.SetErr(stderr)
		bar := startProgress(cmd, "checking")
		bar.set(50, 100)
		time.Sleep(time.Second)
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
	shown, err := bufio.NewReader(screen).ReadString('\n')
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
	assert.Equal(t, "done\n", string(written))
}
