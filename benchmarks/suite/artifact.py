"""Whether an artifact's size shows in the memory of the processes that carry it."""

from contextlib import ExitStack
from pathlib import Path

from tests.support.cluster import Cluster
from tests.support.processes import wait_until
from tests.support.s3 import S3Server

from .bare import TEMPLATE
from .bench import JOB, check
from .meters import mib
from .row import Figure, Row


def artifact(bench):
    """Peak memory while a job's artifact goes to a real S3 server and comes back through the API."""
    small, large = bench.size((100, 1024), (4, 16))
    with ExitStack() as stack:
        folder = stack.enter_context(bench.folder())
        s3 = stack.enter_context(S3Server(folder / "s3"))
        cluster = stack.enter_context(Cluster(folder, s3=s3, share_bases=False, accel=bench.driver.accel))
        bench.lend_snapshot(folder / "worker-1/home/worker/machines")
        parts = {"server": cluster.add_server().pid, "worker": (worker := cluster.add_worker()).pid}
        client = stack.enter_context(cluster.client())
        s3.wait_until_warm()
        check(client.run(**JOB))
        # It publishes the kit and the template after half a minute, which takes memory of its own.
        wait_until(lambda: worker.log.read_text().count("build published") == 2, "its two builds", 120)
        before, after = (_peaks(client, parts, size, folder / "download") for size in (small, large))
    return Row(
        [
            Figure(
                f"{name} with {large:,} MiB of artifact",
                after[name],
                f"{small} MiB",
                before[name],
                "MiB",
                1.2,
            )
            for name in parts
        ]
    )


def _peaks(client, parts, size, target):
    for pid in parts.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # forgets the peak so far
    # Zeros spare the guest's time, and nothing on their way compresses or skips them.
    job = client.submit(f"truncate -s {size}M big", template=TEMPLATE, artifacts=["big"])
    check(job.wait())
    [file] = job.download(target)
    if file.stat().st_size != size << 20:
        raise RuntimeError(f"an artifact of {size} MiB came back with {file.stat().st_size} bytes")
    file.unlink()
    return {name: mib(pid, "status", "VmHWM") for name, pid in parts.items()}
