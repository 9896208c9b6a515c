package oncehttp

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"

	"github.com/onceward/onceward"
)

// readBody buffers r's body. The buffer grows with what has arrived, so that a
// Content-Length alone cannot claim the budget.
func (g *guard) readBody(r *http.Request, memory *share) ([]byte, *problem) {
	const firstBuffer = 16 << 10
	limit := g.MaxRequestBytes
	if r.ContentLength > int64(limit) {
		return nil, tooLarge(int64(limit))
	}
	if !memory.take(0) {
		return nil, &problem{code: CodeServerBusy}
	}
	if r.Body == nil || r.Body == http.NoBody {
		return nil, nil
	}
	var body []byte
	var probe [1]byte
	for {
		var n int
		var err error
		if len(body) < cap(body) {
			n, err = r.Body.Read(body[len(body):cap(body)])
			body = body[:len(body)+n]
		} else if n, err = r.Body.Read(probe[:]); n > 0 {
			if len(body) == limit {
				return nil, tooLarge(int64(limit))
			}
			size := len(body) + min(max(len(body), firstBuffer), limit-len(body))
			// Only a hint: a decompressor in front of us may deliver more.
			if declared := int(r.ContentLength); declared > len(body) {
				size = min(size, declared)
			}
			if !memory.take(size - len(body)) {
				return nil, &problem{code: CodeServerBusy}
			}
			body = append(append(make([]byte, 0, size), body...), probe[0])
		}
		if err == io.EOF {
			return body, nil
		}
		if err != nil {
			return nil, unreadable(err)
		}
	}
}

func tooLarge(limit int64) *problem {
	return &problem{code: CodeRequestTooLarge, detail: fmt.Sprintf("The request body is larger than %d bytes.", limit)}
}

func unreadable(err error) *problem {
	if outer, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return tooLarge(outer.Limit)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return &problem{code: CodeBodyUnreadable, status: http.StatusRequestTimeout}
	}
	return &problem{code: CodeBodyUnreadable}
}

// sentBody returns the body as the client sent it, which is not what readBody
// found if something in front of us has read it already. Fingerprinting the
// empty remainder would let a changed amount pass as a retry.
func sentBody(r *http.Request, read []byte) ([]byte, *problem) {
	switch {
	case len(read) > 0:
		return read, nil
	case r.MultipartForm == nil && len(r.PostForm) > 0:
		return []byte(r.PostForm.Encode()), nil
	case r.MultipartForm != nil || r.ContentLength > 0:
		return nil, &problem{code: CodeBodyUnreadable, status: http.StatusInternalServerError,
			detail: "The server consumed the request body before its idempotency check, so nothing was done. Whatever reads the body first must put it back."}
	}
	return nil, nil
}

// rewound returns a copy of r that reads body. It sets no GetBody, which would
// let an http.Transport resend a forwarded request by itself.
func rewound(r *http.Request, body []byte) *http.Request {
	if len(body) == 0 {
		return r
	}
	clone := *r
	clone.Body = io.NopCloser(bytes.NewReader(body))
	return &clone
}

// fingerprint is part of the file format: a change to its parts, their names or
// their order turns retries across an upgrade into mismatches.
func (g *guard) fingerprint(r *http.Request, path string, body []byte) onceward.Fingerprint {
	contentType := r.Header.Get("Content-Type")
	parts := append(make([]onceward.Part, 0, 6),
		onceward.Part{Name: "method", Fingerprint: onceward.FingerprintBytes([]byte(requestMethod(r)))},
		onceward.Part{Name: "path", Fingerprint: onceward.FingerprintBytes([]byte(path))},
		onceward.Part{Name: "query", Fingerprint: onceward.FingerprintForm(r.URL.RawQuery)},
		onceward.Part{Name: "media type", Fingerprint: onceward.FingerprintBytes([]byte(mediaTypeOf(contentType)))},
		onceward.Part{Name: "body", Fingerprint: onceward.FingerprintBody(contentType, body, g.JSONRules)},
	)
	// Absent headers add nothing, so that choosing one more does not disturb
	// the requests that never send it.
	var headers []byte
	for _, name := range g.FingerprintHeaders {
		values := r.Header[name]
		if name == "Host" { // net/http moves it out of the header
			values = []string{r.Host}
		}
		if len(values) > 0 {
			headers = fmt.Appendf(headers, "%s:%d:", name, len(values))
		}
		for _, value := range values {
			headers = fmt.Appendf(headers, "%d:%s", len(value), value)
		}
	}
	return onceward.FingerprintParts(append(parts, onceward.Part{Name: "headers", Fingerprint: onceward.FingerprintBytes(headers)})...)
}
