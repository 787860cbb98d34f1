"""What the noisy tenant does with jobs and sandboxes."""

import json
import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks.suite.meters import cpu_ms
from sandfleet import Client, QuotaExceeded, TooLarge
from sandfleet.models import batches
from sandfleet.models.spec.units import MIB
from tests.support.cluster import SMALL, vms_in

# Room is never the quiet tenant's problem: who gets a full fleet is a matter of shares and priorities.
WORKER = {"slots": 8, "cpus": 8, "memory": "6G", "disk": "64G"}
RULES = {"policy": {"hold": [{"what": "job", "labels": {"hold": "yes"}}]}}
_PARENT_DISK = 33 * 1024
SHAPES = 900
_SHAPES_LEFT = 6  # its other work takes four
_HEADROOM = 24  # MiB, of a quota that is scaled down
_CRASHED_MEMORY = 136  # MiB, by which its VMM is found


def queued(number, **fields):
    """A job of a shape of its own, for which the parent leaves no room."""
    return {"command": "true", **SMALL, "disk": _PARENT_DISK + number, "priority": 20, **fields}


def _large(number):
    return queued(0, command=["echo", str(number), *["x" * 125_000] * 8])


@dataclass(frozen=True)
class Target:
    port: int
    token: str
    operator: str
    worker_home: Path

    def client(self):
        return Client(f"http://127.0.0.1:{self.port}", token=self.token)

    def as_operator(self, method, path, **request):
        headers, url = {"authorization": f"Bearer {self.operator}"}, f"http://127.0.0.1:{self.port}/v1{path}"
        answer = httpx.request(method, url, headers=headers, timeout=60, trust_env=False, **request)
        return answer.raise_for_status().json()


@dataclass
class Jobs:
    parent: str = ""  # it runs to the end
    large: tuple[str, ...] = ()  # these have ended
    cursor: str = ""  # of the page that starts with them
    queued: tuple[str, ...] = ()  # each of a shape of its own


def _until(condition):
    """Without a waiting call, as the floods leave no place for one."""
    while not (found := condition()):
        time.sleep(0.2)
    return found


def _ended(job):
    return _until(lambda: (status := job.status()).done and status)


