package main

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"slices"
)

// delayFlushes runs a command, and any server that it starts, with each flush held up for flushDelay.
// The seccomp filter lets all other system calls run at full speed.
var delayFlushes = []string{
	"strace", "--follow-forks", "--seccomp-bpf", "--quiet=all", "--output=" + os.DevNull, "--signal=none", "--trace=fsync,fdatasync",
	fmt.Sprintf("--inject=fsync,fdatasync:delay_exit=%d", flushDelay.Microseconds()),
}

func wrap(wrapper []string, program string) *exec.Cmd {
	return exec.Command(wrapper[0], append(slices.Clone(wrapper[1:]), program)...)
}

// tryWrapper fails if the wrapper is not installed or not allowed.
func tryWrapper(wrapper []string) error {
	if output, err := wrap(wrapper, "true").CombinedOutput(); err != nil {
		return fmt.Errorf("%w %s", err, bytes.TrimSpace(output))
	}
	return nil
}

// checkDelay sees that no store got round the delay, as one that wrote with O_DSYNC would.
func (r *results) checkDelay() error {
	for at, s := range r.samples {
		if (at.benchCase == caseSlow || at.benchCase == caseSlowOne) && s.P50 < 2*flushDelay {
			return fmt.Errorf("%s made a pair in %s, so it did not wait for two delayed flushes", at.store, s.P50)
		}
	}
	return nil
}
