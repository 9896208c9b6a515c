//go:build unix

package job

import (
	"os"
	"os/signal"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Catch delivers the signals that a job is sent to a channel, until stop is called. It also
// makes a write to a closed pipe an error, where it would end the process.
func Catch() (_ <-chan os.Signal, stop func()) {
	signals, pipes := make(chan os.Signal, 16), make(chan os.Signal, 1)
	for _, sig := range []os.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2} {
		if !signal.Ignored(sig) { // as under nohup, which the command must inherit
			signal.Notify(signals, sig)
		}
	}
	signal.Notify(pipes, syscall.SIGPIPE)
	return signals, func() { signal.Stop(signals) }
}

// Stops reports whether a signal that [Catch] delivers asks the job to stop.
func Stops(sig os.Signal) bool { return sig != syscall.SIGUSR1 && sig != syscall.SIGUSR2 }

// Interrupt ends this process by SIGINT, unless that is caught or ignored. A shell leaves its
// script after Ctrl-C only if the command that it ran has died of it.
func Interrupt() {
	_ = syscall.Kill(os.Getpid(), syscall.SIGINT)
	time.Sleep(grace) // another thread may be the one to get it
}

func hasTerminal() bool {
	_, err := foregroundGroup()
	return err == nil
}

// fromKeyboard reports whether the terminal can have sent sig, and so has sent it to the
// command as well. Many programs take a second one as the order to give up cleaning up.
func fromKeyboard(sig os.Signal) bool {
	if sig != syscall.SIGINT && sig != syscall.SIGQUIT {
		return false
	}
	group, err := foregroundGroup()
	return err == nil && group == syscall.Getpgrp()
}

func foregroundGroup() (int, error) {
	terminal, err := os.OpenFile("/dev/tty", os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return 0, err
	}
	defer terminal.Close()
	return unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPGRP)
}
