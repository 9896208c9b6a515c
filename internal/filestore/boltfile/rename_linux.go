package boltfile

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// renameNew renames, unless to exists. A disk that cannot gives errors.ErrUnsupported.
func renameNew(from, to string) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EINVAL) {
		return errors.ErrUnsupported
	}
	return os.NewSyscallError("rename", err)
}
