package main

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

// A goal is a bound on one figure, or on the ratio of two from the same run.
type goal struct {
	title  string
	figure func(sample) float64
	of     cell
	over   cell // the zero cell if the goal is no ratio
	bound  float64
	atMost bool
	unit   string
}

func rate(s sample) float64       { return s.Rate }
func p99(s sample) float64        { return inMilliseconds(s.P99) }
func worst(s sample) float64      { return inMilliseconds(s.Worst) }
func elapsed(s sample) float64    { return s.Elapsed.Seconds() }
func heapMiB(s sample) float64    { return float64(s.Heap) / (1 << 20) }
func writtenKiB(s sample) float64 { return s.each(s.Used.DeviceBytes) / (1 << 10) }

func inMilliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func ours(benchCase string) cell { return cell{ourStore, benchCase} }

func faster(title string, of, over cell, times float64) goal {
	return goal{title: title, figure: rate, of: of, over: over, bound: times, unit: "×"}
}

func within(title string, figure func(sample) float64, of cell, bound float64, unit string) goal {
	return goal{title: title, figure: figure, of: of, bound: bound, atMost: true, unit: " " + unit}
}

var goals = []goal{
	faster("64 callers, over Redis", ours(caseSteady), cell{redisName, caseSteady}, 1.5),
	faster("64 callers, over Pebble", ours(caseSteady), cell{pebbleName, caseSteady}, 1.5),
	faster("With `Keys`, over our own rate", cell{encryptedName, caseSteady}, ours(caseSteady), 0.9),
	faster("The large store, over our own rate", ours(caseLarge), ours(caseSteady), 0.7),
	within("The large store: peak Go heap", heapMiB, ours(caseLarge), 256, "MiB"),
	within("The large store: `Open` after `kill -9`", elapsed, ours(caseReopen), 2, "s"),
	faster("One caller, over the disk's limit", ours(caseOne), cell{diskName, caseOne}, 0.8),
	{title: "p99 at the offered rate, over Redis's", figure: p99, of: ours(casePaced), over: cell{redisName, casePaced}, bound: 1, atMost: true, unit: "×"},
	within("Slowest pair at the offered rate", worst, ours(casePaced), 100, "ms"),
	within("The same during `Store.Compact`", worst, ours(caseCompact), 100, "ms"),
	within("The same during a mass expiry", worst, ours(caseMass), 100, "ms"),
	within("Written for each pair, 64 callers", writtenKiB, ours(caseSteady), 3, "KiB"),
	within("Written for each pair, one caller", writtenKiB, ours(caseOne), 10, "KiB"),
	faster("`DoTx`, over a plain bbolt `Update`", ours(caseDoTx), cell{plainBoltName, caseDoTx}, 10),
	faster("One `DoTx` in ten, over `Do` alone", ours(caseMixed), ours(caseDo), 0.75),
	faster("Replays of records not read before, over Redis", ours(caseReplays), cell{redisName, caseReplays}, 2),
}

func tableBytesEach(s sample) float64 { return float64(s.Tables) / float64(s.LiveAfter) }

func overHandWritten(title, benchCase string, times float64) goal {
	return faster("On PostgreSQL, "+title+", over hand-written SQL", cell{ourPostgres, benchCase}, cell{postgresName, benchCase}, times)
}

var postgresGoals = []goal{
	overHandWritten("one caller", caseVacuumedOne, 0.9),
	overHandWritten("8 callers", caseVacuumedSome, 1.2),
	overHandWritten("64 callers", caseVacuumedMany, 2),
	{
		title: "On PostgreSQL, tables and indexes for each record, over hand-written SQL's", figure: tableBytesEach,
		of: cell{ourPostgres, caseVacuumedMany}, over: cell{postgresName, caseVacuumedMany}, bound: 1.1, atMost: true, unit: "×",
	},
}

