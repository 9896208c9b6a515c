//go:build unix

package boltfile

import (
	"errors"
	"io/fs"
	"os"
	"syscall"

	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"
)

// lockExclusively takes a writer's lock without waiting, in place of any shared one.
func lockExclusively(file *os.File) error {
	err := unix.Flock(int(file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return explain(bolterrors.ErrTimeout)
	}
	return err
}

func unlock(file *os.File) { _ = unix.Flock(int(file.Fd()), unix.LOCK_UN) }

// copyAccess changes only what differs, because FAT refuses any change.
func copyAccess(file *os.File, like fs.FileInfo) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if have, want := info.Sys().(*syscall.Stat_t), like.Sys().(*syscall.Stat_t); have.Uid != want.Uid || have.Gid != want.Gid {
		if err := file.Chown(int(want.Uid), int(want.Gid)); err != nil {
			return err
		}
	}
	if info.Mode() == like.Mode() {
		return nil
	}
	return file.Chmod(like.Mode())
}
