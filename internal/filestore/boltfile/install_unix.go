//go:build unix

package boltfile

import (
	"errors"
	"os"
	"time"

	"github.com/onceward/onceward/driver"
)

// lockOut takes a writer's lock on the file that path names, whatever that file holds.
func lockOut(path string, wait time.Duration) (release func(), err error) {
	const pause = 50 * time.Millisecond
	deadline := time.Now().Add(wait)
	for {
		file, err := os.OpenFile(path, os.O_RDWR, 0)
		if err != nil {
			return nil, err
		}
		if err = lockExclusively(file); err == nil {
			err = (&volume{handle: file}).named(path)
		}
		if err == nil {
			return func() { _ = file.Close() }, nil
		}
		_ = file.Close()
		switch {
		case errors.Is(err, errReplaced):
		case errors.Is(err, driver.ErrLocked) && time.Now().Before(deadline):
			time.Sleep(pause)
		default:
			return nil, err
		}
	}
}
