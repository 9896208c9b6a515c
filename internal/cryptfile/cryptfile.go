// Package cryptfile encrypts a temporary file under a key that exists only in memory. What the
// disk keeps of the file, after it is closed or after a crash, nobody can read.
//
// The file is a row of chunks, each sealed by AES-256-GCM with a random nonce and bound to its
// number. The bytes that do not fill a chunk stay in memory.
package cryptfile

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"sync"
)

const chunkBytes = 32 << 10

// Storage holds the encrypted bytes. An [*os.File] is one.
type Storage interface {
	io.ReaderAt
	io.WriterAt
}

// A File is written from start to end, and read anywhere. It is safe for concurrent use.
type File struct {
	storage Storage
	aead    cipher.AEAD

	mu sync.Mutex
	// chunks counts those in storage, and tail has the bytes after them.
	chunks int64
	tail   []byte
	// sealed is room for one chunk as it is stored.
	sealed []byte
	// opened is the chunk that was read last, if it is not empty, and openedAt its number.
	opened   []byte
	openedAt int64
}

// New returns an empty file that has a key of its own.
func New(storage Storage) (*File, error) {
	key := make([]byte, 32)
	_, _ = rand.Read(key) // it never fails
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	aead, err := cipher.NewGCMWithRandomNonce(block)
	if err != nil {
		return nil, err
	}
	return &File{storage: storage, aead: aead, sealed: make([]byte, chunkBytes+aead.Overhead())}, nil
}

// Write appends all of p, or none of it.
func (f *File) Write(p []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	chunks, tail, rest := f.chunks, f.tail, p
	for len(tail)+len(rest) >= chunkBytes {
		taken := chunkBytes - len(tail)
		chunk := rest[:taken]
		if len(tail) > 0 {
			chunk = append(tail, chunk...) // this leaves the bytes of f.tail as they are
		}
		sealed := f.aead.Seal(f.sealed[:0], nil, chunk, place(chunks))
		if _, err := f.storage.WriteAt(sealed, chunks*int64(len(sealed))); err != nil {
			return 0, err
		}
		chunks, tail, rest = chunks+1, chunk[:0:0], rest[taken:]
	}
	if chunks > f.chunks {
		f.chunks, f.tail = chunks, f.tail[:0]
	}
	if cap(f.tail) == 0 && len(rest) > 0 {
		f.tail = make([]byte, 0, chunkBytes)
	}
	f.tail = append(f.tail, rest...)
	return len(p), nil
}

// ReadAt implements [io.ReaderAt]. It fails if the storage has been changed.
func (f *File) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, errors.New("reading a temporary file at a negative offset")
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	for n < len(p) {
		at := offset + int64(n)
		if at >= f.chunks*chunkBytes+int64(len(f.tail)) {
			return n, io.EOF
		}
		chunk, err := f.chunk(at / chunkBytes)
		if err != nil {
			return n, err
		}
		n += copy(p[n:], chunk[at%chunkBytes:])
	}
	return n, nil
}

func (f *File) chunk(number int64) (_ []byte, err error) {
	if number == f.chunks {
		return f.tail, nil
	}
	if number == f.openedAt && len(f.opened) > 0 {
		return f.opened, nil
	}
	if n, err := f.storage.ReadAt(f.sealed, number*int64(len(f.sealed))); n < len(f.sealed) {
		if errors.Is(err, io.EOF) { // which would pass for the end of the plaintext
			err = errors.New("it has been cut short")
		}
		return nil, fmt.Errorf("a temporary file cannot be read back: %w", err)
	}
	f.openedAt = number
	f.opened, err = f.aead.Open(f.opened[:0], nil, f.sealed, place(number))
	if err != nil {
		return nil, fmt.Errorf("a temporary file has been changed: %w", err)
	}
	return f.opened, nil
}

// place is the associated data of a chunk.
func place(number int64) []byte { return binary.BigEndian.AppendUint64(nil, uint64(number)) }
