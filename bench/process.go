package main

import (
	"context"
	"os/exec"
	"runtime"
	"time"
)

// process is a child that dies with this program.
type process struct {
	cmd    *exec.Cmd
	exited chan struct{}
	err    error // from Wait; set before exited is closed
}

func startProcess(cmd *exec.Cmd) (*process, error) {
	p := &process{cmd: cmd, exited: make(chan struct{})}
	cmd.SysProcAttr = childAttributes()
	started := make(chan error)
	go func() {
		defer close(p.exited)
		// The parent-death signal comes when the starting thread ends, so that thread must outlive the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			p.err = cmd.Wait()
		}
	}()
	return p, <-started
}

// kill ends the process and whatever it has started.
func (p *process) kill() {
	select {
	case <-p.exited: // its ID may be somebody else's by now
	default:
		killTree(p.cmd.Process.Pid)
		<-p.exited
	}
}

// poll waits for a state that a peer has no way to announce.
func poll(ctx context.Context, done func() (bool, error)) error {
	for {
		if ok, err := done(); ok || err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(20 * time.Millisecond):
		}
	}
}
