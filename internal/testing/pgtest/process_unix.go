//go:build unix

package pgtest

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"syscall"
)

// account is who the server runs as. The zero value is the current user.
type account struct{ credential *syscall.Credential }

// handOver gives paths to an unprivileged user if this process is root, as whom PostgreSQL refuses to run.
func handOver(paths ...string) (account, error) {
	if os.Geteuid() != 0 {
		return account{}, nil
	}
	u, err := user.Lookup("postgres")
	if err != nil {
		u, err = user.Lookup("nobody")
	}
	if err != nil {
		return account{}, fmt.Errorf("PostgreSQL does not run as root, and there is no user postgres or nobody: %w", err)
	}
	uid, uidErr := strconv.Atoi(u.Uid)
	gid, gidErr := strconv.Atoi(u.Gid)
	err = errors.Join(uidErr, gidErr)
	for _, path := range paths {
		if err == nil {
			err = os.Chown(path, uid, gid)
		}
	}
	return account{&syscall.Credential{Uid: uint32(uid), Gid: uint32(gid)}}, err
}

func (a account) apply(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: a.credential}
}

// quit asks for PostgreSQL's immediate shutdown, which unlike SIGKILL also ends the backends and frees shared memory.
func (s *Server) quit() error { return s.process.Signal(syscall.SIGQUIT) }
