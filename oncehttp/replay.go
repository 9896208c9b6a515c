package oncehttp

import (
	"bytes"
	"errors"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/httpmsg"
	"github.com/onceward/onceward/internal/redact"
)

// addedSuffix marks, in a stored header's name, values that the handler added
// to those set outside the middleware. A replay adds them to the values of its
// own request. No real name has a space. It is part of the file format, as is
// an empty list for a header that the handler removed.
const addedSuffix = " (added)"

// neverReplayed reports whether a header or trailer of h, by its canonical name, is only for
// the first client: it is about that connection, or carries a credential.
func neverReplayed(h http.Header, name string) bool {
	return httpmsg.HopByHop(h, name) || redact.CredentialHeader(name)
}

func finalStatus(status int) bool { return status >= 200 && status <= 999 }

func bodyAllowed(status int) bool {
	return status >= 200 && status != http.StatusNoContent && status != http.StatusNotModified
}

// storedHeader returns what a handler did to outer to make it h, without what
// must not be replayed.
func storedHeader(h, outer http.Header) http.Header {
	stored := make(http.Header, len(h))
	for name, values := range h {
		switch before := outer[name]; {
		case len(before) == 0 || len(values) < len(before) || !slices.Equal(values[:len(before)], before):
			stored[name] = values
		case len(values) > len(before):
			stored[name+addedSuffix] = values[len(before):]
		}
	}
	for name := range outer {
		if _, kept := h[name]; !kept {
			stored[name] = nil
		}
	}
	maps.DeleteFunc(stored, func(name string, _ []string) bool {
		name = http.CanonicalHeaderKey(strings.TrimSuffix(name, addedSuffix))
		return neverReplayed(h, name) || strings.HasPrefix(name, http.TrailerPrefix)
	})
	return stored
}

// restoreHeader applies a stored response's header to h. It filters again,
// because verdicts and handlers that settle by hand bypass storedHeader, and an
// earlier release stored more.
func restoreHeader(h http.Header, resp onceward.Response) {
	// A map can hold one name in several spellings, which net/http sends in this order.
	restored := make(map[string]bool)
	for _, stored := range slices.Sorted(maps.Keys(resp.Header)) {
		values := resp.Header[stored]
		name, added := strings.CutSuffix(stored, addedSuffix)
		switch name = http.CanonicalHeaderKey(name); {
		case neverReplayed(resp.Header, name):
		case name == "Content-Length" && !slices.Equal(values, []string{strconv.Itoa(len(resp.Body))}):
		case added || restored[name]:
			h[name] = slices.Concat(h[name], values)
		default:
			h[name] = slices.Clone(values)
		}
		restored[name] = true
	}
}

// setHeaders sets each of from's headers on h.
func setHeaders(h, from http.Header) {
	for name, values := range from {
		h[http.CanonicalHeaderKey(name)] = slices.Clone(values)
	}
}

func replaceHeader(h, with http.Header) {
	clear(h)
	maps.Copy(h, with)
}

// writeHeader sends the header that w has, and announces the trailer.
func writeHeader(w http.ResponseWriter, status int, trailer http.Header) {
	if len(trailer) > 0 {
		w.Header()["Trailer"] = slices.Sorted(maps.Keys(trailer))
	}
	w.WriteHeader(status)
}

// setTrailer follows the body.
func setTrailer(w http.ResponseWriter, trailer http.Header) {
	for name, values := range trailer {
		delete(w.Header(), name) // or a header of the same name would be repeated
		w.Header()[http.TrailerPrefix+name] = values
	}
}

func (p *Profile) markFirst(h http.Header) {
	if p.AlwaysMark {
		h.Set(p.ReplayHeader, "false")
	}
}

// settledResponse returns what a completed or failed record answers. A verdict
// may have left it with no status, or with no response at all.
func (p *Profile) settledResponse(rec *onceward.Record) (onceward.Response, *problem) {
	resp, failed := rec.Response, rec.State == onceward.StateFailed
	bare := !finalStatus(resp.Status) && len(resp.Body) == 0
	switch {
	case failed && (bare || rec.ResponseGone && p.AcknowledgeGone):
		return resp, &problem{code: CodeRequestFailed}
	case (bare || rec.ResponseGone) && p.AcknowledgeGone:
		if resp.Status/100 != 2 {
			resp.Status = http.StatusOK
		}
	case bare || rec.ResponseGone:
		return resp, &problem{code: CodeResponseGone, firstStatus: resp.Status, location: http.Header(resp.Header).Get("Location")}
	case finalStatus(resp.Status):
	case failed:
		resp.Status = p.spelling(CodeRequestFailed).Status
	default:
		resp.Status = http.StatusOK
	}
	return resp, nil
}

// A storedAnswer is a response from the store whose header is already on the writer.
type storedAnswer struct {
	status  int
	body    io.Reader
	size    int64 // of the body as it is stored
	trailer http.Header
	release func()
}

// replay prepares a retry's answer from the response that a record had at a revision.
// The extra headers are set on it in order.
func (c *call) replay(resp onceward.Response, revision uint64, extra ...http.Header) *problem {
	body, err := c.holdForReplay(resp.Body, revision)
	if err != nil {
		c.logError("onceward: a replay was refused", err)
		return &problem{code: CodeServerBusy, detail: "The server has no room to send this request's stored response. Retry with the same key."}
	}
	p, h := &c.Profile, c.w.Header()
	encodedOutside := h["Content-Encoding"] != nil
	c.restore(resp, body)
	if !encodedOutside {
		c.stored.body = decodedFor(c.r, h, body.SectionReader)
	}
	for _, header := range extra {
		setHeaders(h, header)
	}
	if p.ReplayHeader != "" {
		h[p.ReplayHeader] = []string{"true"}
	}
	if status, ok := p.ReplayStatus[resp.Status]; ok {
		c.stored.status = status
	}
	return nil
}

// answerFirst prepares the answer of a handler that settled its own record: what a replay
// would send, on top of the header base.
func (c *call) answerFirst(rec *onceward.Record, base http.Header) *problem {
	resp, refused := c.Profile.settledResponse(rec)
	if refused != nil {
		return refused
	}
	replaceHeader(c.w.Header(), base.Clone())
	c.restore(resp, c.holdForFirstAnswer(resp.Body))
	c.Profile.markFirst(c.w.Header())
	return nil
}

// restore makes resp the answer. It keeps no reference to resp.Body.
func (c *call) restore(resp onceward.Response, body heldBody) {
	restoreHeader(c.w.Header(), resp)
	trailer := maps.Clone(resp.Trailer)
	maps.DeleteFunc(trailer, func(name string, _ []string) bool { return neverReplayed(nil, http.CanonicalHeaderKey(name)) })
	c.stored = &storedAnswer{status: resp.Status, body: body, size: body.Size(), trailer: trailer, release: body.release}
}

// send returns an error if the body could not be read. A client that has gone will retry.
func (a *storedAnswer) send(w http.ResponseWriter) error {
	defer a.release()
	writeHeader(w, a.status, a.trailer)
	chunk := make([]byte, min(a.size+bytes.MinRead, sendChunkBytes))
	for {
		n, err := a.body.Read(chunk)
		if n > 0 {
			if _, clientGone := w.Write(chunk[:n]); clientGone != nil {
				break
			}
		}
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return err
		}
	}
	setTrailer(w, a.trailer)
	return nil
}
