"""What images and snapshots cost to store and to move, beside what they cost in another checkout.

    python -m benchmarks.storage [--before CHECKOUT] [--only CASE...] [--scale 0.05]

Each checkout runs real servers and workers on SeaweedFS, with the same inputs. Figures are printed as they
are measured. Exits with 1 if a target is missed or a case fails.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from sandfleet.models.local import config
from sandfleet_templates.stock import ensure_stock

from .figures import Figure, judge, line, table
from .inputs import make_inputs
from .measure import CASES
from .plan import Plan

ROOT = Path(__file__).resolve().parents[2]


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--before", type=Path, help="a checkout with its own .venv, or a file that --save-before wrote")
    add("--before-cache", type=Path, default=config.cache(), help="that checkout's SANDFLEET_CACHE")
    add("--before-images", type=int, default=3, help="how many imports stand for all 20 there (default: 3)")
    add("--save-before", type=Path, help="write that checkout's figures to this file")
    add("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE", help=", ".join(CASES))
    add("--scale", type=float, default=1.0, help="shrinks sizes and rounds, for a trial")
    add("--inputs", type=Path, help="keep the generated images in this folder, for later runs")
    add("--logs", type=Path, help="keep the logs of servers and workers in this folder")
    add("--quiet-for", type=float, default=3.0, help="seconds without work before a baseline (default: 3)")
    given = parser.parse_args()
    if not 0 < given.scale <= 1 or given.before_images < 2:
        parser.error("--scale must be above 0 and at most 1, and --before-images at least 2")
    if given.before and not (given.before.is_file() or interpreter(given.before).exists()):
        parser.error(f"there is no {interpreter(given.before)}; run infra/test in that checkout")
    if (
        given.before
        and given.before.is_file()
        and json.loads(given.before.read_text())["scale"] != given.scale
    ):
        parser.error(f"{given.before} was measured at another --scale")
    return given


def interpreter(checkout):
    return checkout.absolute() / ".venv/bin/python"


def measure(python, cache, plan):
    """Yield the figures of the product that `python` has installed. The benchmark's code is always ours."""
    argv = [python, "-m", "benchmarks.storage.measure", json.dumps(asdict(plan))]
    env = os.environ | {"SANDFLEET_CACHE": str(cache.absolute())}
    with subprocess.Popen(argv, cwd=ROOT, env=env, stdout=subprocess.PIPE, start_new_session=True) as child:
        try:
            yield from (Figure(**json.loads(text)) for text in child.stdout)
        except BaseException:
            child.terminate()  # it stops its fleets
            child.wait()
            raise
    if child.returncode:
        yield Figure("the run", error=f"it ended with status {child.returncode}")


def compare(given, folder):
    inputs, began = (given.inputs or folder).absolute() / f"inputs-{given.scale:g}", time.monotonic()

    def plan(side, **options):
        logs = given.logs and str(given.logs.absolute() / side)
        return Plan(
            given.only, given.scale, str(inputs), str(folder / side), logs, given.quiet_for, **options
        )

    def show(side, text):
        print(f"{time.monotonic() - began:5.0f} s  {side:6}  {text}", flush=True)

    make_inputs(plan("now"), ensure_stock("code", config.cache()).path, folder / "root")
    show("inputs", f"ready; {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, scale {given.scale:g}")
    before, now = {}, []
    if given.before and given.before.is_file():
        saved = (Figure(**fields) for fields in json.loads(given.before.read_text())["figures"])
        before = {figure.what: figure for figure in saved}
    elif given.before:
        earlier = plan("before", most_images=given.before_images)
        for figure in measure(interpreter(given.before), given.before_cache, earlier):
            before[figure.what] = figure
            show("before", line(figure))
            if given.save_before:
                saved = {"scale": given.scale, "figures": list(map(asdict, before.values()))}
                given.save_before.write_text(json.dumps(saved, indent=1))
    for figure in measure(sys.executable, config.cache(), plan("now")):
        now.append(figure)
        show("now", f"{line(figure)}  {judge(figure, before.get(figure.what))}")
    return before, now


def main():
    given = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="sf-storage-") as folder:
        before, now = compare(given, Path(folder))
    print(f"\n{table(now, before)}")
    if given.scale != 1:
        print("\nA trial: the targets are for --scale 1.")
    missed = any(judge(figure, before.get(figure.what)) == "MISSED" for figure in now)
    return int(missed or any(figure.error for figure in (*before.values(), *now)))


if __name__ == "__main__":
    sys.exit(main())
