package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"
	"time"
)

// conditions says on what, and at what sizes, the run was made.
func (r *results) conditions() string {
	var b strings.Builder
	fmt.Fprintf(&b, "%s The stores hold %s records", r.machine(), commas(float64(r.records)))
	if _, ok := r.samples[ours(caseLarge)]; ok {
		fmt.Fprintf(&b, ", and the large one %s", commas(float64(r.largeRecords)))
	}
	b.WriteString(".")
	if r.offered() > 0 {
		fmt.Fprintf(&b, " The offered rate is %s pairs a second.", commas(r.offered()))
	}
	b.WriteString("\n")
	if r.skipped != "" {
		fmt.Fprintf(&b, "\n%s\n", r.skipped)
	}
	return b.String()
}

// unsteadyMark follows a figure of a store that was not in a steady state.
const unsteadyMark = "†"

// overview is the manual's part of the report: one table, and the conditions of the run.
func (r *results) overview() string {
	pairs := func(s sample) string { return commas(s.Rate) }
	columns := []struct {
		title, benchCase string
		show             func(sample) string
	}{
		{"Pairs a second, 64 callers", caseSteady, pairs},
		{"One caller", caseOne, pairs},
		{"64 callers, 2 ms flush", caseSlow, pairs},
		{"p99 / worst at the offered rate, ms", casePaced, func(s sample) string { return decimal(p99(s)) + " / " + decimal(worst(s)) }},
		{"Replays a second", caseReplays, pairs},
		{"KiB written a pair, 64 callers", caseSteady, func(s sample) string { return decimal(writtenKiB(s)) }},
	}
	header := []string{""}
	for _, column := range columns {
		header = append(header, column.title)
	}
	var rows [][]string
	for _, store := range r.ranked() {
		row := []string{store.label}
		for _, column := range columns {
			at, text := cell{store.name, column.benchCase}, ""
			if s, ok := r.samples[at]; ok {
				text = column.show(s)
			}
			if r.unsteady(at) {
				text += unsteadyMark
			}
			row = append(row, text)
		}
		rows = append(rows, row)
	}
	var b strings.Builder
	writeTable(&b, header, rows)
	if strings.Contains(b.String(), unsteadyMark) {
		fmt.Fprintf(&b, "\n%s The store was not in a steady state: its expiry or its size was out by more than a quarter.\n", unsteadyMark)
	}
	return b.String() + "\n" + r.conditions()
}

// judgement gives the goals, and the peers that win.
func (r *results) judgement() string {
	var b strings.Builder
	b.WriteString("\n## Goals\n")
	writeTable(&b, []string{"Goal", "Measured", "Wanted", "Met"}, r.goalRows())
	if losses := r.losses(); losses != nil {
		fmt.Fprintf(&b, "\nThe peers that beat Onceward's defaults, and by how much:\n\n- %s\n", strings.Join(losses, "\n- "))
	}
	return b.String()
}

// ranked is the contenders of the two main cases, fastest first.
func (r *results) ranked() []contender {
	stores := slices.DeleteFunc(slices.Clone(r.stores), func(c contender) bool {
		return r.samples[cell{c.name, caseSteady}].Ops+r.samples[cell{c.name, caseOne}].Ops == 0
	})
	slices.SortStableFunc(stores, func(a, b contender) int {
		return cmp.Compare(r.samples[cell{b.name, caseSteady}].Rate, r.samples[cell{a.name, caseSteady}].Rate)
	})
	return stores
}

// tables has every figure of every case.
func (r *results) tables() string {
	header := []string{"Store", "Seconds", "Calls a second", "p50 / p99 / worst, ms", "Live records, before and after",
		"Expired / removed for each call", "Compactions or rewrites", "KiB written a call: device / own", "CPU a call, µs",
		"Peak Go heap, MiB", "Resident, MiB", "Disk, MiB"}
	var b strings.Builder
	for _, c := range r.cases {
		var rows [][]string
		for _, store := range r.stores {
			if s, ok := r.samples[cell{store.name, c.name}]; ok {
				rows = append(rows, s.row(store))
			}
		}
		if rows != nil {
			fmt.Fprintf(&b, "\n## %s (`%s`)\n", c.title, c.name)
			writeTable(&b, header, rows)
		}
		if our, their := r.samples[cell{ourPostgres, c.name}], r.samples[cell{postgresName, c.name}]; our.Tables > 0 && their.Tables > 0 {
			fmt.Fprintf(&b, "\nTables and indexes take %s bytes for each live record, and %s with hand-written SQL.\n",
				commas(tableBytesEach(our)), commas(tableBytesEach(their)))
		}
		if s := r.samples[ours(c.name)]; s.Compacting > 0 {
			fmt.Fprintf(&b, "\nThe compaction took %s s.\n", decimal(s.Compacting.Seconds()))
		}
	}
	return b.String()
}

func (s sample) row(store contender) []string {
	live, turnover, rewrites, heap := "", "", "", mebibytes(s.Heap)
	if store.open != nil {
		live, turnover = commas(float64(s.LiveBefore))+" → "+commas(float64(s.LiveAfter)), s.turnover()
	}
	if s.Used.Rewrites > 0 {
		rewrites = strconv.Itoa(s.Used.Rewrites)
	}
	if store.server {
		heap = ""
	}
	return []string{store.name, decimal(s.Elapsed.Seconds()), commas(s.Rate), s.latencies(), live, turnover, rewrites,
		decimal(writtenKiB(s)) + " / " + decimal(s.each(s.Used.OwnBytes)/(1<<10)), decimal(s.each(s.Used.CPU.Microseconds())),
		heap, mebibytes(s.Resident), mebibytes(s.Disk)}
}

func (s sample) latencies() string {
	return decimal(inMilliseconds(s.P50)) + " / " + decimal(p99(s)) + " / " + decimal(worst(s))
}

// turnover is the records that fell due, and those that the store removed, for each one written.
func (s sample) turnover() string {
	return fmt.Sprintf("%.2f / %.2f", s.each(int64(s.Used.FellDue)), s.each(int64(s.Used.Removed)))
}

// summary is a line of progress.
func (s sample) summary() string {
	if s.Ops == 0 {
		return s.Elapsed.Round(time.Millisecond).String()
	}
	return fmt.Sprintf("%s a second, %s ms, expired / removed %s", commas(s.Rate), s.latencies(), s.turnover())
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

// decimal shows about three significant digits.
func decimal(n float64) string {
	switch {
	case n < 10:
		return strconv.FormatFloat(n, 'f', 2, 64)
	case n < 100:
		return strconv.FormatFloat(n, 'f', 1, 64)
	}
	return commas(n)
}

// machine names the hardware and the peers' versions.
func (r *results) machine() string {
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
