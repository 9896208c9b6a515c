package boltfile

import (
	"go.etcd.io/bbolt"
	"golang.org/x/sys/unix"
)

// unmapPages is only advice, so its error is ignored. The mapping is shared and read-only,
// is at least as long as the file's pages, and cannot move while tx is open.
func unmapPages(tx *bbolt.Tx) {
	_, _, _ = unix.Syscall(unix.SYS_MADVISE, tx.DB().Info().Data, uintptr(tx.Size()), unix.MADV_DONTNEED)
}
