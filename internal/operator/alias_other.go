//go:build !linux

package operator

import (
	"fmt"
	"os"
	"path/filepath"
)

// alias names path through a link in a temporary folder.
func alias(path string) (short string, release func(), err error) {
	if _, err := os.Lstat(path); err != nil {
		return "", nil, err
	}
	folder, err := os.MkdirTemp("", "")
	if err == nil {
		short, release = filepath.Join(folder, "l"), func() { _ = os.RemoveAll(folder) }
		err = os.Symlink(path, short)
		if err == nil {
			return short, release, nil
		}
		release()
	}
	return "", nil, fmt.Errorf("%q is too long for a socket address, so keep the database at a shorter path: %w", path, err)
}
