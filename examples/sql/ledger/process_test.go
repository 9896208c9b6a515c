//go:build unix

package main

import (
	"bytes"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

// The test binary stands in for the program. Every replica inherits one socket, which
// spreads the connections over them and stays open while they are dead.
const asProgram = "LEDGER_TEST_RUN_MAIN"

const webhookSecret = "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA"

func TestMain(m *testing.M) {
	if os.Getenv(asProgram) != "" {
		listen = func(string, string) (net.Listener, error) { return net.FileListener(os.NewFile(3, "socket")) }
		main()
		return
	}
	m.Run()
	pgtest.CloseShared()
}

func newSocket(t *testing.T) (socket *os.File, url string) {
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer listener.Close()
	socket, err = listener.File()
	require.NoError(t, err)
	t.Cleanup(func() { _ = socket.Close() })
	return socket, "http://" + listener.Addr().String()
}

type replica struct {
	t      *testing.T
	args   []string
	socket *os.File
	cmd    *exec.Cmd
	stderr bytes.Buffer
}

func startReplica(t *testing.T, socket *os.File, args ...string) *replica {
	r := &replica{t: t, args: args, socket: socket}
	r.start()
	t.Cleanup(func() {
		_ = r.cmd.Process.Kill()
		_ = r.cmd.Wait()
	})
	return r
}

func (r *replica) start() {
	self, err := os.Executable()
	require.NoError(r.t, err)
	r.cmd = exec.Command(self, r.args...)
	r.cmd.Env = append(os.Environ(), asProgram+"=1", "WEBHOOK_SECRET="+webhookSecret, "GORACE="+os.Getenv("GORACE")+" atexit_sleep_ms=0 halt_on_error=1")
	r.cmd.ExtraFiles, r.cmd.Stderr = []*os.File{r.socket}, &r.stderr
	require.NoError(r.t, r.cmd.Start())
}

// kill ends the process, and checks that nothing else had.
func (r *replica) kill() {
	require.NoError(r.t, r.cmd.Process.Signal(syscall.SIGKILL))
	_ = r.cmd.Wait()
	require.Equal(r.t, "signal: killed", r.cmd.ProcessState.String(), r.stderr.String())
}
