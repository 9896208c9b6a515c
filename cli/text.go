package cli

// Keys, scopes and bodies are strangers' text. All of it is printed through this file or package human,
// which let only printable characters by: no control or bidirectional ones.

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/onceward/onceward/internal/human"
)

// unescape takes back what human.Escape gives.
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
	case human.Printable(s):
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
	if human.Printable(line) {
		return line
	}
	var b strings.Builder
	for _, r := range line {
		if strconv.IsPrint(r) {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}
