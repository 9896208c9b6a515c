package oncehttp

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward"
)

// heldTail is how much of an oversized body waits for the outcome. One byte
// would do for HTTP, but a JSON decoder stops before a final newline.
const heldTail = 512

// A recorder is the ResponseWriter of a guarded handler. It keeps the response
// for the store, and keeps its end from the client until finish.
//
// It has no Unwrap and no Hijack, since either would let bytes reach the client
// unrecorded, and no CloseNotify, since a hang-up must not stop the handler.
type recorder struct {
	w      http.ResponseWriter
	limit  int
	memory *share
	mark   func(http.Header) // last edit of the header before it is sent; may be nil
	// withheld means that nothing is sent before finish, because it may yet be replaced.
	withheld bool
	claim    *onceward.Claim // whose commit replaces the response; may be nil

	header http.Header // the handler's map, which starts as a copy of w's
	status int         // zero until the handler has chosen one
	frozen http.Header // header as it was when status was set
	stored http.Header // the part of frozen to replay; nil until sealed

	length  int64 // the declared Content-Length, or -1
	written int64 // what the handler tried to write, as net/http counts it

	body      []byte // all of the body, or its unsent tail once oversized
	sent      int    // how much of body the client has
	started   bool   // the client has the header
	oversized bool
}

func newRecorder(w http.ResponseWriter, limit int, memory *share) *recorder {
	return &recorder{w: w, limit: limit, memory: memory, header: w.Header().Clone(), length: -1}
}

func (r *recorder) Header() http.Header { return r.header }

func (r *recorder) WriteHeader(status int) {
	switch {
	case r.status != 0:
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
	r.WriteHeader(http.StatusOK)
	if len(p) == 0 {
		return 0, nil
	}
	if !bodyAllowed(r.status) {
		return 0, http.ErrBodyNotAllowed
	}
	r.written += int64(len(p))
	if r.length >= 0 && r.written > r.length {
		return 0, http.ErrContentLength
	}
	before := cap(r.body)
	if r.oversized || len(p) > r.limit-len(r.body) && !r.withholds() {
		r.spill(p)
	} else {
		r.body = append(r.body, p...)
	}
	r.memory.add(cap(r.body) - before)
	return len(p), nil
}

// withholds reports whether another response may be sent in this one's place.
func (r *recorder) withholds() bool {
	return r.withheld || !r.started && r.claim != nil && transactions.Progress(r.claim).Committed != nil
}

// spill gives up on storing the body, and passes on all but its tail.
func (r *recorder) spill(p []byte) {
	if !r.started {
		n := min(len(p), heldTail) // enough to sniff a type from
		r.body, p = append(r.body, p[:n]...), p[n:]
		r.start()
	}
	unsent := r.body[r.sent:]
	excess := max(len(unsent)+len(p)-heldTail, 0)
	fromBody := min(excess, len(unsent))
	sendEnd(r.w, unsent[:fromBody], nil)
	sendEnd(r.w, p[:excess-fromBody], nil)
	tail := r.body[:0]
	if !r.oversized {
		tail = make([]byte, 0, heldTail)
	}
	r.body = append(append(tail, unsent[fromBody:]...), p[excess-fromBody:]...)
	r.sent, r.oversized = 0, true
}

// Flush sends what has been written, unless the client could tell from it that
// the response is over: by its length, its status, or a JSON value's last brace.
func (r *recorder) Flush() {
	r.WriteHeader(http.StatusOK)
	mediaType := mediaTypeOf(r.frozen.Get("Content-Type"))
	if r.withholds() || r.length >= 0 || !bodyAllowed(r.status) || mediaType == "application/json" || strings.HasSuffix(mediaType, "+json") {
		return
	}
	r.start()
	sendEnd(r.w, r.body[r.sent:], nil)
	r.sent = len(r.body)
	_ = http.NewResponseController(r.w).Flush() // see Write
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
		if len(r.body) > 0 {
			r.frozen.Set("Content-Type", http.DetectContentType(r.body))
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
	var trailer http.Header
	set := func(name string, values []string) {
		if trailer == nil {
			trailer = http.Header{}
		}
		trailer[name] = values
	}
	for _, name := range listedNames(r.frozen["Trailer"]) {
		if values := r.header[name]; len(values) > 0 {
			set(name, values)
		}
	}
	for prefixed, values := range r.header {
		if name, ok := strings.CutPrefix(prefixed, http.TrailerPrefix); ok {
			set(http.CanonicalHeaderKey(name), values)
		}
	}
	return trailer
}

// response returns what to store once the handler has returned. If the body is
// oversized, or is not the length that was declared, whole is false and the
// body is left out.
func (r *recorder) response() (resp onceward.Response, whole bool) {
	r.seal(false)
	resp = onceward.Response{Status: r.status, Header: r.stored}
	if r.oversized || len(r.body) > r.limit || (r.length >= 0 && r.written != r.length) {
		return resp, false
	}
	resp.Body = r.body
	if trailer := r.trailer(); trailer != nil {
		resp.Trailer = storedHeader(trailer, nil)
	}
	return resp, true
}

// finish sends whatever the client does not have yet.
func (r *recorder) finish() {
	r.seal(false)
	if r.started {
		sendEnd(r.w, r.body[r.sent:], r.trailer())
		return
	}
	r.copyHeader()
	send(r.w, onceward.Response{Status: r.status, Body: r.body, Trailer: r.trailer()})
}

func mediaTypeOf(contentType string) string {
	mediaType, _, _ := strings.Cut(contentType, ";")
	return strings.ToLower(strings.TrimSpace(mediaType))
}
