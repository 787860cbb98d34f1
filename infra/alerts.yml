# Prometheus alert rules. They expect scrape jobs whose names start with "sandfleet".
# Every server reports the whole fleet's figures, so the rules take their maximum and never their sum.
groups:
  - name: sandfleet
    rules:
      - alert: SandfleetDown
        expr: absent(sandfleet_workers)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No server reports metrics. Either all of them are down, or Redis is.

      - alert: SandfleetTargetDown
        expr: up{job=~"sandfleet.*"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Read its log."

      - alert: SandfleetNoReadyWorker
        expr: |
          max without (instance, state) (sandfleet_workers{state="ready"}) == 0
          and max without (instance, priority) (sandfleet_backlog_jobs) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker is ready. Run `sandfleet workers`.

      - alert: SandfleetWorkersSidelined
        # A quarantine ends by itself and then starts again, hence the window.
        expr: max without (instance) (avg_over_time(sandfleet_workers{state=~"stalled|quarantined"}[10m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Workers are {{ $labels.state }}. `sandfleet workers` shows their last faults."

      - alert: SandfleetWorkerUnhealthy
        expr: sandfleet_worker_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has no lease or is not consuming. Check its way to Redis."

      - alert: SandfleetUrgentJobsWaiting
        expr: max without (instance) (sandfleet_backlog_oldest_seconds{priority=~"9[0-9]|100"}) > 60
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Jobs of priority {{ $labels.priority }} wait over a minute. `sandfleet show` says why."

      - alert: SandfleetShortOfCapacity
        expr: max without (instance) (sandfleet_unmet_cpus) > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Queued jobs want {{ $value }} more CPUs. Add workers."

      - alert: SandfleetFaults
        expr: max without (instance) (increase(sandfleet_faults_total[10m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Attempts keep ending in faults of the fleet. `sandfleet workers` shows the last ones.

      - alert: SandfleetJobsErrored
        expr: max without (instance, state) (increase(sandfleet_jobs_total{state="errored"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: The fleet has given up on jobs. Their results hold the reason.

      - alert: SandfleetWebhooksAbandoned
        expr: max without (instance, outcome) (increase(sandfleet_webhooks_total{outcome="abandoned"}[1h])) > 0
        labels: {severity: info}
        annotations:
          summary: Webhooks were given up. The workers' logs name the jobs.
