// Package docs holds the manual, and the tests that keep it true to the code.
package docs

import (
	"go/scanner"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// files returns the text of each file in the project with an extension, by path.
func files(t *testing.T, ext string) map[string]string {
	texts := map[string]string{}
	require.NoError(t, filepath.WalkDir("..", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "dist") {
			return fs.SkipDir
		}
		if err != nil || !entry.Type().IsRegular() || filepath.Ext(path) != ext {
			return err
		}
		text, err := os.ReadFile(path)
		texts[path] = string(text)
		return err
	}))
	require.NotEmpty(t, texts)
	return texts
}

func words(code string) string { return strings.Join(strings.Fields(code), " ") }

func TestEveryGoBlockIsAnExcerptOfCodeThatCompiles(t *testing.T) {
	var sources []string
	for _, code := range files(t, ".go") {
		sources = append(sources, words(code))
	}
	for page, text := range files(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```go\r?\n(.*?)```").FindAllStringSubmatch(text, -1) {
			found := slices.ContainsFunc(sources, func(code string) bool { return strings.Contains(code, words(block[1])) })
			assert.True(t, found, "%s has code that is in no Go file:\n%s", page, block[1])
		}
	}
}

// anchor is the fragment that leads to a heading.
func anchor(heading string) string {
	return strings.ReplaceAll(regexp.MustCompile(`[^\w -]`).ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
}

func hasHeading(page, fragment string) bool {
	headings := regexp.MustCompile(`(?m)^#+ (.*)`).FindAllStringSubmatch(page, -1)
	return slices.ContainsFunc(headings, func(h []string) bool { return anchor(h[1]) == fragment })
}

func TestEveryLinkLeadsSomewhere(t *testing.T) {
	pages := files(t, ".md")
	for page, text := range pages {
		prose := regexp.MustCompile("(?s)```.*?```|`[^`]*`").ReplaceAllString(text, "code")
		for _, link := range regexp.MustCompile(`\]\(([^):#]*)(?:#([^)]*))?\)`).FindAllStringSubmatch(prose, -1) {
			target := page
			if link[1] != "" {
				target = filepath.Join(filepath.Dir(page), link[1])
			}
			_, err := os.Stat(target)
			if assert.NoError(t, err, page) && link[2] != "" {
				assert.True(t, hasHeading(pages[target], link[2]), "%s links to a heading that is not there: %s", page, link[0])
			}
		}
	}
}

// Errors, alerts, templates, scripts and comments name pages by their path from the project's root.
func TestEveryPageThatCodeNamesIsThere(t *testing.T) {
	pages := files(t, ".md")
	for _, ext := range []string{".go", ".yml", ".html", ".sql", ".service", ".txt", ".txtar", ""} {
		for file, text := range files(t, ext) {
			for _, link := range regexp.MustCompile(`\b(docs/[\w/-]+\.md)(?:#([\w-]+))?`).FindAllStringSubmatch(text, -1) {
				page, found := pages[filepath.Join("..", link[1])]
				assert.True(t, found && (link[2] == "" || hasHeading(page, link[2])), "%s names %s, which is not there", file, link[0])
			}
		}
	}
}

func TestTheReadmeListsEveryPage(t *testing.T) {
	readme, err := os.ReadFile("../README.md")
	require.NoError(t, err)
	pages, err := filepath.Glob("*.md")
	require.NoError(t, err)
	for _, page := range pages {
		assert.True(t, strings.Contains(string(readme), "(docs/"+page+")"), "the README does not link to %s", page)
	}
}

// manual returns the prose of the pages for users, without their blocks of code.
func manual(t *testing.T) map[string]string {
	pages, err := filepath.Glob("*.md")
	require.NoError(t, err)
	prose := map[string]string{}
	for _, page := range append(pages, "../README.md") {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		prose[page] = regexp.MustCompile("(?s)```.*?```").ReplaceAllString(string(text), "")
	}
	return prose
}

func TestEveryGoNameInTheManualIsInTheCode(t *testing.T) {
	used := map[string]bool{}
	for path, code := range files(t, ".go") {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		var s scanner.Scanner
		s.Init(token.NewFileSet().AddFile(path, -1, len(code)), []byte(code), nil, 0)
		for _, tok, text := s.Scan(); tok != token.EOF; _, tok, text = s.Scan() {
			used[strings.Trim(text, `"`)] = true // a header's name is in a string
		}
	}
	ofOtherProjects := []string{"WriteTimeout", "TimeoutHandler"}
	for page, prose := range manual(t) {
		for _, span := range regexp.MustCompile("`([^`]*)`").FindAllStringSubmatch(prose, -1) {
			if !regexp.MustCompile(`^\*?[\w.]+(\(.*\))?$`).MatchString(span[1]) || strings.HasPrefix(span[1], "Onceward") {
				continue // onceprom checks the names of alerts
			}
			for _, name := range regexp.MustCompile(`\b[A-Z]+[a-z]\w*`).FindAllString(span[1], -1) {
				assert.True(t, used[name] || slices.Contains(ofOtherProjects, name), "%s names %s, which is not in the code", page, span[0])
			}
		}
	}
}

func TestEveryFlagInTheManualIsInTheReference(t *testing.T) {
	reference, err := os.ReadFile("cli.md")
	require.NoError(t, err)
	for page, prose := range manual(t) {
		for _, flag := range regexp.MustCompile("[ `](--[a-z][a-z-]*)").FindAllStringSubmatch(prose, -1) {
			assert.True(t, strings.Contains(string(reference), "  "+flag[1]+" "), "%s names %s, which no command has", page, flag[1])
		}
	}
}
