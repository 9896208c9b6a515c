package boltfile

import (
	"errors"
	"io/fs"
	"time"

	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/windows"
)

// lockOut waits until nobody has the file open. It holds nothing, because Windows
// itself refuses to replace or remove a file that somebody opens later.
func lockOut(path string, wait time.Duration) (release func(), err error) {
	const pause = 50 * time.Millisecond
	name, err := windows.UTF16PtrFromString(path)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(wait); ; time.Sleep(pause) {
		handle, err := windows.CreateFile(name, windows.GENERIC_READ, 0, nil, windows.OPEN_EXISTING, 0, 0)
		switch {
		case err == nil:
			return func() {}, windows.CloseHandle(handle)
		case !errors.Is(err, windows.ERROR_SHARING_VIOLATION):
			return nil, &fs.PathError{Op: "open", Path: path, Err: err}
		case !time.Now().Before(deadline):
			return nil, explain(bolterrors.ErrTimeout)
		}
	}
}
