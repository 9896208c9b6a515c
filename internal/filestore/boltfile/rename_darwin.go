package boltfile

import (
	"os"

	"golang.org/x/sys/unix"
)

// renameNew renames, unless to exists. A disk that cannot gives errors.ErrUnsupported.
func renameNew(from, to string) error {
	return os.NewSyscallError("rename", unix.RenamexNp(from, to, unix.RENAME_EXCL))
}
