package boltfile

import "golang.org/x/sys/unix"

// prefetch starts a read, and does not wait for it.
func (v *volume) prefetch(offset, length int64) {
	_ = unix.Fadvise(int(v.handle.Fd()), offset, length, unix.FADV_WILLNEED)
}
