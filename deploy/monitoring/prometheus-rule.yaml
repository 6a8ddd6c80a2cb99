# Generated from alerts.yml by make-prometheus-rule.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: turnbridge
spec:
  groups:
    - name: turnbridge
      rules:
        - alert: TurnbridgePrefixMismatch
          expr: increase(turnbridge_prefix_mismatches_total[15m]) > 0
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }}: the engine's prompt did not extend a stored rollout."
        - alert: TurnbridgeForks
          expr: >-
            sum without (reason) (rate(turnbridge_forks_total{reason!="reasoning_dropped"}[10m]))
            / sum without (outcome) (rate(turnbridge_turns_total{outcome="ok"}[10m])) > 0.05
          for: 10m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }}: over 5% of turns fork, because a harness rewrites its history."
        - alert: TurnbridgeTurnsFailing
          expr: >-
            sum without (outcome) (rate(turnbridge_turns_total{outcome=~"engine_error|internal_error"}[5m]))
            / sum without (outcome) (rate(turnbridge_turns_total[5m])) > 0.01
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }}: over 1% of turns fail in the engine or the bridge."
        - alert: TurnbridgeEngineDown
          expr: >-
            turnbridge_engine_up == 0
            and (max_over_time(turnbridge_engine_up[30m]) == 1 or time() - process_start_time_seconds > 1800)
          for: 2m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }}: the engine is down, or serves another model."
        - alert: TurnbridgeStaleWeights
          expr: turnbridge_engines{state="stale"} > 0
          for: 3m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }}: an engine lacks the current weights. Send them with PUT /policy."
        - alert: TurnbridgeEngineMissing
          expr: sum without (state) (turnbridge_engines{state=~"down|mismatched"}) > 0 and turnbridge_engine_up == 1
          for: 10m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }}: one of its engines is down, or has other flags than the rest."
        - alert: TurnbridgeTurnsHeld
          expr: turnbridge_turns_held > 0
          for: 5m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }}: turns have been waiting for an engine for 5 minutes."
        - alert: TurnbridgeDown
          expr: up{job=~"turnbridge|turnbridge-proxy"} == 0
          for: 2m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }} does not answer."
        - alert: TurnbridgeFrontDoorErrors
          expr: >-
            sum without (code) (rate(haproxy_frontend_http_responses_total{job="turnbridge-proxy", proxy="front-door", code="5xx"}[5m]))
            / sum without (code) (rate(haproxy_frontend_http_responses_total{job="turnbridge-proxy", proxy="front-door"}[5m])) > 0.05
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: "Over 5% of the front door's replies are server errors."
        - alert: TurnbridgeShedding
          expr: rate(turnbridge_errors_total{code="overloaded"}[2m]) > 0
          for: 5m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }} keeps refusing requests with 429."
        - alert: TurnbridgeDiskFilling
          expr: predict_linear(turnbridge_disk_free_bytes[1h], 4 * 3600) < 2 * turnbridge_disk_min_free_bytes
          for: 30m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }}: at this rate the disk is full within 4 hours."
        - alert: TurnbridgeDiskFull
          expr: turnbridge_disk_free_bytes < 2 * turnbridge_disk_min_free_bytes
          for: 1m
          labels: { severity: critical }
          annotations:
            summary: "{{ $labels.instance }} refuses new rollouts for lack of disk."
        - alert: TurnbridgeEventLoopLag
          expr: histogram_quantile(0.99, rate(turnbridge_event_loop_lag_seconds_bucket[5m])) > 0.25
          for: 10m
          labels: { severity: warning }
          annotations:
            summary: "{{ $labels.instance }}: the event loop runs over 250 ms late."
