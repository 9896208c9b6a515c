// Package natstest runs nats-server on loopback for tests.
package natstest

import (
	"encoding/json"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
	"github.com/stretchr/testify/require"
)

// Server is a nats-server with JetStream, which ends with its test.
type Server struct {
	URL string

	t            *testing.T
	program, dir string
	cmd          *exec.Cmd
}

// Start skips the test if nats-server is not installed, unless ONCEWARD_TEST_NO_SKIP is set.
func Start(t *testing.T) *Server {
	program, err := exec.LookPath("nats-server")
	if err != nil {
		program, err = exec.LookPath("/usr/sbin/nats-server") // Debian's, which is not on a user's PATH
	}
	if err != nil {
		require.Empty(t, os.Getenv("ONCEWARD_TEST_NO_SKIP"), err)
		t.Skip("nats-server is not installed")
	}
	s := &Server{t: t, program: program, dir: t.TempDir()}
	s.start("-1")
	t.Cleanup(s.kill)
	return s
}

func (s *Server) start(port string) {
	ports := s.t.TempDir()
	s.cmd = exec.Command(s.program, "-js", "-a", "127.0.0.1", "-p", port, "-sd", s.dir, "--ports_file_dir", ports)
	require.NoError(s.t, s.cmd.Start())
	var listening struct{ Nats []string }
	started := func() bool {
		files, _ := filepath.Glob(filepath.Join(ports, "*.ports"))
		if len(files) == 0 {
			return false
		}
		data, _ := os.ReadFile(files[0])
		return json.Unmarshal(data, &listening) == nil
	}
	for deadline := time.Now().Add(time.Minute); !started(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			s.kill()
			s.t.Fatal("nats-server did not start")
		}
	}
	s.URL = listening.Nats[0]
}

func (s *Server) kill() {
	_ = s.cmd.Process.Kill()
	_ = s.cmd.Wait()
}

// Restart shuts the server down, and starts it on the same port with the same streams.
func (s *Server) Restart() {
	address, err := url.Parse(s.URL)
	require.NoError(s.t, err)
	require.NoError(s.t, s.cmd.Process.Signal(os.Interrupt))
	_ = s.cmd.Wait()
	s.start(address.Port())
}

// Connect returns a client that is closed with the test.
func (s *Server) Connect() jetstream.JetStream {
	conn, err := nats.Connect(s.URL, nats.ReconnectWait(20*time.Millisecond), nats.MaxReconnects(-1), nats.Timeout(time.Minute))
	require.NoError(s.t, err)
	s.t.Cleanup(conn.Close)
	js, err := jetstream.New(conn, jetstream.WithDefaultTimeout(time.Minute))
	require.NoError(s.t, err)
	return js
}
