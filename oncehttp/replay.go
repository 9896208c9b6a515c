package oncehttp

import (
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/onceward/onceward"
)

// addedSuffix marks, in a stored header's name, values that the handler added
// to those set outside the middleware. A replay adds them to the values of its
// own request. No real name has a space. It is part of the file format, as is
// an empty list for a header that the handler removed.
const addedSuffix = " (added)"

// neverReplayed are the hop-by-hop headers, and cookies.
var neverReplayed = map[string]bool{
	"Connection": true, "Keep-Alive": true, "Proxy-Authenticate": true, "Proxy-Authorization": true,
	"Proxy-Connection": true, "Te": true, "Trailer": true, "Transfer-Encoding": true, "Upgrade": true,
	"Set-Cookie": true, "Set-Cookie2": true,
}

func finalStatus(status int) bool { return status >= 200 && status <= 999 }

func bodyAllowed(status int) bool {
	return status >= 200 && status != http.StatusNoContent && status != http.StatusNotModified
}

// listedNames returns the header names in the values of Connection or Trailer.
func listedNames(values []string) (names []string) {
	for _, value := range values {
		for name := range strings.SplitSeq(value, ",") {
			names = append(names, http.CanonicalHeaderKey(strings.TrimSpace(name)))
		}
	}
	return names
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
	hops := listedNames(h["Connection"])
	maps.DeleteFunc(stored, func(name string, _ []string) bool {
		name = http.CanonicalHeaderKey(strings.TrimSuffix(name, addedSuffix))
		return neverReplayed[name] || slices.Contains(hops, name) || strings.HasPrefix(name, http.TrailerPrefix)
	})
	return stored
}

// restoreHeader applies a stored response's header to h. It filters again,
// because verdicts and handlers that settle by hand bypass storedHeader.
func restoreHeader(h http.Header, resp onceward.Response) {
	// A map can hold one name in several spellings, which net/http sends in this order.
	restored := make(map[string]bool)
	for _, stored := range slices.Sorted(maps.Keys(resp.Header)) {
		values := resp.Header[stored]
		name, added := strings.CutSuffix(stored, addedSuffix)
		switch name = http.CanonicalHeaderKey(name); {
		case neverReplayed[name]:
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

// send writes resp under the header that w already has.
func send(w http.ResponseWriter, resp onceward.Response) {
	if len(resp.Trailer) > 0 {
		w.Header()["Trailer"] = slices.Sorted(maps.Keys(resp.Trailer))
	}
	w.WriteHeader(resp.Status)
	sendEnd(w, resp.Body, resp.Trailer)
}

func sendEnd(w http.ResponseWriter, body []byte, trailer http.Header) {
	if len(body) > 0 {
		_, _ = w.Write(body) // a client that has gone will retry
	}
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
	case bare && failed:
		return resp, &problem{code: CodeRequestFailed}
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

func (c *call) replay(resp onceward.Response, extra http.Header) {
	c.memory.add(len(resp.Body))
	p, h := &c.Profile, c.w.Header()
	restoreHeader(h, resp)
	setHeaders(h, extra)
	if p.ReplayHeader != "" {
		h[p.ReplayHeader] = []string{"true"}
	}
	if status, ok := p.ReplayStatus[resp.Status]; ok {
		resp.Status = status
	}
	send(c.w, resp)
}
