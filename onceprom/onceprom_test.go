package onceprom_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/testing/pgtest"
	"github.com/onceward/onceward/onceprom"
	"github.com/onceward/onceward/oncetest"
)

func scrape(store *onceward.Store) string {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(onceprom.NewCollector(store))
	handler := promhttp.HandlerFor(registry, promhttp.HandlerOpts{})
	return assert.HTTPBody(handler.ServeHTTP, "GET", "/metrics", nil)
}

func TestMetricsFollowWhatTheStoreDoes(t *testing.T) {
	h := oncetest.New(t, onceward.Options{MaxBytes: 1 << 20})
	store, ctx := h.Store(), t.Context()
	do := func(key, kind string, work func() error) {
		req := onceward.Request{Scope: "private", Key: "private-" + key, Kind: kind, Fingerprint: onceward.NoFingerprint}
		_, _, _ = onceward.Do(ctx, store, req, func(context.Context, *onceward.Claim) (int, error) { return 1, work() })
	}
	succeed, timeOut := func() error { return nil }, func() error { return errors.New("timed out") }
	do("a", "", succeed)
	do("b", "", timeOut)
	do("c", "", timeOut)
	h.Advance(2 * time.Hour)
	for range 4 {
		do("a", "", succeed)
	}
	for range 3 {
		do("a", "private-kind", succeed)
	}
	do("b", "", succeed)
	do("b", "", succeed)
	_, err := store.Resolve(ctx, onceward.Resolution{
		Scope: "private", Key: "private-c", Verdict: onceward.Verdict{State: onceward.StateRetryable, Reason: "never sent"},
	})
	require.NoError(t, err)
	var page string
	do("c", "", func() error {
		do("c", "", succeed)
		h.Advance(6 * time.Minute)
		page = scrape(store)
		return nil
	})

	for line := range strings.Lines(`up 1
healthy 1
records{state="running"} 1
records{state="completed"} 1
records{state="failed"} 0
records{state="unknown"} 1
overdue_records 1
oldest_overdue_age_seconds 60
oldest_unknown_age_seconds 7560
quota_bytes 1.048576e+06
requests_total{result="first_run"} 3
requests_total{result="rerun"} 1
requests_total{result="replay"} 4
requests_total{result="mismatch"} 3
requests_total{result="unknown"} 2
requests_total{result="in_progress"} 1
verdicts_total{verdict="retryable"} 1
commit_duration_seconds_count 8
retry_delay_seconds_bucket{le="3600"} 0
retry_delay_seconds_bucket{le="10800"} 8
retry_delay_seconds_sum 57600
`) {
		assert.Contains(t, page, "\nonceward_"+line)
	}
	assert.Regexp(t, `\nonceward_file_size_bytes [1-9]`, page)
	assert.NotContains(t, page, "private")

	problems, err := testutil.CollectAndLint(onceprom.NewCollector(store))
	require.NoError(t, err)
	assert.Empty(t, problems)
}

func TestUnfinishedWorkAndRequestsThatAreTooOldAreCounted(t *testing.T) {
	h := oncetest.New(t, onceward.Options{})
	order := func(key string, age time.Duration, afterCharge error) error {
		req := onceward.Request{Scope: "acme", Key: key, Fingerprint: onceward.NoFingerprint, InSteps: true, Age: age}
		_, _, err := onceward.Do(t.Context(), h.Store(), req, func(ctx context.Context, c *onceward.Claim) (int, error) {
			charge, err := onceward.Step(ctx, c, "charge", func(context.Context, string) (int, error) { return 1, nil })
			return charge, errors.Join(err, afterCharge)
		})
		return err
	}
	shows := func(lines ...string) {
		t.Helper()
		page := scrape(h.Store())
		for _, line := range lines {
			assert.Contains(t, page, "\nonceward_"+line+"\n")
		}
	}
	require.Error(t, order("a", 0, errors.New("timed out")))
	h.Advance(47 * time.Hour)
	require.Error(t, order("b", 0, errors.New("timed out")))
	h.Advance(time.Hour)
	require.ErrorIs(t, order("c", 48*time.Hour, nil), onceward.ErrTooOld)
	shows("unfinished_records 2", "oldest_unfinished_age_seconds 172800", `requests_total{result="too_old"} 1`)

	require.NoError(t, order("a", 48*time.Hour, nil))
	shows("unfinished_records 1", "oldest_unfinished_age_seconds 3600", `requests_total{result="too_old"} 1`)
}

