// Package pgtest runs a private PostgreSQL server for tests and benchmarks.
//
// The server is made from the installed binaries, in a temporary folder, and
// listens on a free loopback port only. Tests call [Database] or [Private];
// other programs call [Start].
package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"
)

// ErrNotInstalled means that this machine has no PostgreSQL server binaries.
var ErrNotInstalled = errors.New("no PostgreSQL server on PATH or under /usr/lib/postgresql (on Debian: apt-get install postgresql)")

// startLimit bounds a start, crash recovery included.
const startLimit = 2 * time.Minute

// Options adjust a server. The zero value gives PostgreSQL's own defaults, which are durable.
type Options struct {
	// Dir is where the server's folder is made. Default: os.TempDir. Under root the
	// server runs as another user, who must be able to pass through it.
	Dir string
	// Settings are extra server settings, such as "shared_buffers": "1GB". Default: none.
	Settings map[string]string
}

// Server is a private PostgreSQL server. Stop, Restart, Close and PID must not be called concurrently.
type Server struct {
	bin, dir string
	port     int
	password string
	settings map[string]string
	account  account

	process *os.Process   // nil while stopped
	exited  chan struct{} // closed once process has been reaped
}

// Start makes a new cluster and returns once it accepts connections. The caller must Close it.
// On Linux the server also dies with this process, though its folder then stays.
func Start(ctx context.Context, opts Options) (*Server, error) {
	return start(ctx, opts, (*Server).initCluster)
}

// start is Start with the way in which the data folder is made.
func start(ctx context.Context, opts Options, makeCluster func(*Server) error) (*Server, error) {
	bin, err := findBinaries("/usr/lib/postgresql")
	if err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp(opts.Dir, "pgtest-")
	if err != nil {
		return nil, err
	}
	s := &Server{bin: bin, dir: dir, password: rand.Text(), settings: opts.Settings}
	if err := s.create(ctx, makeCluster); err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// URL is the superuser's connection string for the database "postgres". It holds a password, and survives Restart.
func (s *Server) URL() string {
	return fmt.Sprintf("postgres://postgres:%s@127.0.0.1:%d/postgres?sslmode=disable", s.password, s.port)
}

// PID is the process ID of the postmaster, or 0 while the server is stopped.
func (s *Server) PID() int {
	if s.process == nil {
		return 0
	}
	return s.process.Pid
}

// Stop ends the server as a crash would: connections are cut and no checkpoint is made. The data stays, for Restart.
func (s *Server) Stop() error {
	if s.process == nil {
		return nil
	}
	if err := s.quit(); err != nil && !errors.Is(err, os.ErrProcessDone) {
		return fmt.Errorf("stop PostgreSQL: %w", err)
	}
	<-s.exited
	s.process = nil
	return nil
}

// Restart stops the server if it is running, and starts it again with the same data and port.
func (s *Server) Restart(ctx context.Context) error {
	if err := s.Stop(); err != nil {
		return err
	}
	return s.launch(ctx)
}

// startStandby starts a hot standby from a base backup of the server, which it then follows.
// The caller must Close it.
func (s *Server) startStandby(ctx context.Context) (*Server, error) {
	dir, err := os.MkdirTemp(filepath.Dir(s.dir), "pgtest-")
	if err != nil {
		return nil, err
	}
	standby := &Server{bin: s.bin, dir: dir, password: s.password, settings: s.settings}
	if err := standby.follow(ctx, s); err != nil {
		return nil, errors.Join(err, standby.Close())
	}
	return standby, nil
}

func (s *Server) follow(ctx context.Context, primary *Server) (err error) {
	if s.account, err = handOver(s.dir); err != nil {
		return err
	}
	backup := s.command("pg_basebackup", "-D", s.data(), "--host=127.0.0.1", "--port", strconv.Itoa(primary.port),
		"--username=postgres", "--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest")
	backup.Env = append(os.Environ(), "PGPASSWORD="+s.password)
	if out, err := backup.CombinedOutput(); err != nil {
		return fmt.Errorf("pg_basebackup in %s: %w\n%s", s.dir, err, out)
	}
	return s.launchOnFreePort(ctx)
}

// Close stops the server and removes its folder.
func (s *Server) Close() error {
	if err := s.Stop(); err != nil {
		return err
	}
	return os.RemoveAll(s.dir)
}

// FreePort returns a loopback port that was free a moment ago.
func FreePort() (int, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return 0, err
	}
	return l.Addr().(*net.TCPAddr).Port, l.Close()
}

