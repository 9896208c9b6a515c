package cli

// A verdict's body is replayed for as long as the record is kept, and cannot be changed.
// So what is plainly a mistake is refused here, whichever kind of work the record is of.

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"github.com/go-json-experiment/json/jsontext"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxBodyBytes fits in a request to the admin socket.
const maxBodyBytes = 10 << 20

func isJSON(body []byte) bool { return jsontext.Value(body).IsValid() }

// readBodyFile reads path, or stdin if that is "-".
func readBodyFile(path string, stdin io.Reader) ([]byte, error) {
	in := stdin
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer file.Close()
		in = file
	}
	body, err := io.ReadAll(io.LimitReader(in, maxBodyBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(body) == 0:
		return nil, errors.New("it is empty; for a response with no body, leave the flag out")
	case len(body) > maxBodyBytes:
		return nil, fmt.Errorf("it is over the limit of %s", size(maxBodyBytes))
	}
	// Windows saves JSON with a byte order mark, or as UTF-16. No parser wants either.
	if decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), body); err == nil && isJSON(decoded) {
		return decoded, nil
	}
	return body, nil
}

// fileName matches what is meant as the name of a file, even if there is none by it.
var fileName = regexp.MustCompile(`(?i)^(@\S.*|-|<\s*[\w./-]+|file://\S+|\S+\.(json|txt|xml|html?))$`)

// namesFile reports whether the text of --body names a file, as it would for curl.
func namesFile(body string) bool {
	body = strings.TrimSpace(body)
	if isJSON([]byte(body)) {
		return false
	}
	info, err := os.Stat(body)
	return fileName.MatchString(body) || err == nil && info.Mode().IsRegular()
}

// checkBody refuses a body that is not JSON and seems meant to be. A Content-Type of
// another kind says that it is meant as it stands.
func checkBody(body []byte, contentType string) error {
	declaredJSON := strings.Contains(strings.ToLower(contentType), "json")
	if len(body) == 0 || isJSON(body) || contentType != "" && !declaredJSON {
		return nil
	}
	var mistake string
	switch text := bytes.TrimSpace(body); {
	case len(text) == 0:
		mistake = "is blank"
	case unexpanded.Match(text):
		mistake = "is a variable that no shell has expanded"
	case bytes.HasPrefix(text, []byte("HTTP/")):
		mistake = "begins with a status line, which belongs in --status, and the headers in --header"
	case stray(string(text)) != "":
		mistake = stray(string(text))
	case isJSONLines(text) && declaredJSON:
		return nil
	case declaredJSON || text[0] == '{' || text[0] == '[':
		mistake = "is not valid JSON, perhaps because it was cut short or a shell took its quotes"
	default:
		return nil
	}
	return usagef("the body %s. Correct it or, if it is meant as it stands, give its type, as in --header 'Content-Type: text/plain'", mistake)
}

func isJSONLines(text []byte) bool {
	for line := range bytes.Lines(text) {
		if !isJSON(line) {
			return false
		}
	}
	return true
}
