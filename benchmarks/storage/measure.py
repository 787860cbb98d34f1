"""Runs the cases on the product that this interpreter has installed. Each figure is a line of JSON."""

import json
import signal
import sys
import traceback
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tests.support.processes import scaled
from tests.support.s3 import S3Server

from . import freezes, sharing, transfers
from .figures import Figure
from .fleet import fresh_fleet
from .plan import Plan

# A case takes the plan and a function that starts a named fleet, and yields figures. The cases of a group
# share fleets, and need this order.
GROUPS = [
    {"template": sharing.template},
    {"cold": transfers.cold, "read": transfers.read, "scaling": transfers.scaling},
    {"first-freeze": freezes.first_freeze, "small-freeze": freezes.small_freeze, "resume": freezes.resume},
    {"images": sharing.images},
]
CASES = [name for group in GROUPS for name in group]
_LONGEST_CASE = 600


def _report(figure):
    print(json.dumps(asdict(figure)), flush=True)


def _report_failure(name, error):
    traceback.print_exc()
    _report(Figure(name, error=f"{type(error).__name__}: {error}"))


def _time_out(*_):
    raise RuntimeError(f"the case took more than {scaled(_LONGEST_CASE):g} s")


def _run(name, figures):
    signal.alarm(round(scaled(_LONGEST_CASE)))
    try:
        for figure in figures:
            _report(figure)
    except Exception as error:
        _report_failure(name, error)
    finally:
        signal.alarm(0)


def _start_fleet(stack, plan, s3, name):
    return stack.enter_context(fresh_fleet(plan, s3, name))


def main(given):
    plan = Plan(**given | {"cases": frozenset(given["cases"])})
    signal.signal(signal.SIGALRM, _time_out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with S3Server(Path(plan.folder) / "s3") as s3:
        if not s3.real:
            sys.exit("This needs SeaweedFS. Run infra/test once.")
        s3.wait_until_warm()
        for group in GROUPS:
            try:
                with ExitStack() as stack:
                    fleets = partial(_start_fleet, stack, plan, s3)
                    for name in (name for name in group if name in plan.cases):
                        _run(name, group[name](plan, fleets))
            except Exception as error:
                _report_failure(f"stopping the fleets of {', '.join(group)}", error)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
