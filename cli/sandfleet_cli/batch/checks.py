"""From a file to a plan in which the fleet would accept every line. Nothing is queued yet."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sandfleet import batches
from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.jobs import Core
from sandfleet.models.batches import MAX_ITEMS
from sandfleet.transfer.inputs import draft
from sandfleet.transfer.shared_inputs import SharedInputs
from sandfleet.transport.connections import run_sync

from ..console.output import notice
from .lines import parse_line, read_lines
from .plan import BatchPlan

_BAD_LINES_SHOWN = 10
Amend = Callable[[dict[str, Any]], dict[str, Any]]


def check_defaults(defaults: dict[str, Any]) -> None:
    """Else a wrong flag would be blamed on every line. A line may bring the `from` for `disk_only`."""
    draft({"command": "true", **defaults, "disk_only": None})


def read_plan(core: Core, path: Path, plan: BatchPlan, amend: Amend, outputs: list[Path]) -> None:
    """Uploads the lines' inputs on the way, as their hashes are part of a job."""
    shared, bad = SharedInputs(watch=False, without=outputs), []
    for number, line in read_lines(path):
        try:
            plan.add(number, run_sync(core.prepare(amend(parse_line(line, path)), shared)))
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


def check_plan(core: Core, path: Path, plan: BatchPlan) -> None:
    """Only the server knows the templates, secrets, policy and workers that a line needs."""
    for entries in batches.in_requests(plan.entries(each_line_once=True)):
        if refusal := run_sync(batches.check(core.session, entries)):
            line = plan.line_of(entries[refusal.index].position)
            raise InvalidRequest(f"{path}, line {line}: {refusal.detail}")
