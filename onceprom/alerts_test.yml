# Each rule is shown quiet, and then firing. Run: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'onceward_records{state="unknown",job="pay"}', values: 3x30}
      - {series: 'onceward_records{state="completed",job="pay"}', values: 9x30}
      - {series: 'onceward_oldest_unknown_age_seconds{job="pay"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: OncewardUnknownRecords, eval_time: 14m}
      - alertname: OncewardUnknownRecords
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning, state: unknown}
            exp_annotations:
              summary: 3 operations have an unknown outcome, and their retries are refused.
              runbook: docs/operations.md#resolve-unknown-records

  - interval: 1m
    input_series:
      - {series: 'onceward_oldest_overdue_age_seconds{job="pay"}', values: 0+60x10}
    alert_rule_test:
      - {alertname: OncewardOverdueWork, eval_time: 4m}
      - alertname: OncewardOverdueWork
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: Work is still running five minutes past its time limit.
              runbook: docs/operations.md#end-overdue-work

  - interval: 1m
    input_series:
      - {series: 'onceward_healthy{job="pay"}', values: 1 0 1 1 0x10}
      - {series: 'onceward_up{job="pay"}', values: 1x14}
    alert_rule_test:
      - {alertname: OncewardUnavailable, eval_time: 5m}
      - alertname: OncewardUnavailable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: The store cannot protect work, so new work does not run.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_healthy{job="pay"}', values: 1x14}
      - {series: 'onceward_up{job="pay"}', values: 1 0 1 1 0x10}
    alert_rule_test:
      - {alertname: OncewardUnavailable, eval_time: 5m}
      - alertname: OncewardUnavailable
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: The store cannot protect work, so new work does not run.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_unrecorded_total{job="pay"}', values: 2x4 0x4 1x4}
    alert_rule_test:
      - {alertname: OncewardUnrecordedOutcomes, eval_time: 9m}
      - alertname: OncewardUnrecordedOutcomes
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: Work ran, and the store could not write its outcome.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_discrepancies_total{job="pay"}', values: 0x9 1x4}
    alert_rule_test:
      - {alertname: OncewardDiscrepancy, eval_time: 9m}
      - alertname: OncewardDiscrepancy
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: Work finished after it had been given up, so an effect may be duplicated.
              runbook: docs/operations.md#look-for-a-duplicated-effect

  - interval: 1m
    input_series:
      - {series: 'onceward_unknown_dropped_total{job="pay"}', values: 0x9 1x4}
    alert_rule_test:
      - {alertname: OncewardUnknownDropped, eval_time: 9m}
      - alertname: OncewardUnknownDropped
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: An unknown record was dropped without a verdict, so a retry would run again.
              runbook: docs/operations.md#look-for-a-duplicated-effect

  - interval: 1m
    input_series:
      - {series: 'onceward_damage_seen_total{job="pay"}', values: 0x9 1x4}
    alert_rule_test:
      - {alertname: OncewardDamage, eval_time: 9m}
      - alertname: OncewardDamage
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: The store holds a damaged record.
              runbook: docs/operations.md#remove-damage

  - interval: 1m
    input_series:
      - {series: 'onceward_used_bytes{job="pay"}', values: 70x19 90x20}
      - {series: 'onceward_quota_bytes{job="pay"}', values: 100x40}
      - {series: 'onceward_used_bytes{job="no-quota"}', values: 90x40}
      - {series: 'onceward_quota_bytes{job="no-quota"}', values: 0x40}
    alert_rule_test:
      - {alertname: OncewardNearQuota, eval_time: 30m}
      - alertname: OncewardNearQuota
        eval_time: 36m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: The store has used 90% of its quota.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_sweep_backlog_records{job="pay"}', values: 500000x20 10 500000x40}
    alert_rule_test:
      - {alertname: OncewardSweepBacklog, eval_time: 45m}
      - alertname: OncewardSweepBacklog
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: Records expire faster than they are swept.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_commit_duration_seconds_bucket{le="0.5",job="pay"}', values: 0+100x19 2000+90x20}
      - {series: 'onceward_commit_duration_seconds_bucket{le="1",job="pay"}', values: 0+100x40}
      - {series: 'onceward_commit_duration_seconds_bucket{le="+Inf",job="pay"}', values: 0+100x40}
    alert_rule_test:
      - {alertname: OncewardSlowCommits, eval_time: 25m}
      - alertname: OncewardSlowCommits
        eval_time: 38m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: One write in a hundred takes over half a second.
              runbook: docs/operations.md#bring-the-store-back

  - interval: 1m
    input_series:
      - {series: 'onceward_retry_delay_seconds_bucket{le="43200",job="pay"}', values: 0+5x9 49+5x5}
      - {series: 'onceward_retry_delay_seconds_count{job="pay"}', values: 0+5x15}
    alert_rule_test:
      - {alertname: OncewardLateRetries, eval_time: 9m}
      - alertname: OncewardLateRetries
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: pay, severity: info}
            exp_annotations:
              summary: Retries arrive over 12 hours late. One that outlasts the retention runs again.
              runbook: docs/operations.md#look-for-a-duplicated-effect

  - interval: 1m
    input_series:
      - {series: 'onceward_outbox_parked_messages{job="pay"}', values: 0x4 2x4}
    alert_rule_test:
      - {alertname: OncewardOutboxParked, eval_time: 4m}
      - alertname: OncewardOutboxParked
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: 2 messages are parked, and wait for an operator.
              runbook: docs/operations.md#clear-the-outbox

  - interval: 1m
    input_series:
      - {series: 'onceward_outbox_oldest_message_age_seconds{job="pay"}', values: 3000+60x20}
      - {series: 'onceward_outbox_parked_messages{job="pay"}', values: 1x14 0x5}
    alert_rule_test:
      - {alertname: OncewardOutboxStalled, eval_time: 13m}
      - alertname: OncewardOutboxStalled
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: A message has waited an hour for delivery.
              runbook: docs/operations.md#clear-the-outbox

  # An attempt runs at minute 70, and the work is finished at minute 81.
  - interval: 1m
    input_series:
      - {series: 'onceward_unfinished_records{job="pay"}', values: 2x69 0 2x9 0x20}
      - {series: 'onceward_oldest_unfinished_age_seconds{job="pay"}', values: 0+60x69 0 4260+60x9 0x20}
    alert_rule_test:
      - {alertname: OncewardUnfinishedWork, eval_time: 59m}
      - alertname: OncewardUnfinishedWork
        eval_time: 62m
        exp_alerts: &unfinished
          - exp_labels: {job: pay, severity: warning}
            exp_annotations:
              summary: 2 operations have begun and are not finished, the oldest for over an hour.
              runbook: docs/operations.md#finish-unfinished-work
      - {alertname: OncewardUnfinishedWork, eval_time: 70m, exp_alerts: *unfinished}
      - {alertname: OncewardUnfinishedWork, eval_time: 92m}

  - interval: 1m
    input_series:
      - {series: 'onceward_last_restore_timestamp_seconds{job="pay"}', values: 0x99 6000x100}
      - {series: 'onceward_failovers_total{commits="kept",job="pay"}', values: 0x79 1x120}
      - {series: 'onceward_failovers_total{commits="lost",job="pay"}', values: 0x179 1x20}
    alert_rule_test:
      - {alertname: OncewardRestored, eval_time: 90m}
      - alertname: OncewardRestored
        eval_time: 101m
        exp_alerts: &restored
          - exp_labels: {job: pay, severity: critical}
            exp_annotations:
              summary: A failover or restore may have lost records. A retry of lost work can run again.
              runbook: docs/operations.md#check-a-failover
      - {alertname: OncewardRestored, eval_time: 170m}
      - {alertname: OncewardRestored, eval_time: 182m, exp_alerts: *restored}
