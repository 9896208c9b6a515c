package oncehttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/onceward/onceward/internal/cryptfile"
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

	data []byte   // the body, until it moves to file
	file *os.File // nil while the body is in memory
	// content is file, or what encrypts it.
	content interface {
		io.Writer
		io.ReaderAt
	}
	// size is how much of the file is written, and claimed how much temp counts for it.
	size, claimed int64
	unlinked      bool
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
		return b.appendToFile(p, 0)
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

// moveToFile moves the body to a file that has room for more bytes as well. Only its owner
// can read the file, and where the system allows it has no name, so that a crash leaves nothing.
func (b *buffer) moveToFile(more int) error {
	file, err := os.CreateTemp(b.temp.path, "onceward-body-")
	if err != nil {
		return fmt.Errorf("%w: %w", errNoRoom, err)
	}
	b.file, b.unlinked = file, os.Remove(file.Name()) == nil
	b.content = &plainFile{file: file}
	if b.temp.encrypts {
		b.content, err = cryptfile.New(file)
	}
	if err == nil {
		_, err = b.appendToFile(b.data, more)
	}
	if err != nil {
		b.removeFile()
		return err
	}
	b.memory.add(-cap(b.data))
	b.data = nil
	return nil
}

// appendToFile writes p, once it has claimed room for p and for more bytes.
func (b *buffer) appendToFile(p []byte, more int) (int, error) {
	if lacking := b.size + int64(len(p)+more) - b.claimed; lacking > 0 {
		step := max(lacking, min(tempStep, b.temp.limit-b.claimed))
		if err := b.temp.claim(step); err != nil {
			return 0, err
		}
		b.claimed += step
	}
	if _, err := b.content.Write(p); err != nil {
		return 0, fmt.Errorf("%w: %w", errNoRoom, err)
	}
	b.size += int64(len(p))
	return len(p), nil
}

// removeFile ignores errors, since nothing in the file is needed any more.
func (b *buffer) removeFile() {
	_ = b.file.Close()
	if !b.unlinked {
		_ = os.Remove(b.file.Name())
	}
	b.temp.used.Add(-b.claimed)
	b.file, b.content, b.size, b.claimed = nil, nil, 0, 0
}

// Len returns the number of bytes written.
func (b *buffer) Len() int64 { return b.size + int64(len(b.data)) }

// Reader returns a new reader of what has been written so far.
func (b *buffer) Reader() *io.SectionReader {
	if b.file != nil {
		return io.NewSectionReader(b.content, 0, b.size)
	}
	return io.NewSectionReader(bytes.NewReader(b.data), 0, int64(len(b.data)))
}

// Bytes returns the whole body, which the caller must not modify. A body in a
// file is read into new memory, which the caller must have claimed.
func (b *buffer) Bytes() ([]byte, error) {
	if b.file == nil {
		return b.data, nil
	}
	data := make([]byte, b.size)
	_, err := io.ReadFull(b.Reader(), data)
	return data, err
}

// InMemory reports whether Bytes needs no new memory.
func (b *buffer) InMemory() bool { return b.file == nil }

// Close gives back the memory or removes the file, and leaves the buffer empty.
func (b *buffer) Close() {
	if b.file != nil {
		b.removeFile()
	}
	b.memory.add(-cap(b.data))
	b.data = nil
}

// A plainFile appends all of a write or none of it, as a [cryptfile.File] does.
type plainFile struct {
	file *os.File
	size int64
}

func (f *plainFile) Write(p []byte) (int, error) {
	if _, err := f.file.WriteAt(p, f.size); err != nil {
		return 0, err
	}
	f.size += int64(len(p))
	return len(p), nil
}

func (f *plainFile) ReadAt(p []byte, offset int64) (int, error) { return f.file.ReadAt(p, offset) }
