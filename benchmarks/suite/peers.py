"""The row that compares Sandfleet with another product on the same QEMU."""

import json
import os
import statistics
import subprocess
import time
from pathlib import Path

from .bare import TEMPLATE
from .bench import exec_in
from .row import Figure, Row, Skipped, timed

_FIGURES = {
    "first": "a new VM's first command",
    "further": "a further command",
    "in": "100 MB into a VM",
    "out": "100 MB out of a VM",
}


def quicksand(bench):
    """A sandbox of `base` with no pool, against one of Quicksand's Alpine image, in `--quicksand`."""
    if not bench.options.quicksand:
        raise Skipped("--quicksand")
    size, commands, rounds = bench.size(100, 1) * 10**6, bench.size(50, 2), []
    with bench.fleet(pool_size=0) as fleet:
        fleet.cold("restore")
        for _ in range(bench.size(3, 1)):
            rounds.append((_ours(fleet, size, commands), _theirs(bench, size, commands)))
    figures = []
    for name, what in _FIGURES.items():
        ours, theirs = (statistics.median(each[name] for each in side) for side in zip(*rounds, strict=True))
        figures.append(Figure(what, ours, "Quicksand", theirs, "ms", at_most=1))
    return Row(figures)


def _ours(fleet, size, commands):
    data, back, began = os.urandom(size), [], time.perf_counter()
    with fleet.client.sandbox(template=TEMPLATE) as box:
        exec_in(box)
        found = {"first": (time.perf_counter() - began) * 1000}
        found["further"] = statistics.median(timed(lambda: exec_in(box)) for _ in range(commands))
        found["in"] = timed(lambda: box.write("large", data))
        found["out"] = timed(lambda: back.append(box.read("large")))
    if back != [data]:
        raise RuntimeError("the file came back changed")
    fleet.settle()
    return found


def _theirs(bench, size, commands):
    script = Path(__file__).with_name("quicksand_side.py")
    with bench.folder() as home:
        env = os.environ | {"HOME": str(home), "QUICKSAND_AUTO_INSTALL": "0"}
        argv = [bench.options.quicksand, "-I", script, bench.driver.accel, str(size), str(commands)]
        return json.loads(subprocess.run(argv, env=env, check=True, stdout=subprocess.PIPE).stdout)
