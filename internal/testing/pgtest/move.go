package pgtest

// This file has the ways in which data moves to another server or database.

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
)

// Promote makes a standby a primary, and returns once it takes writes.
func (s *Server) Promote(ctx context.Context) error {
	conn, err := pgx.Connect(ctx, s.URL())
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	// The function's own wait looks only ten times a second.
	_, err = conn.Exec(ctx, `SELECT pg_promote(wait => false)`)
	for recovering := true; err == nil && recovering; time.Sleep(2 * time.Millisecond) {
		err = conn.QueryRow(ctx, `SELECT pg_is_in_recovery()`).Scan(&recovering)
	}
	return err
}

// run runs one of PostgreSQL's programs as the superuser, and returns its output.
func (s *Server) run(input []byte, name string, args ...string) ([]byte, error) {
	cmd := s.command(name, append([]string{"--username=postgres"}, args...)...)
	var messages bytes.Buffer
	cmd.Env, cmd.Stdin, cmd.Stderr = append(os.Environ(), "PGPASSWORD="+s.password), bytes.NewReader(input), &messages
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s%s", name, err, out, &messages)
	}
	return out, nil
}

// Dump returns what pg_dump makes of the database "postgres".
func (s *Server) Dump() ([]byte, error) {
	return s.run(nil, "pg_dump", "--host=127.0.0.1", "--port", strconv.Itoa(s.port), "--format=custom", "postgres")
}

// Restore replaces the objects of a database with those in a dump.
func (s *Server) Restore(dump []byte, database string) error {
	_, err := s.run(dump, "pg_restore", "--host=127.0.0.1", "--port", strconv.Itoa(s.port),
		"--clean", "--if-exists", "--single-transaction", "--dbname", database)
	return err
}

// Upgrade shuts a private server down, and starts the one that pg_upgrade makes of it. Both have the same version.
func Upgrade(t testing.TB, old *Server) *Server {
	t.Helper()
	s, err := start(t.Context(), Options{Settings: old.settings}, func(s *Server) error {
		s.password = old.password
		if err := errors.Join(s.initCluster(), old.process.Signal(os.Interrupt)); err != nil {
			return err
		}
		<-old.exited
		old.process = nil
		// Its servers listen on a socket in the current folder only.
		_, err := s.run(nil, "pg_upgrade", "--old-bindir", old.bin, "--new-bindir", s.bin, "--old-datadir", old.data(), "--new-datadir", s.data())
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.Close(); err != nil {
			t.Error(err)
		}
	})
	return s
}
