package wal

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Flush leaves out the file's times, which would cost a commit of the file system.
func (d disk) Flush() error {
	for {
		if err := unix.Fdatasync(int(d.Fd())); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fdatasync", err)
		}
	}
}
