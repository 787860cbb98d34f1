# promtool test rules infra/alerts.test.yml
# Each case reads ALERTS as a whole, so it also shows that nothing else fires.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a busy fleet with passing trouble is quiet
    interval: 1m
    input_series:
      - {series: 'up{job="sandfleet-server", instance="a"}', values: 1x10 0x2 1x50}
      - {series: 'up{job="other", instance="a"}', values: 0x60}
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 2x10 0x2 2x50}
      - {series: 'sandfleet_workers{instance="a", state="quarantined"}', values: 0x10 1x2 0x50}
      - {series: 'sandfleet_workers{instance="a", state="draining"}', values: 1x60}
      - {series: 'sandfleet_worker_healthy{instance="w"}', values: 1x11 0 1x50}
      - {series: 'sandfleet_backlog_jobs{instance="a", priority="10"}', values: 5x60}
      - {series: 'sandfleet_backlog_oldest_seconds{instance="a", priority="10"}', values: 0+60x60}
      - {series: 'sandfleet_unmet_cpus{instance="a"}', values: 5x20 0 5x20 0x20}
      - {series: 'sandfleet_jobs_total{instance="a", state="failed"}', values: 0+9x60}
      - {series: 'sandfleet_webhooks_total{instance="a", outcome="retrying"}', values: 0+9x60}
      # Four in ten minutes, which two servers must not turn into eight.
      - {series: 'sandfleet_faults_total{instance="a"}', values: 0+0.4x60}
      - {series: 'sandfleet_faults_total{instance="b"}', values: 0+0.4x60}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

  - name: an idle fleet scaled to nothing is quiet
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 0x10}
      - {series: 'sandfleet_backlog_jobs{instance="a", priority="50"}', values: 0x10}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 10m, exp_samples: []}

  - name: Redis is down
    interval: 1m
    input_series:
      - {series: 'up{job="sandfleet-server", instance="a"}', values: 1 0x10}
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1 stale}
      - {series: 'sandfleet_worker_healthy{instance="w"}', values: 1 0x10}
    promql_expr_test:
      - expr: &firing count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="SandfleetDown"}', value: 1}
          - {labels: '{alertname="SandfleetTargetDown"}', value: 1}
          - {labels: '{alertname="SandfleetWorkerUnhealthy"}', value: 1}

  - name: jobs wait for a stalled worker, and two servers raise each alert once
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 0x40}
      - {series: 'sandfleet_workers{instance="b", state="ready"}', values: 0x40}
      - {series: 'sandfleet_workers{instance="a", state="stalled"}', values: 1x40}
      - {series: 'sandfleet_workers{instance="b", state="stalled"}', values: 1x40}
      - {series: 'sandfleet_backlog_jobs{instance="a", priority="90"}', values: 3x40}
      - {series: 'sandfleet_backlog_jobs{instance="b", priority="90"}', values: 3x40}
      - {series: 'sandfleet_backlog_oldest_seconds{instance="a", priority="90"}', values: 0+60x40}
      - {series: 'sandfleet_backlog_oldest_seconds{instance="b", priority="90"}', values: 0+60x40}
      - {series: 'sandfleet_unmet_cpus{instance="a"}', values: 3x40}
      - {series: 'sandfleet_unmet_cpus{instance="b"}', values: 3x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SandfleetNoReadyWorker"}', value: 1}
          - {labels: '{alertname="SandfleetWorkersSidelined"}', value: 1}
          - {labels: '{alertname="SandfleetUrgentJobsWaiting"}', value: 1}
          - {labels: '{alertname="SandfleetShortOfCapacity"}', value: 1}
    alert_rule_test:
      - alertname: SandfleetShortOfCapacity
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: info}
            exp_annotations: {summary: Queued jobs want 3 more CPUs. Add workers.}

  - name: faults go on, and jobs and webhooks are given up
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1x20}
      - {series: 'sandfleet_faults_total{instance="a"}', values: 0+2x20}
      - {series: 'sandfleet_jobs_total{instance="a", state="errored"}', values: 0x15 1x5}
      - {series: 'sandfleet_webhooks_total{instance="a", outcome="abandoned"}', values: 0x15 1x5}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="SandfleetFaults"}', value: 1}
          - {labels: '{alertname="SandfleetJobsErrored"}', value: 1}
          - {labels: '{alertname="SandfleetWebhooksAbandoned"}', value: 1}

  - name: what callers and guests cause, and long waits, raise nothing
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1x40}
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/jobs", method="GET", status="200", code=""}'
        values: 0+100x40
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/jobs", method="GET", status="500", code="error"}'
        values: 0+2x40
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/jobs", method="GET", status="429", code="rate_limited"}'
        values: 0+900x40
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/sandboxes/{sandbox_id}/resume", method="POST", status="503", code="pending"}'
        values: 0+50x40
      - series: 'sandfleet_http_requests_total{instance="a", front="e2b", route="/health", method="GET", status="502", code="error"}'
        values: 0+50x40
      - series: 'sandfleet_http_requests_total{instance="a", front="preview", route="*", method="GET", status="5xx", code=""}'
        values: 0+50x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="1.0"}'
        values: 0+95x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="2.5"}'
        values: 0+100x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="+Inf"}'
        values: 0+100x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs/wait", method="POST", le="1.0"}'
        values: 0x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs/wait", method="POST", le="2.5"}'
        values: 0x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs/wait", method="POST", le="+Inf"}'
        values: 0+900x40
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="10.0"}', values: 0+19x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="30.0"}', values: 0+20x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="+Inf"}', values: 0+20x40}
      - {series: 'sandfleet_sandbox_losses_total{instance="a", cause="guest"}', values: 0+1x40}
      - {series: 'sandfleet_sandbox_losses_total{instance="a", cause="fleet"}', values: 3x40}
      - {series: 'sandfleet_sandbox_rollbacks_total{instance="a"}', values: 1x40}
      - {series: 'sandfleet_volume_save_failures_total{instance="w", mode="cache", cause="guest"}', values: 0+1x40}
      - {series: 'sandfleet_chunk_cache_oldest_stall_seconds{instance="w"}', values: 0.2x20 70 0x20}
      - {series: 'sandfleet_chunk_cache_damaged_total{instance="w"}', values: 0x40}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: []}

  - name: one of two servers fails and is slow, though its probes succeed
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1x40}
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/jobs", method="GET", status="200", code=""}'
        values: 0+8x40
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/v1/jobs", method="GET", status="503", code="unavailable"}'
        values: 0+2x40
      - series: 'sandfleet_http_requests_total{instance="a", front="api", route="/healthz", method="GET", status="200", code=""}'
        values: 0+600x40
      - series: 'sandfleet_http_requests_total{instance="b", front="api", route="/v1/jobs", method="GET", status="200", code=""}'
        values: 0+900x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="1.0"}'
        values: 0+5x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="2.5"}'
        values: 0+10x40
      - series: 'sandfleet_http_seconds_bucket{instance="a", route="/v1/jobs", method="POST", le="+Inf"}'
        values: 0+10x40
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SandfleetServerErrors"}', value: 1}
          - {labels: '{alertname="SandfleetSlowSubmits"}', value: 1}
    alert_rule_test:
      - alertname: SandfleetServerErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a fails 20% of its requests. Read its log.}

  - name: a worker's host is gone, and two servers raise each alert once
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1x40}
      - {series: 'sandfleet_sandbox_losses_total{instance="a", cause="fleet"}', values: 0x30 4x10}
      - {series: 'sandfleet_sandbox_rollbacks_total{instance="a"}', values: 0x35 4x5}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="10.0"}', values: 0+1x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="30.0"}', values: 0+2x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="a", start="restore", le="+Inf"}', values: 0+2x40}
      - {series: 'sandfleet_sandbox_losses_total{instance="b", cause="fleet"}', values: 0x30 4x10}
      - {series: 'sandfleet_sandbox_rollbacks_total{instance="b"}', values: 0x35 4x5}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="b", start="restore", le="10.0"}', values: 0+1x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="b", start="restore", le="30.0"}', values: 0+2x40}
      - {series: 'sandfleet_sandbox_wake_seconds_bucket{instance="b", start="restore", le="+Inf"}', values: 0+2x40}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SandfleetSandboxesLost"}', value: 1}
          - {labels: '{alertname="SandfleetSandboxesRolledBack"}', value: 1}
          - {labels: '{alertname="SandfleetSlowWakes"}', value: 1}

  - name: the object store is slow and has lost data, and a worker's disk is full
    interval: 1m
    input_series:
      - {series: 'sandfleet_workers{instance="a", state="ready"}', values: 1x40}
      - {series: 'sandfleet_chunk_cache_oldest_stall_seconds{instance="w"}', values: 0x35 30+60x5}
      - {series: 'sandfleet_chunk_cache_damaged_total{instance="w"}', values: 0x30 1x10}
      - {series: 'sandfleet_volume_save_failures_total{instance="w", mode="cache", cause="fleet"}', values: 0x30 1x10}
      - {series: 'sandfleet_volume_save_failures_total{instance="w", mode="exclusive", cause="fleet"}', values: 0x30 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="SandfleetReadsStalled"}', value: 1}
          - {labels: '{alertname="SandfleetStoredDataDamaged"}', value: 1}
          - {labels: '{alertname="SandfleetVolumesNotSaved"}', value: 1}
