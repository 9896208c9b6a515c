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

func TestGoalsAreJudgedAndWinningPeersNamed(t *testing.T) {
	const ms = time.Millisecond
	cfg, err := parseFlags(strings.Fields("-records 1000"), io.Discard)
	require.NoError(t, err)
	steady := func(rate float64, p99 time.Duration, fellDue int) sample {
		return sample{timing: timing{Ops: 100, Rate: rate, P99: p99, Worst: 10 * p99}, Used: counters{FellDue: fellDue}, LiveBefore: 1000, LiveAfter: 1000}
	}
	r := results{config: cfg, samples: map[cell]sample{
		ours(caseSteady):            steady(3000, ms, 100),
		{redisName, caseSteady}:     steady(1500, ms, 100),
		{pebbleName, caseSteady}:    steady(4000, ms, 50),
		{"single-file", caseSteady}: steady(5000, ms, 100),
		ours(casePaced):             steady(750, 12*ms, 100),
		{redisName, casePaced}:      steady(750, 4*ms, 100),
		ours(caseMass):              steady(750, ms, 100),
	}}
	require.Equal(t, [][]string{
		{"64 callers, over Redis", "2.00×", "≥ 1.5×", "yes"},
		{"64 callers, over Pebble", "0.75×", "≥ 1.5×", "**no** (not steady)"},
		{"p99 at the offered rate, over Redis's", "3.00×", "≤ 1×", "**no**"},
		{"Slowest pair at the offered rate", "120 ms", "≤ 100 ms", "**no**"},
		{"The same during a mass expiry", "10.0 ms", "≤ 100 ms", "not shown (not steady)"},
	}, r.goalRows())
	require.Equal(t, []string{
		"Pairs a second, 64 callers: `pebble` 1.33×",
		"p99 at the offered rate: `redis` 3.00×",
		"Slowest pair at the offered rate: `redis` 3.00×",
	}, r.losses())
	require.Equal(t, "With 64 callers and 1,000 live records, Onceward durably records new keys at 2.0 times the rate of Redis.\n", r.headline())
	require.Contains(t, r.overview(), "| Pebble, synced | 4,000† |")
	require.Contains(t, r.overview(), "| Onceward | 3,000 |")
}

func TestARunForTheDocsMeasuresEveryFormOfOnceward(t *testing.T) {
	cfg, err := parseFlags(strings.Fields("-docs ../docs"), io.Discard)
	require.NoError(t, err)
	require.Subset(t, strings.Split(names(cfg.stores, contenderName), ","), []string{ourPostgres, "encrypted"})
	require.Len(t, cfg.cases, len(cases))
}

func TestAStoreThatAvoidsTheFlushDelayFailsTheRun(t *testing.T) {
	r := results{samples: map[cell]sample{ours(caseSlowOne): {timing: timing{P50: flushDelay}}}}
	require.ErrorContains(t, r.checkDelay(), "did not wait")
}

func TestMeasureCountsAndTimesEveryCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, err := measure(t.Context(), traffic{callers: 1, done: until(time.Now().Add(5050 * time.Millisecond))}, func(n int) error {
			time.Sleep(time.Duration(n+1) * time.Millisecond)
			return nil
		})
		require.NoError(t, err)
		require.InEpsilonSlice(t, []time.Duration{50e6, 99e6, 100e6}, []time.Duration{got.P50, got.P99, got.Worst}, 0.011)
		require.InDelta(t, 100/5.05, got.Rate, 1e-9)

		broken := errors.New("broken")
		_, err = measure(t.Context(), traffic{callers: 4}, func(int) error { return broken })
		require.ErrorIs(t, err, broken)
	})
}

func TestAStallAtAnOfferedRateIsChargedToEveryCallThatItHoldsUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		got, err := measure(t.Context(), traffic{callers: 1, rate: 1000, done: until(time.Now().Add(time.Second))}, func(n int) error {
			if n == 100 {
				time.Sleep(200 * time.Millisecond)
			}
			return nil
		})
		require.NoError(t, err)
		require.Equal(t, 1001, got.Ops)
		require.InEpsilon(t, 190*time.Millisecond, got.P99, 0.011)
	})
}

func TestEachRecordIsReplayedOnceUnderItsOwnKey(t *testing.T) {
	const count = 10_000
	seen := map[string]bool{}
	for n := range count {
		req := nthRequest(scattered(n, count), time.Time{})
		require.Len(t, req.key, 36)
		require.Len(t, req.body, 512)
		seen[req.key] = true
	}
	require.Len(t, seen, count)
}
