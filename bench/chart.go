package main

import (
	"fmt"
	"html"
	"strings"
)

// chart draws pairs a second at the largest size as an SVG: a row for each store, and a panel, with a
// scale of its own, for each number of callers.
func (r *results) chart() string {
	const (
		labels, panel, barSpace = 270, 210, 140 // widths
		top, row, bar           = 76, 24, 16    // heights
	)
	size := r.largestSize()
	width, height := labels+panel*max(3, len(r.callers)), top+row*len(r.stores)+36
	title := fmt.Sprintf("Reserve-and-complete pairs a second, from %s records", commas(float64(size)))

	var b strings.Builder
	text := func(x, y int, attributes, content string) {
		fmt.Fprintf(&b, "<text x=\"%d\" y=\"%d\" %s>%s</text>\n", x, y, attributes, html.EscapeString(content))
	}
	fmt.Fprintf(&b, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="12">
<title>%s</title>
<rect width="%[1]d" height="%[2]d" fill="#fff"/>
`, width, height, title)
	text(16, 28, `font-size="16" font-weight="bold"`, title)
	text(16, height-12, `fill="#555"`, "Bars are medians, and lines span the rounds. Each panel has its own scale. Pale bars are not durable stores.")
	for i, store := range r.stores {
		weight := "normal"
		if store.ours {
			weight = "bold"
		}
		text(labels-12, top+row*i+bar-4, `text-anchor="end" font-weight="`+weight+`"`, store.label)
	}
	for p, callers := range r.callers {
		left, highest := labels+panel*p, 0.0
		text(left, top-12, `font-weight="bold"`, callersText(callers))
		for _, store := range r.stores {
			f, _ := r.figure(cell{store.name, size, callers, taskPairs})
			highest = max(highest, f.high)
		}
		length := func(rate float64) int { return max(1, int(rate/highest*barSpace)) }
		for i, store := range r.stores {
			f, ok := r.figure(cell{store.name, size, callers, taskPairs})
			if !ok {
				continue
			}
			colour, y := "#8c959f", top+row*i
			if store.ours {
				colour = "#2f81f7"
			} else if store.reference {
				colour = "#d8dee4"
			}
			fmt.Fprintf(&b, "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"%s\"/>\n", left, y, length(f.rate), bar, colour)
			fmt.Fprintf(&b, "<path d=\"M%d %dH%d\" stroke=\"#000\"/>\n", left+length(f.low), y+bar/2, left+length(f.high))
			text(left+length(f.high)+5, y+bar-4, `fill="#222"`, commas(f.rate))
		}
	}
	return b.String() + "</svg>\n"
}
