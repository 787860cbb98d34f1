"""What must hold once the last job has ended. Each check yields what is wrong."""

import os
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path
from subprocess import TimeoutExpired

from tests.support.cluster import processes_in
from tests.support.processes import wait_until

from . import network


def final_states(cluster, results):
    """The fleet knows these jobs and no others, ended each once, and still tells what it told first."""
    with cluster.client() as client:
        listed = {status.id: status for status in client.jobs()}
    told = {result.id: result for result in results}
    for job_id in listed.keys() ^ told.keys():
        yield f"{job_id} is {'a double' if job_id in listed else 'lost'}"
    for job_id in listed.keys() & told.keys():
        if _ending(listed[job_id]) != _ending(told[job_id]):
            yield f"{job_id} ended as {_ending(told[job_id])}, and again as {_ending(listed[job_id])}"
    with cluster.redis.client() as redis:
        counts = {name.decode(): int(count) for name, count in redis.hgetall("sf:counts").items()}
    endings = {name.removeprefix("jobs|"): n for name, n in counts.items() if name.startswith("jobs|")}
    if endings != Counter(result.state for result in results):
        yield f"the ledger counted these endings: {endings}"


def _ending(job):
    return job.state, job.attempts, job.finished_at, job.history


def idle_fleet(cluster):
    """Every worker takes jobs again, and nothing is charged to it."""

    def workers():
        return cluster.call("GET", "/v1/workers")["workers"]

    with suppress(TimeoutError):
        wait_until(lambda: all(each["state"] == "ready" for each in workers()), "the workers", 90)
    for worker in workers():
        if worker["state"] != "ready" or any(worker["used"].values()):
            yield f"{worker['name']} is {worker['state']} and uses {worker['used']}"
    status = cluster.call("GET", "/v1/status")
    if status["queued"] or status["running"]:
        yield f"{status['queued']} jobs count as queued, and {status['running']} as running"


def clean_exit(cluster):
    """Servers and workers stop on SIGTERM, and leave no process, and no file but their caches."""
    for part in (*cluster.workers, *cluster.servers):
        if part.running:
            part.signal(signal.SIGTERM)
        else:
            yield f"{part.name} ended by itself"
    for part in (*cluster.workers, *cluster.servers):
        try:
            if code := part.wait():
                yield f"{part.name} exited with status {code}"
        except TimeoutExpired:
            yield f"{part.name} did not stop on SIGTERM"
        for pid, argv in processes_in(part.folder).items():
            yield f"process {pid} of {part.name} is left over: {argv[:80]}"
    for worker in cluster.workers:
        machines = worker.home / "worker/machines"
        bases = {manifest.parent for manifest in machines.glob("bases/*/manifest.json")}
        files = {path for path in worker.home.rglob("*") if not path.is_dir() and path.parent not in bases}
        files -= {path for path in machines.glob("parts/*") if not path.name.startswith("draft.")}
        files.discard(machines / "shapes.json")
        folders = (machines / "vms", worker.home / "worker/spool", worker.home / "worker/disks")
        for path in sorted(files.union(*(folder.glob("*") for folder in folders))):
            yield f"{path} is left over"
    for path in Path(cluster.env["TMPDIR"]).iterdir():
        yield f"{path} is left over"


def empty_network(island, mounted_before):
    """All that the run started was born in its namespaces, wherever it has moved its files."""
    with suppress(TimeoutError):
        wait_until(island.is_gone, "the kernel to free the island")
    if not island.is_gone():
        yield "the island's namespace is left over"
    for line in network.mounted_namespaces() - mounted_before:
        yield f"a namespace is left over: {line}"
    ours = {network.namespace_of("self"), island.namespace}
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if int(pid) != os.getpid() and network.namespace_of(pid) in ours:
                yield f"process {pid} is left over: {Path(f'/proc/{pid}/comm').read_text().strip()}"
