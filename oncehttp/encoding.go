package oncehttp

import (
	"compress/gzip"
	"io"
	"net/http"
	"strconv"
	"strings"
)

// encodedBodyHeaders describe a body's bytes in their content coding.
var encodedBodyHeaders = []string{"Content-Encoding", "Content-Length", "Content-Digest", "Content-Md5", "Digest", "Repr-Digest"}

// acceptsGzip reports whether a request with this header has asked for gzip. One with no
// Accept-Encoding has not: such clients seldom decode anything.
func acceptsGzip(h http.Header) bool {
	byWildcard := false
	for _, value := range h["Accept-Encoding"] {
		for item := range strings.SplitSeq(strings.ToLower(value), ",") {
			coding, parameter, _ := strings.Cut(item, ";")
			weight, err := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
			wanted := err != nil || weight > 0
			if isGzipCoding(coding) {
				return wanted
			}
			if strings.TrimSpace(coding) == "*" {
				byWildcard = wanted
			}
		}
	}
	return byWildcard
}

func isGzipCoding(coding string) bool {
	coding = strings.TrimSpace(coding)
	return strings.EqualFold(coding, "gzip") || strings.EqualFold(coding, "x-gzip")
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
	codings := h["Content-Encoding"]
	if len(codings) != 1 || !isGzipCoding(codings[0]) || acceptsGzip(r.Header) {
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
