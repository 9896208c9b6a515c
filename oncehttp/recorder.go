package oncehttp

import (
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/httpmsg"
)

const (
	// heldTail is how much of an oversized body waits for the outcome. One byte
	// would do for HTTP, but a JSON decoder stops before a final newline.
	heldTail = 512
	// typeSniffBytes is how much of a body http.DetectContentType looks at.
	typeSniffBytes = 512
	// maxAppendBytes splits a large write, so that sending can begin before all is buffered.
	maxAppendBytes = 1 << 20
)

var errWriteAfterReturn = errors.New("onceward: the response was written after its handler had returned")

// A recorder is the ResponseWriter of a guarded handler. It keeps the response
// for the store, and keeps its end from the client until finish.
//
// It has no Unwrap and no Hijack, since either would let bytes reach the client
// unrecorded, and no CloseNotify, since a hang-up must not stop the handler.
type recorder struct {
	w     http.ResponseWriter
	limit int64             // of a body that can be stored
	mark  func(http.Header) // last edit of the header before it is sent; may be nil
	// withheld means that nothing is sent before finish, because it may yet be replaced.
	withheld bool
	claim    *onceward.Claim // whose commit replaces the response; may be nil
	// patience is until when a write may wait for the client, if nothing more can be buffered.
	patience time.Time

	header http.Header // the handler's map, which starts as a copy of w's
	status int         // zero until the handler has chosen one
	frozen http.Header // header as it was when status was set
	stored http.Header // the part of frozen to replay; nil until sealed

	length  int64 // the declared Content-Length, or -1
	written int64 // what the handler tried to write, as net/http counts it

	body    responseBody
	started bool // the client has the header
	closed  bool
	// transparent means that the guard has returned without answering, so that what a
	// framework then writes here, such as its error page, goes straight to w.
	transparent bool
}

func newRecorder(w http.ResponseWriter, limit int, memory *share, temp *tempDir) *recorder {
	return &recorder{
		w: w, limit: int64(limit), header: w.Header().Clone(), length: -1,
		body: responseBody{w: w, memory: memory, temp: temp},
	}
}

// newMemoryRecorder returns a recorder with no client and no limit. The header outer
// stands for what was set outside the guard.
func newMemoryRecorder(outer http.Header) *recorder {
	r := newRecorder(noClient(outer), math.MaxInt, &share{budget: &budget{}}, nil)
	r.withheld, r.header = true, http.Header{}
	return r
}

// noClient is the far end of a response that is only recorded.
type noClient http.Header

func (n noClient) Header() http.Header       { return http.Header(n) }
func (noClient) WriteHeader(int)             {}
func (noClient) Write(p []byte) (int, error) { return len(p), nil }

func (r *recorder) Header() http.Header {
	if r.transparent {
		return r.w.Header()
	}
	return r.header
}

func (r *recorder) WriteHeader(status int) {
	switch {
	case r.transparent:
		r.w.WriteHeader(status)
	case r.status != 0 || r.closed:
	case status < 100 || status > 999:
		// As net/http does, but before there is a record that nobody can replay.
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	case status < 200 && status != http.StatusSwitchingProtocols:
		// An interim response promises nothing, so it goes out at once.
		h := r.w.Header()
		outer := h.Clone()
		replaceHeader(h, r.header)
		r.w.WriteHeader(status)
		replaceHeader(h, outer)
	default:
		r.status, r.frozen = status, r.header.Clone()
		if declared := r.frozen.Get("Content-Length"); declared != "" && bodyAllowed(status) {
			if n, err := strconv.ParseInt(declared, 10, 64); err == nil {
				r.length = n
			}
		}
	}
}

// Write never reports that the client has gone: the handler must finish, so
// that the retry has a response.
func (r *recorder) Write(p []byte) (int, error) {
	if r.transparent {
		return r.w.Write(p)
	}
	if r.closed {
		return 0, errWriteAfterReturn
	}
	r.WriteHeader(http.StatusOK)
	if len(p) == 0 {
		return 0, nil
	}
	if !bodyAllowed(r.status) {
		return 0, http.ErrBodyNotAllowed
	}
	if r.length >= 0 && r.written+int64(len(p)) > r.length {
		r.written += int64(len(p))
		return 0, http.ErrContentLength
	}
	for piece := range slices.Chunk(p, maxAppendBytes) {
		r.append(piece)
	}
	return len(p), nil
}

// append buffers p. A body that can still be stored is never dropped, because its
// work has run. One that cannot is passed on, but for its tail.
func (r *recorder) append(p []byte) {
	r.written += int64(len(p))
	if !r.oversized() {
		_ = r.body.append(p, true) // forced, it cannot fail
		return
	}
	if r.withholds() {
		r.appendWithheld(p)
		return
	}
	// The write that starts the response is forced, so that there is a type to sniff.
	err := r.body.append(p, !r.started)
	r.start()
	r.body.passOn()
	if err != nil {
		r.appendWhenClientHasRead(p, err)
	}
	r.body.release(heldTail)
}

