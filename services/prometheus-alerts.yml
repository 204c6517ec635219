# Prometheus alert rules. See docs/monitoring.md.
groups:
  - name: streamconceal
    rules:
      - alert: StreamconcealUnreachable
        expr: up{job="streamconceal"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
      - alert: StreamconcealChannelDown
        expr: streamconceal_sidecar_health{status="unhealthy"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} is unhealthy. /health gives the cause."
      - alert: StreamconcealChannelDegraded
        expr: streamconceal_sidecar_health{status="degraded"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} is degraded. /health gives the cause."
      - alert: StreamconcealChannelRestarting
        expr: increase(streamconceal_sidecar_channel_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} fails repeatedly."
      - alert: StreamconcealDecoderCrashing
        expr: increase(streamconceal_sidecar_decoder_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} has a decoder that crashes repeatedly."
      - alert: StreamconcealStreamMissing
        expr: streamconceal_sidecar_missing_pids > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} lacks a declared {{ $labels.type }} PID."
      - alert: StreamconcealAudioLoss
        expr: increase(streamconceal_sidecar_pid_lost_packets_total{type="audio"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} keeps losing audio on PID {{ $labels.pid }}."
      - alert: StreamconcealPriority1Errors
        expr: increase(streamconceal_sidecar_tr101290_errors_total{priority="1"}[1m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} keeps receiving {{ $labels.indicator }}."
      - alert: StreamconcealPriority2Errors
        expr: increase(streamconceal_sidecar_tr101290_errors_total{priority="2"}[1m]) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} keeps receiving {{ $labels.indicator }}."
      - alert: StreamconcealDamageNotRepaired
        expr: increase(streamconceal_sidecar_repairs_total{result=~"late|failed|no_splice_point"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} passed damage through, with the result {{ $labels.result }}."
      - alert: StreamconcealQueueOverflow
        expr: increase(streamconceal_sidecar_overflows_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} discarded data from its {{ $labels.queue }} queue."
      - alert: StreamconcealOutputDisconnected
        expr: streamconceal_sidecar_output_connected == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ or $labels.channel $labels.instance }} has no SRT peer for its output."
      - alert: StreamconcealReloadRejected
        expr: streamconceal_sidecar_config_valid == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} rejected its configuration file, and runs the previous one."
      - alert: StreamconcealNoWorker
        expr: streamconceal_broker_peers{role="worker"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The broker {{ $labels.instance }} has no worker."
