package wal

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"

	"github.com/onceward/onceward/driver"
	"github.com/onceward/onceward/internal/filestore/boltfile"
	"github.com/onceward/onceward/internal/filestore/layout"
)

// Suffix makes the name of a log from that of its file.
const Suffix = "-journal"

// ErrMissing means that there is no log, and the file needs one.
var ErrMissing = errors.New("if it is gone for good, `onceward purge --damaged` gives those writes up")

// Recovery is what a log holds and its file does not.
type Recovery struct {
	// Head is that of the last frame, or the file's if there is none.
	Head layout.Head
	// Torn means that a last frame was begun and is not whole.
	Torn bool

	binding layout.Binding
	overlay
	// last is the last frame as it was read, if it is whole and nothing shows that it was flushed.
	last storedFrame
	// version and newest are what it takes to go on with the log.
	version uint32
	newest  segments
}

// storedFrame is a frame's bytes, in the format of its log. It is empty if there is no frame.
type storedFrame struct {
	header
	bytes []byte
}

func (f storedFrame) body() []byte { return f.bytes[headerSize:][:f.length] }

func newRecovery(b layout.Binding, head layout.Head) *Recovery {
	return &Recovery{Head: head, binding: b, overlay: overlay{active: newGeneration(b.Applied, 0)}}
}

// Orphan returns an error if there is a log at path, for a file that does not exist.
func Orphan(path string) error {
	if _, err := os.Stat(path); err == nil {
		return foreign(path, "has lost its file", layout.Binding{})
	}
	return nil
}

// Recover checks the log at path against its file, which is locked, and reads the
// frames that the file lacks. It changes nothing.
func Recover(path string, b layout.Binding, head layout.Head) (*Recovery, error) {
	r := newRecovery(b, head)
	info, err := os.Stat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist) && b.Needed:
		return nil, fmt.Errorf("%w; %w", damaged(path, "is missing"), ErrMissing)
	case errors.Is(err, fs.ErrNotExist):
		return r, nil
	case err != nil:
		return nil, err
	case !info.Mode().IsRegular():
		return nil, foreign(path, "is a folder or a device", b)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return r, r.read(path, file, info.Size())
}

func damaged(path, what string) error {
	return fmt.Errorf("%w: the journal %q, which holds the file's latest writes, %s; "+
		"put back the one that was with the file, or restore a backup", driver.ErrDamaged, path, what)
}

func foreign(path, what string, b layout.Binding) error {
	advice := "if you restored a backup or want to start anew, remove it; otherwise put back its own file"
	if b.Needed {
		advice = "put back the journal that was with the file, or restore a backup"
	}
	return fmt.Errorf("%w: %q, where the file's journal goes, %s; %s", driver.ErrForeignFile, path, what, advice)
}

func (r *Recovery) read(path string, file io.ReaderAt, size int64) error {
	b := r.binding
	id, err := r.readStart(path, file, size)
	if err != nil {
		return err
	}
	if id == b.ID && !b.Needed {
		// It was applied, and a crash came before its removal. The commit that let go
		// of it may not be durable, so that is made again first.
		r.binding.Needed = true
		return nil
	}
	headers, last, err := r.findFrames(file, size, id, b.Applied)
	switch {
	case err != nil:
		return err
	case !b.Needed && last == 0:
		return nil // it was made, and a crash came before its first use
	case id != b.ID:
		return foreign(path, "is the journal of another file, or of another time", b)
	}

	for seq := b.Applied + 1; seq <= last; seq++ {
		f, stored, err := readFrame(file, headers[seq])
		switch {
		case errors.Is(err, errTwoFrames):
			return damaged(path, fmt.Sprintf("has two frames with the number %d", seq))
		case err != nil:
			return err
		case f == nil && seq == last:
			r.Torn = true
			continue
		case f == nil:
			// A later frame was begun, so this one had been flushed.
			return damaged(path, fmt.Sprintf("has lost frame %d of %d", seq, last))
		case !follows(f, r.Head.Revision) && (seq != b.Applied+1 || seq > b.Applying):
			// A checkpoint that has begun has proved that it follows, and a repair of
			// the file may since have counted the revisions that it had moved.
			return damaged(path, fmt.Sprintf("does not follow from the file at frame %d", seq))
		}
		if seq == last {
			r.last = stored
		}
		r.add(f, stored.size())
		r.Head = f.head
		if seq == b.Applying {
			r.freeze()
		}
	}
	// Damage to the last frame does no harm once it is applied.
	if last+1 < b.Applied || r.active.seq < b.Applying {
		return damaged(path, "is older than the file")
	}
	return nil
}

// Require returns an error if the log at path ends before frame flushed, which the file
// has recorded as durable.
func (r *Recovery) Require(path string, flushed uint64) error {
	if r.active.seq < flushed {
		return damaged(path, fmt.Sprintf("has lost its end or is an older copy, with %d frames of at least %d", r.active.seq, flushed))
	}
	if r.last.seq <= flushed {
		r.last = storedFrame{} // writing it again could only tear it
	}
	return nil
}

