package boltfile

import (
	"io/fs"
	"syscall"

	"golang.org/x/sys/unix"
)

// SurelyNames reports whether path names the file that info describes. False means that os.Stat must decide.
//
// It is for a check before each write, and so does not ask for the file's times. Once those are
// read, Linux gives the next write a new time however soon it comes, and on some file systems its
// flush must then write the inode too.
func SurelyNames(path string, info fs.FileInfo) bool {
	var named unix.Statx_t
	if unix.Statx(unix.AT_FDCWD, path, 0, unix.STATX_INO, &named) != nil || named.Mask&unix.STATX_INO == 0 {
		return false
	}
	held, ok := info.Sys().(*syscall.Stat_t)
	return ok && named.Ino == held.Ino && unix.Mkdev(named.Dev_major, named.Dev_minor) == uint64(held.Dev) //nolint:unconvert // Dev has 32 bits on MIPS
}
