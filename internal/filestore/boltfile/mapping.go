package boltfile

// bbolt maps the whole file, and a mapping that fails while the file grows leaves the
// database unusable. So address space is tried for first, and its lack counts as a full disk.

import (
	"runtime"
	"strconv"
)

const (
	minMapping = 32 << 20
	// Past mappingStep, bbolt's mapping grows by that much at a time. Below, it doubles.
	mappingStep = 1 << 30
	// heapSpace is the address space that a growing file leaves to the rest of the program.
	heapSpace = 256 << 20
)

// firstMapping is large where address space is free, because a remap waits for
// every reader. On Windows it would size the file.
func firstMapping(readOnly bool) int64 {
	if readOnly || runtime.GOOS == "windows" {
		return 0
	}
	if strconv.IntSize == 32 {
		return minMapping
	}
	// It takes a quarter at most: a compaction maps a second file, and the heap must grow too.
	size := int64(16 << 30)
	for size > minMapping && !canMap(4*size) {
		size /= 2
	}
	return size
}

// mappingFor returns the size of the mapping that bbolt makes for so many bytes.
func mappingFor(bytes int64) int64 {
	if bytes > mappingStep {
		return (bytes + mappingStep - 1) / mappingStep * mappingStep
	}
	size := int64(32 << 10)
	for size < bytes {
		size *= 2
	}
	return size
}

// mappable returns length, or less if a file that long could not be mapped. The caller is the writer.
func (v *volume) mappable(length int64) int64 {
	// bbolt remaps as soon as the last page touches the end of the mapping.
	next := mappingFor(length + v.opened.PageSize)
	if next > v.mapping && !canMap(next-v.mapping+heapSpace) {
		return v.mapping - v.opened.PageSize
	}
	v.mapping = max(v.mapping, next)
	return length
}

// RemapsOften reports whether the first mapping was small, so that any commit may wait for every reader.
func (f *File) RemapsOften() bool { return f.current.Load().smallMapping }