// appendWithheld is for an oversized body that cannot be passed on yet. If it does not
// fit, its client gets a broken response.
func (r *recorder) appendWithheld(p []byte) {
	if err := r.body.append(p, false); err != nil {
		r.seal(false)
		r.body.passOn()
		r.body.giveUp(err)
	}
}

// appendWhenClientHasRead is for a body that has filled all the room there is. A client
// that is too slow is cut off, so that the handler still has the time to finish.
func (r *recorder) appendWhenClientHasRead(p []byte, noRoom error) {
	r.body.release(heldTail)
	timeout := time.NewTimer(time.Until(r.patience))
	defer timeout.Stop()
	if !r.body.awaitClient(timeout.C) {
		r.body.giveUp(noRoom)
		return
	}
	_ = r.body.append(p, true) // forced, it cannot fail; at most a segment is left
}

func (r *recorder) oversized() bool { return r.written > r.limit }

// withholds reports whether another response may be sent in this one's place.
func (r *recorder) withholds() bool {
	return r.withheld || !r.started && r.claim != nil && r.claim.Progress().Committed != nil
}

// Flush has what was written sent, unless the client could tell from it that the
// response is over: by its length, its status, or a JSON value's last brace. It does
// not wait for the client.
func (r *recorder) Flush() {
	if r.closed {
		return
	}
	r.WriteHeader(http.StatusOK)
	if r.withholds() || r.length >= 0 || !bodyAllowed(r.status) || isJSONType(mediaTypeOf(r.frozen.Get("Content-Type"))) {
		return
	}
	r.start()
	r.body.release(0)
}

// SetReadDeadline, SetWriteDeadline and EnableFullDuplex serve
// http.ResponseController. They carry no bytes, so they pass.

func (r *recorder) SetReadDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetReadDeadline(t)
}

func (r *recorder) SetWriteDeadline(t time.Time) error {
	return http.NewResponseController(r.w).SetWriteDeadline(t)
}

func (r *recorder) EnableFullDuplex() error {
	return http.NewResponseController(r.w).EnableFullDuplex()
}

// seal fixes the header. It must precede any write to w, after which w's header
// also has what an outer compressor added.
func (r *recorder) seal(streaming bool) {
	if r.stored != nil {
		return
	}
	r.WriteHeader(http.StatusOK)
	// Sniff as net/http would, but once: a replay sees more of the body than a
	// first flush did, and could come to another answer.
	if _, set := r.frozen["Content-Type"]; !set && r.frozen.Get("Content-Encoding") == "" {
		if head, err := r.body.head(typeSniffBytes); err == nil && len(head) > 0 {
			r.frozen.Set("Content-Type", http.DetectContentType(head))
		} else if streaming {
			r.frozen["Content-Type"] = nil
		}
	}
	r.stored = storedHeader(r.frozen, r.w.Header())
}

func (r *recorder) copyHeader() {
	replaceHeader(r.w.Header(), r.frozen)
	if r.mark != nil {
		r.mark(r.w.Header())
	}
}

// start sends the header ahead of the outcome.
func (r *recorder) start() {
	if !r.started {
		r.seal(true)
		r.copyHeader()
		r.w.WriteHeader(r.status)
		r.started = true
	}
}

func (r *recorder) trailer() http.Header {
	trailer := http.Header{}
	for _, name := range httpmsg.ListedNames(r.frozen["Trailer"]) {
		if values := r.header[name]; len(values) > 0 {
			trailer[name] = values
		}
	}
	for prefixed, values := range r.header {
		if name, ok := strings.CutPrefix(prefixed, http.TrailerPrefix); ok {
			trailer[http.CanonicalHeaderKey(name)] = values
		}
	}
	return trailer
}

// whole reports whether the body can be stored: it is within the limit, and has the
// length that was declared.
func (r *recorder) whole() bool {
	return !r.oversized() && (r.length < 0 || r.written == r.length)
}

// response returns what to store once the handler has returned. It reads the body
// into memory, or leaves it out if it is not whole.
func (r *recorder) response() (resp onceward.Response, err error) {
	r.seal(false)
	resp = onceward.Response{Status: r.status, Header: r.stored}
	if trailer := r.trailer(); len(trailer) > 0 {
		resp.Trailer = storedHeader(trailer, nil)
	}
	if !r.whole() {
		return resp, nil
	}
	body, err := r.body.head(r.written)
	if err != nil {
		return resp, fmt.Errorf("reading the response from its temporary file: %w", err)
	}
	resp.Body = body
	return resp, nil
}

// finish sends whatever the client does not have yet. After an error the response is
// incomplete, and must be aborted.
func (r *recorder) finish() error {
	r.seal(false)
	trailer := r.trailer()
	if !r.started {
		r.copyHeader()
		writeHeader(r.w, r.status, trailer)
		r.started = true
	}
	if err := r.body.sendRest(); err != nil {
		return err
	}
	setTrailer(r.w, trailer)
	return nil
}

// close gives back the body's room, once the client has what was flushed.
func (r *recorder) close() {
	r.closed = true
	r.body.close()
}

func isJSONType(mediaType string) bool {
	return mediaType == "application/json" || strings.HasSuffix(mediaType, "+json")
}

func mediaTypeOf(contentType string) string {
	mediaType, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(mediaType))
}
