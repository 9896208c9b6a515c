package console

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
	"github.com/onceward/onceward/oncekey"
)

func TestTheOverviewGroupsWhatNeedsAnOperatorOldestFirst(t *testing.T) {
	f := newFixture(t)
	f.get("").has(http.StatusOK, "Nothing needs you", "The store is not encrypted")

	f.unknown("r1", "refund", "the provider answered 502")
	for i := range 3 {
		f.unknown(fmt.Sprint("p", i), "payment", fmt.Sprintf("read tcp 10.0.0.%d:5031%d: i/o timeout after 30.%ds", i, i, i))
	}
	f.unknown("r2", "refund", "the provider answered 504")
	for i := range 2 {
		req := request("acme", fmt.Sprint("bare", i), "")
		req.Label = fmt.Sprintf("POST /v1/orders/50%d/cancel", i)
		_, _ = f.do(req, errors.New("reset"))
	}
	_, _ = f.checkout("unclear", errors.New("no answer"))
	_, _ = f.checkout("halfway", onceward.Retryable(errors.New("busy")))
	stuck, late := request("acme", "stuck", "payout"), make(chan struct{})
	stuck.Timeout = time.Millisecond
	go onceward.Do(context.Background(), f.store, stuck, func(ctx context.Context, _ *onceward.Claim) (int, error) { //nolint:errcheck // it outlives the test
		<-ctx.Done()
		close(late)
		<-t.Context().Done()
		return 0, nil
	})
	<-late

	p := f.get("").has(http.StatusOK, "10 records need you", "of a quota of", "10 runs", "retention 24h")
	assert.Regexp(t, `refund the provider answered 502 1 .*`+
		`payment read tcp …: i/o timeout after … 3 .*`+
		`refund the provider answered 504 1 .*`+
		`POST /v1/orders/…/cancel reset 2 .*`+
		`checkout step charge .*no answer 1 .*`+
		`overdue .* payout has not returned 1 .*`+
		`unfinished .* checkout .*busy 1 `, p.text())
	assert.Equal(t, []string{"acme/p0", "acme/p1", "acme/p2"}, p.follow("payment").names())
	p.follow("payout").has(http.StatusOK, "stuck", "Passed its time limit", "not while it runs")
}

func TestTheOverviewShowsTheOldestGroupsAndCountsTheRest(t *testing.T) {
	f := newFixture(t)
	f.many(25, errors.New("x"), func(i int) onceward.Request { return request("acme", fmt.Sprint(i), fmt.Sprint("kind", i)) })
	f.get("").has(http.StatusOK, "25 records need you", "and 5 newer records")
}

func TestTrafficIsPlottedAsRatesAcrossARestart(t *testing.T) {
	var log trafficLog
	start := time.Now()
	for i, runs := range []uint64{100, 120, 160, 4, 14} {
		log.add(start.Add(time.Duration(i)*sampleEvery), operator.Traffic{Runs: runs})
	}
	rates, _, span := log.rates()
	require.Equal(t, sampleEvery, span)
	assert.Equal(t, [][3]float64{{}, {10}, {20}, {}, {5}}, rates[trafficBars-5:])

	for i := range 4000 {
		log.add(start.Add(time.Minute+time.Duration(i)*sampleEvery), operator.Traffic{Replays: uint64(6 * i)})
	}
	rates, _, span = log.rates()
	assert.Equal(t, time.Minute, span)
	assert.InDelta(t, 3, rates[0][1], 0.001)
	assert.LessOrEqual(t, len(log.samples), int(trafficKept/sampleEvery)+1)
}

func TestRetriesNearTheRetentionGetAWarning(t *testing.T) {
	h := &onceward.Histogram{Bounds: []time.Duration{time.Second, time.Hour, 24 * time.Hour}, Counts: []uint64{990, 1000, 1000}, Count: 1000}
	for retention, warns := range map[time.Duration]bool{24 * time.Hour: false, time.Hour: true, time.Millisecond: true, onceward.Forever: false} {
		p := histogramPlot(h)
		p.markRetention(h, retention)
		assert.Equal(t, "Half ≤ 1s · 99% ≤ 1s · longest ≤ 1h", p.Summary)
		assert.Equal(t, warns, p.Warning != "", retention)
	}
}

func TestAStoreThatIsNearlyFullNeedsAnOperator(t *testing.T) {
	f := newFixture(t)
	full, err := onceward.Open(filepath.Join(t.TempDir(), "full.db"), onceward.Options{MaxBytes: 1, Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	defer full.Close()
	f.config.WithTarget = func(_ context.Context, _ Use, fn func(operator.Target) error) error { return fn(full) }
	f.get("").has(http.StatusOK, "The store needs you", "100% of its quota")
}

func TestTheOverviewNamesTheKeyOfAnEncryptedStore(t *testing.T) {
	key := oncekey.Generate()
	newFixtureWith(t, oncekey.Static(key)).get("").has(http.StatusOK, "The store is encrypted under the key "+key.ID())
}

func TestARestoreIsAnAlertForADay(t *testing.T) {
	restoredAt := func(at time.Time) []string { return alerts(&operator.Survey{Stats: onceward.Stats{RestoredAt: at}}) }
	assert.Empty(t, restoredAt(time.Time{}))
	assert.Empty(t, restoredAt(time.Now().Add(-25*time.Hour)))
	recent := restoredAt(time.Now().Add(-time.Hour))
	require.Len(t, recent, 1)
	assert.Contains(t, recent[0], "may have forgotten work")
}
