package main

import (
	"fmt"
	"time"
)

const (
	manyCallers = 64
	longestWait = 250 * time.Millisecond
	largestHeap = 256 << 20
)

// ratios are the project's goals: one store's median rate over another's, from the same run.
var ratios = []struct {
	task         task
	callers      int
	ours, theirs string
	atLeast      float64
}{
	{taskPairs, manyCallers, "journal", "redis", 1.5},
	{taskPairs, manyCallers, "journal", "redis-pipelined", 1.5},
	{taskPairs, manyCallers, "journal", "pebble", 1},
	{taskPairs, 1, "journal", "disk", 0.7},
	{taskPairs, manyCallers, "onceward", "bbolt", 8},
	{taskPairs, manyCallers, "onceward", "batch", 2},
	{taskPairs, manyCallers, "onceward", "batch-tuned", 2},
	{taskPairs, manyCallers, "onceward", "sqlite", 2.5},
	{taskPairs, manyCallers, "onceward-postgres", "postgres", 1},
	{taskWarm, manyCallers, "onceward", "redis", 3},
	{taskWarm, manyCallers, "onceward", "redis-pipelined", 3},
	{taskWarm, manyCallers, "journal", "redis", 3},
	{taskWarm, manyCallers, "journal", "redis-pipelined", 3},
}

var embeddedModes = []string{"onceward", "journal"}

// goals has a row for each goal whose figures this run measured.
func (r *results) goals(size int) (rows [][]string) {
	add := func(goal, measured, wanted string, met bool) {
		verdict := "**no**"
		if met {
			verdict = "yes"
		}
		rows = append(rows, []string{goal, measured, wanted, verdict})
	}
	for _, goal := range ratios {
		ours, haveOurs := r.figure(cell{goal.ours, size, goal.callers, goal.task})
		theirs, haveTheirs := r.figure(cell{goal.theirs, size, goal.callers, goal.task})
		if haveOurs && haveTheirs {
			ratio := ours.rate / theirs.rate
			add(fmt.Sprintf("`%s` over `%s`: %s, %s", goal.ours, goal.theirs, goal.task, callersText(goal.callers)),
				fmt.Sprintf("%.2f×", ratio), fmt.Sprintf("≥ %g×", goal.atLeast), ratio >= goal.atLeast)
		}
	}
	if f, ok := r.figure(cell{"journal", size, manyCallers, taskPairs}); ok {
		add("`journal`: slowest pair, "+callersText(manyCallers),
			milliseconds(f.worst)+" ms", "≤ "+milliseconds(longestWait)+" ms", f.worst <= longestWait)
	}
	for _, name := range embeddedModes {
		if f, ok := r.footprints[storeAtSize{name, size}]; ok {
			add("`"+name+"`: peak Go heap", mebibytes(f.heap)+" MiB", "< "+mebibytes(largestHeap)+" MiB", f.heap < largestHeap)
		}
	}
	return rows
}
