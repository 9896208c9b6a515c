package cli

// Keys, scopes and bodies are strangers' text. All of it is printed through this file,
// which lets only printable characters by: no control or bidirectional ones.

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"
)

func unprintable(r rune) bool { return !strconv.IsPrint(r) }

func printable(s string) bool { return utf8.ValidString(s) && !strings.ContainsFunc(s, unprintable) }

// prose returns s with a backslash escape for each character that is not printable.
func prose(s string) string {
	if printable(s) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		_, size := utf8.DecodeRuneInString(s)
		if char := s[:size]; printable(char) {
			b.WriteString(char)
		} else {
			b.WriteString(escape(char))
		}
		s = s[size:]
	}
	return b.String()
}

// word returns a name as one word that no other name gives: as it is, or else in
// double quotes with backslash escapes.
func word(s string) string {
	if s != "" && printable(s) && !strings.ContainsAny(s, ` "`) {
		return s
	}
	return strconv.Quote(s)
}

// escape returns what word puts between its quotes, and unescape takes it back.
func escape(s string) string {
	quoted := strconv.Quote(s)
	return quoted[1 : len(quoted)-1]
}

func unescape(s string) (string, error) {
	plain, err := strconv.Unquote(`"` + s + `"`)
	if err != nil || !utf8.ValidString(s) {
		return "", usagef(`%s is not escaped text; write \\ for a backslash, \" for a quote and \xNN for any byte`, s)
	}
	return plain, nil
}

var shellSafe = regexp.MustCompile(`^[A-Za-z0-9_./:@,+-]+$`)

// shellWord returns s as one argument for a POSIX shell. No argument can hold a NUL.
func shellWord(s string) string {
	switch {
	case shellSafe.MatchString(s):
		return s
	case printable(s):
		return "'" + strings.ReplaceAll(s, "'", `'\''`) + "'"
	}
	var octal strings.Builder
	for _, b := range []byte(s) {
		fmt.Fprintf(&octal, `\%03o`, b)
	}
	return `"$(printf '` + octal.String() + `')"`
}

// printableJSON escapes what a JSON encoder lets through and a terminal would obey. In
// compact JSON that can only stand inside a string.
func printableJSON(line string) string {
	if printable(line) {
		return line
	}
	var b strings.Builder
	for _, r := range line {
		if !unprintable(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}
