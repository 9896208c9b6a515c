package boltfile

// The lock keeps out other stores, but not cp. A file that was copied over keeps its inode,
// so it is told by its content: the newest header is no longer the one that was last
// written, or the file has become shorter.

import (
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/onceward/onceward/internal/storage"
)

var errOverwritten = fmt.Errorf("%w: the file was overwritten or cut short while it was open; "+
	"stop the service, and only then put a backup in its place", storage.ErrDamaged)

// verifyAfter is how long a transaction may take before the file is verified again for its commit.
const verifyAfter = time.Millisecond

// header is the part of a header page that bbolt uses.
type header [80]byte

func (v *volume) readHeader(commit int64) (h header, err error) {
	_, err = v.handle.ReadAt(h[:], commit%2*v.opened.PageSize)
	if errors.Is(err, io.EOF) {
		return h, errOverwritten
	}
	return h, err
}

// checkIntact returns an error unless the file is as the last commit left it. The caller is the writer.
func (v *volume) checkIntact() error {
	h, err := v.readHeader(v.durable.Load())
	if err != nil {
		return err
	}
	length, err := v.handle.Seek(0, io.SeekEnd) // all reads and writes give their own offset
	if err != nil {
		return err
	}
	if h != v.header || length < v.held.Load() {
		return errOverwritten
	}
	return nil
}

// noteCommit remembers the header that a commit has just written, unless the file was
// overwritten meanwhile. It comes before the commit counts as durable.
func (v *volume) noteCommit() error {
	next, err := v.readHeader(v.durable.Load() + 1)
	if err != nil {
		return err
	}
	if err := v.checkIntact(); err != nil {
		return err
	}
	v.header = next
	return nil
}

// verify stops all use of a file that was overwritten. The caller is the writer.
func (f *File) verify(v *volume) error {
	if err := v.checkIntact(); err != nil {
		return f.fail(err)
	}
	return nil
}

// Intact returns the error that every write gets after a failure, and first looks whether
// the file was overwritten. It does not wait: a write that is under way looks for itself.
func (f *File) Intact() error {
	select {
	case f.writer <- struct{}{}:
		defer func() { <-f.writer }()
	default:
		return f.Failed()
	}
	if f.closed {
		return storage.ErrClosed
	}
	if err := f.Failed(); err != nil || f.wreck != nil {
		return err
	}
	return f.verify(f.current.Load())
}
