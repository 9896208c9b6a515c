package oncehttp

import (
	"fmt"
	"os"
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
var defaultTempUsage atomic.Int64

// A tempDir hands out temporary files, and limits their size together.
type tempDir struct {
	path  string
	limit int64
	used  *atomic.Int64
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
		return &tempDir{path: path, limit: limit, used: new(atomic.Int64)}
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
	for {
		used := d.used.Load()
		if err := d.checkRoom(n); err != nil {
			return err
		}
		if used+n <= d.limit && d.used.CompareAndSwap(used, used+n) {
			return nil
		}
	}
}

// create returns an empty file with room for size bytes. Only its owner can read
// it, and where the system allows it has no name, so that a crash leaves nothing.
func (d *tempDir) create(size int64) (*tempFile, error) {
	f := &tempFile{dir: d}
	if err := f.reserve(size); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(d.path, "onceward-body-")
	if err != nil {
		d.used.Add(-f.claimed)
		return nil, fmt.Errorf("%w: %w", errNoRoom, err)
	}
	f.file = file
	f.unlinked = os.Remove(file.Name()) == nil
	return f, nil
}

// A tempFile is a file that is only appended to, and is counted by its tempDir.
type tempFile struct {
	dir           *tempDir
	file          *os.File
	unlinked      bool
	size, claimed int64
}

// reserve claims room for the file to reach size bytes.
func (f *tempFile) reserve(size int64) error {
	if size <= f.claimed {
		return nil
	}
	more := max(size-f.claimed, min(tempStep, f.dir.limit-f.claimed))
	if err := f.dir.claim(more); err != nil {
		return err
	}
	f.claimed += more
	return nil
}

// Write appends all of p, or none of it with an error that matches errNoRoom.
func (f *tempFile) Write(p []byte) (int, error) {
	if err := f.reserve(f.size + int64(len(p))); err != nil {
		return 0, err
	}
	if _, err := f.file.WriteAt(p, f.size); err != nil {
		return 0, fmt.Errorf("%w: %w", errNoRoom, err)
	}
	f.size += int64(len(p))
	return len(p), nil
}

// Close removes the file. Nothing in it is needed any more, so errors are ignored.
func (f *tempFile) Close() {
	_ = f.file.Close()
	if !f.unlinked {
		_ = os.Remove(f.file.Name())
	}
	f.dir.used.Add(-f.claimed)
}
