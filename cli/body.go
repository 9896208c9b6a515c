package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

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
	body, err := io.ReadAll(io.LimitReader(in, operator.MaxBodyBytes+1))
	switch {
	case err != nil:
		return nil, err
	case len(body) == 0:
		return nil, errors.New("it is empty; for a response with no body, leave the flag out")
	case len(body) > operator.MaxBodyBytes:
		return nil, fmt.Errorf("it is over the limit of %s", human.Size(operator.MaxBodyBytes))
	}
	// Windows saves JSON with a byte order mark, or as UTF-16. No parser wants either.
	if decoded, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), body); err == nil && operator.IsJSON(decoded) {
		return decoded, nil
	}
	return body, nil
}

// fileName matches what is meant as the name of a file, even if there is none by it.
var fileName = regexp.MustCompile(`(?i)^(@\S.*|-|<\s*[\w./-]+|file://\S+|\S+\.(json|txt|xml|html?))$`)

// namesFile reports whether the text of --body names a file, as it would for curl.
func namesFile(body string) bool {
	body = strings.TrimSpace(body)
	if operator.IsJSON([]byte(body)) {
		return false
	}
	info, err := os.Stat(body)
	return fileName.MatchString(body) || err == nil && info.Mode().IsRegular()
}
