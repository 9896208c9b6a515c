//go:build unix

package wal

import (
	"io/fs"
	"os"
	"syscall"
)

// shareAccess gives a new log the owner, group and mode of its file, so that whoever can open
// the file can replay the log. It does what it may: only root can give a file away, and
// some file systems have no owners or modes.
func shareAccess(log *os.File, filePath string) {
	info, err := os.Stat(filePath)
	if err != nil {
		return
	}
	const groupBits, otherBits fs.FileMode = 0o070, 0o007
	owner, mode := info.Sys().(*syscall.Stat_t), info.Mode().Perm()|0o600
	if log.Chown(-1, int(owner.Gid)) != nil {
		mode = mode&^groupBits | (mode&otherBits)<<3 // the log's group is a stranger to the file
	}
	_ = log.Chmod(mode)
	_ = log.Chown(int(owner.Uid), -1)
}
