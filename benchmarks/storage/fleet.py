"""A fresh fleet for one case, with meters on its store and its workers."""

import os
import shutil
import signal
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.suite.meters import cpu_ms
from sandfleet.models.local import config
from sandfleet_templates.kit import ensure_kit
from sandfleet_templates.stock import ensure_stock
from sandfleet_workers.vm.formats.sparse import link_or_copy
from tests.support.cluster import Cluster
from tests.support.processes import scaled, wait_until
from tests.support.relay import Relay

from .meters import allocated

_KIT_PUBLISHED_AFTER = 32
_IDLE_SHARE = 0.08  # of a core


def succeeded(result):
    """Of a job or of a command in a sandbox."""
    if result.exit_code != 0:
        raise RuntimeError(f"exit code {result.exit_code}, {result.reason}: {result.stderr[-500:]!r}")
    return result


def timed(call, *arguments, **options):
    """Seconds, and the result."""
    began = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - began, result


def code_image():
    return ensure_stock("code", config.cache()).path


@contextmanager
def fresh_fleet(plan, s3, name):
    """A server, with an empty Redis and an empty prefix of the bucket."""
    folder = Path(mkdtemp(prefix=f"{name}-", dir=plan.folder))
    with ExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        if plan.logs:
            stack.callback(_keep_logs, folder, Path(plan.logs))
        cluster = stack.enter_context(Cluster(folder, s3=s3, share_bases=False, slots=2))
        cluster.add_server()
        yield Fleet(cluster, s3, plan.quiet_for, stack)


class Fleet:
    def __init__(self, cluster, s3, quiet_for, stack):
        self.cluster, self._s3, self._quiet_for, self._stack = cluster, s3, quiet_for, stack
        self.client = stack.enter_context(closing(cluster.client()))
        self._bucket = stack.enter_context(closing(s3.client()))

    def link(self, rate=None):
        """A way to the store that counts bytes."""
        return self._stack.enter_context(Relay(self._s3.port, rate=rate))

    def only_worker(self, *, stock=False, link=None, **settings):
        """End the other workers, and start one with an empty home. Its cache has the kit, and `stock`."""
        for worker in self.cluster.workers:
            if worker.running:
                self._retire(worker)
        cache = Path(mkdtemp(prefix="cache-", dir=self.cluster.folder))
        files = [ensure_kit(config.cache()).tools, *([code_image()] if stock else [])]
        for entry in (file.parent for file in files):
            (copy := cache / entry.relative_to(config.cache())).mkdir(parents=True)
            for file in entry.iterdir():
                link_or_copy(file, copy / file.name)
        names = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3") if link else ()
        prefix = ["env", *(f"{name}=http://127.0.0.1:{link.port}" for name in names)]
        self.worker = self.cluster.add_worker(prefix=prefix, cache=cache, **settings)
        wait_until(lambda: self._state(self.worker) == "ready", "the worker to be ready")
        return self.worker

    def stored(self):
        """The bytes in the store, apart from the archives that clients have uploaded."""
        prefix = self.cluster.store_url.removeprefix(f"{self._s3.url()}/")
        pages = self._bucket.get_paginator("list_objects_v2").paginate(Bucket=self._s3.bucket, Prefix=prefix)
        found = (entry for page in pages for entry in page.get("Contents", ()))
        return sum(entry["Size"] for entry in found if not entry["Key"].startswith(f"{prefix}/uploads/"))

    @property
    def bases(self):
        return self.worker.home / "worker/machines/bases"

    def on_worker(self):
        """The bytes of each file in its home and cache: of base snapshots, and of all else."""
        everything, bases = allocated(self.worker.home, self.worker.settings["cache"]), allocated(self.bases)
        return bases, {inode: size for inode, size in everything.items() if inode not in bases}

    def settle(self):
        """Wait until neither the store nor the worker's disk changes, and the worker and its VMs are idle."""
        deadline, (sizes, busy) = time.monotonic() + scaled(180), self._activity()
        while time.monotonic() < deadline:
            time.sleep(self._quiet_for)
            earlier, was_busy, (sizes, busy) = sizes, busy, self._activity()
            if sizes == earlier and 0 <= busy - was_busy <= _IDLE_SHARE * self._quiet_for:
                return
        raise TimeoutError("the worker and the store never became quiet")

    def settle_first_worker(self):
        """It publishes its kit after half a minute, which must count for nothing else."""
        time.sleep(_KIT_PUBLISHED_AFTER)
        self.settle()

    def _activity(self):
        seconds = 0.0
        for pid in (self.worker.pid, *self.worker.vms()):
            with suppress(OSError):
                seconds += cpu_ms(pid) / 1000
        return (self.stored(), [sum(files.values()) for files in self.on_worker()]), seconds

    def _state(self, worker):
        return (self.cluster.worker_status(worker.name) or {"state": "offline"})["state"]

    def _retire(self, worker):
        worker.signal(signal.SIGTERM)
        worker.wait()
        wait_until(lambda: self._state(worker) == "offline", f"{worker.name} to go offline", 60)
        shutil.rmtree(worker.home, ignore_errors=True)
        os.sync()  # or its writes would slow what is timed next


def _keep_logs(folder, target):
    target.mkdir(parents=True, exist_ok=True)
    for log in folder.glob("*/server.log"):
        shutil.copy(log, target / f"{folder.name}-{log.parent.name}.log")
