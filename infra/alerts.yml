# Prometheus alert rules. They expect scrape jobs whose names start with "sandfleet".
# Every server reports the whole fleet's figures, so the rules take their maximum and never their sum.
# Only sandfleet_http_* is one server's own, as the metrics of a worker are that worker's.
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

      - alert: SandfleetServerErrors
        # `pending` only tells a client to ask again, and E2B's protocol uses 501, 502 and 504 for a caller's own trouble.
        expr: |
          sum by (job, instance) (rate(sandfleet_http_requests_total{route!~"/healthz|/readyz|/metrics", front=~"api|e2b", status=~"500|503|507", code!="pending"}[5m]))
          / sum by (job, instance) (rate(sandfleet_http_requests_total{route!~"/healthz|/readyz|/metrics", front=~"api|e2b"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests. Read its log."

      - alert: SandfleetSlowSubmits
        expr: |
          histogram_quantile(0.9, sum by (job, instance, le) (rate(sandfleet_http_seconds_bucket{route="/v1/jobs", method="POST"}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} takes over a second to accept a job. Check its CPU, and Redis's disk."

      - alert: SandfleetSandboxesLost
        expr: max without (instance, cause) (increase(sandfleet_sandbox_losses_total{cause="fleet"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Running sandboxes have lost their VMs. Keep the workers' homes, from which their disks are rescued.

      - alert: SandfleetSandboxesRolledBack
        expr: max without (instance) (increase(sandfleet_sandbox_rollbacks_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: Lost sandboxes went on without their newest files. The audit event `sandbox.rolled_back` names them.

      - alert: SandfleetSlowWakes
        expr: |
          histogram_quantile(0.9, max without (instance) (sum without (start) (rate(sandfleet_sandbox_wake_seconds_bucket[10m])))) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Frozen sandboxes take over 10 s to wake. Add workers, or check the object store.

      - alert: SandfleetVolumesNotSaved
        expr: sum without (mode, cause) (increase(sandfleet_volume_save_failures_total{cause="fleet"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} could not save volumes. Check its disk, and read its log."

      - alert: SandfleetReadsStalled
        expr: sandfleet_chunk_cache_oldest_stall_seconds > 60
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Guests on {{ $labels.instance }} wait for their disks. Check its way to the object store."

      - alert: SandfleetStoredDataDamaged
        expr: increase(sandfleet_chunk_cache_damaged_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} found stored chunks missing or damaged. `sandfleet verify` lists what needs them."
