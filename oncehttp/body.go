package oncehttp

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/httpmsg"
)

const (
	defaultMaxRequestBytes = 1 << 30
	// maxExpansion is how many times its size a compressed body may decode to, once
	// that is past onceward.MaxParsedBytes.
	maxExpansion = 100
	// parseFactor is how many times its size a body may take while it is parsed.
	parseFactor = 5
)

var errTooLarge = errors.New("the body is over its limit")

var copyBuffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// requestLimit returns the size of the largest body for which there can be room.
func (g *guard) requestLimit() int64 {
	limit := cmp.Or(int64(g.MaxRequestBytes), defaultMaxRequestBytes)
	if g.budget.limit < smallShare {
		return min(limit, g.budget.limit)
	}
	return min(limit, max(g.temp.limit, min(maxMemoryFallback, g.budget.limit)))
}

// readBody buffers and decodes the body, unless that has been done, and gives the
// handler a request that reads it again. Room is claimed as bytes arrive, so that
// a Content-Length alone cannot use it up.
func (in *incoming) readBody() *problem {
	if in.sent != nil {
		return nil
	}
	r, limit := in.original, in.requestLimit()
	if r.ContentLength > limit {
		return tooLarge(limit)
	}
	if !in.memory.take(0) {
		return &problem{code: CodeServerBusy}
	}
	in.sent = newBuffer(&in.memory, in.temp)
	if err := in.sent.expect(r.ContentLength); err != nil {
		return in.bufferFailed(err)
	}
	origin := inspectBody(r.Body)
	if r.Body != nil {
		if err := fill(in.sent, r.Body, limit); err != nil {
			return in.unreadable(err)
		}
	}
	if in.sent.Len() <= smallShare && !in.sent.InMemory() {
		return &problem{code: CodeServerBusy} // memory is full, and the response will need some
	}
	in.r = withBody(r, in.sent)

	switch {
	case in.sent.Len() == 0 && r.MultipartForm == nil && len(r.PostForm) > 0:
		// ParseForm consumed the body, and kept what it said.
		if _, err := io.WriteString(in.sent, r.PostForm.Encode()); err != nil {
			return in.bufferFailed(err)
		}
	case origin.consumed(r, in.sent):
		return bodyConsumed()
	}
	return in.decodeBody()
}

// fill copies all of from to b, or fails with errTooLarge as soon as b is past limit.
func fill(b *buffer, from io.Reader, limit int64) error {
	scratch := copyBuffers.Get().(*[32 << 10]byte)
	defer copyBuffers.Put(scratch)
	for {
		n, readErr := from.Read(scratch[:])
		if b.Len()+int64(n) > limit {
			return errTooLarge
		}
		if _, err := b.Write(scratch[:n]); err != nil {
			return err
		}
		if readErr == io.EOF {
			return nil
		}
		if readErr != nil {
			return readErr
		}
	}
}

// decodeBody sets in.content. A body that does not decode, or decodes past the
// limit, is left as it is: a decompressor in front of us may have left the header.
func (in *incoming) decodeBody() *problem {
	in.content = in.sent
	coding := httpmsg.Coding(in.original.Header)
	if coding == "" {
		return nil
	}
	decoder, err := httpmsg.Decode(coding, in.sent.Reader())
	decoded := newBuffer(&in.memory, in.temp)
	if err == nil {
		err = fill(decoded, decoder, min(in.requestLimit(), max(onceward.MaxParsedBytes, maxExpansion*in.sent.Len())))
	}
	if err == nil {
		in.content = decoded
		return nil
	}
	decoded.Close()
	// A passing failure must not change a fingerprint.
	if _, fileFailed := errors.AsType[*os.PathError](err); fileFailed || errors.Is(err, errNoRoom) {
		return in.bufferFailed(err)
	}
	return nil
}

// claimForParsing waits for the memory in which to parse size bytes, and returns the
// function that gives it back. The parse of a small body is too brief to be counted.
func (in *incoming) claimForParsing(size int64) (release func(), refused *problem) {
	if size <= smallShare {
		return func() {}, nil
	}
	release, err := in.budget.awaitParsing(in.original.Context(), min(parseFactor*size, defaultMaxRequestBytes))
	if err != nil {
		return nil, &problem{code: CodeServerBusy}
	}
	return release, nil
}

// withBody returns a copy of r that reads body. It sets no GetBody, which would
// let an http.Transport resend a forwarded request by itself.
func withBody(r *http.Request, body *buffer) *http.Request {
	if body.Len() == 0 && r.ContentLength >= 0 {
		return r
	}
	clone := *r
	clone.Body = io.NopCloser(body.Reader())
	if body.Len() == 0 {
		// A second guard would take a chunked body that we found empty for a consumed one.
		clone.Body, clone.ContentLength, clone.TransferEncoding = http.NoBody, 0, nil
	}
	return &clone
}

func tooLarge(limit int64) *problem {
	return &problem{code: CodeRequestTooLarge, detail: fmt.Sprintf("The request body is larger than %d bytes.", limit)}
}

// bufferFailed tells the operator why a body could not be kept, and the client to retry.
func (g *guard) bufferFailed(err error) *problem {
	g.logError("onceward: a request was refused because its body could not be buffered", err)
	return &problem{code: CodeServerBusy}
}

func (g *guard) unreadable(err error) *problem {
	if outer, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return tooLarge(outer.Limit)
	}
	switch {
	case errors.Is(err, errTooLarge):
		return tooLarge(g.requestLimit())
	case errors.Is(err, errNoRoom):
		return g.bufferFailed(err)
	case errors.Is(err, http.ErrBodyReadAfterClose):
		return bodyConsumed()
	case errors.Is(err, os.ErrDeadlineExceeded):
		return &problem{code: CodeBodyUnreadable, status: http.StatusRequestTimeout}
	}
	return &problem{code: CodeBodyUnreadable}
}
