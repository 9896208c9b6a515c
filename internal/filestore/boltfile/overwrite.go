package boltfile

// The lock keeps out other stores, but not cp. A file that was copied over keeps its inode,
// so it is told by its content: the newest header is no longer the one that was last
// written, or the file has become shorter.

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"time"

	"github.com/onceward/onceward/driver"
)

var errOverwritten = fmt.Errorf("%w: the file was overwritten or cut short while it was open; "+
	"stop the service, and only then put a backup in its place", driver.ErrDamaged)

// verifyAfter is how long a transaction may take before the file is verified again for its commit.
const verifyAfter = time.Millisecond

// header is the part of a commit's header page that bbolt uses.
type header struct {
	commit int64
	bytes  [80]byte
}

func (v *volume) readHeader(commit int64) (header, error) {
	h := header{commit: commit}
	_, err := v.handle.ReadAt(h.bytes[:], commit%2*v.opened.PageSize)
	if errors.Is(err, io.EOF) {
		return h, errOverwritten
	}
	return h, err
}

// checkIntact returns an error unless the file is as the last commit left it. It may run
// beside a commit, which writes the other of the two header pages.
func (v *volume) checkIntact() error {
	last, held := v.header.Load(), v.held.Load()
	found, err := v.readHeader(last.commit)
	if err != nil {
		return err
	}
	length, err := v.handle.Seek(0, io.SeekEnd) // all reads and writes give their own offset
	if err != nil {
		return err
	}
	overtaken := v.header.Load() != last // by a commit, which has checked for itself
	if !overtaken && found != *last || length < held {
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
	v.header.Store(&next)
	return nil
}

// verify stops all use of a file that was overwritten.
func (f *File) verify(v *volume) error {
	err := v.checkIntact()
	switch {
	case err == nil, v != f.current.Load(): // Replace has put a new file in its place
		return nil
	case errors.Is(err, fs.ErrClosed):
		return driver.ErrClosed
	}
	return f.fail(err)
}

// Intact returns the error that every write gets after a failure, and first looks whether
// the file was overwritten. It waits for no write.
func (f *File) Intact() error {
	if err := f.Failed(); err != nil {
		return err
	}
	if f.wreck != nil {
		return nil //nolint:nilerr // a wreck may be replaced, and is not as any commit left it
	}
	return f.verify(f.current.Load())
}
