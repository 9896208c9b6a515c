//go:build linux

package sqltest

import (
	"context"
	"crypto/rand"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward/internal/testing/pgtest"
)

// mariaDBServer listens only on a socket in a private folder, and so needs no accounts.
type mariaDBServer struct {
	dir   string
	cmd   *exec.Cmd
	ended chan struct{}
	admin *sql.DB
}

var sharedMariaDB struct {
	once   sync.Once
	server *mariaDBServer
	err    error
}

func startMariaDB() (*mariaDBServer, error) {
	program, err := exec.LookPath("mariadbd")
	if err != nil {
		if program, err = exec.LookPath("/usr/sbin/mariadbd"); err != nil {
			return nil, fmt.Errorf("no MariaDB (on Debian: apt-get install mariadb-server-core): %w", exec.ErrNotFound)
		}
	}
	s := &mariaDBServer{ended: make(chan struct{})}
	if s.dir, err = os.MkdirTemp("", "mariadb"); err != nil {
		return nil, err
	}
	log := filepath.Join(s.dir, "server.err")
	s.cmd = exec.Command(program, "--no-defaults", "--datadir="+s.dir, "--tmpdir="+s.dir, "--socket="+filepath.Join(s.dir, "socket"), "--log-error="+log,
		"--skip-networking", "--skip-grant-tables", "--innodb-log-file-size=4M", "--innodb-buffer-pool-size=16M", "--innodb-file-per-table=0")
	if os.Geteuid() == 0 {
		s.cmd.Args = append(s.cmd.Args, "--user=root")
	}
	s.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if s.admin, err = sql.Open("mysql", s.address("")); err == nil {
		err = s.cmd.Start()
	}
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(s.dir))
	}
	go func() {
		defer close(s.ended)
		_ = s.cmd.Wait()
	}()
	for s.admin.PingContext(context.Background()) != nil {
		select {
		case <-s.ended:
			said, _ := os.ReadFile(log)
			s.close()
			return nil, fmt.Errorf("MariaDB did not start:\n%s", said)
		case <-time.After(20 * time.Millisecond):
		}
	}
	return s, nil
}

func (s *mariaDBServer) address(database string) string {
	return "root@unix(" + filepath.Join(s.dir, "socket") + ")/" + database
}

func (s *mariaDBServer) close() {
	_ = s.admin.Close()
	_ = s.cmd.Process.Kill()
	<-s.ended
	_ = os.RemoveAll(s.dir)
}

// newMariaDB returns the address of an empty database on the server that the tests share.
func newMariaDB(t *testing.T) string {
	shared := &sharedMariaDB
	shared.once.Do(func() { shared.server, shared.err = startMariaDB() })
	if errors.Is(shared.err, exec.ErrNotFound) {
		pgtest.Unavailable(t, shared.err)
	}
	require.NoError(t, shared.err)
	name := "test_" + rand.Text()
	execute(t, shared.server.admin, "CREATE DATABASE "+name)
	return shared.server.address(name)
}
