// Package job runs a command so that neither it nor anything that it starts outlives this
// process, and keeps its output while passing it on. It knows nothing of the store.
package job

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// grace is how long the processes that a command leaves behind have to close its output, as
// a tee does that copies the last lines to a log.
const grace = time.Second

// Command describes a job.
type Command struct {
	// Args is the program and its arguments, and Env its whole environment.
	Args, Env []string
	Stdin     io.Reader
	// Input, if set, takes the place of Stdin. It reaches the command through a pipe that ends
	// only after all of it, whatever becomes of this process.
	Input io.Reader
	// Stdout and Stderr get the output as it comes.
	Stdout, Stderr io.Writer
	// Keep is how many bytes of output are kept, of both streams together. If it is zero, a
	// stream that is a file goes to the command as it is, so that it can be a terminal.
	Keep int
	// Lock, if set, stays open for as long as any process of the job lives.
	Lock *os.File
	// Final reports whether an exit status ends the work for good. What the command has left
	// running is then waited for while it has the output open, and otherwise let be. After any
	// other end it is killed, because the work may run again. If Final is nil, it always is.
	Final func(status int) bool
	// Lingering, if set, is called when that wait begins.
	Lingering func()
}

// Result is how a job ended. Its owner must call Close.
type Result struct {
	// Status is the command's exit status, or 128 more than its Signal, as a shell has it.
	Status int
	// Signal is what killed the command, or zero.
	Signal syscall.Signal
	// StoppedBy is the last signal that asked the command to stop, or nil.
	StoppedBy os.Signal
	// Interrupted, if set, says why the job was cut short. Status then means nothing.
	Interrupted error
	// Stdout and Stderr are the output. If that was more than Keep, they hold its start, and
	// Overflowed is set.
	Stdout, Stderr []byte
	Overflowed     bool

	process *process
	output  *output
}

// exit is how the command's own process ended.
type exit struct {
	Status int
	Signal syscall.Signal
	// lost is set if that is not known.
	lost error
}

var errLeftBehind = errors.New("it was stopped while processes that it had started were still running")

// Run runs the job to its end, and passes on the signals that arrive. If ctx ends, the job
// is killed. An error means that the command was not started.
func (c *Command) Run(ctx context.Context, signals <-chan os.Signal) (*Result, error) {
	path, err := exec.LookPath(c.Args[0])
	if err != nil {
		return nil, err
	}
	in, err := newFeed(c.Input)
	if err != nil {
		return nil, err
	}
	defer in.close()
	out, err := newOutput(c)
	if err != nil {
		return nil, err
	}
	p, err := start(path, c, in, out.stdout.file, out.stderr.file)
	out.closeWriteEnds()
	if err != nil {
		return nil, explain(path, err)
	}
	ctx, interrupt := context.WithCancelCause(ctx)
	defer interrupt(nil)
	if in != nil {
		_ = in.readEnd.Close()
		// Like its output, the job's input must have ended before any of its processes is let be.
		out.reading.Go(func() {
			if err := in.run(p); err != nil {
				interrupt(err)
				p.kill()
			}
		})
	}
	out.watch()

	r := &Result{process: p, output: out}
	end, stop := awaitExit(ctx, p, signals)
	out.stopWaitingForReaders()
	r.Status, r.Signal, r.StoppedBy, r.Interrupted = end.Status, end.Signal, stop, end.lost
	final := end.lost == nil && end.Signal == 0 && c.Final != nil && c.Final(end.Status)
	switch closed := out.closesWithin(grace); {
	case !final || closed:
	case stop != nil:
		r.Interrupted = errLeftBehind
	default:
		r.Interrupted = c.awaitOutput(ctx, out, signals)
	}
	if cause := context.Cause(ctx); errors.Is(cause, errInput) {
		r.Interrupted = cause
	}
	if !final || r.Interrupted != nil {
		p.kill()
		out.giveUpAfter(grace)
	}
	r.Stdout, r.Stderr, r.Overflowed = out.kept()
	return r, nil
}

// awaitExit also returns the last signal that asked the command to stop.
func awaitExit(ctx context.Context, p *process, signals <-chan os.Signal) (_ exit, stop os.Signal) {
	for {
		select {
		case end := <-p.exited:
			return end, stop
		case sig := <-signals:
			p.signal(sig)
			if Stops(sig) {
				stop = sig
			}
		case <-ctx.Done():
			p.kill()
			return exit{lost: context.Cause(ctx)}, stop
		}
	}
}

// awaitOutput waits for the processes that outlive the command to close its output. It returns
// an error if they are to be stopped before that.
func (c *Command) awaitOutput(ctx context.Context, out *output, signals <-chan os.Signal) error {
	if c.Lingering != nil {
		c.Lingering()
	}
	for {
		select {
		case <-out.closed:
			// A signal to a whole group may be what has ended them.
			if Pending(signals) != nil {
				return errLeftBehind
			}
			return nil
		case sig := <-signals:
			if Stops(sig) {
				return errLeftBehind
			}
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// Pending empties signals, and returns one of them that asks to stop, or nil.
func Pending(signals <-chan os.Signal) (stop os.Signal) {
	for {
		select {
		case sig := <-signals:
			if Stops(sig) {
				stop = sig
			}
		default:
			return stop
		}
	}
}

// Close lets go of what the job has left running, and waits until its output has been passed
// on. It returns why some could not be, unless the reader has merely gone.
func (r *Result) Close() error {
	r.process.leave()
	return r.output.flush()
}

// explain says why a program that exists could not be started.
func explain(path string, err error) error {
	switch {
	case errors.Is(err, syscall.ENOEXEC):
		return fmt.Errorf("%q: %w; a script needs a first line such as #!/bin/sh", path, err)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%q: %w; check the interpreter on its first line, and that the line does not end with CRLF", path, err)
	}
	return fmt.Errorf("%q: %w", path, err)
}