// findBinaries returns the folder of initdb on PATH, or else that of the newest version under root.
func findBinaries(root string) (string, error) {
	if path, err := exec.LookPath("initdb"); err == nil {
		path, err = filepath.EvalSymlinks(path)
		return filepath.Dir(path), err
	}
	paths, err := filepath.Glob(filepath.Join(root, "*", "bin", "initdb"))
	if err != nil {
		return "", err
	}
	bin, newest := "", 0.0
	for _, path := range paths {
		dir := filepath.Dir(path)
		if version, err := strconv.ParseFloat(filepath.Base(filepath.Dir(dir)), 64); err == nil && version > newest {
			bin, newest = dir, version
		}
	}
	if bin == "" {
		return "", ErrNotInstalled
	}
	return bin, nil
}

func (s *Server) create(ctx context.Context, makeCluster func(*Server) error) (err error) {
	if s.dir, err = filepath.Abs(s.dir); err != nil {
		return err
	}
	if err := makeCluster(s); err != nil {
		return err
	}
	return s.launchOnFreePort(ctx)
}

func (s *Server) initCluster() (err error) {
	// Any local user can reach a loopback port, and a superuser can run programs: hence a password.
	// It is random, so the slow hash of SCRAM would add only time to each connection.
	passwordFile := filepath.Join(s.dir, "password")
	if err := os.WriteFile(passwordFile, []byte(s.password), 0o600); err != nil {
		return err
	}
	if s.account, err = handOver(s.dir, passwordFile); err != nil {
		return err
	}
	initdb := s.command("initdb", "-D", s.data(), "--username=postgres", "--pwfile", passwordFile,
		"--auth=md5", "--encoding=UTF8", "--locale=C", "--no-sync")
	if out, err := initdb.CombinedOutput(); err != nil {
		return fmt.Errorf("initdb in %s: %w\n%s", s.dir, err, out)
	}
	return nil
}

func (s *Server) launchOnFreePort(ctx context.Context) (err error) {
	// Another process can take the port before the server binds it.
	for range 3 {
		if s.port, err = FreePort(); err != nil {
			return err
		}
		err = s.launch(ctx)
		if err == nil || ctx.Err() != nil {
			break
		}
	}
	return err
}

func (s *Server) data() string { return filepath.Join(s.dir, "data") }

func (s *Server) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(filepath.Join(s.bin, name), args...)
	cmd.Dir = s.dir
	s.account.apply(cmd)
	return cmd
}

func (s *Server) launch(ctx context.Context) error {
	args := []string{"-D", s.data()}
	for name, value := range s.settings {
		args = append(args, "-c", name+"="+value)
	}
	// These come last so that no setting can make the server reachable from elsewhere.
	args = append(args, "-p", strconv.Itoa(s.port), "-c", "listen_addresses=127.0.0.1", "-c", "unix_socket_directories=")
	log, err := os.Create(filepath.Join(s.dir, "log"))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := s.command("postgres", args...)
	cmd.Stdout, cmd.Stderr = log, log
	dieWithParent(cmd)

	started, exited := make(chan error), make(chan struct{})
	go func() {
		defer close(exited)
		// Linux sends the parent-death signal when the starting thread ends, so that thread must outlive the server.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // an early exit is explained by the log
		}
	}()
	if err := <-started; err != nil {
		return fmt.Errorf("start PostgreSQL: %w", err)
	}
	s.process, s.exited = cmd.Process, exited

	if err := s.awaitReady(ctx); err != nil {
		out, _ := os.ReadFile(log.Name())
		return errors.Join(fmt.Errorf("start PostgreSQL: %w\n%s", err, out), s.Stop())
	}
	return nil
}

// awaitReady watches the status line of postmaster.pid, as pg_ctl does. Dialling the
// port instead could reach a stranger who took it first.
func (s *Server) awaitReady(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, startLimit)
	defer cancel()
	const pidLine, statusLine = 0, 7
	for {
		text, _ := os.ReadFile(filepath.Join(s.data(), "postmaster.pid")) // absent at first
		lines := strings.Split(string(text), "\n")
		if len(lines) > statusLine && strings.TrimSpace(lines[pidLine]) == strconv.Itoa(s.PID()) &&
			strings.TrimSpace(lines[statusLine]) == "ready" {
			return nil
		}
		select {
		case <-s.exited:
			return errors.New("the server exited")
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(10 * time.Millisecond):
		}
	}
}
