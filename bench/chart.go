package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws pairs a second as an SVG: a row for each store, and a panel for each of the two main cases.
func (r *results) chart() string {
	const (
		labels, panel, barSpace = 270, 300, 230 // widths
		top, row, bar           = 76, 24, 16    // heights
	)
	stores := r.ranked()
	panels := []struct{ title, benchCase string }{{"64 callers", caseSteady}, {"One caller", caseOne}}
	width, height := labels+panel*len(panels), top+row*len(stores)+36
	title := fmt.Sprintf("Reserve-and-complete pairs a second, in the steady state at %s records", commas(float64(r.records)))

	var b strings.Builder
	text := func(x, y int, attributes, content string) {
		fmt.Fprintf(&b, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(content))
	}
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12">
<title>%s</title>
<rect width="%[1]d" height="%[2]d" fill="#fff"/>
`, width, height, title)
	text(16, 28, `font-size="16" font-weight="bold"`, title)
	text(16, height-12, `fill="#555"`, "Each panel has its own scale.")
	for i, store := range stores {
		weight := "normal"
		if store.ours {
			weight = "bold"
		}
		text(labels-12, top+row*i+bar-4, `text-anchor="end" font-weight="`+weight+`"`, store.label)
	}
	for i, p := range panels {
		left, highest := labels+panel*i, 0.0
		text(left, top-12, `font-weight="bold"`, p.title)
		for _, store := range stores {
			highest = max(highest, r.samples[cell{store.name, p.benchCase}].Rate)
		}
		for i, store := range stores {
			s, ok := r.samples[cell{store.name, p.benchCase}]
			if !ok {
				continue
			}
			colour, y, length := "#8c959f", top+row*i, max(1, int(s.Rate/highest*barSpace))
			if store.ours {
				colour = "#2f81f7"
			} else if store.baseline != nil {
				colour = "#d8dee4"
			}
			fmt.Fprintf(&b, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"%s\"/>\n", left, y, length, bar, colour)
			text(left+length+5, y+bar-4, `fill="#222"`, commas(s.Rate))
		}
	}
	return b.String() + "</svg>\n"
}
