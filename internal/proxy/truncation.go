package proxy

import (
	"bufio"
	"encoding/xml"
	"errors"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"strings"

	"github.com/onceward/onceward/internal/httpmsg"
)

// maxXMLBytes is how much XML is followed. The decoder holds a whole token in memory.
const maxXMLBytes = 16 << 20

var errTruncated = errors.New("the connection closed before the end that the body's format requires")

// endsAtClose reports whether resp has a body with neither a length nor chunks.
func endsAtClose(resp *http.Response) bool {
	return resp.ContentLength < 0 && len(resp.TransferEncoding) == 0 && resp.Body != http.NoBody
}

// detectTruncation makes resp.Body fail, and not end, where its content shows that it
// was cut off. It is for a body that only the connection's close delimits, in which
// HTTP cannot tell a crash from the end. The body must be closed.
func detectTruncation(resp *http.Response) {
	if !endsAtClose(resp) {
		return
	}
	content, sink := io.Pipe()
	body := &checkedBody{ReadCloser: resp.Body, sink: sink, truncated: make(chan bool, 1)}
	go func(header http.Header, succeeded bool) {
		body.truncated <- endsEarly(content, header, succeeded)
		_ = content.Close()
	}(resp.Header.Clone(), resp.StatusCode/100 == 2)
	resp.Body = body
}

// A checkedBody copies what is read to [endsEarly].
type checkedBody struct {
	io.ReadCloser
	sink      *io.PipeWriter
	truncated chan bool
	end       error // nil until the body has ended
}

func (b *checkedBody) Read(p []byte) (int, error) {
	if b.end != nil {
		return 0, b.end
	}
	n, err := b.ReadCloser.Read(p)
	_, _ = b.sink.Write(p[:n]) // fails once the check has seen enough
	if err == io.EOF {
		_ = b.sink.Close()
		if <-b.truncated {
			err = errTruncated
		}
	}
	b.end = err
	return n, err
}

func (b *checkedBody) Close() error {
	_ = b.sink.Close()
	return b.ReadCloser.Close()
}

// endsEarly reports whether body is a mere beginning of what its header announces.
// A body that is malformed in another way is the upstream's own business.
func endsEarly(body io.Reader, header http.Header, succeeded bool) bool {
	body, err := httpmsg.Decode(httpmsg.Coding(header), body)
	if err != nil {
		return errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) && succeeded
	}

	content := bufio.NewReader(body)
	_, err = content.Peek(1)
	if errors.Is(err, io.ErrUnexpectedEOF) {
		return true
	}
	if err != nil && !succeeded {
		return false // many refusals name a type, and have no body
	}
	mediaType, params, _ := mime.ParseMediaType(header.Get("Content-Type"))
	var early bool
	switch {
	case strings.HasSuffix(mediaType, "json"), strings.HasSuffix(mediaType, "/jsonl"):
		early = jsonEndsEarly(content)
	case strings.HasSuffix(mediaType, "/xml"), strings.HasSuffix(mediaType, "+xml"):
		early = xmlEndsEarly(content)
	case strings.HasSuffix(mediaType, "/csv"):
		early = httpmsg.CSVEndsEarly(content)
	case strings.HasPrefix(mediaType, "multipart/"):
		early = multipartEndsEarly(content, params["boundary"])
	}
	_, err = io.Copy(io.Discard, content) // a decompressor checks its own end
	return early || errors.Is(err, io.ErrUnexpectedEOF)
}

// jsonEndsEarly reports whether a JSON text, or a sequence of them, is empty or stops
// inside an object, an array or a string. It counts brackets because a parser would
// give up at what services really send, such as NaN.
func jsonEndsEarly(r *bufio.Reader) bool {
	const ignored = " \t\r\n\xef\xbb\xbf" // white space and a byte order mark
	var depth int
	var began, inString, escaped bool
	for {
		c, err := r.ReadByte()
		switch {
		case err != nil:
			return !began || depth > 0 || inString
		case escaped:
			escaped = false
		case inString:
			escaped, inString = c == '\\', c != '"'
		case c == '"':
			began, inString = true, true
		case c == '{' || c == '[':
			began = true
			depth++
		case !began && strings.IndexByte(ignored, c) < 0:
			return false // a number, a literal or plain text
		case c == '}' || c == ']':
			depth--
		}
	}
}

func xmlEndsEarly(r io.Reader) bool {
	limited := &io.LimitedReader{R: r, N: maxXMLBytes}
	decoder := xml.NewDecoder(limited)
	// Only the markup matters, which is ASCII in the usual encodings.
	decoder.CharsetReader = func(_ string, input io.Reader) (io.Reader, error) { return input, nil }
	for {
		_, err := decoder.Token()
		if syntax, ok := errors.AsType[*xml.SyntaxError](err); ok {
			return limited.N > 0 && strings.HasPrefix(syntax.Msg, "unexpected EOF")
		}
		if err != nil {
			return errors.Is(err, io.EOF) && decoder.InputOffset() == 0
		}
	}
}

func multipartEndsEarly(r io.Reader, boundary string) bool {
	parts := multipart.NewReader(r, boundary)
	for {
		_, err := parts.NextRawPart()
		if err != nil {
			// The closing boundary gives io.EOF itself, and its absence a wrapped one.
			return err != io.EOF && errors.Is(err, io.EOF)
		}
	}
}
