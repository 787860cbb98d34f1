"""The faults: a seeded plan of them, and how each is made and healed."""

import os
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

from tests.support.processes import scaled, wait_until

_WAIT_FOR_A_JOB = 10
_PARTS = ("worker", "server", "vmm", "redis", "s3")
KINDS = [*(f"{verb} {part}" for part in _PARTS for verb in ("kill", "stall")), "cut-off worker"]


@dataclass(frozen=True)
class Fault:
    kind: str
    victim: int  # chooses among the parts of that kind
    delay: float
    seconds: float


def plan(random, rounds, lease):
    """Each round has every kind once. In the first, all that is stalled or cut off outstays the lease."""
    faults = []
    for number in range(rounds):
        for kind in random.sample(KINDS, len(KINDS)):
            leases = 1.5 if number == 0 and not kind.startswith("kill") else random.uniform(0.05, 1.5)
            faults.append(Fault(kind, random.randrange(60), random.uniform(0.2, 1), leases * lease))
    return faults


class Chaos:
    """Faults may overlap, but not on one process."""

    def __init__(self, cluster, s3, island):
        self._island = island
        self._parts = {
            "worker": cluster.workers,
            "vmm": cluster.workers,
            "server": cluster.servers,
            "redis": [cluster.redis],
            "s3": [s3],
        }
        self._locks = defaultdict(threading.Lock)
        self._counting = threading.Lock()
        self.made = Counter()

    def make(self, fault):
        """Return once the fault is healed."""
        verb, name = fault.kind.split()
        parts = _hosting_sandboxes(self._parts[name]) if name == "worker" else self._parts[name]
        if verb == "cut-off":
            self._cut_off(fault.seconds)
        elif name == "vmm":
            patience = time.monotonic() + scaled(_WAIT_FOR_A_JOB)
            vmms = wait_until(
                lambda: self._vmms(fault.victim, time.monotonic() < patience), "a VM to hit", 300
            )
            _interrupt(vmms, signal.SIGKILL if verb == "kill" else signal.SIGSTOP, fault.seconds)
        else:
            part = parts[fault.victim % len(parts)]
            with self._locks[part]:
                if verb == "kill":
                    _kill(part, fault.seconds)
                else:
                    _interrupt([part.pid], signal.SIGSTOP, fault.seconds)
        with self._counting:
            self.made[fault.kind] += 1

    def _cut_off(self, seconds):
        with self._locks[self._island]:
            self._island.cut()
            time.sleep(seconds)
            self._island.connect()

    def _vmms(self, victim, with_a_job):
        """All those of one worker, running and pooled."""
        workers = self._parts["vmm"]
        if with_a_job:
            workers = [worker for worker in workers if _runs_a_job(worker)]
        found = [vmms for worker in _hosting_sandboxes(workers) if (vmms := worker.vms())]
        return found and found[victim % len(found)]


def _hosting_sandboxes(workers):
    """Those with most to lose, or all of them while no sandbox runs. Jobs run on any."""
    return [worker for worker in workers if any(worker.home.glob("worker/disks/*"))] or workers


def _runs_a_job(worker):
    """It has more VMs than its sandboxes and its pool of one."""
    return len(worker.vms()) > len(list(worker.home.glob("worker/disks/*"))) + 1


def _kill(part, seconds):
    if not part.running:
        raise RuntimeError(f"a part of the fleet ended by itself; see {part.log}")
    part.kill()
    time.sleep(seconds)
    part.start()


def _interrupt(pids, number, seconds):
    # A VMM may end at any moment. A descriptor, unlike its id, cannot come to mean another process.
    handles = []
    for pid in pids:
        with suppress(ProcessLookupError):
            handles.append(os.pidfd_open(pid))
    _send(handles, number)
    if number == signal.SIGSTOP:
        time.sleep(seconds)
        _send(handles, signal.SIGCONT)
    for handle in handles:
        os.close(handle)


def _send(handles, number):
    for handle in handles:
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, number)
