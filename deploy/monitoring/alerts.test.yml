# promtool test rules alerts.test.yml
# In each test, `bad` must fire and every other instance is a near miss that must not.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: one mismatch is enough, and it clears
    interval: 1m
    input_series:
      - { series: 'turnbridge_prefix_mismatches_total{instance="bad"}', values: 0 0 1+0x30 }
      - { series: 'turnbridge_prefix_mismatches_total{instance="restarted"}', values: 3 3 0+0x30 }
    alert_rule_test:
      - alertname: TurnbridgePrefixMismatch
        eval_time: 3m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: "bad: the engine's prompt did not extend a stored rollout." }
      - { alertname: TurnbridgePrefixMismatch, eval_time: 20m }

  - name: forks add up over their reasons, except those that were asked for
    interval: 1m
    input_series:
      - { series: 'turnbridge_turns_total{instance="bad", outcome="ok"}', values: 0+100x30 }
      - { series: 'turnbridge_forks_total{instance="bad", reason="reply_changed"}', values: 0+4x30 }
      - { series: 'turnbridge_forks_total{instance="bad", reason="tools_changed"}', values: 0+4x30 }
      - { series: 'turnbridge_turns_total{instance="asked", outcome="ok"}', values: 0+100x30 }
      - { series: 'turnbridge_forks_total{instance="asked", reason="reply_changed"}', values: 0+4x30 }
      - { series: 'turnbridge_forks_total{instance="asked", reason="reasoning_dropped"}', values: 0+90x30 }
      - { series: 'turnbridge_turns_total{instance="idle", outcome="ok"}', values: 7+0x30 }
      - { series: 'turnbridge_forks_total{instance="idle", reason="reply_changed"}', values: 7+0x30 }
    alert_rule_test:
      - alertname: TurnbridgeForks
        eval_time: 20m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad: over 5% of turns fork, because a harness rewrites its history." }

  - name: callers' own errors are not failures
    interval: 1m
    input_series:
      - { series: 'turnbridge_turns_total{instance="bad", outcome="ok"}', values: 0+100x20 }
      - { series: 'turnbridge_turns_total{instance="bad", outcome="engine_error"}', values: 0+2x20 }
      - { series: 'turnbridge_turns_total{instance="sloppy", outcome="invalid_request"}', values: 0+100x20 }
      - { series: 'turnbridge_turns_total{instance="sloppy", outcome="engine_error"}', values: 0+0x20 }
    alert_rule_test:
      - alertname: TurnbridgeTurnsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: "bad: over 1% of turns fail in the engine or the bridge." }

  - name: an engine that is loading is not down
    interval: 1m
    input_series:
      - { series: 'turnbridge_engine_up{instance="bad"}', values: 1+0x5 0+0x60 }
      - { series: 'turnbridge_engine_up{instance="loading"}', values: 0+0x20 1+0x45 }
      - { series: 'turnbridge_engine_up{instance="blip"}', values: 1+0x8 0 0 1+0x55 }
      - { series: 'process_start_time_seconds{instance="bad"}', values: 0+0x65 }
      - { series: 'process_start_time_seconds{instance="loading"}', values: 0+0x65 }
    alert_rule_test:
      - alertname: TurnbridgeEngineDown
        eval_time: 10m
        exp_alerts: &engine-down
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: "bad: the engine is down, or serves another model." }
      - { alertname: TurnbridgeEngineDown, eval_time: 60m, exp_alerts: *engine-down }

  - name: an engine that is soon mended is not stale for long
    interval: 1m
    input_series:
      - { series: 'turnbridge_engines{instance="bad", state="stale"}', values: 0 1+0x8 }
      - { series: 'turnbridge_engines{instance="mended", state="stale"}', values: 0 1 1 0 0 1 1 0 }
      - { series: 'turnbridge_engines{instance="loading", state="updating"}', values: 0 1+0x8 }
    alert_rule_test:
      - alertname: TurnbridgeStaleWeights
        eval_time: 6m
        exp_alerts:
          - exp_labels: { instance: bad, state: stale, severity: critical }
            exp_annotations: { summary: "bad: an engine lacks the current weights. Send them with PUT /policy." }

  - name: an engine that comes back with other flags is still missing
    interval: 1m
    input_series:
      - { series: 'turnbridge_engines{instance="bad", state="down"}', values: 1+0x6 0+0x8 }
      - { series: 'turnbridge_engines{instance="bad", state="mismatched"}', values: 0+0x6 1+0x8 }
      - { series: 'turnbridge_engine_up{instance="bad"}', values: 1+0x15 }
      - { series: 'turnbridge_engines{instance="back", state="down"}', values: 1+0x6 0+0x8 }
      - { series: 'turnbridge_engine_up{instance="back"}', values: 1+0x15 }
      - { series: 'turnbridge_engines{instance="alone", state="down"}', values: 1+0x15 }
      - { series: 'turnbridge_engine_up{instance="alone"}', values: 0+0x15 }
    alert_rule_test:
      - alertname: TurnbridgeEngineMissing
        eval_time: 12m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad: one of its engines is down, or has other flags than the rest." }

  - name: a weight update holds turns only briefly
    interval: 1m
    input_series:
      - { series: 'turnbridge_turns_held{instance="bad"}', values: 0 64+0x8 }
      - { series: 'turnbridge_turns_held{instance="updating"}', values: 0 64 64 0 64 64 0 64 64 }
    alert_rule_test:
      - alertname: TurnbridgeTurnsHeld
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad: turns have been waiting for an engine for 5 minutes." }

  - name: only our own jobs count as down
    interval: 1m
    input_series:
      - { series: 'up{job="turnbridge", instance="bad"}', values: 1 0+0x5 }
      - { series: 'up{job="turnbridge", instance="restarting"}', values: 1 1 1 1 1 0 }
      - { series: 'up{job="node", instance="foreign"}', values: 0+0x6 }
    alert_rule_test:
      - alertname: TurnbridgeDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: { job: turnbridge, instance: bad, severity: critical }
            exp_annotations: { summary: bad does not answer. }

  - name: the front door's share of server errors
    interval: 1m
    input_series:
      - series: haproxy_frontend_http_responses_total{job="turnbridge-proxy", proxy="front-door", instance="bad", code="2xx"}
        values: 0+100x20
      - series: haproxy_frontend_http_responses_total{job="turnbridge-proxy", proxy="front-door", instance="bad", code="5xx"}
        values: 0+10x20
      - series: haproxy_frontend_http_responses_total{job="ingress", proxy="front-door", instance="foreign", code="5xx"}
        values: 0+10x20
    alert_rule_test:
      - alertname: TurnbridgeFrontDoorErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: turnbridge-proxy, proxy: front-door, instance: bad, severity: critical }
            exp_annotations: { summary: "Over 5% of the front door's replies are server errors." }

  - name: one burst is not shedding
    interval: 30s
    input_series:
      - { series: 'turnbridge_errors_total{instance="bad", code="overloaded"}', values: 0+5x20 }
      - { series: 'turnbridge_errors_total{instance="burst", code="overloaded"}', values: 0+0x4 900+0x16 }
    alert_rule_test:
      - alertname: TurnbridgeShedding
        eval_time: 8m
        exp_alerts:
          - exp_labels: { instance: bad, code: overloaded, severity: warning }
            exp_annotations: { summary: bad keeps refusing requests with 429. }

  - name: the disk warns while filling, and is full at twice the floor
    interval: 1m
    input_series:
      - { series: 'turnbridge_disk_free_bytes{instance="bad"}', values: 2000-10x190 }
      - { series: 'turnbridge_disk_free_bytes{instance="slow"}', values: 2000-1x190 }
      - { series: 'turnbridge_disk_min_free_bytes{instance="bad"}', values: 100+0x190 }
      - { series: 'turnbridge_disk_min_free_bytes{instance="slow"}', values: 100+0x190 }
    alert_rule_test:
      - alertname: TurnbridgeDiskFilling
        eval_time: 40m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad: at this rate the disk is full within 4 hours." }
      - { alertname: TurnbridgeDiskFull, eval_time: 179m }
      - alertname: TurnbridgeDiskFull
        eval_time: 183m
        exp_alerts:
          - exp_labels: { instance: bad, severity: critical }
            exp_annotations: { summary: bad refuses new rollouts for lack of disk. }

  - name: a rare stall is not lag
    interval: 1m
    input_series:
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="bad", le="0.25"}', values: 0+200x20 }
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="bad", le="0.5"}', values: 0+240x20 }
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="bad", le="+Inf"}', values: 0+240x20 }
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="rare", le="0.25"}', values: 0+239x20 }
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="rare", le="0.5"}', values: 0+240x20 }
      - { series: 'turnbridge_event_loop_lag_seconds_bucket{instance="rare", le="+Inf"}', values: 0+240x20 }
    alert_rule_test:
      - alertname: TurnbridgeEventLoopLag
        eval_time: 15m
        exp_alerts:
          - exp_labels: { instance: bad, severity: warning }
            exp_annotations: { summary: "bad: the event loop runs over 250 ms late." }
