"""Measure the floor, and each figure against a baseline of the same run.

docs/reference/performance.md has the method.

Exits with 1 if a row could not be measured. A missed target is a result, and no error.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

import structlog

from .suite import (
    artifact,
    control,
    density,
    forks,
    latency,
    memory,
    peers,
    placement,
    programs,
    report,
    soak,
    urgent,
)
from .suite.bench import Bench
from .suite.row import Skipped

ROWS = {
    "python": programs.python,
    "python-miss": programs.python_miss,
    "humaneval": programs.humaneval,
    "floor": latency.floor,
    "restore": latency.restore,
    "hit": latency.hit,
    "hit-before": latency.hit_before,
    "tail": latency.tail,
    "miss": latency.miss,
    "rate": density.rate,
    "urgent": urgent.urgent,
    "clones": density.clones,
    "idle": memory.idle,
    "freed": memory.freed,
    "exec": latency.exec_,
    "pause": forks.pause,
    "fork": forks.fork,
    "thaw": forks.thaw,
    "reset": forks.reset,
    "quicksand": peers.quicksand,
    "placement": placement.placement,
    "control": control.control,
    "cli": latency.cli,
    "artifact": artifact.artifact,
    "soak": soak.soak,
}
_ON_REQUEST = {"soak"}  # it takes longer than all others together
_ROOT = Path(__file__).parents[1]


def _options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:12} {row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default all but soak; `all` includes it")
    parser.add_argument("--quick", action="store_true", help="a smoke run, whose figures mean nothing")
    parser.add_argument("--before", type=Path, metavar="CHECKOUT", help="another one, with its own .venv")
    parser.add_argument("--humaneval", type=Path, metavar="FILE", help="HumanEval.jsonl.gz")
    parser.add_argument("--quicksand", type=Path, metavar="PYTHON", help="one that has quick-sandbox[alpine]")
    parser.add_argument("--out", type=Path, default=_ROOT / "dist/benchmarks", metavar="FOLDER")
    parser.add_argument("--publish", type=Path, metavar="JSON", help="only put a run's results into the docs")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *ROWS}:
        parser.error(f"there is no row {min(unknown)!r}; choose from: all, {', '.join(ROWS)}")
    wanted = set(options.rows) or set(ROWS) - _ON_REQUEST
    options.rows = [name for name in ROWS if wanted & {name, "all"}]
    return options


def measure(bench, rows, results, folder):
    """The files are written after each row, so an interruption loses only the one under way."""
    for name, row in rows.items():
        print(f"{name}: ", end="", file=sys.stderr, flush=True)
        load, began = os.getloadavg()[0], time.monotonic()
        try:
            found = asdict(row(bench))
        except Skipped as option:
            print(f"skipped, as it needs {option}", file=sys.stderr)
            continue
        except Exception as error:
            traceback.print_exc()
            found = {"error": repr(error)}
        results["rows"][name] = found | {"seconds": round(time.monotonic() - began), "load_before": load}
        print(f"{results['rows'][name]['seconds']} s", file=sys.stderr)
        report.write(results, folder)


def _publish(file):
    try:
        results = json.loads(file.read_text())
    except (OSError, ValueError) as error:
        return f"cannot read the results in {file}: {error}"
    if results["quick"]:
        return f"{file} is from a smoke run, whose figures mean nothing"
    return report.publish(results, _ROOT / "docs/reference", ROWS)


def main():
    options = _options()
    if options.publish:
        return _publish(options.publish)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that fleets are stopped
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    with tempfile.TemporaryDirectory(prefix="sandfleet-bench-") as folder, asyncio.Runner() as runner:
        bench = Bench(Path(folder), runner, options)
        results = {"format": 1, "quick": options.quick, "host": bench.host(), "rows": {}}
        measure(bench, {name: ROWS[name] for name in options.rows}, results, options.out)
    print(report.markdown(results), end="")
    print(f"written to {options.out}", file=sys.stderr)
    return int(any("error" in row for row in results["rows"].values()))


if __name__ == "__main__":
    sys.exit(main())
