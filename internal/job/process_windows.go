package job

import (
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/windows"
)

var resumeProcess = windows.NewLazySystemDLL("ntdll.dll").NewProc("NtResumeProcess")

// A process is a command in a job object, whose processes Windows kills when this one ends.
type process struct {
	exited chan exit
	object windows.Handle
	end    sync.Once
	// endInput closes the command's own copy of the end at which a feed writes.
	endInput func()
}

func start(path string, c *Command, in *feed, stdout, stderr *os.File) (*process, error) {
	object, err := windows.CreateJobObject(nil, nil)
	if err != nil {
		return nil, err
	}
	p := &process{exited: make(chan exit, 1), object: object}
	cmd := &exec.Cmd{
		Path: path, Args: c.Args, Env: c.Env, Stdin: c.Stdin, Stdout: stdout, Stderr: stderr,
		// It must do nothing until it is in the job object.
		SysProcAttr: &syscall.SysProcAttr{CreationFlags: windows.CREATE_SUSPENDED},
	}
	if in != nil {
		cmd.Stdin = in.readEnd
	}
	err = p.setLimits(windows.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE)
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		p.kill()
		return nil, err
	}
	if err := p.admit(cmd.Process.Pid, in); err != nil {
		p.kill()
		return nil, errors.Join(err, cmd.Process.Kill())
	}
	go func() {
		if err := cmd.Wait(); cmd.ProcessState == nil {
			p.exited <- exit{lost: err}
			return
		}
		p.exited <- exit{Status: cmd.ProcessState.ExitCode()}
	}()
	return p, nil
}

// admit puts a suspended process in the job object, and lets it run.
func (p *process) admit(pid int, in *feed) error {
	const rights = windows.PROCESS_SET_QUOTA | windows.PROCESS_TERMINATE | windows.PROCESS_SUSPEND_RESUME
	handle, err := windows.OpenProcess(rights, false, uint32(pid))
	if err != nil {
		return err
	}
	defer windows.CloseHandle(handle)
	if err := windows.AssignProcessToJobObject(p.object, handle); err != nil {
		return err
	}
	if in != nil {
		if err := p.holdInput(pid, in); err != nil {
			return err
		}
	}
	if status, _, _ := resumeProcess.Call(uintptr(handle)); status != 0 {
		return windows.NTStatus(status)
	}
	return nil
}

// holdInput gives the command a handle that it does not know of. If this process dies, Windows
// may close our end of the pipe before it has killed the job.
func (p *process) holdInput(pid int, in *feed) error {
	command, err := windows.OpenProcess(windows.PROCESS_DUP_HANDLE, false, uint32(pid))
	if err != nil {
		return err
	}
	var held windows.Handle
	err = windows.DuplicateHandle(windows.CurrentProcess(), windows.Handle(in.writeEnd.Fd()), command, &held, 0, false, windows.DUPLICATE_SAME_ACCESS)
	if err != nil {
		return errors.Join(err, windows.CloseHandle(command))
	}
	p.endInput = func() {
		_ = windows.DuplicateHandle(command, held, 0, nil, 0, false, windows.DUPLICATE_CLOSE_SOURCE) // it fails only if the command has ended
		_ = windows.CloseHandle(command)
	}
	return nil
}

func (p *process) setLimits(flags uint32) error {
	var limits windows.JOBOBJECT_EXTENDED_LIMIT_INFORMATION
	limits.BasicLimitInformation.LimitFlags = flags
	_, err := windows.SetInformationJobObject(p.object, windows.JobObjectExtendedLimitInformation,
		uintptr(unsafe.Pointer(&limits)), uint32(unsafe.Sizeof(limits)))
	return err
}

// signal does nothing, because the console sends its events to all of its processes.
func (*process) signal(os.Signal) {}

func (p *process) kill() {
	p.end.Do(func() { _ = windows.CloseHandle(p.object) })
}

// leave lets the job's remaining processes be, unless they have been killed.
func (p *process) leave() {
	p.end.Do(func() {
		_ = p.setLimits(0)
		_ = windows.CloseHandle(p.object)
	})
}

// Catch delivers the console's events to a channel, until stop is called.
func Catch() (_ <-chan os.Signal, stop func()) {
	signals := make(chan os.Signal, 16)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	return signals, func() { signal.Stop(signals) }
}

// Stops reports whether a signal that [Catch] delivers asks the job to stop.
func Stops(os.Signal) bool { return true }

// Interrupt does nothing, because a process cannot die of a signal here.
func Interrupt() {}
