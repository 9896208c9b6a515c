//go:build unix

package boltfile

import (
	"errors"
	"io/fs"
	"math"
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

// fileSizeLimit returns the offset past which this process may not write.
func fileSizeLimit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_FSIZE, &limit) != nil {
		return math.MaxInt64
	}
	return int64(min(limit.Cur, math.MaxInt64))
}

// canMap reports whether the process has so much address space left.
func canMap(bytes int64) bool {
	if bytes > math.MaxInt {
		return false
	}
	if left, known := addressSpaceLeft(); known {
		return bytes <= left
	}
	space, err := unix.Mmap(-1, 0, int(bytes), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return err == nil && unix.Munmap(space) == nil
}

// nameless reports whether an open file has no name left in any folder.
func nameless(info fs.FileInfo) bool { return info.Sys().(*syscall.Stat_t).Nlink == 0 }
