package main

import (
	"fmt"
	"slices"
	"strings"
)

// losses has a row for each figure in which a durable peer beats one of our modes. For each mode it
// names those peers, with how many times better each is.
func (r *results) losses(size int) (rows [][]string) {
	// cost is lower for the better store, and zero for one that was not measured.
	add := func(name string, cost func(store string) float64) {
		row := []string{name}
		for _, mode := range append(slices.Clip(embeddedModes), "onceward-postgres") {
			var winners []string
			for _, peer := range r.stores {
				if ours, theirs := cost(mode), cost(peer.name); theirs > 0 && theirs < ours && !peer.ours && !peer.reference {
					winners = append(winners, fmt.Sprintf("`%s` %.1f×", peer.name, ours/theirs))
				}
			}
			row = append(row, strings.Join(winners, ", "))
		}
		if slices.Max(row[1:]) != "" {
			rows = append(rows, row)
		}
	}
	addByCallers := func(name string, t task, cost func(figure) float64) {
		for _, callers := range r.callers {
			add(name+", "+callersText(callers), func(store string) float64 {
				if f, ok := r.figure(cell{store, size, callers, t}); ok {
					return cost(f)
				}
				return 0
			})
		}
	}
	for _, t := range []task{taskPairs, taskWarm, taskFirst} {
		addByCallers(string(t), t, func(f figure) float64 { return 1 / f.rate })
	}
	addByCallers("p99", taskPairs, func(f figure) float64 { return float64(f.p99) })
	addByCallers("worst latency", taskPairs, func(f figure) float64 { return float64(f.worst) })
	addByRecord := func(name string, bytes func(footprint) int64) {
		add(name, func(store string) float64 {
			f := r.footprints[storeAtSize{store, size}]
			return float64(bytes(f)) / float64(max(f.records, 1))
		})
	}
	addByRecord("disk for each record", func(f footprint) int64 { return f.disk })
	addByRecord("resident memory for each record", func(f footprint) int64 { return f.resident })
	return rows
}