// goalRows has a row for each goal whose figures this run measured.
func (r *results) goalRows() (rows [][]string) {
	for _, g := range slices.Concat(goals, postgresGoals) {
		value, measured := r.figure(g.of, g.figure)
		if g.over != (cell{}) {
			theirs, ok := r.figure(g.over, g.figure)
			value, measured = value/theirs, measured && ok
		}
		if !measured {
			continue
		}
		sign, met := "≥", value >= g.bound
		if g.atMost {
			sign, met = "≤", value <= g.bound
		}
		steady := !r.unsteady(g.of) && !r.unsteady(g.over)
		rows = append(rows, []string{g.title, decimal(value) + g.unit, fmt.Sprintf("%s %g%s", sign, g.bound, g.unit), goalVerdict(met, steady)})
	}
	return rows
}

// goalVerdict says whether a goal is met. A store that was not in a steady state cannot show that it is.
func goalVerdict(met, steady bool) string {
	switch {
	case met && steady:
		return "yes"
	case met:
		return "not shown (not steady)"
	case steady:
		return "**no**"
	}
	return "**no** (not steady)"
}

// figure reports false if the cell was not measured, or this machine could not tell the figure.
func (r *results) figure(at cell, of func(sample) float64) (float64, bool) {
	s, ok := r.samples[at]
	if !ok {
		return 0, false
	}
	value := of(s)
	return value, value > 0
}

// unsteady reports whether a store's records fell due at another rate than its case calls for, or were too few.
func (r *results) unsteady(at cell) bool {
	const tolerance = 1.25
	s, measured := r.samples[at]
	store, _ := findContender(at.store)
	c, err := findCase(at.benchCase)
	if !measured || err != nil || store.open == nil || c.operation == opReplay || c.event == compaction {
		return false
	}
	if c.event == massExpiry {
		return s.Used.FellDue < r.records/2 // the load took too long, and they fell due before it ended
	}
	ratio := s.each(int64(s.Used.FellDue))
	fullness := float64(s.LiveBefore+s.LiveAfter) / 2 / float64(r.job(store, c.setting).Records)
	return ratio < 1/tolerance || ratio > tolerance || fullness < 1/tolerance
}

// comparisons are the figures in which a peer can win.
var comparisons = []struct {
	title, benchCase string
	figure           func(sample) float64
	lowerWins        bool
}{
	{"Pairs a second, 64 callers", caseSteady, rate, false},
	{"Pairs a second, one caller", caseOne, rate, false},
	{"p99 at the offered rate", casePaced, p99, true},
	{"Slowest pair at the offered rate", casePaced, worst, true},
	{"p99 during a mass expiry", caseMass, p99, true},
	{"Bytes written, 64 callers", caseSteady, writtenKiB, true},
	{"Bytes written, one caller", caseOne, writtenKiB, true},
	{"Replays", caseReplays, rate, false},
	{"A 2 ms flush, 64 callers", caseSlow, rate, false},
	{"A 2 ms flush, one caller", caseSlowOne, rate, false},
	{"Disk space", caseSteady, func(s sample) float64 { return float64(s.Disk) / float64(s.LiveAfter) }, true},
}

// losses has a line for each figure in which peers beat the default Onceward, with how many times better each is.
func (r *results) losses() (lines []string) {
	for _, c := range comparisons {
		ourValue, measured := r.figure(ours(c.benchCase), c.figure)
		var winners []string
		for _, peer := range r.stores {
			value, ok := r.figure(cell{peer.name, c.benchCase}, c.figure)
			lead := value / ourValue
			if c.lowerWins {
				lead = 1 / lead
			}
			if measured && ok && lead > 1 && !peer.ours && peer.open != nil {
				winners = append(winners, fmt.Sprintf("`%s` %s×", peer.name, decimal(lead)))
			}
		}
		if winners != nil {
			lines = append(lines, c.title+": "+strings.Join(winners, ", "))
		}
	}
	return lines
}
