package operator

import (
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"
)

// alias names path through a descriptor, which creates no file.
func alias(path string) (short string, release func(), err error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return "/proc/self/fd/" + strconv.Itoa(fd), func() { _ = unix.Close(fd) }, nil
}
