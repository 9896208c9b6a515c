package canon

import (
	"bytes"
	"errors"
	"io"
)

// windowSize is how much a Source reads at a time.
const windowSize = 64 << 10

// A Source is a body that is read through a window, so that it need not fit in memory.
// After a read has failed its results mean nothing, and Err says so.
type Source struct {
	reader   io.ReaderAt
	size     int64
	window   []byte
	offset   int64 // of the window in the body
	loadable int64 // how many more bytes load may return
	err      error
}

// InMemory returns a Source whose window is the whole body. It never copies or fails.
func InMemory(body []byte) *Source {
	return &Source{size: int64(len(body)), window: body, loadable: int64(len(body))}
}

// FromReader returns a Source of size bytes, of which parsers may keep maxLoaded in memory.
func FromReader(reader io.ReaderAt, size, maxLoaded int64) *Source {
	return &Source{reader: reader, size: size, loadable: maxLoaded}
}

// Err returns the error of the first read that failed.
func (s *Source) Err() error { return s.err }

// LoadAll returns the whole body, unless it is too large to keep in memory.
func (s *Source) LoadAll() ([]byte, bool) { return s.load(0, s.size) }

// SumBytes returns the digest in which every byte of the body counts.
func (s *Source) SumBytes() Digest { return s.sum(KindBytes, nil, 0, s.size) }

// view returns the bytes from start on: at least atLeast of them, and none past end.
// They are good until the next call. It returns nil if a read has failed.
func (s *Source) view(start, end, atLeast int64) []byte {
	if s.err != nil {
		return nil
	}
	if start < s.offset || start+atLeast > s.offset+int64(len(s.window)) {
		length := min(max(atLeast, windowSize), s.size-start)
		if int64(cap(s.window)) < length {
			s.window = make([]byte, length)
		}
		s.window, s.offset = s.window[:length], start
		n, err := s.reader.ReadAt(s.window, start)
		if n < len(s.window) {
			s.err = err
			if err == nil || errors.Is(err, io.EOF) {
				s.err = io.ErrUnexpectedEOF
			}
			return nil
		}
	}
	return s.window[start-s.offset : min(end-s.offset, int64(len(s.window)))]
}

// load is view for bytes that a parser keeps. It fails once too many have been loaded.
func (s *Source) load(start, end int64) ([]byte, bool) {
	if start == end {
		return nil, true
	}
	if end-start > s.loadable {
		return nil, false
	}
	s.loadable -= end - start
	text := s.view(start, end, end-start)
	return text, s.err == nil
}

// hasAt reports whether the body has text at an offset.
func (s *Source) hasAt(start int64, text []byte) bool {
	length := int64(len(text))
	return start+length <= s.size && bytes.Equal(s.view(start, start+length, length), text)
}

// index returns the offset of the first text that lies between start and end, or -1.
func (s *Source) index(text []byte, start, end int64) int64 {
	length := int64(len(text))
	for start+length <= end && s.err == nil {
		// Two lengths, so that each step advances by at least one length.
		chunk := s.view(start, end, min(2*length, end-start))
		if i := bytes.Index(chunk, text); i >= 0 {
			return start + int64(i)
		}
		// The text may begin in the last bytes of this chunk.
		start += int64(len(chunk)) - length + 1
	}
	return -1
}

// sum hashes kind, prefix and the bytes from start to end.
func (s *Source) sum(kind Kind, prefix []byte, start, end int64) Digest {
	if s.reader == nil {
		return Sum(kind, prefix, s.window[start:end])
	}
	h := newHash(kind)
	h.Write(prefix)
	for start < end && s.err == nil {
		chunk := s.view(start, end, 1)
		h.Write(chunk)
		start += int64(len(chunk))
	}
	return Digest(h.Sum(nil))
}
