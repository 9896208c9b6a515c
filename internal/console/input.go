package console

import (
	"encoding/base64"
	"fmt"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

// typedName reads a name as a page shows it, so that any name can be pasted into a field.
// It undoes human.Word.
func typedName(text string) string {
	text = strings.TrimSpace(text)
	if name, err := strconv.Unquote(text); err == nil && text[0] == '"' {
		return name
	}
	return text
}

// typedTime returns the zero time for an empty field.
func typedTime(label, text string) (time.Time, error) {
	if strings.TrimSpace(text) == "" {
		return time.Time{}, nil
	}
	t, err := human.ParseTime(text, time.Now())
	if err != nil {
		return t, badInput("%s: %v", label, err)
	}
	return t, nil
}

// typedLines returns the lines of a text area that are not blank.
func typedLines(text string) (all []string) {
	for line := range strings.Lines(text) {
		if line = strings.TrimSpace(line); line != "" {
			all = append(all, line)
		}
	}
	return all
}

// pageRows is how many rows a page of a list has.
const pageRows = 50

// maxPage keeps an offset far from overflowing.
const maxPage = 1_000_000

// pageNumber counts from 1.
func pageNumber(query url.Values) (int, error) {
	if !query.Has("page") {
		return 1, nil
	}
	n, err := strconv.Atoi(query.Get("page"))
	if err != nil || n < 1 || n > maxPage {
		return 0, badInput("the page must be a number from 1 to %s", number(maxPage))
	}
	return n, nil
}

// pager links to the pages on either side. A link is empty if there is no such page.
type pager struct{ First, Previous, Next string }

func numberedPages(page string, query url.Values, n int, more bool) (p pager) {
	if n > 1 {
		p.Previous = link(page, query, "page", strconv.Itoa(n-1))
	}
	if more {
		p.Next = link(page, query, "page", strconv.Itoa(n+1))
	}
	return p
}

// token names a record in a form. A browser would change the line ends and invalid bytes of a bare key.
func token(ref operator.Ref) string {
	encode := base64.RawURLEncoding.EncodeToString
	return fmt.Sprintf("%s.%s.%d", encode([]byte(ref.Scope)), encode([]byte(ref.Key)), ref.Revision)
}

var errToken = badInput("a record's name has been cut short or changed; start again from the list")

func parseToken(text string) (operator.Ref, error) {
	parts := strings.Split(text, ".")
	if len(parts) != 3 {
		return operator.Ref{}, errToken
	}
	scope, scopeErr := base64.RawURLEncoding.DecodeString(parts[0])
	key, keyErr := base64.RawURLEncoding.DecodeString(parts[1])
	revision, revisionErr := strconv.ParseUint(parts[2], 10, 64)
	if scopeErr != nil || keyErr != nil || revisionErr != nil {
		return operator.Ref{}, errToken
	}
	return operator.Ref{Scope: string(scope), Key: string(key), Revision: revision}, nil
}

func parseTokens(texts []string, limit int) ([]operator.Ref, error) {
	if len(texts) > limit {
		return nil, badInput("%s are named, and the limit is %s", counted(len(texts), "record"), number(limit))
	}
	refs := make([]operator.Ref, len(texts))
	for i, text := range texts {
		var err error
		if refs[i], err = parseToken(text); err != nil {
			return nil, err
		}
	}
	return refs, nil
}