class Work:
    def __init__(self, target, client):
        self.target, self._client, self.jobs = target, client, Jobs()

    def prepare(self):
        parent = self._client.submit(
            "sleep 3600", **SMALL | {"disk": _PARENT_DISK}, timeout="2h", after="freeze"
        )
        _until(lambda: parent.status().state == "running")
        _, self.jobs.queued, _ = self._queue(map(queued, range(1, SHAPES + 1)))
        large = [self._client.submit(**_large(number)) for number in range(41)]
        for job in large:
            job.cancel()
        self.jobs.parent, self.jobs.large = parent.id, tuple(job.id for job in large)
        headers, url = (
            {"authorization": f"Bearer {self.target.token}"},
            f"http://127.0.0.1:{self.target.port}",
        )
        self.jobs.cursor = httpx.get(f"{url}/v1/jobs?limit=1", headers=headers, trust_env=False).json()[
            "next"
        ]

    def _queue(self, jobs):
        """In bulk, as its floods slow its own requests. Returns the batch, its jobs and the refusal."""
        batch, ids = self._client.open_batch().id, []
        for entries in batches.in_requests(
            batches.BatchEntry(n, json.dumps(job), n) for n, job in enumerate(jobs)
        ):
            receipt = self._client.add_to_batch(batch, entries)
            ids += receipt.ids
        return batch, tuple(ids), receipt.refusal.detail if receipt.refusal else ""

    def _run_with_memory(self, size):
        return _ended(self._client.submit("true", **SMALL | {"memory": size}))

    def take_warm_shapes(self):
        """All but a few of its `max_warm_shapes`. Their boots would take minutes beside the floods."""
        most = self.target.as_operator("GET", "/tenants/noisy")["max_warm_shapes"]
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(self._run_with_memory, range(130, 130 + most - _SHAPES_LEFT)))

    def many_sizes(self):
        """Jobs that each ask for another size of memory."""
        ended = []
        while len(ended) <= _SHAPES_LEFT and not (ended and ended[-1].start == "boot"):
            ended.append(self._run_with_memory(200 + len(ended)))
        right = {status.state for status in ended} == {"succeeded"} and ended[-1].start == "boot"
        return (
            right,
            f"{len(ended)} more ran, and the last started by {ended[-1].start}, past `max_warm_shapes`",
        )

    def crashes(self):
        """Jobs whose VMM crashes."""
        states = Counter()
        for _ in range(4):  # more than `quarantine_after`
            job = self._client.submit("echo up; while :; do :; done", **SMALL | {"memory": _CRASHED_MEMORY})
            _until(lambda job=job: any(chunk.stream == "stdout" for chunk in job.logs()))
            while not (status := job.status()).done:
                self._crash_running_vmm()
            states[status.state] += 1
        [worker] = self.target.as_operator("GET", "/workers")["workers"]
        right = (states["failed"], worker["state"]) == (4, "ready")
        return right, f"{states['failed']} of 4 failed, and the worker is {worker['state']}"

    def _crash_running_vmm(self):
        """The others of its size are paused in the pool."""
        with suppress(OSError):  # one has just ended
            size = f"\0-m\0{_CRASHED_MEMORY}M".encode()
            vmms = (
                pid
                for pid in vms_in(self.target.worker_home)
                if size in Path(f"/proc/{pid}/cmdline").read_bytes()
            )
            before = {pid: cpu_ms(pid) for pid in vmms}
            time.sleep(0.3)
            used, vmm = max(((cpu_ms(pid) - earlier, pid) for pid, earlier in before.items()), default=(0, 0))
            if used > 10:
                for number in (
                    signal.SIGSEGV,
                    signal.SIGBUS,
                ):  # in its jail, it gets only one that it handles
                    os.kill(vmm, number)
        time.sleep(0.5)

    def stalled_input(self):
        """A guest that stalls the copy of its input."""
        status = _ended(
            self._client.submit("true", files={"data": b"x" * 100 * MIB}, disk_rate="8K", **SMALL)
        )
        return (status.state, status.attempts) == ("errored", 1), f"{status.state}: {status.reason}"

    def freezes(self):
        """Freezing in a loop while a command waits."""
        with self._client.sandbox(**SMALL) as box, ThreadPoolExecutor() as threads:
            box.freeze()
            command, freezes = threads.submit(box.exec, "sleep 1; echo done"), 0
            while not command.done() and freezes < 50:
                box.freeze()
                freezes += 1
            ran = command.done() and command.result().stdout == b"done\n"
        return ran, f"the command {'ran' if ran else 'starved'} through {freezes} freezes"

    def fork(self):
        """A fork into 8, with room for 2 VMs."""
        with self._client.sandbox(**SMALL | {"disk": "14G"}) as box:
            children = box.fork(8)
            states = Counter(child.state for child in children)
            for child in children:
                child.destroy()
        return states["frozen"] >= 7, f"{states['frozen']} were born frozen"

    def lanes(self):
        """Held jobs, and jobs that wait for a parent."""
        kinds = {
            "held": lambda n: queued(20_000 + n, labels={"hold": "yes"}),
            "waiting": lambda n: {"command": "true", "from_": self.jobs.parent, "priority": n},
        }
        taken = {}
        for kind, fields in kinds.items():
            batch, jobs, refusal = self._queue(map(fields, range(101)))
            taken[kind] = len(jobs) if "combinations" in refusal else None
            self._client.cancel_batch(batch)
        saw = "beside {} other shapes, refused after {held} and {waiting}".format(SHAPES, **taken)
        return None not in taken.values(), saw

    def fill_redis(self):
        """Filling Redis with large queued jobs."""
        with self._scaled_down("max_ledger", "ledger_bytes") as scaled:
            # Its ended jobs move to the archive meanwhile, which makes room for as many more.
            jobs, refusal = self._submit_until_refused(_large, _HEADROOM + len(self.jobs.large))
        return (
            "max_ledger" in refusal,
            f"{'refused' if refusal else 'not refused'} after {len(jobs)}, {scaled}",
        )

    def fill_store(self):
        """Filling the store with artifacts."""
        job = {"command": f"yes $SANDFLEET_JOB_ID | head -c {8 * MIB} > out", "artifacts": ["out"], **SMALL}
        with self._scaled_down("max_stored", "stored_bytes") as scaled:
            jobs, refusal = self._submit_until_refused(lambda _: job, _HEADROOM // 4, then=_ended)
        return (
            "max_stored" in refusal,
            f"{'refused' if refusal else 'not refused'} after {len(jobs)} jobs, {scaled}",
        )

    def _submit_until_refused(self, fields, most, then=lambda job: None):
        jobs = []
        try:
            for number in range(most):
                jobs.append(self._client.submit(**fields(number)))
                then(jobs[-1])
        except (QuotaExceeded, TooLarge) as refusal:
            return jobs, str(refusal)
        return jobs, ""

    @contextmanager
    def _scaled_down(self, rule, usage):
        before = self.target.as_operator("GET", "/tenants/noisy")
        quota = before[usage] // MIB + _HEADROOM
        self.target.as_operator("PATCH", "/tenants/noisy", json={rule: quota})
        try:
            yield f"with `{rule}` scaled down from {before[rule]:,} MiB to {quota}"
        finally:
            self.target.as_operator("PATCH", "/tenants/noisy", json={rule: before[rule]})
