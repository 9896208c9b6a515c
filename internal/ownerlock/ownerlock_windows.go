package ownerlock

import (
	"os"

	"golang.org/x/sys/windows"
)

// lockExclusively waits only for those who are looking at the lock.
func lockExclusively(file *os.File) error {
	return windows.LockFileEx(windows.Handle(file.Fd()), windows.LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, new(windows.Overlapped))
}

// tryLockShared does not conflict with others who look, so none is taken for the owner.
func tryLockShared(file *os.File) bool {
	return windows.LockFileEx(windows.Handle(file.Fd()), windows.LOCKFILE_FAIL_IMMEDIATELY, 0, 1, 0, new(windows.Overlapped)) == nil
}

// removeIfFree relies on Windows, which does not remove a file that its owner has open.
func removeIfFree(path string) { _ = os.Remove(path) }

// shareLike does nothing, because a file inherits its folder's access rules.
func shareLike(*os.File, string) {}
