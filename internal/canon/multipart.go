package canon

import (
	"bytes"
	"mime"
)

// MaxPartHeaders is how many header lines one part may have.
const MaxPartHeaders = 100

// Multipart returns the digests of a multipart body. If isForm, parts are in the
// order of sumFields, by their form names. The canonical form is
//
//	field(preamble) field(epilogue) (field(form name) field(headers) Sum(KindBytes, content))...
//	headers: (field(lower-case name) field(value))..., in the order of the names
//
// A body that does not parse counts byte for byte together with its boundary,
// which decides what a more lenient parser makes of it.
//
// mime/multipart is not used: it reports a body cut off among a part's headers
// as a clean end, and its limits change with the Go release and GODEBUG.
func Multipart(body *Source, boundary string, isForm bool) Digests {
	if sums, ok := parseMultipart(body, boundary, isForm); ok {
		return sums
	}
	sum := body.sum(kindRawMultipart, AppendField(nil, boundary), 0, body.size)
	return Digests{Current: sum, Former: sum}
}

func parseMultipart(body *Source, boundary string, isForm bool) (Digests, bool) {
	if boundary == "" {
		return Digests{}, false
	}
	delimiter := []byte("\n--" + boundary)
	// next is always the offset just past a delimiter.
	preambleEnd, next := int64(0), int64(len(delimiter)-1)
	if !body.hasAt(0, delimiter[1:]) {
		preambleEnd = body.index(delimiter, 0, body.size)
		if preambleEnd < 0 {
			return Digests{}, false
		}
		next = preambleEnd + int64(len(delimiter))
	}
	// The first delimiter decides how lines end, as it does for mime/multipart.
	newline := []byte("\r\n")
	if body.hasAt(next, newline[1:]) {
		newline = newline[1:]
	}
	// A delimiter begins with the "\n" of a line end, so a "\r" is left before it.
	beforeDelimiter := newline[:len(newline)-1]

	buf, entries := make([]byte, 0, 1024), make([]entry, 0, 16)
	for !body.hasAt(next, []byte("--")) {
		if !body.hasAt(next, newline) || len(entries) == MaxFields {
			return Digests{}, false
		}
		closing := body.index(delimiter, next, body.size)
		start, end := next+int64(len(newline)), closing-int64(len(beforeDelimiter))
		if end < start || !body.hasAt(end, beforeDelimiter) {
			return Digests{}, false
		}
		headers, name, contentStart, ok := parsePartHeaders(body, start, end, newline, isForm)
		if !ok {
			return Digests{}, false
		}
		var e entry
		buf, e = beginEntry(buf, name)
		content := body.sum(KindBytes, nil, contentStart, end)
		buf = append(AppendField(buf, headers), content[:]...)
		e.end = len(buf)
		entries, next = append(entries, e), closing+int64(len(delimiter))
	}
	epilogueStart := next + int64(len("--"))
	// With text on its line, this was no closing delimiter, and more parts may follow.
	if epilogueStart < body.size && !body.hasAt(epilogueStart, newline) {
		return Digests{}, false
	}
	var outside []byte
	for _, span := range [][2]int64{{0, preambleEnd}, {epilogueStart, body.size}} {
		text, ok := body.load(span[0], span[1])
		if !ok {
			return Digests{}, false
		}
		outside = AppendField(outside, bytes.Trim(text, "\r\n"))
	}
	return sumFields(kindMultipart, kindOrderedMultipart, outside, buf, entries), true
}

// parsePartHeaders returns the canonical headers of the part between two offsets.
func parsePartHeaders(body *Source, start, end int64, newline []byte, isForm bool) (headers []byte, formName string, contentStart int64, ok bool) {
	buf, entries := make([]byte, 0, 256), make([]entry, 0, 8)
	for start < end {
		lineEnd := body.index(newline, start, end)
		if lineEnd < 0 {
			return nil, "", 0, false
		}
		line, ok := body.load(start, lineEnd)
		if !ok {
			return nil, "", 0, false
		}
		start = lineEnd + int64(len(newline))
		if len(line) == 0 {
			break
		}
		name, value, ok := bytes.Cut(line, []byte(":"))
		// Folded lines and stray line ends are read differently by different servers.
		if !ok || bytes.ContainsAny(name, " \t") || bytes.ContainsAny(line, "\r\n") || len(entries) == MaxPartHeaders {
			return nil, "", 0, false
		}
		var e entry
		buf, e = beginEntry(buf, name)
		name, value = buf[e.name:e.value], bytes.Trim(value, " \t")
		for i, c := range name {
			if 'A' <= c && c <= 'Z' {
				name[i] += 'a' - 'A'
			}
		}
		if isForm && formName == "" && string(name) == "content-disposition" {
			_, params, err := mime.ParseMediaType(string(value))
			formName = params["name"]
			if err != nil || formName == "" {
				return nil, "", 0, false
			}
		}
		buf = AppendField(buf, value)
		e.end = len(buf)
		entries = append(entries, e)
	}
	return appendSorted(nil, buf, entries), formName, start, true
}
