//go:build unix

package ownerlock

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// lockExclusively waits only for those who are looking at the lock.
func lockExclusively(file *os.File) error {
	for {
		if err := unix.Flock(int(file.Fd()), unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// tryLockShared does not conflict with others who look, so none is taken for the owner.
func tryLockShared(file *os.File) bool {
	return unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB) == nil
}

// removeIfFree keeps the file locked while it removes it, so that an owner who has just
// created it notices.
func removeIfFree(path string) {
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	if tryLockShared(file) {
		_ = os.Remove(path)
	}
}

// shareLike lets whoever can open the store look at the lock, such as a service's user after
// a job of root's. Whoever cannot look takes the owner for alive.
func shareLike(file *os.File, store string) {
	info, err := os.Stat(store)
	if err != nil {
		return
	}
	owner := info.Sys().(*syscall.Stat_t)
	// Only root may give a file away, but a member of the group may set that.
	_ = file.Chown(-1, int(owner.Gid))
	_ = file.Chown(int(owner.Uid), -1)
	_ = file.Chmod(info.Mode().Perm())
}
