// Package onceprom exports a store's figures to Prometheus. The alert rules that go
// with them are in alerts.yml. Keep your usual alert on "up" too, since a dead service
// exports nothing.
//
// No label holds a scope, key or kind, so the number of series is fixed.
//
// # Gauges
//
// These describe what is stored. On PostgreSQL every replica reports the same records,
// so aggregate them with max and not with sum.
//
//   - onceward_up: 1 if the store could be read within 5 seconds.
//   - onceward_healthy: 1 if it takes new work.
//   - onceward_records{state}: records in each state, with expired ones that are not yet swept.
//   - onceward_oldest_unknown_age_seconds: the longest that a record has been unknown.
//   - onceward_unfinished_records: retryable records that have made progress or hold an input.
//   - onceward_oldest_unfinished_age_seconds: the longest since one of those was created.
//   - onceward_overdue_records: running records that are past their time limit.
//   - onceward_oldest_overdue_age_seconds: the longest that one has been past it.
//   - onceward_sweep_backlog_records: records that are due to be swept, up to a million.
//   - onceward_file_size_bytes: the size on disk.
//   - onceward_used_bytes, onceward_quota_bytes: the part that holds data, and its limit or 0.
//   - onceward_outbox_messages: messages that are not yet delivered.
//   - onceward_outbox_parked_messages: the parked ones among them.
//   - onceward_outbox_oldest_message_age_seconds: the longest that one has waited.
//   - onceward_last_restore_timestamp_seconds: the time up to which a restore or a failover may
//     have lost work, or 0.
//
// # Counters and histograms
//
// These belong to the process, and start at zero when it opens the store.
//
//   - onceward_requests_total{result}: requests that ran (first_run, rerun), were answered from a
//     record (replay), or were refused (mismatch, in_progress, unknown, unavailable, too_old).
//   - onceward_unguarded_total: requests that were let through because they had no key.
//   - onceward_verdicts_total{verdict}: the verdicts of reconcilers and operators.
//   - onceward_reconcile_errors_total: calls of a reconciler that failed, panicked or timed out.
//   - onceward_discrepancies_total: attempts that ended after a later attempt or a verdict
//     had replaced them. Each may be a duplicated effect.
//   - onceward_unrecorded_total: outcomes that the store failed to write.
//   - onceward_swept_total: what the sweeper removed.
//   - onceward_unknown_dropped_total: unknown records that were purged or expired without a verdict.
//   - onceward_damage_seen_total: the times that a damaged record or index was met.
//   - onceward_failovers_total{commits}: failovers and restores of PostgreSQL, by whether its
//     commits were all kept (kept) or may be lost (lost).
//   - onceward_commit_duration_seconds: how long writes took to become durable, queueing included.
//   - onceward_retry_delay_seconds: how long after a key's first request its retries came. A retry
//     of a forgotten key looks like a first request, so this ends at the present retention.
package onceprom
