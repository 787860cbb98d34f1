"""From a file to a plan in which the fleet would accept every line. Nothing is queued yet."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

from sandfleet import Client, SharedInputs, check_job
from sandfleet.errors import InvalidRequest, TooLarge
from sandfleet.models.batches import MAX_ITEMS, in_requests
from sandfleet.models.spec.job import JobSpec

from ..console.output import notice
from ..options.job import over_defaults
from ..options.job_file import read_jobs
from .graph import JobGraph, step_of
from .plan import BatchPlan, job_label, scratch_database

_BAD_LINES_SHOWN = 10
_SCHEMA = "PRAGMA journal_mode = OFF; CREATE TABLE jobs (place INTEGER PRIMARY KEY, line INTEGER, job TEXT)"
_Problems = Iterator[tuple[int, str]]


def check_defaults(defaults: dict[str, Any], repeat: int) -> None:
    """Else a wrong flag would be blamed on every line. A line may bring what some flags need."""
    grade = {"command": "true", **given} if isinstance(given := defaults.get("grade"), dict) else given
    check_job({"command": "true", "needs": "a-parent", **defaults, "disk_only": None, "grade": grade})
    if defaults.get("group") and repeat > 1:
        raise InvalidRequest("give either --group or --repeat, as the runs of a line would share a group")


def with_defaults(defaults: dict[str, Any], place: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Each job gets a group of its own. In a shared one they would run in turn, or cancel each other."""
    if group := defaults.get("group"):
        own = {"group": f"{group}/{job_label(place, fields.get('name'))}"}
        defaults = defaults | ({"supersede": None} if fields.get("group") else own)
    return over_defaults(defaults, fields)


def read_plan(
    fleet: Client, path: Path, plan: BatchPlan, defaults: dict[str, Any], outputs: list[Path]
) -> JobGraph:
    """Checks the names, and only then uploads the lines' inputs, whose hashes are part of a job."""
    shared = SharedInputs(watch=False, without=outputs)
    with closing(_JobFile(path, defaults, plan.repeat)) as file:
        _refuse(path, file.read())
        if not file.count:
            raise InvalidRequest(f"{path} holds no jobs")
        _refuse(path, file.graph.problems())
        _refuse(path, file.fill(plan, lambda fields: fleet.prepare(fields, shared=shared)))
        return file.graph


def _refuse(path: Path, problems: Iterable[tuple[int, str]]) -> None:
    if bad := [f"{path}, line {line}: {why}" for line, why in sorted(islice(problems, _BAD_LINES_SHOWN))]:
        for message in bad[:-1]:
            notice(message)
        raise InvalidRequest(bad[-1])


class _JobFile:
    """A pipe can be read only once, so its jobs are kept on disk until their order is known."""

    def __init__(self, path: Path, defaults: dict[str, Any], repeat: int) -> None:
        self._path, self._defaults, self._repeat = path, defaults, repeat
        self._database = scratch_database(_SCHEMA)
        self.graph, self.count = JobGraph(), 0

    def close(self) -> None:
        self._database.close()

    def read(self) -> _Problems:
        for line, parse in read_jobs(self._path):
            if (self.count + 1) * self._repeat > MAX_ITEMS:
                raise TooLarge(
                    f"{self._path}, line {line}: a batch holds at most {MAX_ITEMS:,} jobs; split the file"
                )
            try:
                self._add(line, parse())
            except InvalidRequest as error:
                yield line, str(error)

    def _add(self, line: int, fields: dict[str, Any]) -> None:
        if step := step_of(line, over_defaults(self._defaults, fields)):
            if step.name and self._repeat > 1:
                raise InvalidRequest("a `name` stands for one job, so it cannot be used with --repeat")
            self.graph.add(self.count, step)
        self._database.execute("INSERT INTO jobs VALUES (?, ?, ?)", (self.count, line, json.dumps(fields)))
        self.count += 1

    def fill(self, plan: BatchPlan, prepare: Callable[[dict[str, Any]], JobSpec]) -> _Problems:
        for place in self.graph.parents_first(self.count):
            line, job = self._database.execute(
                "SELECT line, job FROM jobs WHERE place = ?", (place,)
            ).fetchone()
            try:
                plan.add(place, line, prepare(with_defaults(self._defaults, place, json.loads(job))))
            except (InvalidRequest, TooLarge) as error:
                yield line, str(error)


def check_plan(fleet: Client, path: Path, plan: BatchPlan) -> None:
    """Only the server knows the templates, secrets, policy and workers that a line needs."""
    for entries in in_requests(plan.entries(each_line_once=True)):
        if refusal := fleet.check_jobs(entries):
            line = plan.line_of(entries[refusal.index].position)
            raise InvalidRequest(f"{path}, line {line}: {refusal.detail}")
