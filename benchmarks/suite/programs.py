"""The rows that run Python and Node.js in the template `code`."""

import runpy
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from .bench import check, exec_in
from .row import Figure, Row, Skipped, take_turns, timed

PYTHON = ["python3", "-c", "import json, re, unittest"]
NODE = ["node", "-e", "console.log(42)"]
# It has no part in the prime command, and uses modules that are not in it.
OTHER_PYTHON = [
    *("python3", "-c"),
    "import bisect, fractions, gzip, statistics, uuid; "
    "print(statistics.stdev(gzip.compress(uuid.uuid4().bytes)), fractions.Fraction(3, 12))",
]
_EXAMPLE = Path(__file__).parents[2] / "examples/humaneval.py"


@contextmanager
def warm_fleet(bench, **settings):
    """Its base snapshot of `code` is made, and primed if its product does that."""
    with bench.fleet(**settings) as fleet:
        for _ in range(2):
            check(fleet.client.run("true"))
        fleet.settle()
        yield fleet


def _job(fleet, command, start):
    milliseconds = timed(lambda: check(fleet.client.run(command), start))
    fleet.settle()
    return milliseconds


def python(bench):
    """Real commands as pool hits, each against the same again in one sandbox."""
    figures = []
    with warm_fleet(bench, pool_size=1) as fleet, fleet.client.sandbox(idle_timeout=0) as box:
        for name, command in {"Python": PYTHON, "other Python": OTHER_PYTHON, "Node.js": NODE}.items():
            fleet.settle()
            sides = partial(_job, fleet, command, "pool"), partial(timed, partial(exec_in, box, command))
            hit, again = take_turns(bench.size(5, 1), *sides)
            figures.append(Figure(f"pool hit of {name}", hit, "again in one VM", again, "ms", at_most=1.5))
    return Row(figures)


def python_miss(bench):
    """Those commands on a fleet without a pool, against the same with the product of `--before`."""
    figures = []
    with warm_fleet(bench, pool_size=0, before=True) as old, warm_fleet(bench, pool_size=0) as new:
        for name, command in {"Python": PYTHON, "Node.js": NODE}.items():
            sides = (partial(_job, fleet, command, "restore") for fleet in (new, old))
            now, before = take_turns(bench.size(7, 1), *sides)
            figures.append(Figure(f"pool miss of {name}", now, "before", before, "ms", at_most=0.7))
    return Row(figures)


def humaneval(bench):
    """HumanEval's reference solutions as one batch with default settings, against `--before`."""
    if not bench.options.humaneval:
        raise Skipped("--humaneval")
    example = runpy.run_path(str(_EXAMPLE))
    tasks = example["load_tasks"](bench.options.humaneval)[: bench.size(None, 4)]
    jobs = [example["job"](task, task["canonical_solution"]) for task in tasks]
    seconds = {}
    with warm_fleet(bench, before=True) as old, warm_fleet(bench) as new:
        for half in (jobs[::2], jobs[1::2]):
            for fleet in (old, new):
                taken = timed(lambda: list(map(check, fleet.client.map(half, ordered=False))))  # noqa: B023
                seconds[fleet] = seconds.get(fleet, 0) + taken / 1000
                fleet.settle()
    now, before = (len(jobs) / seconds[fleet] for fleet in (new, old))
    return Row([Figure("HumanEval on all cores", now, "before", before, "jobs/s", at_least=1.5)])
