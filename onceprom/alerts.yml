# Example alert rules for a store that is exported with onceprom. Each has a section
# in docs/operations.md. Fit the thresholds to your service.
groups:
  - name: onceward
    rules:
      # Reconcilers get 15 minutes before a person is asked.
      - alert: OncewardUnknownRecords
        expr: onceward_records{state="unknown"} > 0 and ignoring (state) onceward_oldest_unknown_age_seconds > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} operations have an unknown outcome, and their retries are refused."
          runbook: docs/operations.md#resolve-unknown-records

      # Retries and resumers get an hour. A record is not counted while an attempt runs, so the rule
      # looks back over ten minutes, and work that fails again and again does not make it flap.
      - alert: OncewardUnfinishedWork
        expr: max_over_time(onceward_unfinished_records[10m]) > 0 and max_over_time(onceward_oldest_unfinished_age_seconds[10m]) > 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} operations have begun and are not finished, the oldest for over an hour."
          runbook: docs/operations.md#finish-unfinished-work

      - alert: OncewardOverdueWork
        expr: onceward_oldest_overdue_age_seconds > 300
        labels: {severity: warning}
        annotations:
          summary: Work is still running five minutes past its time limit.
          runbook: docs/operations.md#end-overdue-work

      - alert: OncewardUnavailable
        expr: onceward_healthy == 0 or onceward_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The store cannot protect work, so new work does not run.
          runbook: docs/operations.md#bring-the-store-back

      - alert: OncewardUnrecordedOutcomes
        expr: increase(onceward_unrecorded_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: Work ran, and the store could not write its outcome.
          runbook: docs/operations.md#bring-the-store-back

      - alert: OncewardDiscrepancy
        expr: increase(onceward_discrepancies_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: Work finished after it had been given up, so an effect may be duplicated.
          runbook: docs/operations.md#look-for-a-duplicated-effect

      - alert: OncewardUnknownDropped
        expr: increase(onceward_unknown_dropped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: An unknown record was dropped without a verdict, so a retry would run again.
          runbook: docs/operations.md#look-for-a-duplicated-effect

      - alert: OncewardDamage
        expr: increase(onceward_damage_seen_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: The store holds a damaged record.
          runbook: docs/operations.md#remove-damage

      - alert: OncewardNearQuota
        expr: onceward_used_bytes / (onceward_quota_bytes > 0) > 0.8
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The store has used {{ $value | humanizePercentage }} of its quota.
          runbook: docs/operations.md#bring-the-store-back

      - alert: OncewardSweepBacklog
        expr: onceward_sweep_backlog_records > 100000
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Records expire faster than they are swept.
          runbook: docs/operations.md#bring-the-store-back

      - alert: OncewardSlowCommits
        expr: histogram_quantile(0.99, rate(onceward_commit_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One write in a hundred takes over half a second.
          runbook: docs/operations.md#bring-the-store-back

      # 43200 s is half the default retention. Use the bucket nearest to half of yours.
      - alert: OncewardLateRetries
        expr: >-
          increase(onceward_retry_delay_seconds_count[1h])
          - ignoring (le) increase(onceward_retry_delay_seconds_bucket{le=~"43200(\\.0)?"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: Retries arrive over 12 hours late. One that outlasts the retention runs again.
          runbook: docs/operations.md#look-for-a-duplicated-effect

      # The gauge is for a replica that starts after the restore, whose counter never rises.
      - alert: OncewardRestored
        expr: >-
          time() - onceward_last_restore_timestamp_seconds < 3600
          or sum without (commits) (increase(onceward_failovers_total{commits="lost"}[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: A failover or restore may have lost records. A retry of lost work can run again.
          runbook: docs/operations.md#check-a-failover

      - alert: OncewardOutboxParked
        expr: onceward_outbox_parked_messages > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages are parked, and wait for an operator."
          runbook: docs/operations.md#clear-the-outbox

      - alert: OncewardOutboxStalled
        expr: onceward_outbox_oldest_message_age_seconds > 3600 unless onceward_outbox_parked_messages > 0
        labels: {severity: warning}
        annotations:
          summary: A message has waited an hour for delivery.
          runbook: docs/operations.md#clear-the-outbox
