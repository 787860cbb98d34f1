"""The rows that measure the host's memory under sandboxes of the template `code`."""

import statistics
import time
from contextlib import ExitStack

from sandfleet_workers.vm.process.usage import private_mebibytes
from tests.support.cluster import vms_in

from .bench import exec_in
from .programs import warm_fleet
from .row import Figure, Row

_ALLOCATED, _WITHIN = 256, 10
_HOLD = f"import sys; data = b'x' * ({_ALLOCATED} << 20); print(flush=True); sys.stdin.read()"
_INTERPRETER = "import json, sys; print(flush=True); sys.stdin.read()"
_SANDBOX_MEMORY = 512


def _python_that_waits(box, program):
    process = box.spawn(["python3", "-c", program], interactive=True)
    next(iter(process.logs(follow=True)))
    return process


def freed(bench):
    """Of 256 MiB that a Python process had, how much is back with the host 10 s after its end."""
    returned = []
    with warm_fleet(bench, pool_size=0) as fleet:
        for _ in range(bench.size(3, 1)):
            with fleet.client.sandbox(idle_timeout=0) as box:
                [vmm], process = vms_in(fleet.home), _python_that_waits(box, _HOLD)
                full = private_mebibytes(vmm)
                process.close_input()
                process.wait()
                time.sleep(_WITHIN)
                returned.append(full - private_mebibytes(vmm))
            fleet.settle()
    back = statistics.median(returned)
    return Row([Figure("freed memory back in 10 s", back, "allocated", _ALLOCATED, "MiB", at_least=0.8)])


def idle(bench):
    """A primed clone's private memory, and how many idle Python sandboxes a worker with 8 GiB takes."""
    pooled = {}
    for priming in (True, False):
        with warm_fleet(bench, pool_size=1, priming=priming) as fleet:
            [pooled[priming]] = map(private_mebibytes, vms_in(fleet.home))
    capacity, boxes = bench.size(8192, 2048), []
    settings = {"pool_size": 0, "overcommit": True, "memory": capacity, "slots": 1000, "disk": "4T"}
    with warm_fleet(bench, **settings) as fleet, ExitStack() as stack:
        while _has_room(fleet):
            boxes.append(box := stack.enter_context(fleet.client.sandbox(idle_timeout=0)))
            _python_that_waits(box, _INTERPRETER)
        sizes = list(map(private_mebibytes, vms_in(fleet.home)))
        if len(sizes) != len(boxes):
            raise RuntimeError(f"only {len(sizes)} of {len(boxes)} sandboxes still run")
        exec_in(boxes[0])
    return Row(
        [
            Figure("private memory of a primed `code` clone", pooled[True], "unprimed", pooled[False], "MiB"),
            Figure("idle Python sandboxes in 8 GiB", len(boxes), "reserved", capacity // _SANDBOX_MEMORY, ""),
        ],
        {"sandbox_mib": statistics.mean(sizes)},
    )


def _has_room(fleet):
    """A worker reports small changes only with its next renewal."""
    for _ in range(50):
        [worker] = fleet.client.workers()
        if worker.capacity.memory - worker.used.memory >= _SANDBOX_MEMORY:
            return True
        time.sleep(0.1)
    return False
