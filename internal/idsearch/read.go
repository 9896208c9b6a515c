package idsearch

import (
	"bufio"
	"bytes"
	"errors"
	"html"
	"io"
	"slices"
	"strconv"
	"unicode/utf8"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrNotText means that an export is in a form in which an ID could be there unseen.
var ErrNotText = errors.New("it is binary or compressed, so an ID could be in it unseen; unpack it, or save it as CSV, JSON or other text")

const (
	sampleBytes = 4 << 10
	windowBytes = 256 << 10
	// overlapBytes is how much of a window the next one repeats. It holds the longest ID
	// with every character escaped.
	overlapBytes = 8 << 10
	// margin stands before and after an export, so that none of it is at a window's edge.
	margin = "\n\n"
)

// packedFormats are the first bytes of formats that could pass for text: PDF, RTF, bzip2,
// zstd, LZ4, xz, Parquet, Excel 97, SQLite and PGP.
var packedFormats = [...]string{
	"%PDF-", `{\rtf`, "BZh", "\x28\xb5\x2f\xfd", "\x04\x22\x4d\x18", "\xfd7zXZ", "PAR1", "\xd0\xcf\x11\xe0", "SQLite format 3", "-----BEGIN ",
}

// Read searches one export, which is text in UTF-8, UTF-16 or any encoding that extends
// ASCII. After an error the results mean nothing.
func (s *Search) Read(export io.Reader) error {
	in := bufio.NewReaderSize(export, sampleBytes)
	sample, err := in.Peek(sampleBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	for _, magic := range packedFormats {
		if bytes.HasPrefix(sample, []byte(magic)) {
			return ErrNotText
		}
	}
	text := s.newWindows(Found)
	text.textOnly = true
	wide := detectUTF16(sample)
	if wide == nil {
		return feed(text, in)
	}
	// Text in another encoding may have been appended, which decoding would turn to noise.
	raw := s.newWindows(Unclear)
	raw.dropNULs = true
	if err := feed(text, transform.NewReader(io.TeeReader(in, raw), wide.NewDecoder())); err != nil {
		return err
	}
	raw.finish()
	return nil
}

func feed(w *windows, text io.Reader) error {
	if _, err := io.Copy(w, text); err != nil {
		return err
	}
	w.finish()
	return nil
}

// detectUTF16 returns nil for other text. Without a byte order mark, UTF-16 shows in the
// NUL that each ASCII character has, always on the same side.
func detectUTF16(sample []byte) encoding.Encoding {
	var nuls [2]int
	for i, c := range sample {
		if c == 0 {
			nuls[i%2]++
		}
	}
	mostly := func(side int) bool { return nuls[side] > max(3, len(sample)/8, 3*nuls[1-side]) }
	switch {
	case bytes.HasPrefix(sample, []byte("\xff\xfe")), mostly(1):
		return unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case bytes.HasPrefix(sample, []byte("\xfe\xff")), mostly(0):
		return unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	}
	return nil
}

// windows cuts what is written to it into overlapping windows, and searches each.
type windows struct {
	matcher
	textOnly, dropNULs bool
	window             []byte
}

func (s *Search) newWindows(strongest Result) *windows {
	return &windows{matcher: matcher{Search: s, strongest: strongest}, window: []byte(margin)}
}

// isBinary matches the control characters that no text uses, not even as separators.
func isBinary(c byte) bool { return 0x03 <= c && c <= 0x08 || 0x0e <= c && c <= 0x19 }

func (w *windows) Write(p []byte) (int, error) {
	if w.textOnly && slices.ContainsFunc(p, isBinary) {
		return 0, ErrNotText
	}
	for rest := range slices.Chunk(p, windowBytes) {
		if w.dropNULs {
			rest = bytes.ReplaceAll(rest, []byte{0}, nil)
		}
		w.window = append(w.window, rest...)
		if len(w.window) >= windowBytes {
			w.searchWindow()
			w.window = append(w.window[:0], w.window[len(w.window)-overlapBytes:]...)
		}
	}
	return len(p), nil
}

func (w *windows) finish() {
	w.window = append(w.window, margin...)
	w.searchWindow()
}

// searchWindow also searches the window as it stands, since an ID may itself look like an escape.
func (w *windows) searchWindow() {
	w.search(lowerASCII(w.window))
	if plain := unescape(w.window); !bytes.Equal(plain, w.window) {
		w.search(lowerASCII(plain))
	}
}

// unescape undoes the escapes of JSON, URLs, XML and CSV in text that is in lower case.
func unescape(text []byte) []byte {
	if !bytes.ContainsAny(text, `\%&"`) {
		return text
	}
	plain := make([]byte, 0, len(text))
	for len(text) > 0 {
		size := 1
		switch c := text[0]; {
		case c == '%' && hasHex(text[1:], 2):
			plain, size = append(plain, byte(hexValue(text[1:3]))), 3
		case c == '\\' && bytes.HasPrefix(text, []byte(`\u`)) && hasHex(text[2:], 4):
			plain, size = utf8.AppendRune(plain, hexValue(text[2:6])), 6
		case c == '\\' && len(text) > 1 && isAlphanumeric(text[1]):
			plain, size = append(plain, '\n'), 2 // \n, \t and the like all separate
		case (c == '\\' && len(text) > 1) || (c == '"' && bytes.HasPrefix(text, []byte(`""`))):
			plain, size = append(plain, text[1]), 2
		default:
			plain = append(plain, c)
		}
		text = text[size:]
	}
	return []byte(html.UnescapeString(string(plain)))
}

func hasHex(text []byte, digits int) bool {
	return len(text) >= digits && !slices.ContainsFunc(text[:digits], func(c byte) bool { return !isHex(c) })
}

func hexValue(digits []byte) rune {
	n, _ := strconv.ParseInt(string(digits), 16, 32) // hasHex has checked them
	return rune(n)
}
