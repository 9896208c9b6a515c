package main

import (
	"errors"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestReportShowsMediansGoalsAndLosses(t *testing.T) {
	const size, ms = 1000, time.Millisecond
	cfg, err := parseFlags(strings.Fields("-sizes 1000 -callers 64"), io.Discard)
	require.NoError(t, err)
	cfg.stores = append(cfg.stores, contender{name: "journal", label: "Onceward, with the journal", ours: true})
	r := results{config: cfg, samples: map[cell][]sample{
		{"journal", size, 64, taskPairs}: {
			{Rate: 9000, P50: 3 * ms, P99: 6 * ms, Worst: 10 * ms},
			{Rate: 1000, P50: 1 * ms, P99: 4 * ms, Worst: 251 * ms},
			{Rate: 3000, P50: 2 * ms, P99: 5 * ms, Worst: 20 * ms},
		},
		{"redis", size, 64, taskPairs}:             {{Rate: 1000}, {Rate: 2000, Worst: 100 * ms}},
		{"onceward-postgres", size, 64, taskPairs}: {{Rate: 2000}},
		{"pebble", size, 64, taskPairs}:            {{Rate: 4000}},
		{"redis-volatile", size, 64, taskPairs}:    {{Rate: 8000}},
	}}
	report := r.markdown()
	require.Contains(t, report, "| Onceward, with the journal | 3,000 (1,000–9,000) |")
	require.Contains(t, report, "| Onceward, with the journal | 2.0 / 5.0 / 251 |")
	require.Equal(t, [][]string{
		{"`journal` over `redis`: pairs, 64 callers", "2.00×", "≥ 1.5×", "yes"},
		{"`journal` over `pebble`: pairs, 64 callers", "0.75×", "≥ 1×", "**no**"},
		{"`journal`: slowest pair, 64 callers", "251 ms", "≤ 250 ms", "**no**"},
	}, r.goals(size))
	require.Equal(t, [][]string{
		{"pairs, 64 callers", "", "`pebble` 1.3×", "`pebble` 2.0×"},
		{"worst latency, 64 callers", "", "`redis` 2.5×", ""},
	}, r.losses(size))
}

func TestMeasureCountsAndTimesEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, err := measure(1, time.Hour, 100, func(n int) error {
			time.Sleep(time.Duration(n+1) * time.Millisecond)
			return nil
		})
		require.NoError(t, err)
		require.Equal(t, []time.Duration{50e6, 99e6, 100e6}, []time.Duration{s.P50, s.P99, s.Worst})
		require.InDelta(t, 100/5.05, s.Rate, 1e-9)

		s, err = measure(4, time.Second, 1000, func(int) error {
			time.Sleep(100 * time.Millisecond)
			return nil
		})
		require.NoError(t, err)
		require.Equal(t, 40, s.Ops)

		broken := errors.New("broken")
		_, err = measure(4, time.Second, 1000, func(int) error { return broken })
		require.ErrorIs(t, err, broken)
	})
}

func TestOldRecordsAreEachReadOnceUnderDistinctKeys(t *testing.T) {
	w, seen := worker{preloaded: 10_000}, map[string]bool{}
	for n := range w.preloaded {
		req := w.old(n)
		require.Len(t, req.key, 36)
		require.Len(t, req.body, 512)
		seen[req.key] = true
	}
	require.Len(t, seen, w.preloaded)
}