func TestAStoreThatCannotBeReadIsDownAndNotEmpty(t *testing.T) {
	store := oncetest.New(t, onceward.Options{}).Store()
	require.NoError(t, store.Close())
	page := scrape(store)
	assert.Contains(t, page, "\nonceward_up 0\n")
	assert.Contains(t, page, "\nonceward_healthy 0\n")
	assert.Contains(t, page, "\nonceward_requests_total")
	assert.NotContains(t, page, "onceward_records")
}

func promtool(t *testing.T, args ...string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil {
		pgtest.Unavailable(t, err)
	}
	out, err := exec.CommandContext(t.Context(), "promtool", args...).CombinedOutput()
	assert.NoError(t, err, string(out))
}

func TestAlertRulesPassPromtool(t *testing.T) {
	promtool(t, "check", "rules", "--lint-fatal", "alerts.yml")
	promtool(t, "test", "rules", "alerts_test.yml")
}

func TestTheManualsQueryFindsTheTailOfTheRetryDelay(t *testing.T) {
	page, err := os.ReadFile("../docs/operations.md")
	require.NoError(t, err)
	queries := regexp.MustCompile("(?s)```promql\r?\n(.*?)```").FindAllSubmatch(page, -1)
	require.Len(t, queries, 1, "every query must be run")

	// Nine retries come at once and one after two hours, in the bucket from one hour to three.
	h := oncetest.New(t, onceward.Options{})
	req := onceward.Request{Scope: "acme", Key: "k", Fingerprint: onceward.NoFingerprint}
	for _, pause := range append(make([]time.Duration, 10), 2*time.Hour) {
		h.Advance(pause)
		_, _, err := onceward.Do(t.Context(), h.Store(), req, func(context.Context, *onceward.Claim) (int, error) { return 1, nil })
		require.NoError(t, err)
	}
	const want = 3600 + 0.99*7200

	test := fmt.Sprintf(`tests:
- interval: 1m
  promql_expr_test: [{expr: %q, eval_time: 1m, exp_samples: [{labels: "{}", value: %v}]}]
  input_series:
`, "round("+string(queries[0][1])+")", want)
	for _, sample := range regexp.MustCompile(`(?m)^(onceward_\S+) (\S+)$`).FindAllStringSubmatch(scrape(h.Store()), -1) {
		test += fmt.Sprintf("  - {series: %q, values: 0 %s}\n", sample[1], sample[2])
	}
	file := filepath.Join(t.TempDir(), "query.yml")
	require.NoError(t, os.WriteFile(file, []byte(test), 0o600))
	promtool(t, "test", "rules", file)
}

func TestRulesAndDocsKeepUpWithTheMetrics(t *testing.T) {
	read := func(path string) string {
		text, err := os.ReadFile(path)
		require.NoError(t, err)
		return string(text)
	}
	each := func(pattern, text string, check func(string)) {
		matches := regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1)
		require.NotEmpty(t, matches, pattern)
		for _, m := range matches {
			check(m[1])
		}
	}
	page, rules, runbook := scrape(oncetest.New(t, onceward.Options{}).Store()), read("alerts.yml"), read("../docs/operations.md")
	each(`(onceward_\w+)`, rules, func(metric string) { assert.Regexp(t, `\n`+metric+`\b`, page) })
	each(`# TYPE (\w+)`, page, func(metric string) { assert.Regexp(t, `\b`+metric+`\b`, read("doc.go")) })
	each(`alert: (\w+)`, rules, func(alert string) {
		assert.Contains(t, read("alerts_test.yml"), alert)
		assert.Contains(t, runbook, alert)
	})
	each(`operations.md#([\w-]+)`, rules, func(anchor string) {
		assert.Contains(t, strings.ToLower(runbook), "\n## "+strings.ReplaceAll(anchor, "-", " ")+"\n")
	})
}
