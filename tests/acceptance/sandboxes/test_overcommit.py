"""More sandboxes than fit by their `memory`, on a worker that counts what they use."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from sandfleet_workers.vm.process.usage import private_mebibytes
from tests.support.cluster import Cluster
from tests.support.processes import wait_until

CAPACITY, COUNT = 1536, 5
SANDBOX = {"template": "base", "memory": 512, "disk": 64, "idle_timeout": 0}
FILL = "mount -o remount,size=90% /dev/shm && dd if=/dev/zero of=/dev/shm/full bs=1M count=330"


@contextmanager
def watching(worker):
    """Readings of the memory that its VMs have together."""
    readings, over = [], threading.Event()

    def watch():
        while not over.wait(0.02):
            with suppress(OSError):
                readings.append(sum(map(private_mebibytes, worker.vms())))

    with ThreadPoolExecutor(1) as thread:
        watcher = thread.submit(watch)
        try:
            yield readings
        finally:
            over.set()
    watcher.result()


@pytest.mark.full
def test_idle_sandboxes_share_a_worker_and_are_frozen_when_they_outgrow_it(tmp_path):
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(tmp_path, overcommit=True, memory=CAPACITY, slots=COUNT))
        cluster.add_server()
        worker = cluster.add_worker(prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
        fleet = stack.enter_context(cluster.client())
        boxes = [stack.enter_context(fleet.sandbox(**SANDBOX)) for _ in range(COUNT)]
        for number, box in enumerate(boxes):
            assert box.exec(f"echo {number} > /dev/shm/number").exit_code == 0
        assert [box.status().state for box in boxes] == ["running"] * len(boxes)

        with watching(worker) as readings:
            for box in boxes[:4]:
                assert box.exec(FILL, timeout="10m").exit_code == 0
            wait_until(lambda: any(box.status().state == "frozen" for box in boxes), "a freeze")
        assert CAPACITY - 512 < max(readings) <= CAPACITY
        assert boxes[0].status().state == "frozen", "it has been idle for longer than the others that grew"
        for number, box in reversed(list(enumerate(boxes))):
            if box.status().state == "running":
                assert box.exec("cat /dev/shm/number").stdout == b"%d\n" % number
                box.destroy()
        assert boxes[0].exec("cat /dev/shm/number; wc -c < /dev/shm/full").stdout.split() == [
            b"0",
            b"%d" % (330 << 20),
        ]
