# Each trouble starts in minute 90, in the guard `sick` alone.
rule_files: [../../docs/alerts.yml]
evaluation_interval: 1m
tests:
  - name: 99% hits fall to 95%, and in the well guard to 98%
    interval: 1m
    input_series:
      - { series: 'stampede_requests_total{guard="sick",outcome="hit"}', values: 0+59400x90 5403000+57000x30 }
      - { series: 'stampede_requests_total{guard="well",outcome="hit"}', values: 0+59400x90 5404800+58800x30 }
      - { series: 'stampede_requests_total{guard="sick",outcome="miss"}', values: 0+600x90 57000+3000x30 }
      - { series: 'stampede_requests_total{guard="well",outcome="miss"}', values: 0+600x90 55200+1200x30 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeMissRatioJump, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeMissRatioJump
        exp_alerts:
          - exp_labels: { guard: sick, severity: warning }
            exp_annotations: { summary: "sick misses over three times as often as it did" }
  - name: ten times the calls, and in the well guard ten times very few
    interval: 1m
    input_series:
      - { series: 'stampede_origin_calls_total{guard="sick"}', values: 0+600x90 60000+6000x30 }
      - { series: 'stampede_origin_calls_total{guard="well"}', values: 0+6x90 600+60x30 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeOriginCallSpike, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeOriginCallSpike
        exp_alerts:
          - exp_labels: { guard: sick, severity: warning }
            exp_annotations: { summary: "The origin of sick gets over three times its usual calls" }
  - name: 5% of waits grow to seconds, and in the well guard all take a second or two
    interval: 1m
    input_series:
      - { series: 'stampede_wait_duration_seconds_bucket{guard="sick",le="0.1"}', values: 0+100x90 9095+95x30 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="well",le="0.1"}', values: 0x120 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="sick",le="1"}', values: 0+100x90 9095+95x30 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="well",le="1"}', values: 0x120 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="sick",le="2.5"}', values: 0+100x90 9100+100x30 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="well",le="2.5"}', values: 0+100x90 9100+100x30 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="sick",le="+Inf"}', values: 0+100x90 9100+100x30 }
      - { series: 'stampede_wait_duration_seconds_bucket{guard="well",le="+Inf"}', values: 0+100x90 9100+100x30 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeWaitTail, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeWaitTail
        exp_alerts:
          - exp_labels: { guard: sick, severity: warning }
            exp_annotations: { summary: "The slowest waits in sick are over ten times the median" }
  - name: a fifth of calls fail, and in the well guard 1%
    interval: 1m
    input_series:
      - { series: 'stampede_origin_calls_total{guard="sick"}', values: 0+600x90 54600+600x30 }
      - { series: 'stampede_origin_calls_total{guard="well"}', values: 0+600x90 54600+600x30 }
      - { series: 'stampede_failures_total{guard="sick"}', values: 0+0x90 120+120x30 }
      - { series: 'stampede_failures_total{guard="well"}', values: 0+6x90 546+6x30 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeFailures, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeFailures
        exp_alerts:
          - exp_labels: { guard: sick, severity: critical }
            exp_annotations: { summary: "Over 5% of the calls of sick fail, which stale responses may be hiding" }
  - name: the store turns over each minute, and in the well guard each hundred
    interval: 1m
    input_series:
      - { series: 'stampede_entries{guard="sick"}', values: 1000x120 }
      - { series: 'stampede_entries{guard="well"}', values: 1000x120 }
      - { series: 'stampede_evictions_total{guard="sick"}', values: 0+10x90 1900+1000x30 }
      - { series: 'stampede_evictions_total{guard="well"}', values: 0+10x90 910+10x30 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeHeavyEviction, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeHeavyEviction
        exp_alerts:
          - exp_labels: { guard: sick, severity: warning }
            exp_annotations: { summary: "sick evicts as much as it holds every five minutes" }
  - name: the breaker opens
    interval: 1m
    input_series:
      - { series: 'stampede_circuit_open{guard="sick"}', values: 0x90 1x30 }
      - { series: 'stampede_circuit_open{guard="well"}', values: 0x120 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeCircuitOpen, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeCircuitOpen
        exp_alerts:
          - exp_labels: { guard: sick, severity: critical }
            exp_annotations: { summary: "The circuit breaker of sick is open" }
  - name: Redis goes away
    interval: 1m
    input_series:
      - { series: 'stampede_shared_tier_up{guard="sick"}', values: 1x90 0x30 }
      - { series: 'stampede_shared_tier_up{guard="well"}', values: 1x120 }
    alert_rule_test:
      - { eval_time: 85m, alertname: StampedeSharedTierDown, exp_alerts: [] }
      - eval_time: 105m
        alertname: StampedeSharedTierDown
        exp_alerts:
          - exp_labels: { guard: sick, severity: warning }
            exp_annotations: { summary: "A node of sick is going on without its shared tier" }
