package boltfile

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// allocate gives blocks to a part of the file that holds no data, and lengthens the file if need be.
func allocate(file *os.File, from, length int64) error {
	for {
		err := unix.Fallocate(int(file.Fd()), 0, from, length)
		if errors.Is(err, errors.ErrUnsupported) {
			return writeZeros(file, from, length)
		}
		if !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("fallocate", err)
		}
	}
}
