//go:build unix

package job

// A process that is killed cannot clean up. So a command's parent is a supervisor: a second
// process of this program, which kills the whole job when its socket to the first one ends.
//
//	supervisor: true, once signals cannot stop it
//	owner:      a launch
//	supervisor: a launched, and later an exit
//	owner:      any number of orders

import (
	"encoding/gob"
	"errors"
	"os"
	"strconv"
	"syscall"
	"time"
)

// supervisorName does not name the program, so that a kill by that name spares the supervisor.
const supervisorName = "job-supervisor"

// The supervisor takes over before main, which may be that of a service that mounts the commands.
func init() {
	if len(os.Args) < 2 || os.Args[0] != supervisorName {
		return
	}
	fd, err := strconv.Atoi(os.Args[1])
	if err != nil {
		os.Exit(2)
	}
	syscall.CloseOnExec(fd)
	supervise(os.NewFile(uintptr(fd), "owner"))
	os.Exit(0)
}

type launch struct {
	Path string
	Args []string
	// Group is the process group to join, or zero for a new one. On a terminal the command joins
	// its owner's, so that it can read the keyboard, and Ctrl-Z stops them both.
	Group int
	// HoldsInput means that the supervisor's last argument is the descriptor through which the
	// owner writes the command's input.
	HoldsInput bool
}

type launched struct {
	PID   int
	Errno syscall.Errno
}

type order struct {
	// Signal is passed on. SIGKILL is the last order.
	Signal syscall.Signal
	// Leave ends the supervisor and nothing else.
	Leave bool
	// EndInput closes that descriptor.
	EndInput bool
}

// supervise ignores failures to report: they mean that the owner has gone, which its next read shows.
func supervise(link *os.File) {
	Catch() // and ignore: a signal that is meant for the command comes as an order
	orders, reports := gob.NewDecoder(link), gob.NewEncoder(link)
	_ = reports.Encode(true)
	var job launch
	if err := orders.Decode(&job); err != nil {
		return
	}
	input := -1
	if job.HoldsInput {
		input, _ = strconv.Atoi(os.Args[len(os.Args)-1])
		syscall.CloseOnExec(input)
	}
	attr := &syscall.SysProcAttr{Setpgid: true, Pgid: job.Group}
	adopt(attr)
	pid, err := syscall.ForkExec(job.Path, job.Args, &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}, Sys: attr})
	if err != nil {
		errno := syscall.EINVAL
		errors.As(err, &errno)
		_ = reports.Encode(launched{Errno: errno})
		return
	}
	for _, stream := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		_ = stream.Close() // so that a pipe ends when the job closes it
	}
	_ = reports.Encode(launched{PID: pid})

	exited, childless := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(childless)
		reap(pid, func(end exit) {
			close(exited)
			_ = reports.Encode(end)
		})
	}()
	for {
		var next order
		switch err := orders.Decode(&next); {
		case err != nil || next.Signal == syscall.SIGKILL:
			job.killAll(pid, childless)
			return
		case next.Leave:
			return
		case next.EndInput:
			_ = syscall.Close(input)
		case Stops(next.Signal):
			job.signalAll(os.Getpid(), pid, next.Signal)
		default:
			select {
			case <-exited: // its number may be another's by now
			default:
				_ = syscall.Kill(pid, next.Signal)
			}
		}
	}
}

// reap waits for every child, adopted ones too, and reports the end of the command's process.
func reap(command int, report func(exit)) {
	for {
		var status syscall.WaitStatus
		switch pid, err := syscall.Wait4(-1, &status, 0, nil); {
		case errors.Is(err, syscall.EINTR):
		case err != nil:
			return
		case pid != command:
		case status.Signaled():
			report(exit{Status: 128 + int(status.Signal()), Signal: status.Signal()})
			command = 0
		default:
			report(exit{Status: status.ExitStatus()})
			command = 0
		}
	}
}

// killAll goes on until no child is left, since one may fork while the others are killed. It
// waits for those that it may not kill, such as another user's.
func (l launch) killAll(command int, childless <-chan struct{}) {
	for pause := 10 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		l.signalAll(os.Getpid(), command, syscall.SIGKILL)
		select {
		case <-childless:
			return
		case <-time.After(pause):
		}
	}
}

// signalAll signals each process of the job once: root's descendants, and the command's group
// if it has its own. One that has ended meanwhile is no failure.
func (l launch) signalAll(root, command int, sig syscall.Signal) {
	if command == 0 {
		return
	}
	// Descendants are listed first, because a signal that ends their parent hides them.
	others := descendants(root)
	if l.Group == 0 {
		_ = syscall.Kill(-command, sig)
	}
	for _, pid := range others {
		if group, _ := syscall.Getpgid(pid); l.Group != 0 || group != command {
			_ = syscall.Kill(pid, sig)
		}
	}
}

// descendants lists parents before their children.
func descendants(root int) []int {
	children := childrenByParent()
	found := []int{root}
	for i := 0; i < len(found); i++ {
		parent := found[i]
		found = append(found, children[parent]...)
		delete(children, parent) // the table is no snapshot, and could hold a cycle
	}
	return found[1:]
}
