package onceprom

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/onceward/onceward"
)

// scrapeLimit leaves time to answer within Prometheus's default timeout of 10 s.
const scrapeLimit = 5 * time.Second

// NewCollector returns a collector that takes [onceward.Store.Stats] at each scrape. To
// export several stores, give each a label with [prometheus.WrapRegistererWith].
//
// A store that cannot be read does not fail the scrape, which would hide the service's
// other metrics just when they are needed. Its onceward_up is 0, and its other gauges
// are left out.
func NewCollector(store *onceward.Store) prometheus.Collector { return collector{store} }

type collector struct{ store *onceward.Store }

func (collector) Describe(descs chan<- *prometheus.Desc) {
	e := exporter(func(m prometheus.Metric) { descs <- m.Desc() })
	e.health(true, true)
	e.contents(&onceward.Stats{})
	e.activity(&onceward.Stats{})
}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeLimit)
	defer cancel()
	e := exporter(func(m prometheus.Metric) { metrics <- m })
	st, err := c.store.Stats(ctx)
	e.health(err == nil, c.store.Health(ctx) == nil)
	if err == nil {
		e.contents(&st)
	}
	e.activity(&st)
}

// exporter takes each metric in turn.
type exporter func(prometheus.Metric)

func (e exporter) health(readable, writable bool) {
	one := map[bool]float64{true: 1}
	e.gauge("up", "1 if the store could be read for this scrape.", one[readable])
	e.gauge("healthy", "1 if the store takes new reservations.", one[writable])
}

func (e exporter) contents(st *onceward.Stats) {
	labelled(e, prometheus.GaugeValue, "records", "Records in each state, with expired ones that are not yet swept.", "state", map[string]int64{
		"running": st.Running, "completed": st.Completed, "failed": st.Failed, "retryable": st.Retryable, "unknown": st.Unknown,
	})
	e.gauge("overdue_records", "Running records that are past their time limit.", float64(st.Overdue))
	e.gauge("oldest_unknown_age_seconds", "The longest that a record has been unknown.", st.OldestUnknown.Seconds())
	e.gauge("oldest_overdue_age_seconds", "The longest that running work has been past its time limit.", st.OldestOverdue.Seconds())
	e.gauge("unfinished_records", "Retryable records that have made progress or hold an input, and never expire.", float64(st.Unfinished))
	e.gauge("oldest_unfinished_age_seconds", "The longest since an unfinished record was created.", st.OldestUnfinished.Seconds())
	e.gauge("sweep_backlog_records", "Records that are due to be swept, up to a million.", float64(st.SweepBacklog))
	e.gauge("file_size_bytes", "The store's size on disk.", float64(st.FileBytes))
	e.gauge("used_bytes", "The part of the file that holds data.", float64(st.UsedBytes))
	e.gauge("quota_bytes", "The used bytes at which new keys are refused, or 0 if there is no quota.", float64(st.QuotaBytes))
	e.gauge("outbox_messages", "Messages not yet delivered, parked ones included.", float64(st.Messages))
	e.gauge("outbox_parked_messages", "Messages that wait for an operator.", float64(st.ParkedMessages))
	e.gauge("outbox_oldest_message_age_seconds", "The longest that a message has waited.", st.OldestMessage.Seconds())
	e.gauge("last_restore_timestamp_seconds", "The end of the last period of which work may be forgotten, or 0 if there is none.", float64(max(st.RestoredAt.Unix(), 0)))
}

func (e exporter) activity(st *onceward.Stats) {
	labelled(e, prometheus.CounterValue, "requests_total", "Requests, by what they got.", "result", map[string]uint64{
		"first_run": st.FirstRuns, "rerun": st.Reruns, "replay": st.Replays, "mismatch": st.Mismatches,
		"in_progress": st.InProgressRefusals, "unknown": st.UnknownRefusals, "unavailable": st.UnavailableRefusals, "too_old": st.TooOldRefusals,
	})
	labelled(e, prometheus.CounterValue, "verdicts_total", "Verdicts of reconcilers and operators.", "verdict", map[string]uint64{
		"completed": st.CompletedVerdicts, "failed": st.FailedVerdicts, "retryable": st.RetryableVerdicts,
	})
	labelled(e, prometheus.CounterValue, "failovers_total", "Failovers and restores of PostgreSQL, by whether its commits were kept or may be lost.", "commits", map[string]uint64{
		"kept": st.Failovers, "lost": st.Restores,
	})
	e.counter("unguarded_total", "Requests that would have been guarded, and passed because they had no key.", st.Unguarded)
	e.counter("reconcile_errors_total", "Calls of a reconciler that failed, panicked or timed out.", st.ReconcileErrors)
	e.counter("discrepancies_total", "Owners that settled against a later attempt or verdict. Each may be a duplicated effect.", st.Discrepancies)
	e.counter("unrecorded_total", "Outcomes that the store failed to write.", st.Unrecorded)
	e.counter("swept_total", "What the sweeper removed.", st.Swept)
	e.counter("unknown_dropped_total", "Unknown records that expired or were purged without a verdict.", st.UnknownDropped)
	e.counter("damage_seen_total", "Times that a damaged record or index was met.", st.DamageSeen)
	e.histogram("commit_duration_seconds", "How long writes took to become durable, queueing included.", st.CommitLatency)
	e.histogram("retry_delay_seconds", "How long after a key's first request its retries arrived.", st.RetryDelay)
}

func describe(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc("onceward_"+name, help, labels, nil)
}

func (e exporter) gauge(name, help string, value float64) {
	e(prometheus.MustNewConstMetric(describe(name, help), prometheus.GaugeValue, value))
}

func (e exporter) counter(name, help string, value uint64) {
	e(prometheus.MustNewConstMetric(describe(name, help), prometheus.CounterValue, float64(value)))
}

func labelled[N int64 | uint64](e exporter, kind prometheus.ValueType, name, help, label string, values map[string]N) {
	desc := describe(name, help, label)
	for which, value := range values {
		e(prometheus.MustNewConstMetric(desc, kind, float64(value), which))
	}
}

func (e exporter) histogram(name, help string, h onceward.Histogram) {
	buckets := make(map[float64]uint64, len(h.Bounds))
	for i, bound := range h.Bounds {
		buckets[bound.Seconds()] = h.Counts[i]
	}
	e(prometheus.MustNewConstHistogram(describe(name, help), h.Count, h.Seconds, buckets))
}
