// Package human writes names, sizes and times for people to read, and reads them as people
// type them. The command and the console share it, so that they agree.
package human

// Keys, scopes and bodies are strangers' text. What is shown of them passes through this
// file, which lets only printable characters by: no control or bidirectional ones.

import (
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

func unprintable(r rune) bool { return !strconv.IsPrint(r) }

// Printable reports whether s is UTF-8 of which every character can be seen.
func Printable(s string) bool { return utf8.ValidString(s) && !strings.ContainsFunc(s, unprintable) }

// Prose returns s with a backslash escape for each character that is not printable.
func Prose(s string) string {
	if Printable(s) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		_, size := utf8.DecodeRuneInString(s)
		if char := s[:size]; Printable(char) {
			b.WriteString(char)
		} else {
			b.WriteString(Escape(char))
		}
		s = s[size:]
	}
	return b.String()
}

// Word returns a name as one word that no other name gives: as it is, or else in
// double quotes with backslash escapes.
func Word(s string) string {
	if s != "" && Printable(s) && !strings.ContainsAny(s, ` "`) {
		return s
	}
	return strconv.Quote(s)
}

// Escape returns what Word puts between its quotes.
func Escape(s string) string {
	quoted := strconv.Quote(s)
	return quoted[1 : len(quoted)-1]
}

// QuoteMarks are the characters that people put around a name.
const QuoteMarks = "\"'`‘’“”"

// Stray says what seems to have come with a name by accident, and is empty if nothing does.
func Stray(name string) string {
	if name == "" {
		return ""
	}
	first, _ := utf8.DecodeRuneInString(name)
	last, _ := utf8.DecodeLastRuneInString(name)
	switch {
	case last == '\r':
		return "ends with a carriage return, as from a file saved with CRLF line ends"
	case strings.Contains(name, "\r"):
		return "has a carriage return in it, as from a file saved with CRLF line ends"
	case unicode.IsSpace(last):
		return "ends with white space"
	case unicode.IsSpace(first):
		return "begins with white space"
	case unprintable(first) || unprintable(last):
		return "begins or ends with an invisible character"
	case strings.ContainsRune(QuoteMarks, first) && strings.ContainsRune(QuoteMarks, last):
		return "is in quotes that no shell has removed"
	}
	return ""
}

var unexpanded = regexp.MustCompile(`^(\$[A-Za-z_]\w*|\$\{[^}]+\}|\$\(.+\)|%[A-Za-z_]\w+%)$`)

// Unexpanded reports whether a shell would have replaced text.
func Unexpanded(text string) bool { return unexpanded.MatchString(text) }
