package oncehttp

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
)

const (
	defaultMaxTempBytes = 4 << 30
	// tempStep is the unit in which a file claims room. It also bounds the number
	// of open files.
	tempStep = 1 << 20
	// maxVolumeReserve is the most that is left free on the folder's volume, where
	// a store may need it to record outcomes. A small volume keeps a quarter.
	maxVolumeReserve = 1 << 30
	// largeTempDir is where Unix systems keep temporary files that are too large
	// for a /tmp in memory.
	largeTempDir = "/var/tmp"
)

// defaultTempUsage is shared by all guards and clients that set no limit.
var defaultTempUsage tempUsage

type tempUsage struct {
	atomic.Int64
	claiming sync.Mutex // held from a check to the claim that it allows
}

// A tempDir is a folder for temporary files, and the limit of their size together.
type tempDir struct {
	path  string
	limit int64
	used  *tempUsage
	// encrypts means that each file is encrypted, under a key that only this process has.
	encrypts bool
}

// A volume describes the file system that holds a folder. It is zero where that
// cannot be told.
type volume struct {
	size, free int64
	inMemory   bool
}

// newTempDir takes the values of Options.TempDir and Options.MaxTempBytes.
func newTempDir(path string, limit int64) *tempDir {
	if path == "" {
		path = os.TempDir()
		if os.Getenv("TMPDIR") == "" && volumeOf(path).inMemory && writable(largeTempDir) {
			path = largeTempDir
		}
	}
	switch {
	case limit > 0:
		return &tempDir{path: path, limit: limit, used: new(tempUsage)}
	case volumeOf(path).inMemory:
		return &tempDir{path: path, limit: defaultMaxBufferedBytes, used: &defaultTempUsage}
	}
	return &tempDir{path: path, limit: defaultMaxTempBytes, used: &defaultTempUsage}
}

func writable(path string) bool {
	file, err := os.CreateTemp(path, "onceward-")
	if err != nil {
		return false
	}
	_ = file.Close() // nothing was written
	return os.Remove(file.Name()) == nil
}

// checkRoom returns an error that matches errNoRoom unless n more bytes would fit
// now, both within the limit and on the volume.
func (d *tempDir) checkRoom(n int64) error {
	if d.used.Load()+n > d.limit {
		return fmt.Errorf("%w: temporary files would pass their limit of %d bytes", errNoRoom, d.limit)
	}
	v := volumeOf(d.path)
	if v.size > 0 && v.free-n < min(v.size/4, maxVolumeReserve) {
		return fmt.Errorf("%w: the volume of %s is nearly full", errNoRoom, d.path)
	}
	return nil
}

// claim counts n bytes against the limit, if they fit.
func (d *tempDir) claim(n int64) error {
	d.used.claiming.Lock()
	defer d.used.claiming.Unlock()
	err := d.checkRoom(n)
	if err == nil {
		d.used.Add(n)
	}
	return err
}
