package wal

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

const (
	// Space is reused a segment at a time. The first segment holds no frames.
	segmentSize = 16 * blockSize
	firstLength = 2 * segmentSize
	// maxGrowth bounds the zeros that one group waits for.
	maxGrowth = 2 << 20
	maxLength = 256 << 20

	draftSuffix = ".draft"
)

// MaxRevisions is more than a log can have given out beyond those in its file.
const MaxRevisions = maxLength

// ErrNoPlace means that a frame was not written, and left no trace.
var ErrNoPlace = errors.New("the log has no place for the frame")

// Forbidden reports whether err means that a log may not be made or removed where it goes.
func Forbidden(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) || errors.Is(err, syscall.ENAMETOOLONG)
}

// Progress names a frame that is durable in a log.
type Progress struct {
	Log   layout.LogID
	Frame uint64
}

// Progress returns the last frame that was flushed, and whether the file has yet to take it.
func (j *Journal) Progress() (p Progress, unapplied bool) {
	l := j.log.Load()
	if l == nil {
		return Progress{}, false
	}
	p = Progress{Log: l.id, Frame: l.flushed.Load()}
	j.mu.RLock()
	defer j.mu.RUnlock()
	return p, p.Frame > j.applied
}

// Device is the open file of a log.
type Device interface {
	io.WriterAt
	io.Closer
	// Flush makes what was written durable, and the file's length too.
	Flush() error
}

type disk struct{ *os.File }

// log writes frames. It is not safe for concurrent use.
type log struct {
	id     layout.LogID
	device Device
	info   os.FileInfo
	newest segments
	end    int64 // of the last frame
	buf    []byte
	// flushed is the number of the last frame that is durable. Anybody may read it.
	flushed atomic.Uint64
}

// createLog builds an empty log under another name and moves it to path.
func createLog(path string, wrap func(Device) Device) (_ *log, err error) {
	draft := path + draftSuffix
	l := &log{newest: make(segments, firstLength/segmentSize), end: segmentSize}
	rand.Read(l.id[:])
	start := make([]byte, firstLength)
	seal(append(bigEndian.AppendUint32(append(start[:0], magic...), version), l.id[:]...))
	copy(start[blockSize:], lengthBlock(firstLength))

	defer func() {
		if err != nil {
			_ = os.Remove(draft) // the next writable Open tries again
		}
		if boltfile.IsNoRoom(err) {
			err = fmt.Errorf("%w: %w", driver.ErrFull, err)
		}
	}()
	file, err := os.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	shareAccess(file, strings.TrimSuffix(path, Suffix))
	if _, err = file.WriteAt(start, 0); err == nil {
		err = file.Sync()
	}
	// Windows does not rename a file that is open.
	if err := errors.Join(err, file.Close()); err != nil {
		return nil, err
	}
	if err := os.Rename(draft, path); err != nil {
		return nil, err
	}
	if err := boltfile.SyncFolder(path); err != nil {
		return nil, err
	}
	if err := l.open(path, wrap); err != nil {
		return nil, err
	}
	return l, nil
}

// reopenLog returns the recovered log, ready for its next frame. It comes after secure.
func (r *Recovery) reopenLog(path string, wrap func(Device) Device) (*log, error) {
	l := &log{id: r.binding.ID, newest: r.newest, end: segmentSize}
	l.flushed.Store(r.active.seq)
	if err := l.open(path, wrap); err != nil {
		return nil, err
	}
	if l.info.Size() > maxLength {
		return nil, errors.Join(ErrNoPlace, l.device.Close())
	}
	return l, nil
}

func (l *log) open(path string, wrap func(Device) Device) (err error) {
	if l.info, err = os.Stat(path); err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	l.device = wrap(disk{file})
	return nil
}

// segments has, for each segment of a log, the last frame that was written in it.
type segments []uint64

// note records that a frame was written.
func (s *segments) note(h header) {
	for i := h.at / segmentSize; i*segmentSize < h.at+h.size(); i++ {
		s.extend((i + 1) * segmentSize)
		(*s)[i] = max((*s)[i], h.seq)
	}
}

// extend adds free segments, up to the one in which a log of this length ends.
func (s *segments) extend(length int64) {
	for int64(len(*s))*segmentSize < length {
		*s = append(*s, 0)
	}
}

func lengthBlock(length int64) []byte {
	block := make([]byte, blockSize)
	seal(bigEndian.AppendUint64(block[:0], uint64(length)))
	return block
}

// append makes a frame durable, over frames before applied if need be, and returns
// the space that it took. After an error other than ErrNoPlace, nobody knows what
// the disk holds.
func (l *log) append(f *frame, applied uint64) (size int64, err error) {
	b := f.encode(l.buf)
	h := header{seq: f.seq, length: int64(len(b) - headerSize)}
	if h.at, err = l.place(h.size(), applied); err != nil {
		return 0, err
	}
	b = finish(b, l.id, h)
	if cap(b) <= 2*MaxFrameBytes {
		l.buf = b
	}
	if err := l.write(b, h.at); err != nil {
		return 0, err
	}
	if err := l.device.Flush(); err != nil {
		return 0, err
	}
	l.flushed.Store(f.seq)
	l.end = h.at + h.size()
	l.newest.note(h)
	return h.size(), nil
}

// write tells a refusal for lack of room from a failure. The same errno from a
// flush is a failure: the kernel may have dropped the pages.
func (l *log) write(b []byte, at int64) error {
	_, err := l.device.WriteAt(b, at)
	if boltfile.IsNoRoom(err) {
		return ErrNoPlace
	}
	return err
}

// place finds room for size bytes: after the last frame, or else in the first free
// segments, or else in new ones. Frame number applied is kept, so that the log
// always shows how far it has come.
func (l *log) place(size int64, applied uint64) (int64, error) {
	free := func(s int64) bool { return s < int64(len(l.newest)) && l.newest[s] < max(applied, 1) }
	s := roundUp(l.end, segmentSize) / segmentSize
	for s*segmentSize < l.end+size && free(s) {
		s++
	}
	if s*segmentSize >= l.end+size {
		return l.end, nil
	}
	start := int64(1)
	for s := start; s < int64(len(l.newest)); s++ {
		if !free(s) {
			start = s + 1
		} else if (s+1-start)*segmentSize >= size {
			return start * segmentSize, nil
		}
	}
	return start * segmentSize, l.grow(start*segmentSize + size)
}

// zeros is short because Linux caches a long write as one unit, which makes each
// small frame within it slower to write and flush.
var zeros [4 * blockSize]byte

// grow writes zeros, and does not merely reserve blocks, so that the flush of a
// frame has no metadata to write. The new length is recorded only once it is
// durable, and becomes durable itself with the first frame that depends on it.
func (l *log) grow(need int64) error {
	old := int64(len(l.newest)) * segmentSize
	length := roundUp(max(need, min(2*old, old+maxGrowth, maxLength)), segmentSize)
	if length > maxLength {
		return ErrNoPlace
	}
	for at := old; at < length; at += int64(len(zeros)) {
		if err := l.write(zeros[:min(int64(len(zeros)), length-at)], at); err != nil {
			return err
		}
	}
	if err := l.device.Flush(); err != nil {
		return err
	}
	if err := l.write(lengthBlock(length), blockSize); err != nil {
		return err
	}
	l.newest.extend(length)
	return nil
}
