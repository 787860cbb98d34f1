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
