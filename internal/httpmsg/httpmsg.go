// Package httpmsg has the rules about HTTP messages that the middleware and the proxy share.
package httpmsg

import (
	"compress/gzip"
	"compress/zlib"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
)

var hopByHop = []string{
	"Connection", "Keep-Alive", "Proxy-Authenticate", "Proxy-Authorization", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade",
}

// HopByHop reports whether a header of h, by its canonical name, concerns one connection only.
func HopByHop(h http.Header, name string) bool {
	return slices.Contains(hopByHop, name) || slices.Contains(ListedNames(h["Connection"]), name)
}

// ListedNames returns the header names in the values of Connection or Trailer.
func ListedNames(values []string) (names []string) {
	for _, value := range values {
		for name := range strings.SplitSeq(value, ",") {
			names = append(names, http.CanonicalHeaderKey(strings.TrimSpace(name)))
		}
	}
	return names
}

// Coding returns the Content-Encoding in lower case, or "" for none.
func Coding(h http.Header) string {
	coding := strings.ToLower(strings.TrimSpace(strings.Join(h["Content-Encoding"], ",")))
	if coding == "identity" {
		return ""
	}
	return strings.TrimPrefix(coding, "x-")
}

// Decode returns the content of a body in a [Coding]. It fails with [errors.ErrUnsupported]
// for any but gzip, deflate and none.
func Decode(coding string, body io.Reader) (io.Reader, error) {
	switch coding {
	case "":
		return body, nil
	case "gzip":
		return gzip.NewReader(body)
	case "deflate":
		return zlib.NewReader(body)
	}
	return nil, errors.ErrUnsupported
}
