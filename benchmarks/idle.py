"""What idle sandboxes cost, with and without automatic freezing.

    python -m benchmarks.idle [--sandboxes 20] [--every 300] [--periods 2]

Two embedded fleets run side by side, each with sandboxes that run one command every period, evenly spread.
One fleet freezes them after the default idle timeout. The CPU time of all processes of a fleet is counted,
ended ones too, so freezing, uploading and resuming are in it. A first period, in which the sandboxes start
and the template is stored once, is not counted.
"""

import argparse
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.cluster import Embedded, processes_in, vms_in

WAYS = {"never frozen": {"idle_timeout": 0}, "frozen when idle": {}}
COMMAND = "date >> log; wc -l < log"


def cpu_seconds(fleet):
    """A process's figures include those of the children that it has reaped."""
    ticks = 0
    for pid in processes_in(fleet.home):
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def memory(pids):
    """MiB that cannot be dropped: page cache, which the kernel takes back under pressure, is not counted."""
    kib = 0
    for pid in pids:
        with suppress(OSError):
            kib += sum(
                map(int, re.findall(r"^RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M))
            )
    return kib / 1024


class Side:
    def __init__(self, fleet, client, count, fields):
        self.fleet = fleet
        self.boxes = [client.sandbox(**fields) for _ in range(count)]
        self.all_memory, self.vm_memory = [], []

    def command(self, index, expected):
        output = self.boxes[index].exec(COMMAND).stdout
        assert int(output) == expected, output

    def sample(self):
        self.all_memory.append(memory(processes_in(self.fleet.home)))
        self.vm_memory.append(memory(vms_in(self.fleet.home)))


def measure(sides, count, every, periods):
    start, gap, calls = time.monotonic(), every / count, []
    with ThreadPoolExecutor(2 * count) as pool:
        for turn in range((periods + 1) * count):
            if turn == count:
                before = [cpu_seconds(side.fleet) for side in sides]
            calls += [pool.submit(side.command, turn % count, turn // count + 1) for side in sides]
            for fraction in (0.2, 0.4, 0.6, 0.8, 1):
                time.sleep(max(start + (turn + fraction) * gap - time.monotonic(), 0))
                for side in sides if turn >= count else ():
                    side.sample()
        for call in calls:
            call.result()
    return [cpu_seconds(side.fleet) - spent for side, spent in zip(sides, before, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sandboxes", type=int, default=20)
    parser.add_argument("--every", type=float, default=300, metavar="SECONDS")
    parser.add_argument("--periods", type=int, default=2)
    options = parser.parse_args()
    count = options.sandboxes
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sandfleet-idle-")))
        sides = []
        for number, fields in enumerate(WAYS.values()):
            fleet = stack.enter_context(Embedded(folder / str(number), slots=count, disk="1T", pool_size=0))
            sides.append(Side(fleet, stack.enter_context(fleet.client()), count, fields))
        seconds = measure(sides, count, options.every, options.periods)
        accel = sides[0].boxes[0].status().accel
        for box in (box for side in sides for box in side.boxes):
            box.destroy()
    print(f"{count} sandboxes of the default size, a command every {options.every:g} s, accelerator {accel}")
    print(f"{'':28}" + "".join(f"{way:>18}" for way in WAYS) + f"{'saved':>8}")
    rows = {
        f"CPU seconds in {options.periods * options.every:g} s": seconds,
        "mean MiB, whole fleet": [statistics.mean(side.all_memory) for side in sides],
        "mean MiB, VMs alone": [statistics.mean(side.vm_memory) for side in sides],
    }
    for name, (never, frozen) in rows.items():
        print(f"{name:28}{never:18.1f}{frozen:18.1f}{1 - frozen / never:8.0%}")
    cpu, _, vm_memory = (1 - frozen / never for never, frozen in rows.values())
    met = cpu >= 0.4 and vm_memory >= 0.7
    print("met   " if met else "MISSED", "freezing saves 40 % of the fleet's CPU and 70 % of the VMs' memory")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
