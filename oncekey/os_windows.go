package oncekey

import (
	"errors"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/windows"
)

// lock waits until it alone has a file open, which goes when it is closed.
func lock(path string) (unlock func(), err error) {
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	var handle windows.Handle
	err = whileInUse(func() (err error) {
		handle, err = windows.CreateFile(name, windows.GENERIC_WRITE, 0, nil, windows.OPEN_ALWAYS, windows.FILE_FLAG_DELETE_ON_CLOSE, 0)
		return err
	})
	if err != nil {
		return nil, err
	}
	return func() { _ = windows.CloseHandle(handle) }, nil
}

// setAccess does nothing, because a file inherits its folder's access rules.
func setAccess(*os.File, fs.FileMode, fs.FileInfo) error { return nil }

func renameDurably(from, to string) error {
	source, err := windows.UTF16PtrFromString(from)
	if err != nil {
		return err
	}
	target, err := windows.UTF16PtrFromString(to)
	if err != nil {
		return err
	}
	return whileInUse(func() error {
		return windows.MoveFileEx(source, target, windows.MOVEFILE_REPLACE_EXISTING|windows.MOVEFILE_WRITE_THROUGH)
	})
}

// whileInUse repeats a call for up to ten seconds while another process has its file open. Windows
// says "access denied" of a file that is being removed, or that is open and would be replaced.
func whileInUse(call func() error) error {
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		err := call()
		inUse := errors.Is(err, windows.ERROR_SHARING_VIOLATION) || errors.Is(err, windows.ERROR_ACCESS_DENIED)
		if !inUse || time.Since(start) > 10*time.Second {
			return err
		}
	}
}
