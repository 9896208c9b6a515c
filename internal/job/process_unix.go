//go:build unix

package job

import (
	"encoding/gob"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// firstInherited is above the descriptors that shells use, which reach the command unchanged.
const firstInherited = 100

var errNoSupervisor = errors.New("the process that supervised it was killed")

// A process is a command, as seen through its supervisor.
type process struct {
	exited chan exit

	supervisor *exec.Cmd
	link       *os.File
	orders     *gob.Encoder
	end        sync.Once
}

func start(path string, c *Command, in *feed, stdout, stderr *os.File) (*process, error) {
	p, err := startSupervisor(c, in, stdout, stderr)
	if err != nil {
		// The cause is left as text, or a missing supervisor would pass for a missing command.
		return nil, errors.New("starting its supervisor: " + err.Error())
	}
	reports := gob.NewDecoder(p.link)
	var ready bool
	if err := reports.Decode(&ready); err != nil {
		p.kill()
		return nil, errNoSupervisor
	}

	// From here on, only the supervisor's word proves that the command did not run.
	job := launch{Path: path, Args: c.Args, HoldsInput: in != nil}
	if hasTerminal() {
		job.Group = syscall.Getpgrp()
	}
	_ = p.orders.Encode(job) // if it fails, so does the next read
	var started launched
	if err := reports.Decode(&started); err == nil && started.Errno != 0 {
		p.kill()
		return nil, started.Errno
	}
	go func() {
		var end exit
		if err := reports.Decode(&end); err != nil {
			job.signalAll(started.PID, started.PID, syscall.SIGKILL)
			end.lost = errNoSupervisor
		}
		p.exited <- end
	}()
	return p, nil
}

func startSupervisor(c *Command, in *feed, stdout, stderr *os.File) (*process, error) {
	self, err := executable()
	if err != nil {
		return nil, err
	}
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer theirs.Close()
	p := &process{exited: make(chan exit, 1), link: ours, orders: gob.NewEncoder(ours)}
	p.supervisor = &exec.Cmd{
		Path: self, Args: []string{supervisorName}, Env: c.Env,
		Stdin: c.Stdin, Stdout: stdout, Stderr: stderr,
		// In a group of its own, it outlives a kill of ours.
		SysProcAttr: &syscall.SysProcAttr{Setpgid: true},
	}
	inherited := []*os.File{theirs, c.Lock}
	if in != nil {
		p.supervisor.Stdin, inherited = in.readEnd, append(inherited, in.writeEnd)
	}
	if err := startInheriting(p.supervisor, inherited...); err != nil {
		return nil, errors.Join(err, ours.Close())
	}
	return p, nil
}

// startInheriting starts cmd with copies of the files that are not nil, whose numbers it
// appends to its arguments. ExtraFiles would take the place of the user's descriptor 3.
func startInheriting(cmd *exec.Cmd, files ...*os.File) error {
	for _, file := range files {
		if file == nil {
			continue
		}
		fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD, firstInherited)
		if err != nil {
			return fmt.Errorf("copying a descriptor: %w", err)
		}
		defer unix.Close(fd)
		cmd.Args = append(cmd.Args, strconv.Itoa(fd))
	}
	return cmd.Start()
}

func socketPair() (ours, theirs *os.File, err error) {
	syscall.ForkLock.RLock() // no child may inherit our end, or it would hide our death
	defer syscall.ForkLock.RUnlock()
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, err
	}
	unix.CloseOnExec(fds[0])
	unix.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), "supervisor"), os.NewFile(uintptr(fds[1]), "owner"), nil
}

func (p *process) signal(sig os.Signal) {
	if !fromKeyboard(sig) {
		_ = p.orders.Encode(order{Signal: sig.(syscall.Signal)}) // a supervisor that has gone is noticed by its reader
	}
}

// endInput has the supervisor close its end of a feed's pipe.
func (p *process) endInput() { _ = p.orders.Encode(order{EndInput: true}) } // it fails only if that has gone

// kill returns once no process of the job is left.
func (p *process) kill() { p.finish(order{Signal: syscall.SIGKILL}) }

// leave lets the job's remaining processes be, unless they have been killed.
func (p *process) leave() { p.finish(order{Leave: true}) }

func (p *process) finish(last order) {
	p.end.Do(func() {
		// These fail only if the supervisor has gone already.
		_ = p.orders.Encode(last)
		_ = p.supervisor.Wait()
		_ = p.link.Close()
	})
}
