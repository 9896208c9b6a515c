package console

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
)

// plot is a bar chart. Its positions are percentages, so it fits any width and its text keeps its size.
type plot struct {
	Bars   []bar
	Ticks  []tick
	Legend []legend
	// Top is the value at the full height.
	Top string
	// Marker is a vertical line, or nil.
	Marker *tick
	// Empty stands in for the bars, Summary says in words what they show, and Warning what to do about it.
	Empty, Summary, Warning string
}

type bar struct {
	X, Y, Width, Height float64
	Class, Title        string
}

type tick struct {
	X float64
	// Anchor is the part of Label that stands at X: start, middle or end.
	Label, Anchor string
}

type legend struct{ Series, Total string }

// The bars stand between these heights, from the top.
const plotTop, plotBase = 16.0, 84.0

// addBar adds the ith of n bars. Its base and height are fractions of the full height.
func (p *plot) addBar(i, n int, base, height float64, class, title string) {
	const gap, full = 0.18, plotBase - plotTop
	width := 100 / float64(n)
	p.Bars = append(p.Bars, bar{
		X: hundredths(width * (float64(i) + gap/2)), Width: hundredths(width * (1 - gap)),
		Y: hundredths(plotBase - full*(base+height)), Height: hundredths(full * height), Class: class, Title: title,
	})
}

func hundredths(x float64) float64 { return math.Round(x*100) / 100 }

// roundUp returns a round whole number that is at least x.
func roundUp(x float64) float64 {
	for power := 1.0; ; power *= 10 {
		for _, step := range []float64{1, 1.5, 2, 3, 4, 6, 8} {
			if step*power >= x {
				return math.Ceil(step * power)
			}
		}
	}
}

// binsOf returns how many durations fall in each bin. The last bin has no upper bound.
func binsOf(h *onceward.Histogram) (bins []uint64) {
	var before uint64
	for _, upTo := range append(slices.Clone(h.Counts), h.Count) {
		bins, before = append(bins, upTo-before), upTo
	}
	return bins
}

// binName describes the durations in a bin.
func binName(h *onceward.Histogram, bin int) string {
	if bin == len(h.Bounds) {
		return "> " + human.Span(h.Bounds[bin-1])
	}
	return "≤ " + human.Span(h.Bounds[bin])
}

// percentile returns the first bin by which a percentage of the durations has been counted.
func percentile(h *onceward.Histogram, percent uint64) int {
	bin, _ := slices.BinarySearch(h.Counts, (h.Count*percent+99)/100)
	return bin
}

func histogramPlot(h *onceward.Histogram) *plot {
	// leastHeight keeps a thin tail in sight, which is the part that matters.
	const leastHeight, binsPerTick = 0.025, 3
	bins := binsOf(h)
	top := roundUp(float64(slices.Max(bins)))
	p := &plot{Top: number(uint64(top))}
	for i, n := range bins {
		if n > 0 {
			p.addBar(i, len(bins), 0, max(float64(n)/top, leastHeight), "runs", fmt.Sprintf("%s: %s", binName(h, i), number(n)))
		}
		if i%binsPerTick == 1 && i < len(h.Bounds) {
			p.Ticks = append(p.Ticks, tick{hundredths(100 * float64(i+1) / float64(len(bins))), human.Span(h.Bounds[i]), "middle"})
		}
	}
	if h.Count == 0 {
		p.Empty = "None yet"
		return p
	}
	p.Summary = fmt.Sprintf("Half %s · 99%% %s · longest %s", binName(h, percentile(h, 50)), binName(h, percentile(h, 99)), binName(h, percentile(h, 100)))
	return p
}

// markRetention draws the retention on a plot of retries' delays.
func (p *plot) markRetention(h *onceward.Histogram, retention time.Duration) {
	bin, _ := slices.BinarySearch(h.Bounds, retention)
	within := 0.5
	if bin > 0 && bin < len(h.Bounds) {
		within = float64(retention-h.Bounds[bin-1]) / float64(h.Bounds[bin]-h.Bounds[bin-1])
	}
	p.Marker = &tick{hundredths(100 * (float64(bin) + within) / float64(len(h.Bounds)+1)), "retention " + human.Span(retention), "end"}
	if retention == onceward.Forever {
		p.Marker.Label = "kept for ever"
		return
	}
	if p.Marker.X < 50 {
		p.Marker.Anchor = "start"
	}
	if h.Count > 0 && percentile(h, 100) >= bin {
		p.Warning = "Retries come close to the retention, and one that comes after it can run again."
	}
}

// disk is a gauge of the quota. It is zero if none is known.
type disk struct {
	Quota   int64
	Percent float64
}

func diskOf(st *onceward.Stats) disk {
	if st.QuotaBytes == 0 || st.QuotaBytes == math.MaxInt64 {
		return disk{}
	}
	return disk{st.QuotaBytes, hundredths(min(100, 100*float64(st.UsedBytes)/float64(st.QuotaBytes)))}
}
