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
	readmePath = "README.md"
	pagePath   = "docs/performance.md"
	chartPath  = "docs/performance.svg"
	tablesPath = "bench/results.md"
)

const (
	beginMarker = "<!-- bench:begin -->"
	endMarker   = "<!-- bench:end -->"
)

// A markedPage is written by hand, except for the text between its markers.
type markedPage struct{ before, after string }

func readMarked(path string) (markedPage, error) {
	page, err := os.ReadFile(path)
	if err != nil {
		return markedPage{}, err
	}
	before, rest, _ := strings.Cut(string(page), beginMarker)
	_, after, found := strings.Cut(rest, endMarker)
	if !found {
		return markedPage{}, fmt.Errorf("%s needs %s and then %s, around the place for the results", path, beginMarker, endMarker)
	}
	return markedPage{before, after}, nil
}

func (p markedPage) with(text string) string {
	return p.before + beginMarker + "\n" + text + endMarker + p.after
}

func readPages(docs string) (page, readme markedPage, err error) {
	if page, err = readMarked(filepath.Join(docs, filepath.Base(pagePath))); err != nil {
		return page, readme, err
	}
	readme, err = readMarked(filepath.Join(docs, "..", readmePath))
	return page, readme, err
}

func (r *results) writeDocs() error {
	page, readme, err := readPages(r.docs)
	if err != nil {
		return err
	}
	write := func(path, text string) error {
		return os.WriteFile(filepath.Join(r.docs, "..", path), []byte(text), 0o644)
	}
	plot := fmt.Sprintf("![Pairs a second in each store](%s)\n", filepath.Base(chartPath))
	intro := fmt.Sprintf("# Benchmark results\n\nWritten by the benchmark. [Performance](../%s) has the method.\n\n", pagePath)
	return errors.Join(
		write(readmePath, readme.with(r.headline())),
		write(pagePath, page.with(plot+r.overview())),
		write(chartPath, r.chart()),
		write(tablesPath, intro+r.conditions()+r.judgement()+r.tables()),
	)
}

// headline is the README's part of the report: Onceward's rate over those of the two stores that most people would use.
func (r *results) headline() string {
	peers := []struct{ name, title string }{{redisName, "Redis"}, {postgresName, "PostgreSQL"}}
	ratios := func(benchCase string) string {
		var parts []string
		for _, peer := range peers {
			our, measured := r.figure(ours(benchCase), rate)
			if their, ok := r.figure(cell{peer.name, benchCase}, rate); measured && ok {
				parts = append(parts, fmt.Sprintf("%.1f times the rate of %s", our/their, peer.title))
			}
		}
		return strings.Join(parts, " and ")
	}
	var b strings.Builder
	if many := ratios(caseSteady); many != "" {
		fmt.Fprintf(&b, "With %d callers and %s live records, Onceward durably records new keys at %s.\n", manyCallers, commas(float64(r.records)), many)
	}
	if one := ratios(caseOne); one != "" {
		fmt.Fprintf(&b, "With one caller, it runs at %s.\n", one)
	}
	return b.String()
}
