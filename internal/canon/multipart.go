package canon

import (
	"bytes"
	"mime"
)

// MaxPartHeaders is how many header lines one part may have.
const MaxPartHeaders = 100

// Multipart returns the digest of a multipart body. If isForm, parts are ordered
// by their form names. The canonical form is
//
//	field(preamble) field(epilogue) (field(form name) field(headers) Sum(KindBytes, content))...
//	headers: (field(lower-case name) field(value))..., in the order of the names
//
// A body that does not parse counts byte for byte together with its boundary,
// which decides what a more lenient parser makes of it.
//
// mime/multipart is not used: it reports a body cut off among a part's headers
// as a clean end, and its limits change with the Go release and GODEBUG.
func Multipart(body []byte, boundary string, isForm bool) Digest {
	if canonical, ok := parseMultipart(body, boundary, isForm); ok {
		return Sum(kindMultipart, canonical)
	}
	return Sum(kindRawMultipart, AppendField(nil, boundary), body)
}

func parseMultipart(body []byte, boundary string, isForm bool) ([]byte, bool) {
	delimiter := []byte("\n--" + boundary)
	var preamble []byte
	rest, ok := bytes.CutPrefix(body, delimiter[1:])
	if !ok {
		preamble, rest, ok = bytes.Cut(body, delimiter)
	}
	if !ok || boundary == "" {
		return nil, false
	}
	// The first delimiter decides how lines end, as it does for mime/multipart.
	newline := []byte("\r\n")
	if bytes.HasPrefix(rest, newline[1:]) {
		newline = newline[1:]
	}

	buf, entries := make([]byte, 0, 1024), make([]entry, 0, 16)
	for !bytes.HasPrefix(rest, []byte("--")) {
		part, after, closed := bytes.Cut(rest, delimiter)
		part, opensLine := bytes.CutPrefix(part, newline)
		part, endsLine := bytes.CutSuffix(part, newline[:len(newline)-1])
		if !closed || !opensLine || !endsLine || len(entries) == MaxFields {
			return nil, false
		}
		headers, name, content, ok := parsePart(make([]byte, 0, 256), part, newline, isForm)
		if !ok {
			return nil, false
		}
		var e entry
		buf, e = beginEntry(buf, name)
		d := Sum(KindBytes, content)
		buf = append(AppendField(buf, headers), d[:]...)
		e.end = len(buf)
		entries, rest = append(entries, e), after
	}
	epilogue := rest[len("--"):]
	// With text on its line, this was no closing delimiter, and more parts may follow.
	if len(epilogue) > 0 && !bytes.HasPrefix(epilogue, newline) {
		return nil, false
	}
	out := AppendField(nil, bytes.Trim(preamble, "\r\n"))
	out = AppendField(out, bytes.Trim(epilogue, "\r\n"))
	return appendSorted(out, buf, entries), true
}

// parsePart appends a part's canonical headers to dst.
func parsePart(dst, part, newline []byte, isForm bool) (headers []byte, formName string, content []byte, ok bool) {
	buf, entries := make([]byte, 0, 256), make([]entry, 0, 8)
	for len(part) > 0 {
		var line []byte
		if line, part, ok = bytes.Cut(part, newline); !ok {
			return nil, "", nil, false
		}
		if len(line) == 0 {
			break
		}
		name, value, ok := bytes.Cut(line, []byte(":"))
		// Folded lines and stray line ends are read differently by different servers.
		if !ok || bytes.ContainsAny(name, " \t") || bytes.ContainsAny(line, "\r\n") || len(entries) == MaxPartHeaders {
			return nil, "", nil, false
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
			if formName = params["name"]; err != nil || formName == "" {
				return nil, "", nil, false
			}
		}
		buf = AppendField(buf, value)
		e.end = len(buf)
		entries = append(entries, e)
	}
	return appendSorted(dst, buf, entries), formName, part, true
}
