"""Hosts, servers and Redis for a job rate, derived from the measured costs of one job."""

import math

from sandfleet_store.runtime.settings import Settings

_RATES = (10, 100, 300, 1000)
_HOST_CPUS = 16
_JOB_SECONDS = 10
_LOAD = 0.7
_BACKLOG_SECONDS = 600
_REPEATABLE_SECONDS = 900  # for which a request's key stays
_REQUEST_KEY_KIB = 0.25


def sizing(rows):
    """Markdown, or None without the rows that it needs."""
    rate, control, placing = (rows.get(name, {}).get("facts") for name in ("rate", "control", "placement"))
    if not (rate and control and placing):
        return None
    host_ms = rate["worker_cpu_ms"] + rate["vmm_cpu_ms"]
    kept_kib = Settings.model_fields["ledger_jobs"].default * control["redis_kib"]
    lines = [
        "| cost of one job | in a batch | submitted and awaited singly |",
        "|---|---|---|",
        f"| Redis's CPU | {control['redis_cpu_ms']:.2f} ms | {control['single_redis_cpu_ms']:.2f} ms |",
        f"| a server's CPU | {control['server_cpu_ms']:.2f} ms | {control['single_server_cpu_ms']:.2f} ms |",
        "",
        f"A job takes {placing['queued_job_kib']:.1f} KiB of Redis's memory while queued, and "
        f"{control['redis_kib']:.1f} KiB once finished, with its audit events. It adds "
        f"{control['log_kib']:.1f} KiB to the append-only file. On its host, `true` takes "
        f"{rate['worker_cpu_ms']:.0f} ms of the worker's CPU, and {rate['vmm_cpu_ms']:.0f} ms and "
        f"{rate['vmm_mib']:.0f} MiB in its VMM. The worker itself peaked at {rate['worker_mib']:.0f} MiB.",
        "",
        f"| jobs a second | hosts, for `true` | hosts, for {_JOB_SECONDS} s of one CPU | servers "
        "| Redis's core | Redis's memory |",
        "|---|---|---|---|---|---|",
    ]
    for jobs in _RATES:
        # A worker is one Python process, so it has one core at most.
        for_workers = _cores(jobs, rate["worker_cpu_ms"])
        hosts = [
            math.ceil(max(_cores(jobs, host_ms + 1000 * seconds) / _HOST_CPUS, for_workers))
            for seconds in (0, _JOB_SECONDS)
        ]
        servers = _span(math.ceil(_cores(jobs, control[f"{way}server_cpu_ms"])) for way in ("", "single_"))
        core = _span(round(jobs * control[f"{way}redis_cpu_ms"] / 10) for way in ("", "single_"))
        kib = jobs * (_BACKLOG_SECONDS * placing["queued_job_kib"] + _REPEATABLE_SECONDS * _REQUEST_KEY_KIB)
        memory = (kept_kib + kib) / 1024
        lines.append(f"| {jobs:,} | {hosts[0]:,} | {hosts[1]:,} | {servers} | {core} % | {memory:,.0f} MiB |")
    batched, singly = (1000 * _LOAD / control[f"{way}redis_cpu_ms"] for way in ("", "single_"))
    lines += [
        "",
        f"Hosts have {_HOST_CPUS} CPUs, and they and the servers run at {_LOAD * 100:.0f} % load. Ranges go "
        f"from batches to single submits. Redis holds {_BACKLOG_SECONDS // 60} minutes of backlog and the "
        f"default retention. **One Redis reaches that load at about {round(batched, -1):,.0f} jobs a second "
        f"in batches, or {round(singly, -1):,.0f} submitted singly.**",
    ]
    return "\n".join(lines)


def _cores(jobs, milliseconds):
    return jobs * milliseconds / 1000 / _LOAD


def _span(values):
    return " to ".join(map(str, sorted(set(values))))
