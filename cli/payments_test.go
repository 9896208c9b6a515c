package cli_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/admin"
)

// payments is a service for tests to kill. It takes a payment for each line "KEY STALL"
// of its input, and answers with a line. STALL says whether the work hangs "before" the
// charge, "after" it or "never". The provider is the file charges.csv.
func payments() {
	store, err := openPayments(os.Getenv("ONCEWARD_DB"))
	if err != nil {
		log.Fatal(err)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	fmt.Println("ready")
	go func() {
		defer stop()
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			key, stall, _ := strings.Cut(lines.Text(), " ")
			go pay(store, key, stall)
		}
		os.Exit(1) // the test has gone
	}()
	<-ctx.Done()
	if err := store.Shutdown(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func openPayments(path string) (*onceward.Store, error) {
	store, err := onceward.Open(path, onceward.Options{LockWait: time.Minute})
	if err != nil {
		return nil, err
	}
	return store, admin.Serve(store)
}

func pay(store *onceward.Store, key, stall string) {
	stallIf := func(point string) {
		if stall == point {
			fmt.Println("stalled")
			select {}
		}
	}
	type receipt struct {
		ID string `json:"id"`
	}
	req := onceward.Request{Scope: "acme", Key: key, Kind: "payment", Fingerprint: onceward.NoFingerprint}
	got, replayed, err := onceward.Do(context.Background(), store, req, func(_ context.Context, c *onceward.Claim) (receipt, error) {
		stallIf("before")
		charges, err := os.OpenFile("charges.csv", os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
		if err != nil {
			return receipt{}, err
		}
		defer charges.Close()
		_, err = fmt.Fprintf(charges, "%s,pay-%s\n", c.OperationID(), key)
		stallIf("after")
		return receipt{"pay-" + key}, err
	})
	switch {
	case err != nil:
		fmt.Println(err)
	case replayed:
		fmt.Println("replayed", got.ID)
	default:
		fmt.Println("charged", got.ID)
	}
}

// service runs payments as a process in dir.
type service struct {
	t       *testing.T
	dir, db string
	process *exec.Cmd
	in      io.Writer
	out     *bufio.Scanner
}

func startService(t *testing.T, dir, db string) *service {
	s := &service{t: t, dir: dir, db: db}
	s.start()
	t.Cleanup(func() { s.end(os.Kill) })
	return s
}

func (s *service) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(name, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, append(os.Environ(), "ONCEWARD_DB="+s.db), s.t.Output()
	return cmd
}

func (s *service) start() {
	process := s.command("payments")
	in, err := process.StdinPipe()
	require.NoError(s.t, err)
	out, err := process.StdoutPipe()
	require.NoError(s.t, err)
	require.NoError(s.t, process.Start())
	s.process, s.in, s.out = process, in, bufio.NewScanner(out)
	require.Equal(s.t, "ready", s.line())
}

func (s *service) line() string {
	require.True(s.t, s.out.Scan(), "the service has ended")
	return s.out.Text()
}

func (s *service) pay(key, stall string) string {
	_, err := fmt.Fprintln(s.in, key, stall)
	require.NoError(s.t, err)
	return s.line()
}

func (s *service) end(with os.Signal) {
	if s.process != nil {
		require.NoError(s.t, s.process.Process.Signal(with))
		err := s.process.Wait()
		s.process = nil
		require.Equal(s.t, with == os.Kill, err != nil, "the service ended with %v", err)
	}
}
