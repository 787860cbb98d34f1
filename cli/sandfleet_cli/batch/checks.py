"""From a file to a plan in which the fleet would accept every line. Nothing is queued yet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sandfleet import Client, SharedInputs, check_job
from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.batches import MAX_ITEMS, in_requests

from ..console.output import notice
from ..options.job_file import parse_line, read_lines
from .plan import BatchPlan

_BAD_LINES_SHOWN = 10
Amend = Callable[[dict[str, Any]], dict[str, Any]]


def check_defaults(defaults: dict[str, Any]) -> None:
    """Else a wrong flag would be blamed on every line. A line may bring the `from` for `disk_only`."""
    check_job({"command": "true", **defaults, "disk_only": None})


def read_plan(fleet: Client, path: Path, plan: BatchPlan, amend: Amend, outputs: list[Path]) -> None:
    """Uploads the lines' inputs on the way, as their hashes are part of a job."""
    shared, bad = SharedInputs(watch=False, without=outputs), []
    for number, line in read_lines(path):
        try:
            plan.add(number, fleet.prepare(amend(parse_line(line, path)), shared=shared))
        except (InvalidRequest, TooLarge) as error:
            bad.append(f"{path}, line {number}: {error}")
        if len(bad) == _BAD_LINES_SHOWN:
            break
        if plan.total > MAX_ITEMS:
            raise TooLarge(f"{path}, line {number}: a batch holds at most {MAX_ITEMS:,} jobs; split the file")
    if bad:
        for message in bad[:-1]:
            notice(message)
        raise InvalidRequest(bad[-1])
    if not plan.lines:
        raise InvalidRequest(f"{path} holds no jobs")


def check_plan(fleet: Client, path: Path, plan: BatchPlan) -> None:
    """Only the server knows the templates, secrets, policy and workers that a line needs."""
    for entries in in_requests(plan.entries(each_line_once=True)):
        if refusal := fleet.check_jobs(entries):
            line = plan.line_of(entries[refusal.index].position)
            raise InvalidRequest(f"{path}, line {line}: {refusal.detail}")