// secure makes the last frame durable before anything rests on it. Its writer may
// have been killed before the flush, or the flush may have failed, after which the
// kernel shows a page that it will never write. So the frame is written again: at
// the end of the log, where tearing it harms nothing, or in place if there is no room.
func (r *Recovery) secure(path string) (err error) {
	if r.last.bytes == nil {
		return nil
	}
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	end, err := file.Seek(0, io.SeekEnd)
	if err != nil {
		return err
	}
	b := r.last.bytes[:int64(headerSize)+r.last.length]
	for _, at := range []int64{roundUp(end, blockSize), r.last.at} {
		h := header{at: at, seq: r.last.seq, length: r.last.length}
		_, err = file.WriteAt(finish(b, r.binding.ID, h), at)
		if err == nil {
			r.newest.note(h)
		}
		if !boltfile.IsNoRoom(err) {
			break
		}
	}
	if err != nil && !boltfile.IsNoRoom(err) {
		return err
	}
	return disk{file}.Flush()
}

// readStart checks the first two blocks, and returns the log's ID.
func (r *Recovery) readStart(path string, file io.ReaderAt, size int64) (layout.LogID, error) {
	const idAt = len(magic) + 4
	b := r.binding
	start := make([]byte, 2*blockSize)
	if _, err := file.ReadAt(start, 0); err != nil && !errors.Is(err, io.EOF) {
		return layout.LogID{}, err
	}
	if !bytes.HasPrefix(start, []byte(magic)) || !sealed(start[:idAt+len(layout.LogID{})+crc32.Size]) {
		if b.Needed {
			return layout.LogID{}, damaged(path, "has no sound header")
		}
		return layout.LogID{}, foreign(path, "is no journal", b)
	}
	r.version = bigEndian.Uint32(start[len(magic):])
	if r.version > version {
		return layout.LogID{}, fmt.Errorf("%w: the journal %q has format %d, and this release reads %d; upgrade", driver.ErrNewerFile, path, r.version, version)
	}
	length := uint64(firstLength)
	if recorded := start[blockSize:][:8+crc32.Size]; sealed(recorded) { // or else it was torn
		length = bigEndian.Uint64(recorded)
	}
	if b.Needed && uint64(size) < length {
		return layout.LogID{}, damaged(path, fmt.Sprintf("is truncated, with %d bytes of %d", size, length))
	}
	return layout.LogID(start[idAt:]), nil
}

// findFrames looks at every block. It returns the headers of the frames after
// applied, and the last frame that was begun. A number has several headers if a
// write of it was refused halfway or torn, or if secure has copied it.
func (r *Recovery) findFrames(file io.ReaderAt, size int64, id layout.LogID, applied uint64) (headers map[uint64][]header, last uint64, err error) {
	headers = map[uint64][]header{}
	r.newest.extend(size)
	in := bufio.NewReaderSize(io.NewSectionReader(file, 0, size), 4*segmentSize)
	block := make([]byte, blockSize)
	for at := int64(0); at+blockSize <= size; at += blockSize {
		if _, err := io.ReadFull(in, block); err != nil {
			return nil, 0, err
		}
		if h, ok := parseHeader(block, id, at); ok {
			last = max(last, h.seq)
			if at+h.size() > size {
				continue
			}
			r.newest.note(h)
			if h.seq > applied {
				headers[h.seq] = append(headers[h.seq], h)
			}
		} else if at > 0 && spoiltHeader(block, id) {
			r.Torn = true // if it was any other frame that is needed, read finds the gap
		}
	}
	return headers, last, nil
}

// spoiltHeader reports whether block starts with a header in which either the ID or the rest is wrong.
func spoiltHeader(block []byte, id layout.LogID) bool {
	var mended [headerSize]byte
	copy(mended[:], block)
	copy(mended[:], id[:])
	return bytes.HasPrefix(block, id[:]) != sealed(mended[:])
}

// errTwoFrames means that a frame which once read as torn, and whose number was given again, now reads as whole.
var errTwoFrames = errors.New("two different frames have one number")

// readFrame returns the candidate that is whole, parsed and as it is stored, or nil.
func readFrame(file io.ReaderAt, candidates []header) (whole *frame, stored storedFrame, err error) {
	for _, h := range candidates {
		candidate := storedFrame{h, make([]byte, h.size())}
		if _, err := file.ReadAt(candidate.bytes, h.at); err != nil {
			return nil, storedFrame{}, err
		}
		if !sealed(candidate.bytes) {
			continue
		}
		if whole != nil && !bytes.Equal(candidate.body(), stored.body()) {
			return nil, storedFrame{}, errTwoFrames
		}
		if f, ok := parseBody(candidate.body()); ok && whole == nil {
			f.seq = h.seq
			whole, stored = &f, candidate
		}
	}
	return whole, stored, nil
}

// follows reports whether f gives out the revisions that come after revision. If
// not, the file lacks a write that went past the log, or has one too many.
func follows(f *frame, revision uint64) bool {
	for _, c := range f.changes {
		if c.State != driver.Absent {
			revision++
			if c.Revision != revision {
				return false
			}
		}
	}
	if len(f.edits) > 0 {
		revision++
	}
	return f.head.Revision == revision
}
