// Package redact takes secrets out of text that is about to be stored or logged.
package redact

import (
	"fmt"
	"regexp"
	"strings"
)

var (
	// userInfo matches the name and password before a URL's host.
	userInfo = regexp.MustCompile(`(://)[^\s/?#"]+@`)
	// query matches all that follows the path of a URL. A URL with no scheme counts if its
	// query sets a parameter, as in "/charge?api_key=1". A URL in quotes may hold spaces.
	query = regexp.MustCompile(`("\w+://[^\s?#"]*[?#])(?:[^"\\\n]|\\.)+|(://[^\s?#"]*[?#])[^\s"]+|(/[^\s?"]*\?)[^\s="]+=[^\s"]*`)
)

// URLs replaces the user information, query and fragment of each URL in text. Errors
// from HTTP clients quote the whole URL, and many services take their keys in it.
func URLs(text string) string {
	if !strings.Contains(text, "/") {
		return text
	}
	text = userInfo.ReplaceAllString(text, "${1}REDACTED@")
	return query.ReplaceAllString(text, "${1}${2}${3}REDACTED")
}

// Withheld takes the place, in a log line, of text that the store keeps encrypted.
const Withheld = "(withheld: the store is encrypted)"

// MaxTextBytes is the longest cause or reason that is stored.
const MaxTextBytes = 4096

// Error returns the text to store or log for an error.
func Error(err error) string {
	text := fmt.Sprint(err) // unlike Error, this survives a nil pointer in the interface
	return Clip(URLs(text))
}

// Clip cuts text to [MaxTextBytes].
func Clip(text string) string { return ClipTo(text, MaxTextBytes) }

// ClipTo cuts text to a size in bytes.
func ClipTo(text string, size int) string {
	if len(text) <= size {
		return text
	}
	const ellipsis = "..."
	return strings.ToValidUTF8(text[:size-len(ellipsis)], "") + ellipsis
}
