package oncehttp

import (
	"bytes"
	"errors"
	"io"
)

// maxMemoryFallback is the largest body that stays in memory when it cannot have
// a temporary file, as in a container with no writable folder.
const maxMemoryFallback = 16 << 20

// errNoRoom is matched by the error of a write for which there is no room now.
var errNoRoom = errors.New("there is no room to buffer the body")

// A buffer holds one body: a small one in memory, and a large one in a temporary
// file. It must be closed. Readers may run concurrently once writing has ended.
type buffer struct {
	memory *share
	temp   *tempDir
	// expected is the likely final size, or zero. It only saves copying.
	expected int64

	data []byte    // the body, until it moves to file
	file *tempFile // nil while the body is in memory
}

func newBuffer(memory *share, temp *tempDir) *buffer {
	return &buffer{memory: memory, temp: temp}
}

// expect notes the body's declared size, and fails with errNoRoom if that cannot fit now.
func (b *buffer) expect(size int64) error {
	b.expected = size
	if size > maxMemoryFallback {
		return b.temp.checkRoom(size)
	}
	return nil
}

// Write appends all of p, or none of it with an error that matches errNoRoom.
// It never waits for room.
func (b *buffer) Write(p []byte) (int, error) {
	if b.file == nil {
		size := len(b.data) + len(p)
		fitsAlready := size <= cap(b.data)
		if !fitsAlready && (size > smallShare || !b.grow(size)) {
			err := b.moveToFile(len(p))
			if err != nil && (size > maxMemoryFallback || !b.grow(size)) {
				return 0, err
			}
		}
	}
	if b.file != nil {
		return b.file.Write(p)
	}
	b.data = append(b.data, p...)
	return len(p), nil
}

// grow makes room in memory for size bytes, if the budget allows.
func (b *buffer) grow(size int) bool {
	capacity := max(size, 2*cap(b.data))
	if size <= smallShare {
		capacity = min(capacity, smallShare)
	}
	if b.expected >= int64(size) {
		capacity = int(min(int64(capacity), b.expected))
	}
	// Large bodies must leave the room in which one of them can be parsed.
	headroom := 0
	if size > smallShare {
		headroom = int(b.memory.budget.limit / 4)
	}
	if !b.memory.take(capacity - cap(b.data) + headroom) {
		return false
	}
	b.memory.add(-headroom)
	b.data = append(make([]byte, 0, capacity), b.data...)
	return true
}

// moveToFile moves the body to a file that has room for more bytes as well.
func (b *buffer) moveToFile(more int) error {
	file, err := b.temp.create(int64(len(b.data) + more))
	if err != nil {
		return err
	}
	if _, err := file.Write(b.data); err != nil {
		file.Close()
		return err
	}
	b.memory.add(-cap(b.data))
	b.data, b.file = nil, file
	return nil
}

// Len returns the number of bytes written.
func (b *buffer) Len() int64 {
	if b.file != nil {
		return b.file.size
	}
	return int64(len(b.data))
}

// Reader returns a new reader of what has been written so far.
func (b *buffer) Reader() *io.SectionReader {
	if b.file != nil {
		return io.NewSectionReader(b.file.file, 0, b.file.size)
	}
	return io.NewSectionReader(bytes.NewReader(b.data), 0, int64(len(b.data)))
}

// Bytes returns the whole body, which the caller must not modify. A body in a
// file is read into new memory, which the caller must have claimed.
func (b *buffer) Bytes() ([]byte, error) {
	if b.file == nil {
		return b.data, nil
	}
	data := make([]byte, b.file.size)
	_, err := io.ReadFull(b.Reader(), data)
	return data, err
}

// InMemory reports whether Bytes needs no new memory.
func (b *buffer) InMemory() bool { return b.file == nil }

// Close gives back the memory or removes the file, and leaves the buffer empty.
func (b *buffer) Close() {
	if b.file != nil {
		b.file.Close()
	}
	b.memory.add(-cap(b.data))
	b.data, b.file = nil, nil
}
