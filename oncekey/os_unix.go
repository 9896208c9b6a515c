//go:build unix

package oncekey

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
)

// lock waits for an exclusive lock on a file, which exists only while somebody wants it.
func lock(path string) (unlock func(), err error) {
	for {
		file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|syscall.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, err
		}
		err = syscall.Flock(int(file.Fd()), syscall.LOCK_EX)
		// The last holder has removed the file that it had locked, and a lock on that keeps nobody out.
		if err == nil && isAt(file, path) {
			return func() {
				_ = os.Remove(path)
				_ = file.Close()
			}, nil
		}
		_ = file.Close()
		if err != nil && !errors.Is(err, syscall.EINTR) {
			return nil, err
		}
	}
}

func isAt(file *os.File, path string) bool {
	open, _ := file.Stat()
	named, _ := os.Stat(path)
	return os.SameFile(open, named)
}

// setAccess gives the draft a mode, and the owner of the old file if there is one. A service must
// still be able to read its file after root has added a key.
func setAccess(draft *os.File, mode fs.FileMode, old fs.FileInfo) error {
	info, err := draft.Stat()
	if err != nil {
		return err
	}
	if old != nil {
		has, wants := info.Sys().(*syscall.Stat_t), old.Sys().(*syscall.Stat_t)
		if has.Uid != wants.Uid || has.Gid != wants.Gid {
			if err := draft.Chown(int(wants.Uid), int(wants.Gid)); err != nil {
				return fmt.Errorf("it would lose its owner or group; run this as root: %w", err)
			}
		}
	}
	if info.Mode().Perm() == mode {
		return nil
	}
	return draft.Chmod(mode)
}

func renameDurably(from, to string) error {
	// Dir would misread ".." after a link.
	name, _ := filepath.Split(to)
	folder, err := os.Open(name + ".")
	if err != nil {
		return err
	}
	defer folder.Close()
	if err := os.Rename(from, to); err != nil {
		return err
	}
	return folder.Sync()
}
