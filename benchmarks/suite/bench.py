"""What the rows share: the accelerator, the floor, and fleets that start from the floor's own snapshot."""

import asyncio
import math
import os
import platform
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import redis

from sandfleet.models import batches
from sandfleet.models.local.config import cache
from sandfleet.models.spec.job import JobSpec
from sandfleet_cli.embedded.layout import ask
from sandfleet_cli.embedded.processes import redis_url
from sandfleet_templates.kit import ensure_kit
from sandfleet_workers.host.capacity import host_cpus, host_memory
from sandfleet_workers.vm.drivers import open_driver
from sandfleet_workers.vm.kvm import probe_kvm
from tests.support.cluster import Embedded, processes_in, vms_in
from tests.support.processes import wait_until

from .bare import COMMAND, TEMPLATE, Bare
from .meters import cpu_ms
from .row import Skipped, timed

JOB = {"command": COMMAND, "template": TEMPLATE}

_QUIET_FOR, _IDLE_MS = 0.6, 30


class Bench:
    def __init__(self, folder, runner: asyncio.Runner, options):
        self._folder, self.run, self.options = folder, runner.run, options
        self.kit = ensure_kit(cache())
        probe = self.run(probe_kvm(self.kit, cache()))
        self.driver = self.run(open_driver(accel="kvm" if probe.usable else "tcg"))

    def size(self, full, quick):
        return quick if self.options.quick else full

    def host(self):
        version = subprocess.run(["redis-server", "--version"], capture_output=True, text=True).stdout
        return {
            "cpu": re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1],
            "cpus": host_cpus(),
            "memory_gib": round(host_memory() / 1024),
            "python": platform.python_version(),
            "redis": re.search(r"v=(\S+)", version)[1],
            "qemu": self.driver.version,
            "accel": self.driver.accel,
            "jail": list(self.driver.jail.layers),
            "nic": not self.driver.no_network,
        }

    @cached_property
    def bare(self):
        bare = Bare(self.driver, self.kit, self._folder / "bare")
        self.run(bare.job())  # makes the base snapshot
        return bare

    def floor(self):
        return sum(self.run(self.bare.floor()))

    @contextmanager
    def folder(self):
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            yield Path(folder)

    def lend_snapshot(self, machines):
        shutil.copytree(self.bare.bases, machines / "bases", copy_function=os.link)

    @contextmanager
    def fleet(self, *, before=False, **settings):
        """With `before`, of the product in that other checkout."""
        if before and not self.options.before:
            raise Skipped("--before")
        with self.folder() as home:
            if before:
                settings["python"] = self.options.before.absolute() / ".venv/bin/python"
            else:
                self.lend_snapshot(home / "worker/machines")
            with Embedded(home, accel=self.driver.accel, **settings) as embedded, embedded.client() as client:
                yield Fleet(embedded, client)


class Fleet:
    """An embedded fleet: real Redis that flushes each write, a server, a jailing worker, and a folder."""

    def __init__(self, embedded, client):
        self.embedded, self.client, self.home = embedded, client, embedded.home
        self._taken = set()

    def redis(self):
        return redis.Redis.from_url(redis_url(self.home))

    def pid(self, part):
        """Of `server` or `worker`."""
        [pid] = [pid for pid, argv in processes_in(self.home).items() if f"sandfleet_cli {part}" in argv]
        return pid

    def vms(self):
        return set(self.home.glob("worker/machines/vms/*"))

    def time_job(self, start=None):
        """Milliseconds from submit to result."""
        results = []
        milliseconds = timed(lambda: results.append(self.client.run(**JOB)))
        check(results[0], start)
        return milliseconds

    def hit(self, use=None):
        """Time a job on a pool of one. Return once that is full again, so that nothing else pays for it."""
        if not self._taken:
            self.time_job()
            self._refill()
        milliseconds = use() if use else self.time_job("pool")
        self._refill()
        return milliseconds

    def _refill(self):
        def full():
            vms = self.vms()
            return (
                len(vms) == 1 and vms != self._taken and ask(self.home, "/v1/workers")["workers"][0]["warm"]
            )

        wait_until(full, "the pool to fill")
        self._taken = self.vms()
        time.sleep(0.05)  # for the server to digest these questions

    def settle(self):
        """Wait until its worker and its VMs are idle."""

        def is_idle():
            before, _ = busy(), time.sleep(_QUIET_FOR)
            return 0 <= busy() - before < _IDLE_MS

        def busy():
            with suppress(OSError):
                return sum(map(cpu_ms, (worker, *vms_in(self.home))))
            return math.nan

        worker = self.pid("worker")
        wait_until(is_idle, "the worker to be idle", 600)

    def cold(self, start):
        """Time a job on a fleet without a pool. Return once its VM is gone."""
        milliseconds = self.time_job(start)
        wait_until(lambda: not self.vms(), "the VM to go")
        return milliseconds


def check(result, start=None):
    if (result.state, result.attempts, result.start) != ("succeeded", 1, start or result.start):
        raise RuntimeError(
            f"a job did not succeed at its first attempt, from {start or 'any VM'}: {result!r}"
        )


def exec_in(sandbox, command=COMMAND):
    if (result := sandbox.exec(command)).exit_code != 0:
        raise RuntimeError(f"a command failed: {result!r}")


def submit_batch(client, count):
    """Queue jobs in bulk, as `Client.map` does, without waiting for them."""
    job = batches.job_json(JobSpec(**JOB))
    batch = client.open_batch()
    for entries in batches.in_requests(batches.BatchEntry(n, job, n) for n in range(count)):
        if refusal := client.add_to_batch(batch.id, entries).refusal:
            raise batches.error_of(refusal)
