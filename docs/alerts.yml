# Prometheus alerts for tower-stampede. The thresholds are starting points.
groups:
  - name: stampede
    rules:
      - record: guard:stampede_answered:rate5m
        expr: sum by (job, guard) (rate(stampede_requests_total{outcome=~"hit|stale|shared_tier|collapsed|miss"}[5m]))
      - record: guard:stampede_misses:rate5m
        expr: sum by (job, guard) (rate(stampede_requests_total{outcome="miss"}[5m]))
      - record: guard:stampede_miss_ratio:rate5m
        expr: guard:stampede_misses:rate5m / (guard:stampede_answered:rate5m > 0)
      - record: guard:stampede_origin_calls:rate5m
        expr: sum by (job, guard) (rate(stampede_origin_calls_total[5m]))
      - record: guard_le:stampede_wait_duration_seconds:rate5m
        expr: sum by (job, guard, le) (rate(stampede_wait_duration_seconds_bucket[5m]))

      # On misses, not hits: 99% hits falling to 95% looks small, and is five times the origin load.
      - alert: StampedeMissRatioJump
        expr: |
          guard:stampede_miss_ratio:rate5m > 3 * avg_over_time(guard:stampede_miss_ratio:rate5m[1h] offset 15m)
          and guard:stampede_misses:rate5m > 1
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.guard }} misses over three times as often as it did"

      - alert: StampedeOriginCallSpike
        expr: |
          guard:stampede_origin_calls:rate5m > 3 * avg_over_time(guard:stampede_origin_calls:rate5m[1h] offset 15m)
          and guard:stampede_origin_calls:rate5m > 5
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The origin of {{ $labels.guard }} gets over three times its usual calls"

      - alert: StampedeWaitTail
        expr: |
          histogram_quantile(0.99, guard_le:stampede_wait_duration_seconds:rate5m) > 1
          and histogram_quantile(0.99, guard_le:stampede_wait_duration_seconds:rate5m)
            > 10 * histogram_quantile(0.5, guard_le:stampede_wait_duration_seconds:rate5m)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The slowest waits in {{ $labels.guard }} are over ten times the median"

      - alert: StampedeFailures
        expr: |
          sum by (job, guard) (rate(stampede_failures_total[5m])) > 0.05 * guard:stampede_origin_calls:rate5m
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "Over 5% of the calls of {{ $labels.guard }} fail, which stale responses may be hiding"

      - alert: StampedeHeavyEviction
        expr: |
          sum by (job, guard) (increase(stampede_evictions_total[5m])) > sum by (job, guard) (stampede_entries)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.guard }} evicts as much as it holds every five minutes"

      - alert: StampedeCircuitOpen
        expr: max by (job, guard) (stampede_circuit_open) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The circuit breaker of {{ $labels.guard }} is open"

      - alert: StampedeSharedTierDown
        expr: min by (job, guard) (stampede_shared_tier_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "A node of {{ $labels.guard }} is going on without its shared tier"
