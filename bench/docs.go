package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// The files that -docs writes, from the repository's root.
const (
	pagePath   = "docs/performance.md"
	chartPath  = "docs/performance.svg"
	tablesPath = "bench/results.md"
)

const (
	beginMarker = "<!-- bench:begin -->"
	endMarker   = "<!-- bench:end -->"
)

// readPage returns the text on either side of the markers.
func readPage(docs string) (before, after string, err error) {
	path := filepath.Join(docs, filepath.Base(pagePath))
	page, err := os.ReadFile(path)
	if err != nil {
		return "", "", err
	}
	before, rest, _ := strings.Cut(string(page), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return "", "", fmt.Errorf("%s needs %s and then %s, around the place for the results", path, beginMarker, endMarker)
	}
	return before, after, nil
}

func (r *results) writeDocs() error {
	before, after, err := readPage(r.docs)
	if err != nil {
		return err
	}
	write := func(path, text string) error {
		return os.WriteFile(filepath.Join(r.docs, "..", path), []byte(text), 0o644)
	}
	page := fmt.Sprintf("%s%s\n![Pairs a second in each store](%s)\n\n%s%s%s", before, beginMarker, filepath.Base(chartPath), r.overview(), endMarker, after)
	tables := fmt.Sprintf("# Benchmark results\n\nWritten by the benchmark. [Performance](../%s) has the method.\n\n%s\n%s", pagePath, r.machine(), r.tables())
	return errors.Join(write(chartPath, r.chart()), write(tablesPath, tables), write(pagePath, page))
}
