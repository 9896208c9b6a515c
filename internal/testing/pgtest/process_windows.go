package pgtest

import (
	"os/exec"
	"strconv"
)

// account is who the server runs as: on Windows, always the current user.
type account struct{}

func handOver(...string) (account, error) { return account{}, nil }

func (account) apply(*exec.Cmd) {}

// quit asks for PostgreSQL's immediate shutdown, through pg_ctl because Windows has no signals.
func (s *Server) quit() error {
	select {
	case <-s.exited:
		return nil
	default:
		return s.command("pg_ctl", "kill", "QUIT", strconv.Itoa(s.PID())).Run()
	}
}
