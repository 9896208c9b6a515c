package oncehttp

import (
	"compress/gzip"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/onceward/onceward/internal/httpmsg"
)

// encodedBodyHeaders describe a body's bytes in their content coding.
var encodedBodyHeaders = []string{"Content-Encoding", "Content-Length", "Content-Digest", "Content-Md5", "Digest", "Repr-Digest"}

// acceptsGzip reports whether a request with this header has asked for gzip. One with no
// Accept-Encoding has not: such clients seldom decode anything.
func acceptsGzip(h http.Header) bool {
	byWildcard := false
	for item := range strings.SplitSeq(strings.ToLower(strings.Join(h["Accept-Encoding"], ",")), ",") {
		coding, parameter, _ := strings.Cut(item, ";")
		weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
		wanted := err != nil || weight > 0
		switch strings.TrimSpace(coding) {
		case "gzip", "x-gzip":
			return wanted
		case "*":
			byWildcard = wanted
		}
	}
	return byWildcard
}

// withDecodableCodings returns h, or a copy of it, in which Accept-Encoding offers only
// what a replay can decode for a retry that accepts less.
func withDecodableCodings(h http.Header) http.Header {
	offered, decodable := h["Accept-Encoding"], "identity"
	if acceptsGzip(h) {
		decodable = "gzip"
	}
	if len(offered) == 0 || len(offered) == 1 && offered[0] == decodable {
		return h
	}
	h = h.Clone()
	h.Set("Accept-Encoding", decodable)
	return h
}

// decodedFor returns a stored body as the client of r can read it, and edits the
// response's header h to match.
func decodedFor(r *http.Request, h http.Header, body *io.SectionReader) io.Reader {
	if httpmsg.Coding(h) != "gzip" || acceptsGzip(r.Header) {
		return body
	}
	decoded, err := gzip.NewReader(io.NewSectionReader(body, 0, body.Size()))
	if err != nil {
		return body // it is not what its header says, as the first client found too
	}
	for _, name := range encodedBodyHeaders {
		delete(h, name)
	}
	if tag := h.Get("Etag"); strings.HasPrefix(tag, `"`) {
		h.Set("Etag", "W/"+tag) // a strong tag names the encoded bytes
	}
	return decoded
}
