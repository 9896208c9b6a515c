package boltfile

import (
	"io/fs"
	"math"
	"os"

	"golang.org/x/sys/windows"
)

// lockExclusively and copyAccess serve Replace and renameInTurn, which never run on Windows.
func lockExclusively(*os.File) error         { return nil }
func copyAccess(*os.File, fs.FileInfo) error { return nil }

// unlock frees the byte that bbolt locks.
func unlock(file *os.File) {
	_ = windows.UnlockFileEx(windows.Handle(file.Fd()), 0, 1, 0, &windows.Overlapped{Offset: math.MaxUint32, OffsetHigh: math.MaxUint32})
}

// renameNew renames, unless to exists.
func renameNew(from, to string) error {
	source, err := windows.UTF16PtrFromString(from)
	if err != nil {
		return err
	}
	target, err := windows.UTF16PtrFromString(to)
	if err != nil {
		return err
	}
	return os.NewSyscallError("rename", windows.MoveFileEx(source, target, windows.MOVEFILE_WRITE_THROUGH))
}

// Windows limits neither the size of a process's files nor its address space.
func fileSizeLimit() int64 { return math.MaxInt64 }
func canMap(int64) bool    { return true }

// nameless is false, since an open file keeps its name.
func nameless(fs.FileInfo) bool { return false }
