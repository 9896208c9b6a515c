package canon

import (
	"net/url"
	"strings"
)

// MaxFields is how many fields a form, or parts a multipart body, may have.
const MaxFields = 10_000

// Form returns the digests of a query or urlencoded form, and whether it parses
// without loss. The canonical form is, for each pair in the order of sumFields,
//
//	field(name) ('=' field(value) | '&')
//
// A name without "=" stays apart from one with an empty value, as some servers
// tell them apart.
func Form(encoded string) (Digests, bool) {
	// Servers disagree on whether a semicolon separates pairs.
	if strings.Contains(encoded, ";") {
		return Digests{}, false
	}
	buf, entries := make([]byte, 0, 512), make([]entry, 0, 16)
	for pair := range strings.SplitSeq(encoded, "&") {
		if pair == "" {
			continue
		}
		name, value, hasValue := strings.Cut(pair, "=")
		name, nameErr := url.QueryUnescape(name)
		value, valueErr := url.QueryUnescape(value)
		if nameErr != nil || valueErr != nil || len(entries) == MaxFields {
			return Digests{}, false
		}
		var e entry
		buf, e = beginEntry(buf, name)
		if hasValue {
			buf = AppendField(append(buf, '='), value)
		} else {
			buf = append(buf, '&')
		}
		e.end = len(buf)
		entries = append(entries, e)
	}
	return sumFields(kindForm, kindOrderedForm, nil, buf, entries), true
}
