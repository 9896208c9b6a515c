package boltfile

import (
	"context"
	"os"
	"runtime"
	"time"
)

// freeStep is how much of a removed file is given back to the disk at a time.
const freeStep = 4 << 20

// Lingering keeps a file open while its name is removed. The disk frees a file when it is
// last closed, and to free a large one at once holds up the flushes of every other.
type Lingering struct{ file *os.File }

// Linger comes before the removal of path. If that cannot be opened, it is freed in the usual way.
func Linger(path string) Lingering {
	if runtime.GOOS == "windows" { // an open file cannot be removed there
		return Lingering{}
	}
	file, _ := os.OpenFile(path, os.O_RDWR, 0)
	return Lingering{file}
}

// Free shortens the file step by step, unless it still has a name, such as a hard link. Its
// removal must be durable, and nothing may be reading it. What is left after an error goes at Close.
func (l Lingering) Free(ctx context.Context) {
	info, err := l.file.Stat()
	if err != nil || !nameless(info) {
		return
	}
	for size := info.Size() - freeStep; size >= freeStep && ctx.Err() == nil; size -= freeStep {
		start := time.Now()
		if l.file.Truncate(size) != nil || l.file.Sync() != nil {
			return
		}
		time.Sleep(time.Since(start)) // others get half of the disk's time
	}
}

// Close lets go of the file.
func (l Lingering) Close() { _ = l.file.Close() }
