"""What listing a large folder costs the server and the worker in memory.

    python -m benchmarks.listing [--files 100000]

One sandbox has a folder of that many files, and one of a tenth as many. Each is listed through the SDK, the
smaller first, and the peak resident memory of the server and of the worker is read after each.
"""

import argparse
import re
import tempfile
import time
from pathlib import Path

from tests.support.cluster import Cluster


def peak(part):
    """MiB, since the last call."""
    folder = Path(f"/proc/{part.pid}")
    kib = int(re.search(r"VmHWM:\s+(\d+)", (folder / "status").read_text())[1])
    (folder / "clear_refs").write_text("5")
    return kib / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    most = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        parts = cluster.add_server(), cluster.add_worker()
        with (
            cluster.client() as fleet,
            fleet.sandbox(template="base", memory="128M", disk="3G", idle_timeout=0) as box,
        ):
            rows = []
            for count in (most // 10, most):
                made = box.exec(f"seq {count} | xargs touch", cwd=str(count))
                assert made.exit_code == 0, made
                for part in parts:
                    peak(part)
                began = time.monotonic()
                names = [entry.name for entry in box.list(str(count))]
                rows.append((count, time.monotonic() - began, *map(peak, parts)))
                assert names == sorted(map(str, range(1, count + 1)))
    print("| files | time | the server's peak memory | the worker's |\n|---|---|---|---|")
    for count, seconds, server, worker in rows:
        print(f"| {count:,} | {seconds:.1f} s | {server:.0f} MiB | {worker:.0f} MiB |")
    print(
        "| ratio |",
        " | ".join(f"{large / small:.2f}" for small, large in list(zip(*rows, strict=True))[1:]),
        "|",
    )


if __name__ == "__main__":
    main()
