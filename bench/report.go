package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A figure sums up the rounds of a cell: medians, but the worst latency of them all.
type figure struct {
	rate, low, high float64
	p50, p99, worst time.Duration
}

func (r *results) figure(at cell) (f figure, measured bool) {
	var rates []float64
	var p50s, p99s []time.Duration
	for _, s := range r.samples[at] {
		rates, p50s, p99s = append(rates, s.Rate), append(p50s, s.P50), append(p99s, s.P99)
		f.worst = max(f.worst, s.Worst)
	}
	if rates == nil {
		return f, false
	}
	f.rate, f.low, f.high = median(rates), slices.Min(rates), slices.Max(rates)
	f.p50, f.p99 = median(p50s), median(p99s)
	return f, true
}

func median[T float64 | time.Duration](values []T) T {
	slices.Sort(values)
	return (values[(len(values)-1)/2] + values[len(values)/2]) / 2
}

func (r *results) markdown() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s Rounds: %d, of %s each.\n", r.setting(), r.rounds, r.duration)
	for _, size := range slices.Backward(r.sizes) {
		fmt.Fprintf(&b, "\n### %s records\n", commas(float64(size)))
		r.rateTable(&b, size, taskPairs, "Pairs a second")
		r.byCallers(&b, size, taskPairs, "A pair's p50 / p99 / worst, ms", func(f figure) string {
			return milliseconds(f.p50) + " / " + milliseconds(f.p99) + " / " + milliseconds(f.worst)
		})
		r.rateTable(&b, size, taskWarm, "Warm replays a second")
		r.rateTable(&b, size, taskFirst, "First reads a second")
		r.footprintTable(&b, size)
		if size == r.largestSize() {
			writeTable(&b, []string{"Goal", "Measured", "Wanted", "Met"}, r.goals(size))
		}
		writeTable(&b, []string{"Who beats us, and by how much", "By default", "With the journal", "On PostgreSQL"}, r.losses(size))
	}
	return b.String()
}

func (r *results) rateTable(b *strings.Builder, size int, t task, title string) {
	r.byCallers(b, size, t, title, func(f figure) string {
		return fmt.Sprintf("%s (%s–%s)", commas(f.rate), commas(f.low), commas(f.high))
	})
}

func (r *results) byCallers(b *strings.Builder, size int, t task, title string, show func(figure) string) {
	header := []string{title}
	for _, callers := range r.callers {
		header = append(header, callersText(callers))
	}
	var rows [][]string
	for _, store := range r.stores {
		row, empty := []string{store.label}, true
		for _, callers := range r.callers {
			text := ""
			if f, ok := r.figure(cell{store.name, size, callers, t}); ok {
				text, empty = show(f), false
			}
			row = append(row, text)
		}
		if !empty {
			rows = append(rows, row)
		}
	}
	writeTable(b, header, rows)
}

func (r *results) footprintTable(b *strings.Builder, size int) {
	var rows [][]string
	for _, store := range r.stores {
		f, ok := r.footprints[storeAtSize{store.name, size}]
		if !ok {
			continue
		}
		heap := mebibytes(f.heap)
		if store.server {
			heap = ""
		}
		rows = append(rows, []string{store.label, commas(float64(f.records)), commas(float64(f.swept)),
			mebibytes(f.disk), commas(float64(f.disk) / float64(f.records)), heap, mebibytes(f.resident)})
	}
	writeTable(b, []string{"After the last run", "Live records", "Expired and removed", "Disk, MiB", "Disk, bytes a record",
		"Peak Go heap, MiB", "Resident, MiB"}, rows)
}

func writeTable(b *strings.Builder, header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	fmt.Fprintf(b, "\n| %s |\n|---|%s\n", strings.Join(header, " | "), strings.Repeat("--:|", len(header)-1))
	for _, row := range rows {
		fmt.Fprintf(b, "| %s |\n", strings.Join(row, " | "))
	}
}

func commas(n float64) string {
	text := strconv.FormatFloat(n, 'f', 0, 64)
	for i := len(text) - 3; i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

func mebibytes(n int64) string { return commas(float64(n) / (1 << 20)) }

func milliseconds(d time.Duration) string {
	decimals := 0
	if d < time.Millisecond {
		decimals = 2
	} else if d < 100*time.Millisecond {
		decimals = 1
	}
	return strconv.FormatFloat(d.Seconds()*1000, 'f', decimals, 64)
}

func callersText(n int) string {
	if n == 1 {
		return "1 caller"
	}
	return strconv.Itoa(n) + " callers"
}

// setting names the hardware and the peers' versions.
func (r *results) setting() string {
	versions := []string{runtime.Version()}
	if build, ok := debug.ReadBuildInfo(); ok {
		names := map[string]string{"go.etcd.io/bbolt": "bbolt", "github.com/cockroachdb/pebble/v2": "Pebble"}
		for _, dep := range build.Deps {
			if name := names[dep.Path]; name != "" {
				versions = append(versions, name+" "+dep.Version)
			}
		}
	}
	for _, store := range r.stores {
		if version := r.versions[store.name]; version != "" && !slices.Contains(versions, version) {
			versions = append(versions, version)
		}
	}
	return fmt.Sprintf("Measured on %d cores (%s), %s/%s, with %s.",
		runtime.NumCPU(), processorName(), runtime.GOOS, runtime.GOARCH, strings.Join(versions, ", "))
}

const (
	pageName    = "performance.md"
	chartName   = "performance.svg"
	beginMarker = "<!-- bench:begin -->"
	endMarker   = "<!-- bench:end -->"
)

// readPage returns the text on either side of the markers.
func readPage(docs string) (before, after string, err error) {
	path := filepath.Join(docs, pageName)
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

func writeDocs(docs, report, chart string) error {
	before, after, err := readPage(docs)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(docs, chartName), []byte(chart), 0o644); err != nil {
		return err
	}
	page := fmt.Sprintf("%s%s\n![Pairs a second in each store](%s)\n\n%s%s%s", before, beginMarker, chartName, report, endMarker, after)
	return os.WriteFile(filepath.Join(docs, pageName), []byte(page), 0o644)
}
